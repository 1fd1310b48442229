"""Nodes that compute each pixel from a window around it."""
