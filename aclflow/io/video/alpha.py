"""Keeps the transparency of WebM video, in decoded frames and in copied packets."""

from __future__ import annotations

import av

# WebM stores alpha as a second picture beside each packet, which FFmpeg's own VP8 and VP9 decoders ignore.
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}


def has_alpha(stream: av.VideoStream) -> bool:
    """Returns whether the stream states that its packets have alpha beside them."""
    tags = {key.lower(): value for key, value in stream.metadata.items()}
    return stream.codec_context.name in _ALPHA_DECODERS and tags.get("alpha_mode") == "1"


def codec_for(stream: av.VideoStream) -> av.VideoCodecContext:
    """Returns the stream's own decoder, or libvpx's where the stream states that it has alpha."""
    own = stream.codec_context
    if not has_alpha(stream):
        return own
    codec = av.CodecContext.create(_ALPHA_DECODERS[own.name], "r")
    assert isinstance(codec, av.VideoCodecContext)
    codec.width, codec.height = own.width, own.height
    codec.colorspace, codec.color_range = own.colorspace, own.color_range
    codec.color_primaries, codec.color_trc = own.color_primaries, own.color_trc
    return codec
