"""Models, and the nodes that turn their outputs into boxes, labels and tracks."""
