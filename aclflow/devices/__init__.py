"""The backend interface, the three built-in backends, and host memory."""
