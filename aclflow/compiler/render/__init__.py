"""Turns fused kernels into OpenCL C, GLSL ES and NumPy."""
