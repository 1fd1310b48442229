from case import Case, gray, rgb

from aclflow import nodes as n

CASES = [
    Case("previous", gray, n.previous, None),
    Case("foreground", rgb, n.foreground, None),
    Case(
        "foreground, ignoring and without shadows",
        rgb,
        lambda s: n.foreground(s, ignore=[(0, 0), (1, 0), (1, 0.3)], frame=s, shadows=False),
        None,
    ),
]
