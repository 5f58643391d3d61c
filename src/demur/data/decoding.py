"""Decoding of items into frames: as an ordered stream with bounded prefetching, or once into a disk-backed cache."""

import hashlib
import math
import shutil
import tempfile
import threading
import weakref
from collections import Counter, deque
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import batched, chain, islice
from operator import attrgetter
from typing import IO

import numpy as np

from demur.errors import DemurError, format_list, format_option
from demur.io.preprocessing import Preprocessing
from demur.io.reader import read_frames
from demur.io.records import Frame, GroupKeys, Item, Label
from demur.utils import distributed
from demur.utils.console import logger, track_progress

ITEMS_PER_SHARD = 64  # under `torchrun`
_ITEMS_PER_TASK = 8
_FRAMES_PER_TASK = 16
_PLACEHOLDER_ITEM = Item("", None)  # an item's source may be an open archive, which cannot be pickled
_DIGEST_BYTES = 16
_THUMBNAIL_SIZE = 12


def iter_batches[T](values: Iterable[T], size: int) -> Iterator[list[T]]:
    """Yield batches of up to `size` values as lists, since a tuple would index an array along several axes."""
    return map(list, batched(values, size))


def decode_frames(
    items: Iterable[tuple[int, Item]], preprocessing: Preprocessing, workers: int, keep_tags: Collection[str] = ()
) -> Iterator[Frame]:
    """Yield the frames of (position, item) pairs in order, prefetched by `workers` threads, or lazily if that is 0."""
    return drop_skipped_frames(_prefetch_frames(items, preprocessing, workers, keep_tags))


def decode_frames_distributed(
    items: Sequence[Item], start: int, preprocessing: Preprocessing, workers: int
) -> Iterator[Frame]:
    """Yield all frames of `items`, numbered from `start`. Under `torchrun`, each process decodes only its shards."""

    def decode_shards(pairs: Iterable[tuple[int, Item]]) -> Iterator[Frame]:
        return (replace(frame, item=_PLACEHOLDER_ITEM) for frame in _prefetch_frames(pairs, preprocessing, workers, ()))

    frames = distributed.map_sharded(enumerate(items, start), decode_shards, attrgetter("position"), ITEMS_PER_SHARD)
    return drop_skipped_frames(replace(frame, item=items[frame.position - start]) for frame in frames)


def drop_skipped_frames(frames: Iterable[Frame]) -> Iterator[Frame]:
    """Drop and log auxiliary files, such as localizers. If the input has nothing else, yield them as errors."""
    skipped, has_other_frames = [], False
    for frame in frames:
        if frame.is_skipped:
            skipped.append(frame)
        else:
            has_other_frames = True
            yield frame
    if not has_other_frames:
        yield from skipped
    elif skipped:
        lines = (f"{count}: {reason}" for reason, count in Counter(frame.error for frame in skipped).items())
        logger.warning("Skipped %d files:%s", len(skipped), format_list(lines))


def _prefetch_frames(
    items: Iterable[tuple[int, Item]], preprocessing: Preprocessing, workers: int, keep_tags: Collection[str]
) -> Iterator[Frame]:
    tasks: Iterator[Iterator[Frame]] = (
        chain.from_iterable(read_frames(item, preprocessing, position, keep_tags) for position, item in batch)
        for batch in iter_batches(items, _ITEMS_PER_TASK)
    )
    if not (workers and preprocessing.is_image):  # embeddings need no decoding, and volumes are too large to prefetch
        yield from chain.from_iterable(tasks)
        return
    first_tasks = list(islice(tasks, 2))
    tasks = chain(first_tasks, tasks)
    if len(first_tasks) == 1:  # decoding a few single images is faster than starting a thread
        frames = list(islice(first_tasks[0], _FRAMES_PER_TASK))
        yield from frames
        if len(frames) < _FRAMES_PER_TASK:
            return
    with ThreadPoolExecutor(workers, "demur-decode") as pool:

        def submit_task(task: Iterator[Frame]) -> tuple[Iterator[Frame], Future[list[Frame]]]:
            return task, pool.submit(list, islice(task, _FRAMES_PER_TASK))

        pending = deque(map(submit_task, islice(tasks, 2 * workers)))
        while pending:
            task, future = pending.popleft()
            frames = future.result()
            if len(frames) == _FRAMES_PER_TASK:  # a volume or slide may have more frames, which must come next
                pending.appendleft(submit_task(task))
            else:
                pending.extend(map(submit_task, islice(tasks, 1)))
            yield from frames


class DiskArray:
    """An append-only array of rows of one `shape`, in an anonymous temporary file that cannot outlive the process."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._lock = threading.Lock()
        self.shape: tuple[int, ...] = ()
        self.dtype = np.dtype(np.uint8)
        self._row_count = 0

    def __len__(self) -> int:
        return self._row_count

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def append(self, row: np.ndarray) -> None:
        if not self._row_count:
            self.shape, self.dtype = row.shape, row.dtype
        if (row.shape, row.dtype) != (self.shape, self.dtype):
            raise DemurError("images and preprocessed float tensors cannot be mixed in the data for one guard")
        self._write_at(row, self._row_count * row.nbytes)

    def fill_from_stream(self, stream: IO[bytes], shape: tuple[int, ...], dtype: np.dtype) -> None:
        """Copy all rows from the bytes of a C-ordered array of the given `shape`."""
        shutil.copyfileobj(stream, self._file)
        self._row_count, self.shape, self.dtype = shape[0], shape[1:], dtype

    def read_rows(self, indices: Iterable[int]) -> np.ndarray:
        """Return the rows at `indices` as an (N, *shape) array."""
        return self._read_at([int(index) * self.row_bytes for index in indices], self.shape)

    def _write_at(self, row: np.ndarray, offset: int) -> None:
        with self._lock:
            try:
                self._file.seek(offset)
                self._file.write(np.ascontiguousarray(row).data)
            except OSError as error:
                raise DemurError(
                    f"cannot cache decoded images in {tempfile.gettempdir()}: {error.strerror}; "
                    "set TMPDIR to a directory with more free space"
                ) from error
        self._row_count += 1

    def _read_at(self, offsets: list[int], shape: tuple[int, ...]) -> np.ndarray:
        rows = np.empty((len(offsets), *shape), self.dtype)
        with self._lock:
            for row, offset in zip(rows, offsets, strict=True):
                self._file.seek(offset)
                if self._file.readinto(row.reshape(-1).view(np.uint8).data) != row.nbytes:
                    raise DemurError("the array is truncated")
        return rows


class RaggedDiskArray(DiskArray):
    """A `DiskArray` whose rows differ in shape, and so are read one at a time."""

    def __init__(self) -> None:
        super().__init__()
        self._offsets, self._shapes = [0], list[tuple[int, ...]]()

    def append(self, row: np.ndarray) -> None:
        self.dtype = row.dtype
        self._write_at(row, self._offsets[-1])
        self._offsets.append(self._offsets[-1] + row.nbytes)
        self._shapes.append(row.shape)

    def read_rows(self, indices: Iterable[int]) -> np.ndarray:
        (index,) = indices
        return self._read_at([self._offsets[index]], self._shapes[index])


def make_thumbnail(pixels: np.ndarray, preprocessing: Preprocessing) -> np.ndarray:
    """Return an (H, W, C) image average-pooled to at most (12, 12, C), as float16 pixel values from 0 to 255."""
    pooled = pixels
    for axis in (0, 1):
        edges = np.linspace(0, pixels.shape[axis], min(_THUMBNAIL_SIZE, pixels.shape[axis]) + 1).astype(int)
        lengths = np.expand_dims(np.diff(edges), (1 - axis, 2))
        pooled = np.add.reduceat(pooled, edges[:-1], axis, np.float32) / lengths
    pixel_values = pooled if pixels.dtype == np.uint8 else preprocessing.to_pixel_values(pooled)
    return pixel_values.clip(-60_000, 60_000).astype(np.float16)


def _is_first_frame(frame: Frame) -> bool:
    return frame.index == min(frame.item.selected_frames or [frame.item.row])


@dataclass(frozen=True, slots=True)
class ImageRecord:
    """The metadata of a decoded frame. `item_index` is the position of its item in the input."""

    path: str
    frame_index: int
    label: Label
    split: str | None
    item_index: int
    group_keys: GroupKeys
    tile_corner: tuple[int, int] | None = None
    source_pixel_count: int = 0

    @property
    def name(self) -> str:
        return self.path + (f" #{self.frame_index}" if self.frame_index else "")


@dataclass
class DecodedImages:
    """Frames that are validated and decoded once, before fitting, and cached on disk so that memory use stays flat."""

    preprocessing: Preprocessing
    workers: int
    skip_bad: bool = False
    ignore_groups: bool = False
    records: list[ImageRecord] = field(default_factory=list)
    _pixels: DiskArray = field(init=False)
    _thumbnails: list[np.ndarray] = field(default_factory=list)
    _item_count: int = 0

    def __post_init__(self) -> None:
        self._pixels = RaggedDiskArray() if self.preprocessing.form == "volume" else DiskArray()

    def __len__(self) -> int:
        return len(self.records)

    @property
    def labels(self) -> list[Label]:
        return [record.label for record in self.records]

    def add(self, items: Iterable[Item], require_labels: bool = True, split: str | None = None) -> np.ndarray:
        """Decode `items` and return their frames' indices. An unusable item raises, unless `skip_bad` is set."""
        start = len(self)
        unusable = self.add_usable(items, require_labels, split)
        if errors := list(dict.fromkeys(f"{frame.item.name}: {frame.error}" for frame in unusable)):
            if not self.skip_bad or len(self) == start:
                raise DemurError(
                    f"{len(errors)} of the images cannot be used ({format_option('skip_bad', True)} skips them):"
                    + format_list(errors)
                )
            logger.warning("Skipped %d images that cannot be used:%s", len(errors), format_list(errors))
        return np.arange(start, len(self))

    def add_usable(
        self,
        items: Iterable[Item],
        require_labels: bool = True,
        split: str | None = None,
        keep_retransmitted: bool = False,
    ) -> list[Frame]:
        """Decode and add `items`, and return the unusable frames, each with its error.

        A DICOM frame that was sent twice is added once, unless `keep_retransmitted` is set.
        """
        unusable = []
        seen_keys: set[Hashable] = set()
        preprocessing, start = self.preprocessing, self._item_count
        if isinstance(items, list):
            frames, total = decode_frames_distributed(items, start, preprocessing, self.workers), len(items)
        else:  # a Dataset decodes its images during iteration
            frames, total = decode_frames(enumerate(items, start), preprocessing, self.workers), None
        for frame in track_progress(frames, "Reading", total, _is_first_frame):
            item, self._item_count = frame.item, frame.position + 1
            if frame.pixels is None or (require_labels and item.label is None):
                unusable.append(replace(frame, pixels=None, error=frame.error or "it has no label"))
                continue
            pixels = np.ascontiguousarray(frame.pixels)
            if self._pixels.dtype == np.float32 and pixels.dtype == np.uint8:  # a file added after a Dataset's tensors
                pixels = preprocessing.normalize(pixels)
            keys = frame.get_group_keys(hashlib.sha256(pixels.data).digest()[:_DIGEST_BYTES], self.ignore_groups)
            position = None if keep_retransmitted else frame.slice_position
            if position and (duplicate_key := position.get_duplicate_key(frame.index, keys.digest)):
                if (key := (duplicate_key, keys.series, item.label, item.split)) in seen_keys:
                    continue
                seen_keys.add(key)
            self._pixels.append(pixels)
            if preprocessing.is_image:
                self._thumbnails.append(make_thumbnail(pixels, preprocessing))
            origin = item.name, frame.index, item.label, split or item.split, frame.position
            self.records.append(ImageRecord(*origin, keys, frame.tile_corner, frame.source_pixel_count))
        return unusable

    def read_pixels(self, indices: Iterable[int]) -> np.ndarray:
        """Return the (N, H, W, C) frames at `indices`."""
        return self._pixels.read_rows(indices)

    def get_thumbnails(self, indices: np.ndarray) -> np.ndarray:
        return np.array([self._thumbnails[index] for index in indices.tolist()])
