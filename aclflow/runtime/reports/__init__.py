"""What a run says of itself: its plan as text or a drawing, its bottleneck and its trace."""
