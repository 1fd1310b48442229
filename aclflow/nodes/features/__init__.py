"""Nodes for corners, optical flow and histograms of oriented gradients (HOG)."""
