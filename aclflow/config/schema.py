"""The keys of a site file. A field's description completes the sentence "use ...", in the error for a bad value."""

from __future__ import annotations

import re
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import BaseModel, BeforeValidator, ByteSize, ConfigDict, Field, TypeAdapter


def _bytes_of(size: object) -> object:
    if not isinstance(size, str):
        return size
    size = " ".join(size.split())  # It may have a no-break space.
    # ByteSize would read "1,5 GB" as one byte.
    if not re.fullmatch(r"[0-9]+(\.[0-9]+)? ?([KMGTP]i?)?B", size, re.IGNORECASE):
        raise ValueError
    return int(TypeAdapter(ByteSize).validate_python(size))


Text: TypeAlias = Annotated[str, Field(min_length=1)]
Switch: TypeAlias = Annotated[bool, Field(description="true or false")]
Seconds: TypeAlias = Annotated[float | None, Field(ge=0, description="a number of seconds, 0 or more")]
Duration: TypeAlias = Annotated[float | None, Field(gt=0, description="a number of seconds above 0")]
Size: TypeAlias = Annotated[
    int | None, Field(gt=0, description='a size such as "500 GB"'), BeforeValidator(_bytes_of)
]
Days: TypeAlias = Annotated[float | None, Field(gt=0, description="a number of days above 0")]
Trigger: TypeAlias = Annotated[
    Text | None, Field(description='the name of one of the pipeline\'s results, such as "boxes"')
]
Names: TypeAlias = Annotated[
    list[Text] | None, Field(min_length=1, description='a list of results, such as ["events", "boxes"]')
]

FfmpegOptions: TypeAlias = Annotated[
    dict[str, str | int | float] | None, Field(repr=False, description="a table of FFmpeg's options")
]

_Point: TypeAlias = Annotated[list[Annotated[float, Field(ge=0, le=1)]], Field(min_length=2, max_length=2)]
_FRACTIONS = "with x and y as fractions of the picture, from 0 to 1"


class Table(BaseModel):
    """A table of the file. A key that is None was left out, and then the node that it goes to has the default."""

    model_config = ConfigDict(
        extra="forbid", strict=True, frozen=True, allow_inf_nan=False, hide_input_in_errors=True
    )

    def given(self, *keys: str) -> dict[str, Any]:
        """Returns those of these keys that the file has, with their values."""
        return {key: value for key in keys if (value := getattr(self, key)) is not None}


class Secret(Table):
    """The place where a password is kept."""

    env: Text | None = Field(None, description="the name of an environment variable")
    file: Text | None = Field(None, description="the path of a file that holds the password")
    credential: Text | None = Field(None, description="the name of one of systemd's credentials")


SECRETS = '{ env = "NAME" }, { file = "path" } or { credential = "name" }'
Password: TypeAlias = Annotated[Secret | None, Field(description=SECRETS)]


class CameraValues(Table):
    """The keys that a camera's table has for itself, and that the top of the file has for every camera."""

    password: Password = None
    params: dict[str, Any] = Field({}, description="a table of the pipeline's arguments")
    lines: dict[str, Annotated[list[_Point], Field(min_length=2, max_length=2)]] | None = Field(
        None, description=f"a name and two points, as in door = [[0.5, 0], [0.5, 1]], {_FRACTIONS}"
    )
    zones: dict[str, Annotated[list[_Point], Field(min_length=3)]] | None = Field(
        None,
        description=f"a name and three or more points, as in yard = [[0, 0], [1, 0], [0, 1]], {_FRACTIONS}",
    )


class Camera(CameraValues):
    url: Text = Field(repr=False, description='an address such as "rtsp://camera/stream", or a path')
    substream: Text | None = Field(None, repr=False, description="the address of a smaller stream")
    transport: Literal["tcp", "udp"] | None = Field(None, description='"tcp" or "udp"')
    timeout: Duration = None
    fps: float | None = Field(None, gt=0, description="a number of frames a second, above 0")
    keyframes: Switch = False
    start: Seconds = None
    end: Duration = None
    pace: Switch = False
    reconnect: bool | None = Field(None, description="true or false")
    options: FfmpegOptions = None


class RunOptions(Table):
    device: Text = Field("auto", description='"auto", "cpu", "cl", "gles", or one of several such as "cl:1"')
    hardware: Switch = False
    processes: int | None = Field(None, ge=1, le=256, description="a whole number from 1 to 256")
    cluster: Text | None = Field(None, description='"HOST:PORT", or "auto"')
    preview: int | Text | None = Field(None, description='a port such as 8000, or "HOST:PORT"')
    preview_token: Password = None


class Results(Table):
    path: Text = Field(description='a path such as "results.jsonl"')
    streams: Names = None
    rotate_seconds: Duration = None
    rotate_bytes: Size = None
    if_exists: Literal["append", "keep", "replace", "error"] = Field(
        "append", description='"append", "keep", "replace" or "error"'
    )


class Video(Table):
    path: Text | None = Field(None, description='a path such as "{source}.mp4" or "live/{source}.m3u8"')
    url: Text | None = Field(None, repr=False, description='an address such as "rtsp://server/{source}"')
    password: Password = None
    mosaic: Switch = False
    codec: Text | None = Field(None, description='the name of an encoder, such as "libx264"')
    options: FfmpegOptions = None
    audio: Switch = True


class Segments(Table):
    path: Text = Field(description='a path such as "recordings/{source}/{time}.mp4"')
    seconds: Duration = None
    keep_days: Days = None
    keep_bytes: Size = None
    audio: Switch = True


class Clips(Table):
    path: Text = Field(description='a path such as "clips/{source}/{time}.mp4"')
    trigger: Trigger = None
    before: Seconds = None
    after: Seconds = None
    audio: Switch = True


class Events(Table):
    trigger: Trigger = None
    quiet: Seconds = None
    snapshots: Text | None = Field(None, description='a path such as "snapshots/{source}/{time}.jpg"')


class Publish(Table):
    url: Text = Field(repr=False, description='an address such as "mqtt://broker/site"')
    password: Password = None
    qos: int | None = Field(None, ge=0, le=2, description="0, 1 or 2")
    retain: Switch = False
    ca_file: Text | None = Field(None, description="the path of a file of certificates")
    streams: Names = None


class Config(CameraValues):
    """The whole of a site file."""

    pipeline: Text = Field(description='the name of a built-in one, such as "count", or "file.py:function"')
    cameras: dict[str, Camera] = Field(
        description="a table for each camera, such as [cameras.gate], with its url"
    )
    run: RunOptions = RunOptions.model_construct()
    results: Results | None = None
    video: Video | None = None
    segments: Segments | None = None
    clips: Clips | None = None
    events: Events | None = None
    publish: Publish | None = None


OUTPUTS = "results", "video", "segments", "clips", "events", "publish"
