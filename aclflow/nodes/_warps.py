"""Sampling at computed positions."""

__all__: list[str] = []
