"""A guard's memory: a replay buffer of features of ID and reviewed images, kept out of the shipped guard file."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from demur.errors import DemurError
from demur.serialization.container import ContainerFormat, StoredFile
from demur.serialization.guard_state import to_tensor_sections
from demur.serialization.migrations.tensor_names import check_memory_tensor_names
from demur.stats.accumulators import Moments
from demur.stored_keys import FEATURE_SAMPLE, MEMORY_SAMPLES, MOMENTS, decode_keys, encode_keys
from demur.utils.console import logger

MEMORY_FORMAT_VERSION = 2
MEMORY_FILE = ContainerFormat("memory", "demur memory", MEMORY_FORMAT_VERSION, header_checksum_version=2)
MAX_MEMORY_IMAGES = 2048
"""The largest number of ID images in each of a memory's samples."""
_OPTIONAL_COLUMNS = ("pixel_statistics", "logits", "detector_scores")


class FeatureSample(NamedTuple):
    """The stored features of N images, and what else their final decisions depend on.

    Each of the `_OPTIONAL_COLUMNS` has no columns if no image has it, and else NaN for the images that lack it.
    """

    pooled_features: Tensor  # (N, pools, channels)
    labels: Tensor  # (N,), with -1 where there is no single class
    fitted_labels: Tensor  # (N,), with the model's prediction in place of -1
    patients: Tensor  # (N,) patient indices
    digests: Tensor  # (N,) hashes of the pixels
    precision_codes: Tensor  # (N,) indices into `MEMORY_PRECISIONS`, or -1 for an image from memory format 1
    pixel_statistics: Tensor  # (N, statistics), the input of the pixel check
    logits: Tensor  # (N, classes), if the model has its own head
    detector_scores: Tensor  # (N, 1), the primary detector's, if it reads features that are not stored

    @classmethod
    def from_columns(cls, **columns: Tensor) -> Self:
        """Return a sample of `columns`, in which those that memory format 1 lacks may be absent."""
        row_count = len(columns["labels"])
        defaults = dict.fromkeys(_OPTIONAL_COLUMNS, torch.zeros(row_count, 0))
        return cls(**defaults | {"precision_codes": torch.full((row_count,), -1)} | columns)

    @classmethod
    def create_empty(cls) -> Self:
        indices = dict.fromkeys(("labels", "fitted_labels", "patients", "digests"), torch.zeros(0, dtype=torch.long))
        return cls.from_columns(pooled_features=torch.zeros(0), **indices)

    @classmethod
    def concatenate(cls, samples: Sequence["FeatureSample"]) -> Self:
        columns = dict(zip(cls._fields, map(list, zip(*samples, strict=True)), strict=True))
        for name in _OPTIONAL_COLUMNS:
            width = max(part.shape[1] for part in columns[name])
            columns[name] = [F.pad(part, (0, width - part.shape[1]), value=torch.nan) for part in columns[name]]
        return cls(*map(torch.cat, columns.values()))

    @property
    def size(self) -> int:
        return len(self.labels)

    def to_columns(self) -> dict[str, Tensor]:
        """Return the columns that have values, from which `from_columns` restores the sample."""
        absent = {name for name in _OPTIONAL_COLUMNS if not self.has_values(name).any()}
        absent |= set() if (self.precision_codes >= 0).any() else {"precision_codes"}
        return {name: column for name, column in self._asdict().items() if name not in absent}

    def has_values(self, name: str) -> Tensor:
        """Return the (N,) mask of the images for which the optional column `name` is stored."""
        return (~getattr(self, name).isnan()).any(1)

    def select(self, mask: Tensor) -> "FeatureSample":
        return FeatureSample(*(column[mask] for column in self))

    def exclude(self, digests: Tensor) -> "FeatureSample":
        return self.select(~torch.isin(self.digests, digests))

    def compute_moments(self, class_count: int) -> Moments:
        """Return the per-class sums and the diagonal second moment of the flattened features."""
        return Moments.from_rows(self.pooled_features.flatten(1), self.fitted_labels, class_count, diagonal=True)


@dataclass(frozen=True, eq=False)
class Memory:
    """Random samples of the fitting, tuning and calibration images, and all reviewed images.

    Attributes:
        moments: The moments of all fitting images, of which `fitting` is a sample.
        reviewed: Reviewed images that are fitted on. They are never used for calibration.
        exemplars: Examples of images to defer. Their labels index `exemplar_labels`.
        exemplar_scores: The primary detector's unadjusted scores of the exemplars.
    """

    moments: Moments
    fitting: FeatureSample
    tuning: FeatureSample
    calibration: FeatureSample
    reviewed: FeatureSample = field(default_factory=FeatureSample.create_empty)
    exemplars: FeatureSample = field(default_factory=FeatureSample.create_empty)
    exemplar_scores: Tensor = field(default_factory=lambda: torch.zeros(0))
    exemplar_labels: tuple[str, ...] = ()

    @property
    def calibration_sample(self) -> FeatureSample:
        """The images in the calibration table's first rows: `calibration`, or `fitting` after cross-fitting."""
        return self.calibration if self.calibration.size else self.fitting

    @property
    def next_review_patient_id(self) -> int:
        """A patient id above those of all reviewed images and exemplars."""
        return 1 + max([*self.reviewed.patients.tolist(), *self.exemplars.patients.tolist()], default=-1)

    def compute_evicted_moments(self, class_count: int) -> Moments:
        """Return the moments of the fitting images that are not in `fitting`, padded to `class_count` classes."""
        return self.moments.pad_classes(class_count) - self.fitting.compute_moments(class_count)

    def encode(self, guard_id: str) -> bytes:
        sections = {
            "moments": encode_keys(self.moments.to_tensors(), MOMENTS),
            **{
                key: encode_keys(getattr(self, name).to_columns(), FEATURE_SAMPLE)
                for name, key in MEMORY_SAMPLES.items()
            },
            "scores": {"examples": self.exemplar_scores},
        }
        metadata = {"format": MEMORY_FORMAT_VERSION, "guard": guard_id, "kinds": self.exemplar_labels}
        return MEMORY_FILE.encode(StoredFile(metadata, sections))


def read_memory(path: Path, guard_id: str) -> Memory | None:
    """Return the memory, or None if there is no file. A damaged file or another guard's is skipped with a warning."""
    if not path.exists():
        return None
    try:
        metadata, arrays = MEMORY_FILE.read(path)
        if metadata["format"] == 1:
            check_memory_tensor_names(path, arrays)
        if metadata["guard"] != guard_id:
            raise DemurError(f"{path} belongs to the guard {metadata['guard']}, and this one is {guard_id}")
    except DemurError as error:
        logger.warning("Continuing without the guard's memory: %s", error)
        return None
    sections = to_tensor_sections(arrays)
    return Memory(
        Moments(**decode_keys(sections["moments"], MOMENTS)),
        **{
            name: FeatureSample.from_columns(**decode_keys(sections[key], FEATURE_SAMPLE))
            for name, key in MEMORY_SAMPLES.items()
        },
        exemplar_scores=sections["scores"]["examples"],
        exemplar_labels=tuple(metadata["kinds"]),
    )
