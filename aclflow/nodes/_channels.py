"""Taking images apart into channels, and putting them together."""

__all__: list[str] = []
