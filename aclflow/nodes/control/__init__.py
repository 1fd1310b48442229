"""Nodes that skip frames or call the functions of users."""
