"""Estimating and cancelling a camera's shake."""

__all__: list[str] = []
