"""Nodes that convert between pixel formats, and that split and combine channels."""
