"""Nodes that take values out of a graph."""
