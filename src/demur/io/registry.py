"""The file formats, and which files are decoded in the caller's process instead of in a worker.

To add a format, write a module whose `read(context: ReadContext)` yields 8-bit images, and list it in `FORMATS`.
"""

import re
import sys
from importlib.machinery import PathFinder
from typing import NamedTuple

HEADER_BYTES = 132
"""The number of leading bytes that identify a format."""
SNIFF_BYTES = 4096
"""The number of leading bytes that `can_decode_in_process` and `can_be_slide` need."""


class FileFormat(NamedTuple):
    """A format is detected by `magic`, a regular expression for its leading bytes, or else by its `suffixes`.

    Decoders are slow to import, so the module is imported only when the first file of the format is read.
    """

    module_name: str
    suffixes: tuple[str, ...]
    magic: bytes | None = None

    def has_signature(self, header: bytes) -> bool:
        return self.magic is not None and re.match(self.magic, header, re.DOTALL) is not None


_RASTER_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".webp", ".jp2", ".pgm", ".ppm", ".avif")
_RASTER = FileFormat("demur.io.raster", _RASTER_SUFFIXES, rb"\xff\xd8\xff|\x89PNG")
_NIFTI = FileFormat("demur.io.nifti", (".nii", ".nii.gz"))
# Old DICOM files have no preamble, and start with a low element of group 2 or 8.
_DICOM = FileFormat("demur.io.dicom", (".dcm", ".dicom", ".ima"), rb".{128}DICM|[\x02\x08]\0.\0")

FORMATS = [
    _NIFTI,
    FileFormat("demur.io.slide", (".svs", ".ndpi", ".mrxs", ".scn", ".vms", ".vmu", ".bif", ".svslide")),
    _DICOM,
    FileFormat("demur.io.tiff", (".tif", ".tiff", ".btf", ".tf2", ".tf8"), rb"II[*+]\0|MM\0[*+]"),
    _RASTER,
]

# JPEG, BMP, and PNG of up to 8 bits. Pillow would try AVIF on a file with `ftyp` that it cannot open as one of these.
_TRUSTED_RASTER = re.compile(rb"(?!.{4}ftyp)(\xff\xd8\xff|BM|\x89PNG.{8}IHDR.{8}[\x01-\x08])", re.DOTALL)
_TRANSFER_SYNTAX = re.compile(rb"\x02\0\x10\0UI..([\d.]*)", re.DOTALL)
_UNCOMPRESSED_SYNTAXES = (b"1.2.840.10008.1.2", b"1.2.840.10008.1.2.1", b"1.2.840.10008.1.2.2")
_WHOLE_SLIDE_SOP_CLASS = b"1.2.840.10008.5.1.4.1.1.77.1.6"


def detect_format(name: str, header: bytes) -> FileFormat:
    """Return the first format that matches a file's name or leading bytes. Pillow is the fallback."""
    for file_format in FORMATS:
        if file_format.has_signature(header) if file_format.magic else name.lower().endswith(file_format.suffixes):
            return file_format
    return _RASTER


def get_supported_suffixes() -> tuple[str, ...]:
    return tuple(suffix for file_format in FORMATS for suffix in file_format.suffixes)


def has_image_signature(header: bytes) -> bool:
    """Return whether the leading bytes of a file match the `magic` of any format."""
    return any(file_format.has_signature(header) for file_format in FORMATS)


def can_be_slide(module_name: str, header: bytes) -> bool:
    """Return False if the header rules out a whole slide, which saves a worker request for each DICOM slice."""
    return module_name != _DICOM.module_name or _WHOLE_SLIDE_SOP_CLASS in header


def can_decode_in_process(module_name: str, header: bytes) -> bool:
    """Return whether a file is decoded in the caller's process. In a worker, a crash costs only one row."""
    return _has_trusted_decoder(module_name, header) or _is_defined_at_runtime(module_name)


def _has_trusted_decoder(module_name: str, header: bytes) -> bool:
    """Return whether a file reaches only Python, NumPy, zlib, and Pillow's JPEG, PNG and BMP decoders.

    Such files are the most common and the fastest to decode, and `tests/test_fuzz.py` has crashed none of them.
    """
    if module_name == _RASTER.module_name:
        return _TRUSTED_RASTER.match(header) is not None
    if module_name == _DICOM.module_name:
        syntaxes = _TRANSFER_SYNTAX.findall(header)
        return len(syntaxes) == 1 and syntaxes[0] in _UNCOMPRESSED_SYNTAXES and _WHOLE_SLIDE_SOP_CLASS not in header
    return module_name == _NIFTI.module_name


def _is_defined_at_runtime(module_name: str) -> bool:
    """Return whether the module was created, or its `read` replaced, at run time, so a worker cannot import it."""
    if (module := sys.modules.get(module_name)) is None:
        return False
    package = module_name.partition(".")[0]
    if package == "__main__" or (package != "demur" and PathFinder.find_spec(package) is None):
        return True
    # A module that another thread is still importing has no `read` yet.
    return hasattr(module, "read") and getattr(module.read, "__globals__", None) is not vars(module)
