"""Finds the frames that an MP4's edit list hides, as after a phone or `ffmpeg -ss -c copy` has trimmed it."""

from __future__ import annotations

import av
import av.index

_MOST_REORDERED = 32  # frames by which decoding may run ahead of showing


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


def shown_frames(stream: av.VideoStream) -> int:
    """Returns how many of an MP4's frames are shown.

    PyAV releases the GIL for each entry of the index, so that a long one takes seconds beside busy threads. It is
    read whole only if its ends do not account for the stream's duration.
    """
    entries = stream.index_entries
    count = len(entries) - _hidden_at_ends(entries)
    if count <= (stream.duration or 0) * (stream.time_base or 0) * (stream.average_rate or 0) + 1:
        return count
    return sum(entry.size > 0 and not entry.is_discard for entry in entries)


def _hidden_at_ends(entries: av.index.IndexEntries) -> int:
    hidden = set()
    for places in (range(len(entries)), reversed(range(len(entries)))):
        shown = 0
        for place in places:
            if (entry := entries[place]).is_discard or not entry.size:
                hidden.add(place)
                shown = 0
            elif (shown := shown + 1) > _MOST_REORDERED:
                break
    return len(hidden)
