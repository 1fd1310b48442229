"""The operator benchmarks: each module lists its `CASES`."""
