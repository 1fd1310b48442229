"""Edge detection."""

__all__: list[str] = []
