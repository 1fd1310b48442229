"""Hand-written device source, in the dialect that docs/kernels.md describes."""
