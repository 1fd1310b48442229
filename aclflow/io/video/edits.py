"""Finds the frames that an MP4's edit list hides, as after a phone or `ffmpeg -ss -c copy` has trimmed it."""

from __future__ import annotations

import av


def last_hidden_reference(stream: av.VideoStream) -> int:
    """Returns the number of the last hidden packet, past the trimmed start, that a shown frame may refer to.

    Packets are numbered from 0 in the order of decoding. The result is -1 if there is no such packet.
    """
    if not stream.container.format.name.startswith("mov"):
        return -1
    found = latest = -1
    start = stream.start_time or 0
    for number, entry in enumerate(each for each in stream.index_entries if each.size):
        if not entry.is_discard:
            found = latest
        elif entry.timestamp >= start:
            latest = number
    return found
