"""Compiles nodes into device source code: partitioning, fusion, memory planning and rendering."""
