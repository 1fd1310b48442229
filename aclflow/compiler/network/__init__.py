"""The compiler passes that turn a network's layers into kernel launches."""
