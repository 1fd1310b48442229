"""Nodes that turn boxes and tracks into answers: filters, lines and zones."""
