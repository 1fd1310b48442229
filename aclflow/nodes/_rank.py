"""Filters that sort a neighbourhood."""

__all__: list[str] = []
