"""Nodes that receive, send, record and replay msgpack feeds."""
