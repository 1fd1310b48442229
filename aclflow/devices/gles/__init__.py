"""The OpenGL ES backend."""
