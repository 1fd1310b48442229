"""Codecs and files. PyAV is imported only when one is opened, which keeps `import aclflow` quick."""
