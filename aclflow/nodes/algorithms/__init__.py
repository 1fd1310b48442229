"""Algorithms that several families of nodes use. They work on tensors and arrays, and make no nodes."""
