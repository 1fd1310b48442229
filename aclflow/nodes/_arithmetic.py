"""Arithmetic and logic between images."""

__all__: list[str] = []
