"""The operators of networks. Each has a NumPy definition beside its kernels, and no notion of a stream."""
