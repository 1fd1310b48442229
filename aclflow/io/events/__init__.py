"""Writing results and events."""
