"""Runs that share their sources among worker processes or the nodes of a Ray cluster."""
