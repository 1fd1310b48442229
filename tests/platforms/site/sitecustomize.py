"""Lets the emulated Python, which runs aclflow from the repository, import `kernels/` as `aclflow.kernels`.

An editable install does the same with a finder of its own.
"""

import os
import sys
from importlib.util import spec_from_file_location

_KERNELS = os.path.normpath(f"{__file__}/../../../../kernels/__init__.py")


class _Finder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        return spec_from_file_location(name, _KERNELS) if name == "aclflow.kernels" else None


sys.meta_path.append(_Finder)
