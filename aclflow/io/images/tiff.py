"""Reads TIFF with tifffile. The few kinds of page that only libtiff decodes go to Pillow."""

from __future__ import annotations

import io
import math
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, Literal

import numpy as np
import tifffile
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

from ...graph.limits import check_size
from ...graph.records import Array
from . import pillow
from .picture import DecodedPicture, ImageContents, TruncatedImage, Unreadable, check_dimensions
from .samples import from_cmyk, from_lab, full_scale, stretched, unpremultiplied, upright, without_gray_alpha

_ORIENTATION = 274
_LARGEST_USUAL_TILE = 4096 * 4096
_COLOUR_CHANNELS = {
    PHOTOMETRIC.MINISWHITE: 1,
    PHOTOMETRIC.MINISBLACK: 1,
    PHOTOMETRIC.PALETTE: 1,
    PHOTOMETRIC.RGB: 3,
    PHOTOMETRIC.YCBCR: 3,
    PHOTOMETRIC.CIELAB: 3,
    PHOTOMETRIC.ICCLAB: 3,
    PHOTOMETRIC.SEPARATED: 4,
}
_ALPHAS = (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)


def _all_pages(file: Any) -> list[Any]:
    """Returns each page once. tifffile would loop for ever in a file whose last page points back to another."""
    pages: dict[int, Any] = {}
    for page in file.pages:
        if page.offset in pages:
            break
        pages[page.offset] = page.aspage()
    if not pages:
        raise TruncatedImage
    return list(pages.values())


def _is_next_level(page: Any, above: Any) -> bool:
    """Returns whether a page continues an unflagged pyramid: it is tiled, and half the size of the one before."""
    sides = (page.imagelength, above.imagelength), (page.imagewidth, above.imagewidth)
    return bool(page.is_tiled) and all(abs(2 * side - whole) <= 1 for side, whole in sides)


def _main_pages(pages: list[Any]) -> list[Any]:
    """Returns the pages that are pictures in their own right: not thumbnails, masks or the levels of a pyramid."""
    first = pages[0]
    if first.is_dng or (first.is_reduced and first.subifds) or "CR2Slice" in pages[-1].tags:
        raise Unreadable("it is a camera's raw file; develop it, and save it as TIFF, PNG or JPEG")
    if first.is_svs or first.is_ndpi or first.is_qpi or first.is_scn or first.is_bif or first.is_philips:
        # Slide scanners do not flag their smaller levels and labels.
        largest = max(page.shaped for page in pages)
        return [page for page in pages if page.shaped == largest]
    levels = {page.offset for above, page in pairwise(pages) if _is_next_level(page, above)}
    return [page for page in pages if not (page.is_reduced or page.is_mask or page.offset in levels)] or [
        first
    ]


def _has_lost_pages(pages: list[Any], data: bytes) -> bool:
    """Returns whether the last page that was found points to another, which tifffile only logs."""
    file, last = pages[-1].parent, pages[-1].offset
    order: Literal["little", "big"] = "little" if file.byteorder == "<" else "big"
    tags = int.from_bytes(data[last : last + file.tiff.tagnosize], order)
    place = last + file.tiff.tagnosize + tags * file.tiff.tagsize
    pointer = int.from_bytes(data[place : place + file.tiff.offsetsize], order)
    return bool(pointer) and all(pointer != page.offset for page in pages)


def _pictures_after_one_page(file: Any) -> int:
    """Returns how many pictures share the first page's description, as in a large stack from ImageJ."""
    first = file.pages.first
    if not first.is_final:
        return 1
    if file.is_imagej:
        return int(file.imagej_metadata.get("images", 1)) if first.samplesperpixel in (1, 3) else 1
    is_truncated = file.is_shaped and '"truncated": true' in first.description  # as tifffile writes them
    return int(file.series[0].size // first.size) if is_truncated else 1


def _check(page: Any, data: bytes, max_pixels: int) -> None:
    if 0 in page.shaped:
        raise Unreadable("it is damaged: a page has no pixels")
    check_dimensions(page.imagelength, page.imagewidth, max_pixels)
    check_dimensions(page.tilelength, page.tilewidth, max(max_pixels, _LARGEST_USUAL_TILE))
    if page.dtype is None or page.dtype.kind == "c" or page.dtype == np.uint64:
        kind = page.dtype or f"{page.bitspersample}-bit"
        raise Unreadable(f"its samples are {kind}; save them as floats, or as integers up to int64")
    check_size(page.shaped, page.dtype)
    if page.samplesperpixel < _COLOUR_CHANNELS.get(page.photometric, math.inf):
        name = getattr(page.photometric, "name", page.photometric)
        raise Unreadable(f"its colours are stored as {name}, which is not supported; save it as gray or RGB")
    # tifffile and the JPEG decoder would fill in for strips and tiles that are missing.
    if page.is_contiguous and page.compression == COMPRESSION.NONE and page.bitspersample in (8, 16, 32, 64):
        return  # it is read in one piece, which fails if it is short
    ends = [start + length for start, length in zip(page.dataoffsets, page.databytecounts, strict=False)]
    if (
        not ends
        or max(ends) > len(data)
        or (len(ends) < math.prod(page.chunked) and not _needs_libtiff(page))
    ):
        raise TruncatedImage


def _needs_libtiff(page: Any) -> bool:
    if page.photometric == PHOTOMETRIC.YCBCR:  # tifffile converts it only inside whole JPEG tiles
        return bool(page.compression != COMPRESSION.JPEG or page.shaped[0] > 1)
    return page.compression in (COMPRESSION.OJPEG, COMPRESSION.THUNDERSCAN, COMPRESSION.NEXT)


def _lab(samples: Array, signed: bool) -> Array:
    """Returns the L*a*b* coordinates that integer samples encode."""
    lab, steps = samples.astype(np.float32), 1 << 8 * samples.itemsize
    lab[..., 0] *= 100 / (steps - 1)
    lab[..., 1:] = ((lab[..., 1:] + signed * steps // 2) % steps - steps // 2) * (256 / steps)
    return lab


def _filled(samples: Array, page: Any, *, is_gray: bool = False) -> Array:
    """Scales unsigned samples to fill their type. Deep gray is a measurement, so it keeps its values."""
    if samples.dtype.kind == "b":
        return samples * np.uint8(255)
    bits = page.bitspersample
    if samples.dtype.kind != "u" or not isinstance(bits, int) or bits > (8 if is_gray else 16):
        return samples
    return stretched(samples, (1 << bits) - 1)


def _colours(stored: Array, page: Any) -> Array:
    """Returns gray or RGB, from the channels of a page that are not alpha."""
    if page.photometric == PHOTOMETRIC.PALETTE:
        palette: Array = page.colormap.T
        # A palette should have 16 bits, but some programs write 8.
        palette = (palette >> 8 if palette.max() > 255 else palette).astype(np.uint8)
        return palette.take(stored[..., 0].astype(np.uint16), axis=0)
    is_gray = _COLOUR_CHANNELS[page.photometric] == 1
    samples = _filled(stored, page, is_gray=is_gray)
    if page.photometric == PHOTOMETRIC.MINISWHITE and samples.dtype.kind == "u":
        white = (1 << page.bitspersample) - 1 if page.bitspersample > 8 else full_scale(samples)
        return np.asarray(samples.dtype.type(white) - samples)
    if page.photometric == PHOTOMETRIC.SEPARATED:
        return from_cmyk(samples)
    if page.photometric in (PHOTOMETRIC.CIELAB, PHOTOMETRIC.ICCLAB):
        signed = page.photometric == PHOTOMETRIC.CIELAB
        return from_lab(samples if samples.dtype.kind == "f" else _lab(samples, signed), samples)
    return samples


def _converted(stored: Array, page: Any) -> Array:
    """Returns gray, RGB or RGBA, from samples of shape (height, width, channels).

    Several gray bands stay as they are.
    """
    channels = _COLOUR_CHANNELS[page.photometric]
    # OpenCV writes RGBA without saying what the fourth channel is.
    unnamed = (EXTRASAMPLE.UNASSALPHA,) if (channels, stored.shape[2]) in ((1, 2), (3, 4)) else ()
    extras = (page.extrasamples or unnamed)[: stored.shape[2] - channels]
    alpha = next((k for k, kind in enumerate(extras) if kind in _ALPHAS), None)
    if page.photometric == PHOTOMETRIC.MINISBLACK and (alpha is None or stored.shape[2] > 2):
        return _colours(stored, page)
    colours = _colours(stored[..., :channels], page)
    if alpha is None:
        return colours
    opacity = _filled(stored[..., channels + alpha], page)
    if opacity.dtype != colours.dtype:  # a palette's colours have 8 bits
        opacity = (opacity >> 8).astype(colours.dtype)
    samples = np.dstack([colours, opacity])
    return without_gray_alpha(
        unpremultiplied(samples) if extras[alpha] == EXTRASAMPLE.ASSOCALPHA else samples
    )


def _pictures_in(stored: Array, page: Any) -> Iterator[DecodedPicture]:
    planes, depth, height, width, channels = page.shaped
    for layer in np.moveaxis(stored.reshape(planes, depth, height, width, channels), 0, -1):
        samples = _converted(layer.reshape(height, width, planes * channels), page)
        yield DecodedPicture(upright(samples, page.tags.valueof(_ORIENTATION)))


def _pictures_of(page: Any, repeats: int, data: bytes, max_pixels: int) -> Iterator[DecodedPicture]:
    _check(page, data, max_pixels)
    if _needs_libtiff(page):
        image = pillow.open_as("Tiff", data)
        image.seek(page.index)
        # Pillow turns a TIFF upright as it loads it.
        yield DecodedPicture(pillow.samples_of(image, max_pixels))
    elif repeats > 1:
        dtype = page.dtype.newbyteorder(page.parent.byteorder)
        for index in range(repeats):
            if (start := page.dataoffsets[0] + index * page.nbytes) + page.nbytes > len(data):
                raise TruncatedImage
            yield from _pictures_in(np.frombuffer(data, dtype, page.size, start).astype(page.dtype), page)
    else:
        yield from _pictures_in(page.asarray(maxworkers=1), page)


def read(data: bytes, max_pixels: int) -> ImageContents:
    # These kinds of file would make tifffile open other files, or load pages without their tags.
    file = tifffile.TiffFile(
        io.BytesIO(data), is_ome=False, is_mmstack=False, is_ndtiff=False, is_scanimage=False
    )
    pages = _main_pages(found := _all_pages(file))
    repeats = _pictures_after_one_page(file) if len(found) == 1 else 1

    def pictures() -> Iterator[DecodedPicture]:
        for page in pages:
            yield from _pictures_of(page, repeats, data, max_pixels)
        if repeats == 1 and _has_lost_pages(found, data):
            raise TruncatedImage

    return ImageContents(repeats * sum(page.imagedepth for page in pages), pictures())
