"""What to compute: streams, nodes, tensor descriptions and pixel expressions. Plain data."""
