"""Chooses a video encoder and its options, and checks them before any file is touched."""

from __future__ import annotations

import difflib
import re
from collections.abc import Mapping
from fractions import Fraction

import av
from av.codec.context import OptionFlags

from ...graph.errors import SinkError
from ..files import source_failure
from ..pyav import x265_accepts
from .containers import TICK, can_hold

# An encoder that looks ahead holds frames back, and a crash would lose them.
_DEFAULT_OPTIONS = {
    "libx264": {"preset": "veryfast", "crf": "20", "tune": "zerolatency"},
    "libx264rgb": {"tune": "zerolatency"},
    "libx265": {"tune": "zerolatency", "forced-idr": "1", "x265-params": "log-level=error"},
    "libvpx-vp9": {"deadline": "realtime", "cpu-used": "6", "crf": "30", "b": "0", "lag-in-frames": "0"},
    "libvpx": {"lag-in-frames": "0"},
    # Without `explode`, FFmpeg ignores whatever in `svtav1-params` the encoder does not know.
    "libsvtav1": {"svtav1-params": "pred-struct=1", "err_detect": "explode"},
}
_MAX_THREADS = 16  # as FFmpeg would choose
_TRIAL_SIZES = (320, 240), (1920, 1080)
_SETTING = re.compile(r"([^:=]+)=?((?:\\.|'[^']*'|[^:])*)")
_ONLY_THE_ENCODER = "remove it: options go to the encoder alone, and none to the container or to filters"


class Encoding:
    """The encoder of a container's video, with the user's options laid over aclflow's own.

    Making it raises a `SinkError` if the encoder does not exist or does not suit the container, if it would
    ignore an option, or if it refuses a value at any size of picture.

    `protocol` is "hls" or "rtsp" if the container only carries such a stream. `sound_from` is the position among
    the streams of a `sync` of the one whose sound is kept, or None for no sound.
    """

    def __init__(
        self,
        container: str,
        codec: str,
        options: Mapping[str, str],
        *,
        protocol: str | None = None,
        sound_from: int | None = 0,
    ) -> None:
        self.container, self._given = container, dict(options)
        self.protocol, self.sound_from = protocol, sound_from
        try:
            self.codec = av.Codec(codec, "w")
        except ValueError:
            raise _no_encoder(codec) from None
        if self.codec.type != "video":
            raise _no_encoder(codec)
        self._defaults = dict(_DEFAULT_OPTIONS.get(self.codec.name, {}))
        if container == "avi":  # it has no way to time frames that are stored out of order
            self._defaults["bf"] = "0"
        chosen = {*options, *dict(self._settings("x264"))}
        if self.codec.name == "libx264" and chosen & {"b", "bitrate", "qp", "crf"}:
            del self._defaults["crf"]  # it would override any other way of choosing the quality
        if not can_hold(container, lambda trial: trial.add_stream(self.codec.name)):
            raise SinkError(f"{container} cannot hold {self.codec.canonical_name}; use .mkv")
        if options:
            self._check_names()
            self._check_settings()
            if all(self._fails_for_options(*size) for size in _TRIAL_SIZES):
                raise SinkError(self._refusal(*_TRIAL_SIZES[0]))

    def _check_names(self) -> None:
        supported = av.CodecContext.create(self.codec).supported_options
        names = [each.name for each in (*supported.generic, *supported.private) if _encodes_video(each.flags)]
        for name in self._given:
            if name not in names:
                similar = difflib.get_close_matches(str(name).strip("-").partition(":")[0], names, 1, 0.8)
                cure = f"did you mean {similar[0]!r}?" if similar else _ONLY_THE_ENCODER
                raise SinkError(f"the encoder {self.codec.name} has no option {name!r}; {cure}")

    def _settings(self, library: str) -> list[tuple[str, str]]:
        """Returns the names and values in a list such as `x264-params="keyint=30:ref=2"`."""
        text = self._given.get(f"{library}-params", "")
        return [(_unquoted(name), _unquoted(value)) for name, value in _SETTING.findall(text)]

    def _check_settings(self) -> None:
        """Refuses a setting that x264 or x265 cannot parse, which FFmpeg would only log."""
        for library, accepts in (("x264", self._x264_accepts), ("x265", x265_accepts)):
            for name, value in self._settings(library):
                if not (value and accepts(name, value)):
                    raise SinkError(
                        f"{library} cannot use {name!r} in {library}-params; "
                        "check its name and its value, and write name=value:name=value"
                    )

    def _x264_accepts(self, name: str, value: str) -> bool:
        """Returns whether x264 can parse a setting. It is tried in `x264opts`, where a wrong one fails."""
        # That option has no way to escape a colon. x264 takes a comma or a slash in a pair of numbers too.
        spellings = {f"{name}={value.replace(':', separator)}" for separator in ",/"}
        return any(
            self._opens({"x264opts": each}, *_TRIAL_SIZES[0])
            or not self._opens({"x264-params": each}, *_TRIAL_SIZES[0])
            for each in spellings
        )

    def pixel_format(self, wanted: str) -> str:
        """Returns `wanted` if the encoder takes it, and otherwise the encoder's own choice."""
        formats = [each.name for each in self.codec.video_formats or ()]
        return wanted if not formats or wanted in formats else formats[0]

    def open(self, context: av.VideoCodecContext, threads: int) -> None:
        """Opens an encoder whose pictures have been described, or raises a `SinkError` that says why not.

        It uses at most `threads` threads, unless the user's options say otherwise.
        """
        size, pixels = (context.width, context.height), context.pix_fmt or "yuv420p"
        options = self._defaults | self._given
        # Some encoders refuse more threads than the picture has rows of blocks.
        context.thread_count = max(1, min(threads, _MAX_THREADS, context.height // 16))
        if self.codec.name == "libx265":  # It has a pool of its own, with a thread for each core.
            options["x265-params"] = f"pools={threads if threads > 1 else 'none'}:{options['x265-params']}"
        context.options = options
        try:
            return context.open()
        except av.FFmpegError as error:
            reason = (
                f"the encoder {self.codec.name} cannot start on {size[0]}x{size[1]} {pixels}: "
                f"{error.strerror}; try another codec="
            )
        if self._given and self._fails_for_options(*size, pixels):
            reason = self._refusal(*size, pixels)
        raise source_failure(reason)

    def _opens(self, options: Mapping[str, str], width: int, height: int, pixels: str = "yuv420p") -> bool:
        context = av.CodecContext.create(self.codec)
        assert isinstance(context, av.VideoCodecContext)
        context.width, context.height, context.pix_fmt = width, height, self.pixel_format(pixels)
        context.framerate = Fraction(25)
        context.time_base = Fraction(1, 25) if self.counts_frames else TICK
        context.options = self._defaults | dict(options)
        try:
            context.open()
        except av.FFmpegError:
            return False
        return True

    def _fails_for_options(self, width: int, height: int, pixels: str = "yuv420p") -> bool:
        return not self._opens(self._given, width, height, pixels) and self._opens({}, width, height, pixels)

    def _refusal(self, width: int, height: int, pixels: str = "yuv420p") -> str:
        """Returns a message that names the options that fail alone, or all if they fail only together."""
        wrong = {k: v for k, v in self._given.items() if not self._opens({k: v}, width, height, pixels)}
        named = ", ".join(f"{name}={value!r}" for name, value in (wrong or self._given).items())
        return (
            f"the encoder {self.codec.name} refuses {named}; "
            f"`ffmpeg -h encoder={self.codec.name}` lists what it takes"
        )

    @property
    def counts_frames(self) -> bool:
        """Whether time is counted in frames, and not in fine ticks."""
        return self.container == "avi" or self.codec.name == "mpeg4"


def _no_encoder(codec: str) -> SinkError:
    return SinkError(f"FFmpeg has no video encoder {codec!r}; try 'libx264', 'libx265' or 'mpeg4'")


def _encodes_video(flags: OptionFlags) -> bool:
    """Returns whether an option may be a video encoder's. Some, such as `profile`, have no flags to say so."""
    only_decodes = flags & OptionFlags.DECODING_PARAM and not flags & OptionFlags.ENCODING_PARAM
    only_audio = flags & OptionFlags.AUDIO_PARAM and not flags & OptionFlags.VIDEO_PARAM
    return not (only_decodes or only_audio)


def _unquoted(text: str) -> str:
    return re.sub(r"\\(.)|'", r"\1", text.strip())
