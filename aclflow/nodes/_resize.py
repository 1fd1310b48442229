"""Changes of size."""

__all__: list[str] = []
