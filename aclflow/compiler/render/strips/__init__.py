"""The schedule for OpenCL on a CPU: strips of rows, in explicit vectors."""
