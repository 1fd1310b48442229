"""Nodes that count and measure the pixels of a whole image."""
