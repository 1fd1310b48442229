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
    """Creates a sink that saves each image of `s` as a file. Nothing is saved on frames where `s` is skipped.

    `path` must end in `.png`, `.jpg`, `.tif`, `.webp`, `.avif` or `.bmp`. It may contain `{source}`, `{time}` and
    `{index}`, as in `"frames/{source}-{index:06}.png"`. A file appears only when it is complete. Existing files are
    never replaced: if a name is taken, `-2`, `-3` and so on is added to it.

    Images may be uint8 or uint16 in any pixel format, and are saved as gray, RGB or RGBA. PNG and TIFF keep 16 bits,
    and the other formats are scaled to 8 bits. JPEG and BMP drop the alpha channel. `quality`, from 1 to 100, applies
    to JPEG, WebP and AVIF.
    """
    file = check.file_path(path)
    encoding, files = encoding_of(file), ImageFiles(file)
    open_writer = partial(ImageWriter, files, encoding, check.fixed("quality", quality, 1, 100))
    return add_node(Write(open_writer, per_source=True, folder=files.folder), [for_encoding(s, encoding)])
