"""The functions that build a graph. Each takes streams and gives streams; nothing runs until the graph does."""

import lazy_loader

# The stub beside this file lists the public names. Each is imported when it is first used.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
