"""Limits on the size and the type of an input, checked before any pixel is decoded."""

import os
import stat
from pathlib import Path
from typing import BinaryIO

from demur.errors import DemurError

MAX_PIXELS = 150_000_000
MAX_FRAMES = 100_000
MAX_TILES = 5_000_000
MAX_TABLE_BYTES = 500_000_000
MAX_EMBEDDING_DIM = 100_000
_FILE_TYPE_NAMES = {stat.S_IFIFO: "a named pipe", stat.S_IFSOCK: "a socket", stat.S_IFDIR: "a directory"}


def check_image_size(height: int, width: int, frame_count: int = 1) -> None:
    """Raise `DemurError` if an image is empty or exceeds `MAX_PIXELS` or `MAX_FRAMES`."""
    if height * width > MAX_PIXELS:
        raise DemurError(
            f"{width}×{height} pixels exceeds the limit of {MAX_PIXELS:,} pixels per frame; "
            "a whole slide must be a tiled TIFF, or in a format that OpenSlide reads"
        )
    if frame_count > MAX_FRAMES:
        raise DemurError(f"{frame_count:,} frames exceeds the limit of {MAX_FRAMES:,} frames per file")
    if not height * width * frame_count:
        raise DemurError("the image has no pixels")


def open_regular_file(path: Path) -> BinaryIO:
    """Open `path` only if it is a regular file: a pipe would block, and a device may never reach end of file."""
    file_type = stat.S_IFMT(path.stat().st_mode)
    if file_type == stat.S_IFDIR:
        os.scandir(path).close()  # Raises the error that prevented listing the directory.
    if file_type != stat.S_IFREG:
        raise DemurError(f"the path is {_FILE_TYPE_NAMES.get(file_type, 'a device')}, not a regular file")
    return path.open("rb")
