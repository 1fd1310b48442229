"""Nodes that skip frames, call users' functions, and count or limit records."""
