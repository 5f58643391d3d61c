"""Images on disk: directory listing, resolution of the paths in a table, and MedMNIST archives."""

import os
import threading
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import chain, islice
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from demur.data.decoding import DiskArray
from demur.errors import DemurError, describe_exception, format_option
from demur.io import registry
from demur.io.limits import check_image_size, open_regular_file
from demur.io.records import Item, Label, normalize_name

# Images in these unsupported formats are listed, so that they get an error row instead of being skipped silently.
_UNSUPPORTED = (".heic", ".heif", ".jxl", ".dng", ".nrrd", ".mha", ".mhd", ".czi", ".isyntax", ".npy", ".mp4", ".avi")
_IGNORED = ("__macosx", "__pycache__", "thumbs.db", "dicomdir", "desktop.ini", "$recycle.bin", "@eadir", "readme")
_NO_COLUMNS: dict[str, str] = {}


def get_image_suffixes() -> tuple[str, ...]:
    return (*registry.get_supported_suffixes(), *_UNSUPPORTED, ".npz")


def is_ignored_name(name: str) -> bool:
    """Return whether a file or directory is hidden, or is metadata of an operating system or tool."""
    return name.startswith(".") or name.lower() in _IGNORED


@dataclass
class DirectoryListing:
    """The sorted paths of the image files and unreadable entries under a directory, and the count of other files."""

    files: list[str] = field(default_factory=list)
    skipped_count: int = 0
    suffixes: tuple[str, ...] = field(default_factory=get_image_suffixes)


def list_images(directory: str | os.PathLike[str]) -> DirectoryListing:
    """Return the recursive listing of `directory`, following symbolic links."""
    listing = DirectoryListing()
    _walk_directory(os.fspath(directory), listing, frozenset())
    return listing


def _walk_directory(directory: str, listing: DirectoryListing, ancestors: frozenset[tuple[int, int]]) -> None:
    try:
        status = os.stat(directory)  # noqa: PTH116
        if (inode := (status.st_dev, status.st_ino)) in ancestors:  # a symbolic link cycle
            return
        entries = sorted(os.scandir(directory), key=lambda entry: entry.name)
    except OSError as error:
        if not ancestors:
            raise DemurError(f"cannot list {directory}: {error.strerror}") from error
        listing.files.append(directory)  # the reader reports the error
        return
    for entry in entries:
        if _is_directory(entry):
            if is_ignored_name(entry.name):
                listing.skipped_count += sum(len(names) for _, _, names in os.walk(entry.path))
            else:
                _walk_directory(entry.path, listing, ancestors | {inode})
        elif not is_ignored_name(entry.name) and _is_image_file(entry, listing.suffixes):
            listing.files.append(entry.path)
        else:
            listing.skipped_count += 1


def _is_directory(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # such as a symbolic link to itself
        return False


def _is_image_file(entry: os.DirEntry[str], suffixes: tuple[str, ...]) -> bool:
    if entry.name.lower().endswith(suffixes):
        return True
    try:
        with open_regular_file(Path(entry.path)) as stream:
            header = stream.read(registry.HEADER_BYTES)
    except (OSError, DemurError):
        return True  # the reader reports the error
    # An empty file that has no extension, or is named by a UID, is most likely a failed DICOM transfer.
    return registry.has_image_signature(header) or (not header and not Path(entry.name).suffix[1:].isalpha())


class ImagePathResolver:
    """Resolves a table's cell to a file under `root` by path, name or stem, in constant time after indexing.

    The directories in the cell and in the file's path must agree as far as both go: `mel/1.jpg` is never `nv/1.jpg`.
    """

    def __init__(self, root: Path) -> None:
        if not root.is_dir():
            raise DemurError(f"{format_option('images')} {root} is not a directory")
        self.root = root
        self._root_prefix = f"{root.absolute().name}/"
        self._get_directory_index = cache(self._build_directory_index)

    def find(self, cell: str) -> str:
        """Return the path of the file that `cell` names, or raise `DemurError` if there is not exactly one."""
        if not cell:
            raise DemurError("the row names no image")
        relative = cell.replace("\\", "/")
        # Cells often start with the name of the directory that contains the table.
        for path in dict.fromkeys([relative, relative.removeprefix(self._root_prefix)]):
            candidate = os.path.join(self.root, path)  # noqa: PTH118 (Path is slow, and raises on a long name)
            if os.path.lexists(candidate) and not os.path.isdir(candidate):  # noqa: PTH112
                return str(self.root / path)
        matches = list(islice(self._iter_matches(_split_path(relative)), 2))
        if len(matches) > 1:
            raise DemurError(f"the name is ambiguous: it could be {matches[0]} or {matches[1]}")
        if not matches:
            raise DemurError(f"no such image under {self.root}; {format_option('images')} sets the directory")
        return matches[0]

    def _iter_matches(self, parts: list[str]) -> Iterator[str]:
        """Yield the files whose path ends with `parts`, then those whose whole relative path is a suffix of `parts`."""
        *directories, name = parts or [""]
        if name not in self._files_by_name:
            return iter(())
        index, (longest, *shorter) = self._get_directory_index(name), _list_path_suffixes(directories)
        return chain(index.get(longest, ()), *(index.get(f"/{suffix}", ()) for suffix in shorter))

    @cached_property
    def _files_by_name(self) -> dict[str, list[str]]:
        index, listing = defaultdict(list), list_images(self.root)
        for file in listing.files:
            name = normalize_name(file.rpartition(os.sep)[2])
            stem = next((name.removesuffix(suffix) for suffix in listing.suffixes if name.endswith(suffix)), name)
            for key in {name, stem}:
                index[key].append(file)
        return index

    def _build_directory_index(self, name: str) -> dict[str, list[str]]:
        """Return the files called `name` by each suffix of their directory. A leading slash marks the whole path."""
        index, start = defaultdict(list), len(str(self.root))
        for file in self._files_by_name[name]:
            suffixes = _list_path_suffixes(_split_path(file[start:].replace(os.sep, "/"))[:-1])
            for key in (f"/{suffixes[0]}", *suffixes):
                index[key].append(file)
        return index


def _split_path(path: str) -> list[str]:
    return [part for part in normalize_name(path).split("/") if part not in ("", ".", "..")]


def _list_path_suffixes(parts: list[str]) -> list[str]:
    """Return every suffix of a path, from the whole path to the empty string."""
    return ["/".join(parts[start:]) for start in range(len(parts) + 1)]


class _ArchiveArray:
    """An image array in an `.npz` archive, extracted to disk when a row is first read."""

    def __init__(self, path: Path, member: str) -> None:
        self.path, self.member = path, member
        self._array: DiskArray | None = None
        self._error = ""
        self._lock = threading.Lock()

    def read_row(self, index: int) -> np.ndarray:
        with self._lock:
            if self._array is None and not self._error:
                try:
                    self._array = self._extract()
                except Exception as error:  # cached, or every row would extract the corrupt array again
                    self._error = describe_exception(error)
        if self._array is None:
            raise DemurError(f"cannot be read: {self._error}")
        return self._array.read_rows([index])[0]

    def _extract(self) -> DiskArray:
        array = DiskArray()
        with zipfile.ZipFile(self.path) as archive, archive.open(self.member) as stream:
            shape, is_fortran_order, dtype = _read_npy_header(stream)
            if is_fortran_order:
                for image in np.frombuffer(stream.read(), dtype).reshape(shape, order="F"):
                    array.append(image)
            else:
                array.fill_from_stream(stream, shape, dtype)
        return array


@dataclass(slots=True, eq=False)
class _ArchiveRow:
    """A lazy `Item.source`. It is one small object, since an archive can have millions of rows."""

    array: _ArchiveArray
    index: int

    def __call__(self) -> np.ndarray:
        return self.array.read_row(self.index)


def read_medmnist(path: Path) -> list[Item]:
    """Return a lazy item for each image of the train, val and test splits, numbered consecutively. Uses no pickle."""
    items: list[Item] = []
    try:
        with open_regular_file(path) as file, np.load(file, allow_pickle=False) as archive:
            for split in ("train", "val", "test"):
                if f"{split}_images" not in archive:
                    continue
                array = _ArchiveArray(path, f"{split}_images.npy")
                with archive.zip.open(array.member) as stream:
                    count = _read_image_count(stream, archive.zip.getinfo(array.member).file_size)
                labels = _decode_labels(archive[f"{split}_labels"]) if f"{split}_labels" in archive else [None] * count
                if len(labels) != count:
                    raise DemurError(f"{split} has {count} images but {len(labels)} labels")
                name, start = str(path), len(items)
                items += (
                    Item(name, _ArchiveRow(array, index), start + index, label, (), split, _NO_COLUMNS)
                    for index, label in enumerate(labels)
                )
    except Exception as error:  # zipfile, zlib and NumPy raise many exception types for a corrupt archive
        reason = "it is not an archive of plain arrays" if "pickle" in str(error) else describe_exception(error)
        raise DemurError(f"{path} is not a MedMNIST file that can be read: {reason}") from error
    if not items:
        raise DemurError(f"{path} is not a MedMNIST file: it has no train_images, val_images or test_images")
    return items


def _read_npy_header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    return (npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0)(stream)


def _read_image_count(stream: IO[bytes], byte_count: int) -> int:
    shape, _, dtype = _read_npy_header(stream)
    if dtype.hasobject or not (len(shape) == 3 or (len(shape) == 4 and shape[3] in (1, 3))):
        raise DemurError(f"found {dtype} images of shape {shape}; expected numbers, N×H×W or N×H×W×3")
    check_image_size(*shape[1:3])
    if np.prod(shape, dtype=float) * dtype.itemsize > byte_count:
        raise DemurError(f"its images are truncated: {byte_count:,} bytes are too few for the shape {shape}")
    return shape[0]


def _decode_labels(values: np.ndarray) -> list[Label]:
    """Return the labels of an (N,) or (N, 1) array of class indices, or of an (N, C) multi-hot array."""
    if values.ndim == 2 and values.shape[1] > 1:
        positives = [tuple(map(str, np.flatnonzero(row))) for row in values]
        return [names[0] if len(names) == 1 else names for names in positives]
    return [f"{value:g}" if isinstance(value, float) else str(value) for value in values.ravel().tolist()]
