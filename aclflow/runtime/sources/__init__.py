"""Reads the sources of a run, and queues their frames for admission."""
