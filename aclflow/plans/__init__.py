"""Compiles stages for their inputs, chooses their devices, and keeps the results for later runs."""
