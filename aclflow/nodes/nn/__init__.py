"""`aclflow.nodes.nn` contains the layers of neural networks, which work on NCHW tensors.

Every layer runs on `cpu`, `cl` and `gles`, and accepts `device=`. A weight or any other operand may be a stream, a
`Param`, or an array, which is uploaded once. In arithmetic, a number or an array is converted to the type of the tensor
that it is combined with. A single number from Python keeps its 64 bits until then.

Reshaping costs nothing. Slicing and concatenating are also free along the first axis that is longer than 1. To inspect
a tensor, make it a result of the graph, or make `n.map(print, s)` a result. "ACL" below is the
[Arm Compute Library](from-acl.md).

Accuracy: float32 results are within 1e-4 of ONNX Runtime's, as a fraction of the largest output. Data movement,
comparisons and integer arithmetic are exact. float16 is only a storage type, and is computed as float32. The maximum or
minimum of a NaN and any value is NaN. A network whose int64 values may not fit in 32 bits
[moves to `cpu`](limits.md#numbers-and-pictures), or raises an error with `strict=True`.
"""

import lazy_loader

# The stub beside this file lists the public names. Each is imported when it is first used.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
