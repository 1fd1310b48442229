"""Histograms of oriented gradients."""

__all__: list[str] = []
