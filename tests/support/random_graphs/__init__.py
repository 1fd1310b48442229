"""Random graphs, each checked against its own unfused run on NumPy. `tests/support/many_graphs.py` runs any number."""
