"""Image files of every format, through `images`, `decode` and `video`."""

import io
import os
import struct
import subprocess
import sys
import threading
import tracemalloc
import zlib
from itertools import islice
from pathlib import Path

import cv2
import imagecodecs
import numpy as np
import pillow_heif
import pytest
import skimage.data
import tifffile
from PIL import Image, ImageFile, ImageOps, ImageSequence

from aclflow import Graph, NodeError, SourceError
from aclflow import nodes as n
from aclflow.io.images.formats import FORMATS, SUFFIXES, read_image
from aclflow.io.images.listing import is_image_source
from aclflow.io.images.picture import Unreadable
from aclflow.io.images.stills import is_image_file
from tests.support import finish, noise, same, stream
from tests.support.cameras import http_server, respond
from tests.support.footage import numbered

pytestmark = pytest.mark.filterwarnings("error::PIL.Image.DecompressionBombWarning")

ROWS, COLUMNS = np.mgrid[:48, :64]
RAMP = np.dstack([4 * COLUMNS, 5 * ROWS, 250 - 2 * ROWS - 2 * COLUMNS]).astype(np.uint8)
GRAY, RGB, RGBA = noise((48, 64)), noise((48, 64, 3)), noise((48, 64, 4))
DEEP = noise((48, 64, 4), "u2")
STACK = [np.full((48, 64, 3), (40 * k, 200 - 30 * k, 9), np.uint8) for k in range(4)]


def saved(picture, format, **options):
    image = Image.fromarray(picture) if isinstance(picture, np.ndarray) else picture
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def animated(format, pictures=STACK, **options):
    rest = [Image.fromarray(each) for each in pictures[1:]]
    return saved(pictures[0], format, save_all=True, append_images=rest, **options)


def tiff(samples, **options):
    tifffile.imwrite(file := io.BytesIO(), samples, **options)
    return file.getvalue()


def heic(*pictures, mode="RGB", **options):
    file = pillow_heif.HeifFile()
    for picture in pictures:
        file.add_frombytes(mode, picture.shape[1::-1], picture.tobytes())
    file.save(written := io.BytesIO(), quality=-1, chroma=444, **options)
    return written.getvalue()


def by_opencv(suffix, picture):
    order = [2, 1, 0, 3][: picture.shape[2]] if picture.ndim == 3 else slice(None)
    return cv2.imencode(suffix, picture[..., order])[1].tobytes()


def png_chunk(kind, body):
    return len(body).to_bytes(4) + kind + body + zlib.crc32(kind + body).to_bytes(4)


def frames_of(source):
    return finish(Graph(picture=source))[0]


def pictures_of(source):
    return [frame["picture"] for frame in frames_of(source)]


@pytest.fixture
def as_file(tmp_path):
    """Writes bytes under a suffix that says nothing of their format."""

    def write(data):
        (path := tmp_path / "Föto 1.IMG").write_bytes(data)
        return path

    return write


@pytest.fixture
def read(as_file):
    """The one picture in some bytes, on which `images` and `decode` must agree."""

    def read(data):
        [picture] = pictures_of(n.images(as_file(data)))
        same(stream(n.decode, [data])[0], picture)
        return picture

    return read


SHIPPED = sorted(p for p in Path(skimage.data.__file__).parent.iterdir() if p.suffix in SUFFIXES)


def test_every_picture_that_ships_with_scikit_image(caplog):
    frames = frames_of(n.images(SHIPPED[0].parent))
    assert {frame.tag for frame in frames} == set(SHIPPED) and len(SHIPPED) > 25
    for path in SHIPPED:
        if path.suffix == ".gif":
            expected = [each.convert("RGB") for each in ImageSequence.Iterator(Image.open(path))]
        elif path.name == "multipage_rgb.tif":  # float64 planes, which OpenCV does not read
            expected = np.moveaxis(tifffile.imread(path), 1, -1)
        else:
            pages = cv2.imreadmulti(str(path), flags=cv2.IMREAD_UNCHANGED)[1]
            expected = [p[..., [2, 1, 0, 3][: p.shape[2]]] if p.ndim == 3 else p for p in pages]
        ours = [frame["picture"] for frame in frames if frame.tag == path]
        for picture, theirs in zip(ours, expected, strict=True):
            same(picture, theirs, 2 if path.suffix == ".jpg" else 0)
    assert not caplog.records


def test_the_awkward_files(data):
    def read(name):
        return pictures_of(n.images(data / "awkward" / name))

    ramp = np.asarray(Image.open(data / "awkward" / "profile.png"))
    for picture in pictures_of(n.images([data / "awkward" / "profile.png"] * 50)) + read("tiled.tif"):
        same(picture, ramp)
    for name in ("jpeg_compressed.tif", "turned.webp"):
        assert np.abs(read(name)[0] - ramp.astype(int)).mean() < 4
    assert [picture.shape for picture in read("grid.heic")] == [(192, 256, 3)]
    for name, span in (("float.tif", (20, 32.7)), ("depth.pfm", (2, 129))):
        [picture] = read(name)
        assert (picture.dtype, (picture.min(), picture.max())) == (np.float32, pytest.approx(span))
    for name in ("stack.tif", "animated.webp"):
        assert len(read(name)) == len(frames_of(n.video(data / "awkward" / name))) == 8
    alpha = read("alpha.avif")[0][40, :, 3]
    assert alpha[0] < 10 < alpha[64] < 240 < alpha[-1]


@pytest.mark.parametrize("dtype", ["i1", "u2", "i2", "u4", "i4", "i8", "f2", "f4", "f8"])
@pytest.mark.parametrize("options", [{}, {"byteorder": ">", "compression": "lzw", "tile": (16, 32)}])
def test_tiff_keeps_values_and_type(read, dtype, options):
    for shape, photometric in (((48, 64), "minisblack"), ((48, 64, 3), "rgb")):
        samples = noise(shape, dtype)
        picture = read(tiff(samples, photometric=photometric, **options))
        assert picture.dtype == dtype and np.array_equal(picture, samples)


PALETTE = noise((3, 256), seed=1)
TWELVE = DEEP >> 4
TWELVE_FILLED = np.rint(TWELVE * (65535 / 4095)).astype("u2")
TEN = DEEP >> 6
TEN_FILLED = np.rint(TEN * (65535 / 1023)).astype("u2")
FLOATS = noise((48, 64, 3), "f4")
HALF_CLEAR = np.dstack([RGB // 2 * 2, np.full_like(GRAY, 128)])
KNOWN = {
    "BigTIFF": (lambda: tiff(RGB, bigtiff=True, compression="zstd", predictor=True), RGB, 0),
    "planar TIFF": (lambda: tiff(np.moveaxis(RGB, 2, 0), photometric="rgb", planarconfig="separate"), RGB, 0),
    "JPEG tiles": (lambda: tiff(RAMP, compression="jpeg", tile=(16, 32)), RAMP, 8),
    "min-is-white": (lambda: tiff(DEEP[..., 0], photometric="miniswhite"), ~DEEP[..., 0], 0),
    "1-bit TIFF": (lambda: tiff(GRAY > 99, photometric="miniswhite"), np.uint8(255) * (GRAY <= 99), 0),
    "4-bit TIFF": (lambda: tiff(GRAY >> 4, bitspersample=4), (GRAY >> 4) * 17, 0),
    "12-bit gray TIFF": (lambda: tiff(TWELVE[..., 0].copy(), bitspersample=12), TWELVE[..., 0], 0),
    "palette TIFF": (lambda: tiff(GRAY, colormap=PALETTE * np.uint16(257)), PALETTE.T[GRAY], 0),
    "premultiplied": (
        lambda: tiff(
            np.dstack([RGB // 2, HALF_CLEAR[..., 3]]), photometric="rgb", extrasamples=["assocalpha"]
        ),
        HALF_CLEAR,
        1,
    ),
    "TIFF with padding": (
        lambda: tiff(RGBA, photometric="rgb", extrasamples=["unspecified"]),
        RGBA[..., :3],
        0,
    ),
    "five bands": (
        lambda: tiff(noise((9, 8, 5)), photometric="minisblack", planarconfig="contig"),
        noise((9, 8, 5)),
        0,
    ),
    "OpenCV's RGBA TIFF": (lambda: by_opencv(".tif", DEEP), DEEP, 0),
    "16-bit RGB PNG": (lambda: by_opencv(".png", DEEP[..., :3]), DEEP[..., :3], 0),
    "16-bit RGBA PNG": (lambda: by_opencv(".png", DEEP), DEEP, 0),
    "16-bit gray and alpha": (
        lambda: imagecodecs.png_encode(DEEP[..., :2].copy()),
        DEEP[..., [0, 0, 0, 1]],
        0,
    ),
    "16-bit PPM": (lambda: by_opencv(".ppm", DEEP[..., :3]), DEEP[..., :3], 0),
    "PGM up to 1023": (
        lambda: b"P5 # a\n64 48\n1023\n" + TEN[..., 0].astype(">u2").tobytes(),
        TEN_FILLED[..., 0],
        0,
    ),
    "PGM as text": (lambda: b"P2\n# a\n3 1 15\n0 1 # b\n15\n", np.uint8([[0, 17, 255]]), 0),
    "PBM as text": (lambda: b"P1 3 2 010\n1 1 0", np.uint8([[255, 0, 255], [0, 0, 255]]), 0),
    "PAM": (
        lambda: (
            b"P7\nWIDTH 64\nHEIGHT 48\nDEPTH 4\nMAXVAL 255\nTUPLTYPE RGB_ALPHA\nENDHDR\n" + RGBA.tobytes()
        ),
        RGBA,
        0,
    ),
    "colour PFM": (lambda: by_opencv(".pfm", FLOATS), FLOATS, 0),
    "big-endian PFM": (
        lambda: b"Pf\n64 48\n1.0\n" + FLOATS[::-1, :, 0].astype(">f4").tobytes(),
        FLOATS[..., 0],
        0,
    ),
    "16-bit JPEG 2000": (lambda: imagecodecs.jpeg2k_encode(DEEP[..., :3].copy()), DEEP[..., :3], 0),
    "signed JPEG 2000": (lambda: imagecodecs.jpeg2k_encode(noise((48, 64), "i2")), noise((48, 64), "i2"), 0),
    "12-bit JPEG": (
        lambda: imagecodecs.jpeg8_encode(TWELVE[..., 0].copy(), bitspersample=12, lossless=True),
        TWELVE_FILLED[..., 0],
        0,
    ),
    "10-bit AVIF": (lambda: imagecodecs.avif_encode(TEN, 100, bitspersample=10, speed=10), TEN_FILLED, 70),
    "12-bit AVIF": (
        lambda: imagecodecs.avif_encode(TWELVE, 100, bitspersample=12, speed=10),
        TWELVE_FILLED,
        20,
    ),
    "10-bit HEIC": (lambda: heic(DEEP, mode="RGBA;16", matrix_coefficients=0), TEN_FILLED, 0),
    "tiled HEIC": (lambda: heic(np.tile(RAMP, (3, 3, 1)), tile_size=64), np.tile(RAMP, (3, 3, 1)), 2),
    "icon": (lambda: saved(RGBA[:, :48], "ICO", sizes=[(16, 16), (48, 48)]), RGBA[:, :48], 0),
    "gray GIF": (lambda: saved(GRAY, "GIF", optimize=False), np.dstack([GRAY] * 3), 0),
}


@pytest.mark.parametrize(("make", "expected", "tolerance"), KNOWN.values(), ids=KNOWN)
def test_a_file_gives_the_samples_that_were_written(read, make, expected, tolerance):
    same(read(make()), expected, tolerance)


@pytest.mark.parametrize(
    ("mode", "format", "options", "shown", "tolerance"),
    [
        ("1", "PNG", {}, "L", 0),
        ("P", "PNG", {"bits": 2}, "RGB", 0),
        ("P", "PNG", {"transparency": 0}, "RGBA", 0),
        ("L", "PNG", {"transparency": 99}, "RGBA", 0),
        ("RGB", "PNG", {"transparency": tuple(RGBA[0, 0, :3].tolist())}, "RGBA", 0),
        ("LA", "PNG", {}, "RGBA", 0),
        ("L", "JPEG", {}, "L", 0),
        ("RGB", "JPEG", {"progressive": True}, "RGB", 0),
        ("CMYK", "JPEG", {}, "RGB", 0),
        ("1", "TIFF", {"compression": "group4"}, "L", 0),
        ("LA", "TIFF", {}, "RGBA", 0),
        ("CMYK", "TIFF", {}, "RGB", 1),
        ("YCbCr", "TIFF", {"compression": "tiff_lzw"}, "RGB", 0),
        ("P", "GIF", {"transparency": 0}, "RGBA", 0),
        ("RGBA", "WEBP", {"lossless": True}, "RGBA", 0),
        ("RGBA", "AVIF", {}, "RGBA", 0),
        ("LA", "JPEG2000", {}, "RGBA", 0),
        ("1", "PPM", {}, "L", 0),
        ("1", "XBM", {}, "L", 0),
        *[("RGB", format, {}, "RGB", 0) for format in ("BMP", "DIB", "PCX", "WEBP", "DDS", "SGI")],
        *[("RGBA", format, {}, "RGBA", 0) for format in ("TGA", "QOI")],
    ],
)
def test_kinds_of_image_agree_with_pillow(read, mode, format, options, shown, tolerance):
    data = saved(
        Image.fromarray(RGBA).convert("RGB" if mode == "P" else mode).convert(mode), format, **options
    )
    same(read(data), Image.open(io.BytesIO(data)).convert(shown), tolerance)


def test_lab_becomes_rgb(read):
    picture = read(saved(Image.fromarray(RAMP).convert("LAB"), "TIFF"))
    assert picture.dtype == np.uint8 and np.abs(picture - RAMP.astype(int)).mean() < 1.5


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "YCbCr TIFF", "WEBP", "AVIF", "HEIC"])
def test_orientation_is_applied_once(read, format):
    for orientation in range(1, 9):
        image = Image.fromarray(RAMP)
        image.getexif()[0x0112] = orientation
        expected, exif = np.asarray(ImageOps.exif_transpose(image)), image.getexif().tobytes()
        if format == "HEIC":
            data = heic(RAMP, exif=exif)
        elif format == "YCbCr TIFF":
            data = saved(
                image.convert("YCbCr"), "TIFF", tiffinfo={0x0112: orientation}, compression="tiff_lzw"
            )
        elif format == "TIFF":
            data = tiff(RAMP, extratags=[(0x0112, "H", 1, orientation)])
        else:
            data = saved(RAMP, format, exif=exif, quality=95)
        same(read(data), expected, 16)


def test_faulty_metadata_costs_nothing(read, caplog):
    png = saved(RGB, "PNG")
    for kind in (b"iCCP", b"eXIf", b"zTXt"):
        same(read(png[:33] + png_chunk(kind, b"nonsense") + png[33:]), RGB)
    same(read(saved(RAMP, "JPEG", exif=b"Exif\0\0nonsense")), RAMP, 16)
    assert not caplog.records


def imagej_stack():
    return tiff(np.stack(STACK), imagej=True, truncate=True)


DELAYS, TIMES = [50, 200, 70, 100], [0, 0.05, 0.25, 0.32]
SEVERAL = {
    "GIF": (lambda: animated("GIF", duration=DELAYS), TIMES),
    "GIF with no delays": (lambda: animated("GIF"), [0, 0.1, 0.2, 0.3]),
    "PNG": (lambda: animated("PNG", duration=DELAYS), TIMES),
    "PNG with a poster": (lambda: animated("PNG", [RGB, *STACK], duration=DELAYS, default_image=True), TIMES),
    "WebP": (lambda: animated("WEBP", duration=DELAYS, lossless=True), TIMES),
    "AVIF": (lambda: animated("AVIF", duration=DELAYS, quality=100), TIMES),
    "TIFF": (lambda: animated("TIFF"), None),
    "one page from ImageJ": (imagej_stack, None),
    "one page from tifffile": (lambda: tiff(np.stack(STACK), truncate=True, photometric="rgb"), None),
    "volume": (lambda: tiff(np.stack(STACK), volumetric=True, tile=(16, 16), photometric="rgb"), None),
    "HEIC": (lambda: heic(*STACK), None),
    "joined PPMs": (lambda: b"".join(saved(each, "PPM") for each in STACK), None),
    "joined PNGs": (lambda: b"".join(saved(each, "PNG") for each in STACK), None),
}


@pytest.mark.parametrize(("make", "times"), SEVERAL.values(), ids=SEVERAL)
def test_a_stack_or_an_animation_gives_every_picture_but_not_to_decode(as_file, make, times):
    path = as_file(make())
    for source, expected in (
        (n.images(path, fps=2), np.arange(4) / 2),
        (n.video(path), times or np.arange(4) / 30),
    ):
        frames, stats, _ = finish(Graph(picture=source))
        same(np.stack([frame["picture"] for frame in frames]), STACK, 2)
        assert [frame.time for frame in frames] == pytest.approx(expected)
        assert [each.expected for each in stats.sources.values()] == [4]
    with pytest.raises(NodeError, match=r"animation of 4 pictures.*n\.images or n\.video"):
        stream(n.decode, [path.read_bytes()])


def test_a_deep_avif_sequence(as_file):
    frames = np.stack([TEN[..., :3], TEN[::-1, :, :3]])
    path = as_file(imagecodecs.avif_encode(frames, 100, bitspersample=10, speed=10))
    same(np.stack(pictures_of(n.images(path))), [TEN_FILLED[..., :3], TEN_FILLED[::-1, :, :3]], 70)


def test_the_frames_of_a_png_are_blended_and_disposed_of(as_file):
    def frame(number, colour, left, disposal):
        control = png_chunk(b"fcTL", struct.pack(">5I2H2B", number, 2 - left, 1, left, 0, 1, 10, disposal, 1))
        rows = zlib.compress(b"\0" + bytes(colour) * (2 - left))
        return control + (
            png_chunk(b"fdAT", (number + 1).to_bytes(4) + rows) if number else png_chunk(b"IDAT", rows)
        )

    red, clear = [255, 0, 0, 255], [0, 0, 0, 0]
    start = saved(np.zeros((1, 2, 4), "u1"), "PNG")[:33] + png_chunk(b"acTL", struct.pack(">II", 4, 0))
    frames = (
        frame(0, red, 0, 0) + frame(1, [0, 0, 255, 51], 1, 2) + frame(3, clear, 1, 1) + frame(5, clear, 0, 0)
    )
    pictures = pictures_of(n.images(as_file(start + frames + png_chunk(b"IEND", b""))))
    assert [each[0].tolist() for each in pictures] == [
        [red, red],
        [red, [204, 0, 51, 255]],
        [red, red],
        [red, clear],
    ]


def test_what_belongs_to_a_picture_makes_no_stack(read, as_file):
    with tifffile.TiffWriter(pyramid := io.BytesIO()) as writer:
        writer.write(RAMP[::4, ::4], subfiletype=1)
        writer.write(RAMP, subifds=1, tile=(16, 16))
        writer.write(RAMP[::2, ::2], subfiletype=1)
        writer.write(GRAY > 0, subfiletype=4, photometric="mask")
    with tifffile.TiffWriter(unflagged := io.BytesIO()) as writer:
        for step in (1, 2, 4):
            writer.write(RAMP[::step, ::step], tile=(16, 16))
    same(read(unflagged.getvalue()), RAMP)
    phone = animated("MPO", [RAMP, RGB], quality=95)
    for data in (
        pyramid.getvalue(),
        phone,
        heic(RAMP, thumbnails=[16]),
        saved(RAMP, "JPEG") + b"SEFH" + phone,
    ):
        same(read(data), RAMP, 16)
        same(np.stack(pictures_of(n.video(as_file(data)))), [RAMP], 16)


def test_a_tiff_whose_last_page_points_to_the_first(read):
    data = bytearray(tiff(RGB))
    pointer = tifffile.TiffFile(io.BytesIO(data)).pages.next_page_offset
    data[pointer : pointer + 4] = data[4:8]
    same(read(bytes(data)), RGB)


@pytest.mark.parametrize("name", ["a.mjpeg", "a.jpg", "capture"])
def test_motion_jpeg_gives_every_picture(tmp_path, name):
    (path := tmp_path / name).write_bytes(b"".join(saved(each, "JPEG", quality=95) for each in STACK))
    assert is_image_file(path) == (name == "a.jpg")
    for source in (n.video(path), n.images(path)):
        same(np.stack(pictures_of(source)), STACK, 3)
    with pytest.raises(NodeError, match="4 pictures"):
        stream(n.decode, [path.read_bytes()])


def test_a_preview_that_follows_a_photograph_is_left_out(as_file):
    data = saved(RAMP, "JPEG", quality=95) + saved(RAMP[::4, ::4], "JPEG")
    expected = [np.asarray(Image.open(io.BytesIO(data)))]
    same(np.stack(pictures_of(n.images(as_file(data)))), expected, 1)
    same(np.stack(stream(n.decode, [data])), expected, 1)


def test_video_presents_a_still_as_it_presents_any_frame(as_file):
    def shown(data, **converted):
        video = n.video(as_file(data))
        [picture] = pictures_of(n.convert(video, **converted) if converted else video)
        return picture

    same(shown(tiff(RGB, tile=(16, 16))), RGB)
    same(shown(saved(GRAY, "PNG")), np.dstack([GRAY] * 3))
    same(shown(saved(RGBA, "PNG")), RGBA[..., :3])
    same(shown(saved(RGBA, "PNG"), format="rgba"), RGBA)
    same(shown(by_opencv(".png", DEEP[..., :3])), (DEEP[..., :3] >> 8).astype("u1"), 1)
    same(shown(by_opencv(".png", DEEP[..., :3]), format="rgb", bits=16), DEEP[..., :3])
    for samples in (DEEP[..., 0], noise((48, 64), "i2"), FLOATS[..., 0], FLOATS):
        same(shown(tiff(samples, photometric="rgb" if samples.ndim == 3 else None)), samples)
    for bands in (noise((48, 64, 2)), noise((48, 64, 6), "u2")):
        same(shown(tiff(bands, photometric="minisblack", planarconfig="contig")), bands)
    with pytest.raises(SourceError, match="leave out the options framerate"):
        frames_of(n.video(as_file(tiff(RGB)), options={"framerate": 5}))


@pytest.mark.parametrize("format", ["TIFF", "WEBP"])
def test_video_gives_every_picture_of_a_file_on_a_web_server(format):
    data = tiff(np.stack(STACK), tile=(16, 16)) if format == "TIFF" else animated(format, lossless=True)
    with http_server(lambda request, _: respond(request, data)) as host:
        same(np.stack(pictures_of(n.video(f"http://{host}/picture"))), STACK)


def test_video_plays_an_animation_again_if_told_to_reconnect(as_file):
    with Graph(picture=n.video(as_file(animated("GIF", duration=DELAYS)), reconnect=True)).run("cpu") as run:
        frames = list(islice(run, 9))
    assert [frame.index for frame in frames if frame.discontinuity] == [4, 8]
    assert [frame.time for frame in frames[::4]] == pytest.approx([0, 0.42, 0.84])


WHOLE = {
    **{
        format: lambda format=format: saved(RGB, format)
        for format in (
            "JPEG",
            "PNG",
            "TIFF",
            "WEBP",
            "AVIF",
            "GIF",
            "BMP",
            "JPEG2000",
            "PPM",
            "TGA",
            "QOI",
            "ICO",
        )
    },
    "progressive JPEG": lambda: saved(RGB, "JPEG", progressive=True),
    "RLE TGA": lambda: saved(RGB, "TGA", rle=True),
    **{
        name: KNOWN[name][0]
        for name in ("JPEG tiles", "BigTIFF", "12-bit JPEG", "10-bit AVIF", "10-bit HEIC")
    },
    **{name: KNOWN[name][0] for name in ("16-bit JPEG 2000", "colour PFM", "planar TIFF")},
    **{f"several in {name}": SEVERAL[name][0] for name in ("GIF", "PNG", "WebP", "AVIF", "TIFF", "volume")},
    "several from ImageJ": imagej_stack,
    "several from tifffile": lambda: tiff(np.stack(STACK), photometric="rgb"),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("make", WHOLE.values(), ids=WHOLE)
def test_a_file_that_is_cut_short_is_an_error_and_never_gives_part_of_a_picture(make, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)  # as many training scripts set it
    data = make()
    whole = [picture.samples for picture in read_image(data, 1 << 20).pictures]
    for length in range(1, int(0.97 * len(data)), len(data) // 23):
        given = []
        with pytest.raises(Unreadable):
            given.extend(read_image(data[:length], 1 << 20).pictures)
        for picture, expected in zip(given, whole, strict=False):
            same(picture.samples, expected)


def test_a_jpeg_is_judged_by_its_data_and_not_by_its_end_marker(read):
    data = saved(RGB, "JPEG")
    same(read(data[:-2]), read(data))
    same(read(saved(np.full((16, 16), 128, "u1"), "JPEG")), np.full((16, 16), 128, "u1"))
    with pytest.raises(NodeError, match="cut short"):
        stream(n.decode, [data[: len(data) // 2] + data[-2:]])


@pytest.mark.parametrize("name", [name for name in WHOLE if name != "ICO"])
def test_max_pixels_holds_for_every_format(name):
    data = WHOLE[name]()
    assert next(iter(read_image(data, 48 * 64).pictures)).samples.shape[:2] == (48, 64)
    with pytest.raises(Unreadable, match="64x48 is larger than max_pixels=3,071"):
        list(read_image(data, 48 * 64 - 1).pictures)


def test_a_tiff_that_declares_too_much_is_refused_before_memory_is_taken(as_file):
    for side, reason in ((20_000, "268,435,456 pixels"), (16_000, "under 2 GiB")):
        with tifffile.TiffFile(
            path := as_file(tiff(FLOATS, photometric="rgb", metadata=None)), mode="r+"
        ) as file:
            for tag in ("ImageWidth", "ImageLength", "RowsPerStrip"):
                file.pages.first.tags[tag].overwrite(side)
        tracemalloc.start()
        with pytest.raises(SourceError, match=reason):
            frames_of(n.images(path))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 100 << 20


def test_pillows_own_limit_neither_applies_nor_changes(read, monkeypatch):
    files = [
        saved(RGB, format) for format in ("JPEG", "PNG", "TIFF", "WEBP", "AVIF", "GIF", "BMP", "JPEG2000")
    ]
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    assert [read(data).shape for data in files] == [RGB.shape] * len(files)
    assert Image.MAX_IMAGE_PIXELS == 100


def test_what_is_not_read_is_refused_by_name_and_starts_no_program(monkeypatch):
    monkeypatch.setattr(subprocess, "Popen", lambda *_, **__: pytest.fail("a program was started"))
    raw = tiff(GRAY, extratags=[(50706, "B", 4, (1, 4, 0, 0))])
    for data, reason in (
        (saved(RGB, "EPS"), f"no image in a known format .*{FORMATS[-1].name}.*%!PS"),
        (tiff(GRAY.astype("c8")), "samples are complex64"),
        (
            tiff(GRAY).replace(struct.pack("<HHII", 256, 4, 1, 64), struct.pack("<HHII", 256, 4, 1, 0)),
            "no pixels",
        ),
        (raw, "camera's raw file"),
    ):
        with pytest.raises(NodeError, match=reason):
            stream(n.decode, [data])


def test_a_folder_gives_every_format_and_names_the_pictures_that_it_leaves_out(tmp_path, caplog, monkeypatch):
    files = {
        "1.GIF": saved(RGB, "GIF"),
        "2.avif": saved(RGB, "AVIF"),
        "3.HEIC": heic(RAMP),
        "4.jpg": saved(RGB, "PNG"),
    }
    others = {
        "5.NEF": b"raw",
        "download": saved(RGB, "JPEG"),
        "labels.txt": b"cat",
        "._1.GIF": b"",
        "a.mp4": b"0",
    }
    for name, data in (files | others).items():
        (tmp_path / name).write_bytes(data)
    (inner := tmp_path / "inner.png").mkdir()
    assert [frame.tag.name for frame in frames_of(n.images(tmp_path))] == list(files)
    [warning] = caplog.messages
    assert "left out '5.NEF', 'download':" in warning
    (inner / "a.jxl").touch()
    with pytest.raises(SourceError, match=r"no image file was found .*left out 'a\.jxl'"):
        frames_of(n.images(inner))
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(SourceError, match=r"3\.HEIC.*`heic` extra"):
        frames_of(n.images(tmp_path))


def test_the_command_reads_animations_as_video_and_stacks_as_images(tmp_path):
    pictures = [numbered(k) for k in range(3)]
    for name, format in (
        ("a.gif", "GIF"),
        ("a.png", "PNG"),
        ("a.webp", "WEBP"),
        ("a.avif", "AVIF"),
        ("a.tif", "TIFF"),
    ):
        (tmp_path / name).write_bytes(animated(format, pictures))
        assert is_image_source(str(tmp_path / name)) == (format == "TIFF")
    for name in ("a.gif", "a.tif"):
        command = [
            sys.executable,
            "-m",
            "aclflow",
            "run",
            "motion",
            name,
            "--device",
            "cpu",
            "--results",
            f"{name}.jsonl",
        ]
        subprocess.run(command, cwd=tmp_path, check=True)
        assert len((tmp_path / f"{name}.jsonl").read_text().splitlines()) == 3


def through_a_pipe(tmp_path, data):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=[data], daemon=True).start()
    return [frame["picture"] for frame in finish(Graph(picture=n.video(pipe)))[0]]


@pytest.mark.parametrize("name", ["turned.webp", "animated.webp", "tiled.tif", "stack.tif", "grid.heic"])
def test_an_image_in_a_pipe_gives_what_its_file_does(data, tmp_path, name):
    path = data / "awkward" / name
    expected = [frame["picture"] for frame in finish(Graph(picture=n.video(path)))[0]]
    same(np.array(through_a_pipe(tmp_path, path.read_bytes())), expected)


def test_a_series_of_webp_pictures_in_a_pipe_is_video(tmp_path):
    pictures = [noise((16, 24, 3), seed=seed) for seed in range(3)]
    files = b"".join(imagecodecs.webp_encode(picture, lossless=True) for picture in pictures)
    same(np.array(through_a_pipe(tmp_path, files)), pictures)


@pytest.mark.parametrize("name", ["tiled.tif", "stack.tif", "grid.heic"])
def test_a_series_of_other_images_in_a_pipe_is_refused_and_not_cut_to_its_first(data, tmp_path, name):
    with pytest.raises(SourceError, match="several image files"):
        through_a_pipe(tmp_path, (data / "awkward" / name).read_bytes() * 3)
