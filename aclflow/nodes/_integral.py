"""Summed-area tables."""

__all__: list[str] = []
