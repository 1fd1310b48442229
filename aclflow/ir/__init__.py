"""The intermediate representation of device work: pixel expressions, symbolic tensors and networks."""
