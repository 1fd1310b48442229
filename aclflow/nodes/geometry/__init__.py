"""Nodes that move, resize, crop and warp images."""
