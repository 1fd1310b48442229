"""What the families of nodes are made of: checks of arguments, and pieces of their definitions."""
