"""A file format for fault injection: the file lists its decoder's actions, and a frame's tags identify the process."""

import ctypes
import os
import sys
from pathlib import Path

import numpy as np

from demur.errors import DemurError, format_option
from demur.io.records import SkippedFileError

MAGIC = b"FAULTY "
is_corrupted = False


def read(context):
    global is_corrupted
    context.tags["SeriesInstanceUID"] = "1.2.3"
    for index, action in enumerate(context.stream.read().decode().split()[1:]):
        match action.split(":"):
            case ["frame"]:
                context.tags.update(pid=os.getpid(), torch="torch" in sys.modules)
                yield np.full((8, 8), index, np.uint8)
            case ["crash"]:
                ctypes.string_at(0)
            case ["exit"]:
                os._exit(1)
            case ["hang"]:
                ctypes.PyDLL(None).sleep(100)  # Holds the GIL.
            case ["allocate"]:
                np.empty(9 * 2**30, np.uint8)
            case ["print"]:
                for descriptor in (1, 2):
                    os.write(descriptor, b"noise" * 100_000)
            case ["corrupt"]:
                is_corrupted = True
            case ["abort_if_corrupted"] if is_corrupted:
                os.abort()
            case ["raise_option"]:
                raise DemurError(format_option("crop_from", 3))
            case ["skip"]:
                raise SkippedFileError("a localiser")
            case ["touch", path]:
                Path(path).touch()
