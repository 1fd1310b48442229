"""The tasks that frames pass through."""
