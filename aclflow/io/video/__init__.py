"""Reading and writing video with PyAV."""
