"""Sparse optical flow."""

__all__: list[str] = []
