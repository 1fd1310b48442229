"""`aclflow.nodes.nn` has the layers of neural networks, on NCHW tensors.

Each runs on cpu, cl and gles, and takes `device=`. Weights and other operands are arrays, which are uploaded once,
streams or a `Param`. In arithmetic, a number or an array takes the type of the tensor that it meets. Single numbers
from Python keep their 64 bits until they meet one. Reshapes cost nothing, and nor do cuts and joins along the first
axis that is longer than 1. To look at a tensor, make it an output of the graph, or pass it to `n.map(print, s)` and
make that one.

Accuracy: float32 results are within 1e-4 of ONNX Runtime's, as a fraction of the largest output. Moves, comparisons
and integer arithmetic are exact. float16 is a storage type, computed as float32. A maximum or minimum beside a NaN is
NaN. A network whose int64 values may not fit in 32 bits [moves to cpu](limits.md#numbers-and-pictures), which
`strict=True` refuses.
"""

import lazy_loader

# The stub beside this file lists the public names. Each is imported when it is first used.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
