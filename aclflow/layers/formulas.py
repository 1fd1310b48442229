"""What element-wise layers compute."""

from __future__ import annotations

import numpy as np

from .pointwise import Formula

add = Formula("add", "{0} + {1}", np.add)
subtract = Formula("subtract", "{0} - {1}", np.subtract)
multiply = Formula("multiply", "{0} * {1}", np.multiply)
maximum = Formula("maximum", "max({0}, {1})", np.maximum)
minimum = Formula("minimum", "min({0}, {1})", np.minimum)
relu = Formula(
    "relu",
    lambda result, _: "max({0}, 0.0f)" if result.kind == "f" else "max({0}, 0)",
    lambda x: np.maximum(x, 0),
)
sigmoid = Formula("sigmoid", "sigmoid({0})", lambda x: 1 / (1 + np.exp(-x)))
cast = Formula(
    "cast",
    lambda result, _: "half_value(half_bits(float({0})))" if result == np.float16 else "{0}",
    lambda x: x,
)
