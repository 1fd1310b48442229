"""Corners, optical flow and histograms of oriented gradients."""
