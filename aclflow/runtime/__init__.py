"""Runs a graph: the scheduler, the sources and stages that it drives, and the memory that they use."""
