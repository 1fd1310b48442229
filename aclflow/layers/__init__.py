"""The operators of networks. Each has a NumPy implementation and kernels, and works on tensors, not on streams."""
