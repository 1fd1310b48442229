"""Histograms, and what is made from them."""

__all__: list[str] = []
