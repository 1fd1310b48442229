"""The sink that saves pictures as image files."""

from __future__ import annotations

from functools import partial

from ...graph.operations import Write
from ...graph.stream import Node, Stream
from ...io.images.writing import DEFAULT_QUALITY, ImageFiles, ImageWriter, encoding_of
from ..build import checks as check
from ..build.checks import PathLike
from ..build.construction import add_node, node
from ..build.stills import for_encoding


@node
def write_images(s: Stream, path: PathLike, *, quality: int = DEFAULT_QUALITY) -> Node:
    """Makes a sink that saves each picture of `s` as a file. Frames on which `s` is skipped have none.

    `path` ends in `.png`, `.jpg`, `.tif`, `.webp`, `.avif` or `.bmp`, and may hold `{source}`, `{time}` and `{index}`,
    as in `"frames/{source}-{index:06}.png"`. A file appears only once it is whole. It never replaces another: a name
    that is taken gets `-2`, `-3` and so on.

    Pictures are uint8 or uint16 in any format, and are saved as gray, RGB or RGBA. PNG and TIFF keep 16 bits, and
    the others are scaled to 8. JPEG and BMP leave alpha out. `quality`, from 1 to 100, is for JPEG, WebP and AVIF.
    """
    file = check.file_path(path)
    encoding, files = encoding_of(file), ImageFiles(file)
    open_writer = partial(ImageWriter, files, encoding, check.fixed("quality", quality, 1, 100))
    return add_node(Write(open_writer, per_source=True, folder=files.folder), [for_encoding(s, encoding)])
