"""Nodes that draw on images."""
