"""Nodes that compute each pixel from the same pixel of their inputs, and the `@kernel` decorator."""
