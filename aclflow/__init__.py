"""An asynchronous streaming runtime for vision pipelines, on OpenCL, OpenGL ES and the CPU."""

import lazy_loader

# The stub beside this file lists the public names. Each is imported when it is first used.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
