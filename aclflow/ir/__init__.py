"""What a device computes, as symbols: pixel expressions, tensors and networks."""
