"""The layers of neural networks, on NCHW tensors."""

# ruff: noqa: F403 (each family lists its own layers)

from ._elementwise import *
from ._weighted import *
