"""The version of the installed release."""

from importlib import metadata

__version__ = metadata.version("aclflow")
