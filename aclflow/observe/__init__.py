"""What a run shows of itself: statistics, plans, traces and the live page."""
