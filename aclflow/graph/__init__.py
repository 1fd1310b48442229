"""The user's graph as plain data: streams, nodes, tensor descriptions, params and errors."""
