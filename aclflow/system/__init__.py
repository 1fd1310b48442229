"""Threads, wake-ups, forks, cores and other dealings with the process."""
