"""The decoder of messages. What it makes of some bytes must not depend on how they arrive."""

import io
import zlib

import msgpack
import numpy as np

import aclflow
from aclflow.io.feeds.arrays import BadMessage
from aclflow.io.feeds.frames import Meta
from aclflow.io.feeds.parser import Parser
from tests.support.feeds import pack

LIMIT = 1 << 22
NUMBERS = [0, 1, -1, 2, 3, 4, 32, 33, 255, 65536, (1 << 24) - 1, (1 << 31) - 1, 1 << 32, (1 << 64) - 1]
TYPES = (
    "|u1 <f4 >f8 <f2 <i8 <u8 |b1 <c8 <f16 |O T |S1 <U1 >U2 |V1 V0 V999999999 <M8[s] <m8[2ns] M8 M8[0s] uint8"
)
WORDS = "nd type kind shape data complex meta version index time source formats token error a b V O (1+2j)"
FORMATS = ["gray", "rgb", "nv12", "i420 10-bit bt709", "p010", "yuyv full-range", "16-bit", "bayer_rggb", " "]
ATOMS = [
    *NUMBERS,
    *TYPES.split(),
    *WORDS.split(),
    *WORDS.encode().split(),
    *FORMATS,
    *[
        None,
        True,
        False,
        0.5,
        1e308,
        float("nan"),
        "",
        "\0",
        b"",
        b"\xff" * 4,
        b"\xff" * 8,
        bytes(300),
        [],
        {},
    ],
    *[msgpack.ExtType(5, b"x"), msgpack.Timestamp(1, 2), [[1, 2], [3, 4]], [["x", "<f4"], ["y", "<U1", [2]]]],
]


def seeds():
    arrays = [np.ones((2, 2), kind) for kind in ("u1", ">u2", "f4", "?", "c8", "U1", "S2", "i8")]
    arrays += [np.ones((6, 4), "u1"), np.ones((20, 8, 3), "u1"), np.zeros((0, 4)), np.ones(2, aclflow.SIZE)]
    arrays += [np.zeros(1, [("x", "U1", (2,)), ("in", [("y", "<i2")])])]
    others = [1, "text", 1j, np.float32(1), [[1, 2], [3, 400]], [[0.5]], {"k": [arrays[0]]}, bytes(40), None]
    meta = {"version": 1, "index": 3, "time": 0.5, "source": "door", "discontinuity": True}
    return [
        *(pack({"a": value, "b": 0}) for value in (*arrays, *others)),
        *(
            pack({"meta": meta | {"formats": {"a": name}}, "a": arrays[8], "b": arrays[9]})
            for name in FORMATS
        ),
        pack({"meta": {"version": 1, "token": "secret", "error": "none"}}),
    ]


def _containers(value):
    if isinstance(value, list | dict):
        yield value
        for item in value.values() if isinstance(value, dict) else value:
            yield from _containers(item)


def mutated(data, random):
    """One item of some list or map is replaced, added, repeated or removed."""
    try:
        messages = list(msgpack.Unpacker(io.BytesIO(data), max_buffer_size=len(data) + 1))
        holder = random.choice(list(_containers(messages)))
        keys = list(holder) if isinstance(holder, dict) else range(len(holder))
        atom, way = random.choice(ATOMS), random.randrange(6)
        if way == 0 or not keys:
            holder.append(atom) if isinstance(holder, list) else holder.update({random.choice(ATOMS): atom})
        elif way == 1:
            del holder[random.choice(keys)]
        elif way == 2 and isinstance(holder, list):
            holder += holder
        else:
            key = random.choice(keys)
            holder[key] = [holder[key]] if way == 3 else atom
        return b"".join(map(msgpack.packb, messages))
    except (ValueError, TypeError, RecursionError, msgpack.UnpackException):
        return data


def _comparable(value):
    """It reads every byte of an array, and makes objects of a small one."""
    if isinstance(value, np.ndarray):
        items = repr(value.tolist()) if value.ndim and value.size else None
        return value.shape, value.dtype, items
    if isinstance(value, dict):
        return [(key, _comparable(item)) for key, item in value.items()]
    return list(map(_comparable, value)) if isinstance(value, list) else repr(value)


def _parsed(data, step):
    file = io.BytesIO(data)
    try:
        message = Parser(lambda target, _: file.readinto(target[:step])).message(LIMIT)
        return _comparable([Meta.taken_from(message), message])
    except BadMessage:
        return None


def takes(data):
    whole = _parsed(data, len(data) + 1)
    assert whole == _parsed(data, 1 + len(data) // 16 + zlib.crc32(data) % 128)
    return whole is not None
