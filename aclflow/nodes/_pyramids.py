"""Image pyramids."""

__all__: list[str] = []
