from case import Case, gray, rgb

from aclflow import nodes as n

CASES = [
    Case("previous", gray, n.previous, None),
    Case("foreground", rgb, n.foreground, None),
]
