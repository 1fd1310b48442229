"""Nodes that bring frames into a graph."""
