"""Spares PoCL 3 its header of every built-in function, which takes three quarters of a kernel's compile time.

Defining the header's guard leaves it out, and the functions that a kernel names are declared here instead.
"""

from __future__ import annotations

import re

OPTION = "-D_OPENCL_H_"
_FLOATS = ("float", "float2", "float4", "float8", "float16")
_INTEGERS = ("char", "uchar", "short", "ushort", "int", "uint", "long", "ulong")
_PLACES = [
    (kind, f"volatile {space} {kind}*") for kind in ("int", "uint") for space in ("__global", "__local")
]
_PURE = "__attribute__((overloadable, const))"


def _alike(names: str, count: int, types: tuple[str, ...]) -> dict[str, list[str]]:
    return {name: [f"{t} {_PURE} {name}({', '.join([t] * count)});" for t in types] for name in names.split()}


def _atomic(names: str, count: int) -> dict[str, list[str]]:
    return {
        name: [
            f"{t} __attribute__((overloadable)) {name}({place}{f', {t}' * count});" for t, place in _PLACES
        ]
        for name in names.split()
    }


_DECLARATIONS = {
    **_alike("acos acosh asin asinh atan atanh ceil cos cosh erf exp exp2 fabs floor log log2", 1, _FLOATS),
    **_alike("rint round rsqrt sign sin sinh sqrt tan tanh trunc", 1, _FLOATS),
    **_alike("atan2 fmax fmin fmod pow", 2, _FLOATS),
    **_alike("native_exp", 1, _FLOATS),
    **_alike("native_divide", 2, _FLOATS),
    **_alike("fma mad mix", 3, _FLOATS),
    **_alike("clz popcount", 1, _INTEGERS),
    **_alike("max min", 2, _FLOATS + _INTEGERS),
    **_alike("clamp", 3, _FLOATS + _INTEGERS),
    **_atomic("atomic_add atomic_and atomic_max atomic_min atomic_or atomic_xchg", 1),
    **_atomic("atomic_cmpxchg", 2),
    **{name: [f"int {_PURE} {name}(float);"] for name in ("isinf", "isnan")},
    **{
        f"get_{name}": [f"size_t {_PURE} get_{name}(uint);"]
        for name in ("global_id", "local_id", "group_id", "num_groups")
    },
    "abs": [f"u{t.removeprefix('u')} {_PURE} abs({t});" for t in _INTEGERS],
    "vload_half": ["float __attribute__((overloadable)) vload_half(size_t, const __global half*);"],
    "vstore_half": ["void __attribute__((overloadable)) vstore_half(float, size_t, __global half*);"],
    "barrier": ["void __attribute__((overloadable, convergent)) barrier(cl_mem_fence_flags);"],
}


def declared(source: str) -> str:
    """`source`, to be built with `OPTION`. If it needs anything more, that build fails."""
    called = set(re.findall(r"(\w+)\(", source))
    return (
        " ".join(line for name, lines in _DECLARATIONS.items() if name in called for line in lines)
        + "\n"
        + source
    )
