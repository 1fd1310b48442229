"""The tuner, its search and its file."""
