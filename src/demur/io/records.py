"""The records that the reader takes (`Item`) and returns (`Frame`), and their labels and metadata."""

import unicodedata
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from demur.errors import DemurError
from demur.io.preprocessing import FORM_BY_NDIM, InputForm, Preprocessing

type Label = str | tuple[str, ...] | None
"""A class name, the findings of a multi-label image, or None."""
UNLABELED = "unlabelled"
"""The name of the single class of a dataset without labels."""
MASK_LABEL = "(a mask)"
"""The label of an image whose target is a segmentation mask."""
OOD_LABEL = "(unknown)"
"""The label of an image that a person has reviewed as out-of-distribution, without naming its class."""
SLICE_POSITION_TAG = "(place)"
"""The key in `Frame.tags` of the values of a DICOM image's `SlicePosition`."""

SPLIT_ALIASES = {
    "train": "train", "training": "train",
    "val": "val", "valid": "val", "validation": "val",
    "test": "test", "testing": "test",
}  # fmt: skip

_SYNTHETIC_SERIES_PREFIX = "item "


@dataclass(slots=True)
class Item:
    """One input: a file, an upload, a row of an array, or an image in memory.

    `source` is a path, bytes, a PIL image, an array, a callable that returns one of these, or an exception to report.
    Items that share any of their `groups` are always assigned to the same split. `selected_frames` limits a file to
    some frames: it maps each index to the (x, y) corner that the frame must have if it is a tile, or to None.
    """

    name: str
    source: Any
    row: int = 0
    label: Label = None
    groups: tuple[str, ...] = ()
    split: str | None = None
    columns: Mapping[str, Any] = field(default_factory=dict)
    selected_frames: dict[int, tuple[int, int] | None] | None = None


@dataclass(slots=True)
class PreprocessedInput:
    """Float32 values that reach the model unchanged: an (H, W, C) image, a (D, H, W, C) volume or a vector."""

    values: np.ndarray


@dataclass(slots=True, eq=False)
class EmbeddingRow:
    """An `Item.source` that loads row `index` of the (N, D) array `rows` when it is called."""

    rows: np.ndarray
    index: int

    def __call__(self) -> PreprocessedInput:
        with np.errstate(over="ignore"):  # The reader rejects values that overflow to infinity.
            return PreprocessedInput(np.array(self.rows[self.index], np.float32))


def get_input_form(source: object) -> InputForm:
    """Return whether an `Item.source` is an image, a volume or a vector."""
    return FORM_BY_NDIM[source.values.ndim] if isinstance(source, PreprocessedInput) else "image"


@dataclass
class ReadContext:
    """The argument of a format module's `read`. `path` is None for an upload.

    Before it yields a frame, `read` stores the frame's metadata in `tags`: the DICOM attributes in `tag_keywords`,
    `PatientID`, `StudyInstanceUID`, `SeriesInstanceUID` and `SLICE_POSITION_TAG`, or a tile's `x` and `y`.
    """

    stream: BinaryIO
    path: Path | None
    preprocessing: Preprocessing
    tag_keywords: Collection[str]
    tags: dict[str, Any]


class SkippedFileError(DemurError):
    """Raised by `read` for an ancillary file of a scan or slide, such as a localizer. The message names its type."""


class SlicePosition(NamedTuple):
    """The position of a DICOM image in its series, as far as its attributes specify it.

    `instance_hash` is a hash of SOPInstanceUID. The attribute `count_keyword` declares `expected_count` images.
    `slice_spacing` is SpacingBetweenSlices, or else SliceThickness, in mm. Journals store the fields in this order.
    """

    instance_hash: str = ""
    expected_count: int = 0
    count_keyword: str = ""
    instance_number: int | None = None
    position: tuple[float, ...] = ()
    normal: tuple[float, ...] = ()
    slice_spacing: float = 0
    acquisition_number: str = ""

    def get_duplicate_key(self, frame_index: int, digest: bytes) -> Hashable | None:
        """Return a key that is equal for a resent frame. Some anonymizers reuse one UID, so all fields must match."""
        return (self, frame_index, digest) if self.instance_hash else None


class GroupKeys(NamedTuple):
    """The keys that relate a frame to others: its series, table groups, pixel digest and DICOM identifiers."""

    series: str
    groups: tuple[str, ...]
    digest: bytes
    patient_id: str = ""
    study_uid: str = ""

    @property
    def series_uid(self) -> str | None:
        return None if self.series.startswith(_SYNTHETIC_SERIES_PREFIX) else self.series


@dataclass(slots=True)
class Frame:
    """One decoded image of an item: (H, W, C) `pixels`, uint8 or preprocessed float32, or None and an `error`.

    `position` is the item's index among the inputs, and `index` is the frame's index in its file.
    `source_pixel_count` is the image's height times width before preprocessing, or 0 if that is not known.
    """

    item: Item
    position: int
    index: int
    pixels: np.ndarray | None
    error: str = ""
    tags: Mapping[str, Any] = field(default_factory=dict)
    is_skipped: bool = False
    source_pixel_count: int = 0

    @property
    def tile_corner(self) -> tuple[int, int] | None:
        return (self.tags["x"], self.tags["y"]) if "x" in self.tags else None

    @property
    def slice_position(self) -> SlicePosition | None:
        return SlicePosition(*self.tags[SLICE_POSITION_TAG]) if SLICE_POSITION_TAG in self.tags else None

    def get_group_keys(self, digest: bytes, ungrouped: bool) -> GroupKeys:
        """Return the keys, without patients if `ungrouped`. An item outside a DICOM series is its own series."""
        series = self.tags.get("SeriesInstanceUID") or f"{_SYNTHETIC_SERIES_PREFIX}{self.position}"
        if ungrouped:
            return GroupKeys(series, (), digest)
        patient_id, study_uid = (self.tags.get(keyword, "").strip() for keyword in ("PatientID", "StudyInstanceUID"))
        return GroupKeys(series, self.item.groups, digest, patient_id, study_uid)


def get_label_names(label: Label) -> tuple[str, ...]:
    return (label,) if isinstance(label, str) else label or ()


def normalize_name(text: str) -> str:
    """Return a key that is equal for names that differ only in case, whitespace or Unicode composition."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())
