"""The tasks that frames pass through, and the plans and memory that they hold."""
