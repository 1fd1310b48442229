"""Nodes that convert between formats and pick channels."""
