"""Following boxes from frame to frame."""

__all__: list[str] = []
