"""Nodes that prepare a model's input, run the model, and turn its outputs into boxes, labels and tracks."""
