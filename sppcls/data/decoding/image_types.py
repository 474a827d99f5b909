"""Which files are images, and which of those can be decoded."""

import functools
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, BinaryIO

from PIL import Image, PngImagePlugin, TiffImagePlugin, UnidentifiedImageError

if TYPE_CHECKING:
    from sppcls.data.sources.base import ImageSource

MAX_PIXELS = 300_000_000  # the largest phone cameras give 200 million
MAX_TEXT = 2**28  # bytes of text in a PNG, once inflated: editors leave their whole history there

# Pillow's names. Others are excluded on purpose: EPS, for one, would run Ghostscript.
FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "BMP", "TIFF", "GIF", "PPM", "JPEG2000")
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"hevm", b"hevs", b"mif1", b"msf1")
SUFFIXES = frozenset(
    f".{suffix}"
    for suffix in "jpg jpeg jpe jfif png webp avif heic heif hif bmp tif tiff gif ppm pgm pbm jp2".split()  # noqa: SIM905
)
ANNOTATION_SUFFIXES = frozenset({".txt", ".xml", ".json"})  # often one for each image, so they are never opened
UNSUPPORTED = {
    f".{suffix}": kind
    for kind, suffixes in {
        "DICOM": "dcm dicom",
        "camera RAW": "raw dng cr2 cr3 crw nef nrw arw orf rw2 raf pef srw",
        "NIfTI": "nii",
        "JPEG XL": "jxl",
        "SVG": "svg",
        "Photoshop": "psd",
        "OpenEXR": "exr",
        "Targa": "tga",
    }.items()
    for suffix in suffixes.split()
}


@functools.cache
def _configure_pillow() -> None:
    """Raise those limits of Pillow that real files exceed."""
    Image.init()
    if Image.MAX_IMAGE_PIXELS is not None:
        Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)
    PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, MAX_TEXT)
    PngImagePlugin.MAX_TEXT_MEMORY = max(PngImagePlugin.MAX_TEXT_MEMORY, MAX_TEXT)
    TiffImagePlugin.MAX_SAMPLESPERPIXEL = 2**16 - 1  # it still declines many bands, but logs no error for each file


def open_with_pillow(stream: BinaryIO) -> Image.Image:
    """Read the header of the image in `stream`. Raises UnidentifiedImageError if it is in no supported format."""
    _configure_pillow()
    try:
        return Image.open(stream, formats=FORMATS)
    except UnidentifiedImageError:
        header = read_header(stream, 12)
        if header[4:8] != b"ftyp" or header[8:] not in _HEIF_BRANDS:
            raise
    _register_heif_plugin()
    return Image.open(stream, formats=["HEIF"])


def read_header(stream: BinaryIO, size: int) -> bytes:
    """Return the first `size` bytes of `stream`, or all of them for −1."""
    stream.seek(0)
    return stream.read(size)


@functools.cache
def _register_heif_plugin() -> None:
    import pillow_heif  # its wheel loads GPL libraries, which only HEIF files need

    pillow_heif.register_heif_opener()


def is_tiff(stream: BinaryIO) -> bool:
    return read_header(stream, 4) in TiffImagePlugin.PREFIXES


def is_dicom(stream: BinaryIO) -> bool:
    return read_header(stream, 132)[128:] == b"DICM"


def is_image(source: "ImageSource", key: str) -> bool:
    """Return whether `key` of `source` is meant as an image, by its suffix or else by its content."""
    suffix = os.path.splitext(key)[1].lower()  # noqa: PTH122  (there may be millions, and a Path is slow to construct)
    if suffix in SUFFIXES or suffix in UNSUPPORTED:
        return True
    if suffix in ANNOTATION_SUFFIXES or key.endswith("/"):
        return False
    try:
        with source.open(key) as stream:
            return is_dicom(stream) or is_tiff(stream) or bool(open_with_pillow(stream))
    except (Image.DecompressionBombError, IsADirectoryError):  # decoding reports the reason
        return True
    except (OSError, ValueError):
        return False


def list_image_keys(source: "ImageSource") -> Iterator[str]:
    """Yield the keys of `source` that are images."""
    return (key for key in source.list_keys() if is_image(source, key))
