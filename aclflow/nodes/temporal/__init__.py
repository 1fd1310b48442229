"""Nodes that accumulate frames or model a background."""
