"""Checks of aclflow on other processors and drivers. `python -m tests.platforms --help` lists them."""
