"""The records of a comparison: the two guard versions, and their paired decisions by set."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from demur.data.classes import Classes, split_findings
from demur.decision.records import Decision
from demur.inference.predictor import Predictor
from demur.io.records import Item, Label
from demur.serialization.memory import FeatureSample, Memory

type SetKind = Literal["known", "unknown", "unlabelled"]


class GuardVersion(NamedTuple):
    """One side of a comparison. `calibration` holds the images of `calibrate` for a guard that has no memory."""

    predictor: Predictor
    memory: Memory | None = None
    calibration: FeatureSample | None = None

    @property
    def is_exported(self) -> bool:
        return self.predictor.load_state is None


class DecisionPair(NamedTuple):
    """Both guards' decisions on one unit of `item`, which holds its true label.

    An image from a memory has no source, and no name unless it was just read; a JPEG `thumbnail` then shows it.
    """

    old: Decision
    new: Decision
    item: Item
    thumbnail: bytes | None = None

    @property
    def frame_index(self) -> int:
        """The frame's index in its file or, for an image without a name, in its sample of the memory."""
        return max(self.item.row, self.old.origin.frame_index, self.new.origin.frame_index)

    @property
    def has_changed_decision(self) -> bool:
        return self.old.outcome != self.new.outcome

    @property
    def has_changed_label(self) -> bool:
        """Whether the labels differ, in more than the order of their findings. An error row has no label."""
        old, new = self.old.label, self.new.label
        return old != new and (old is None or new is None or set(split_findings(old)) != set(split_findings(new)))

    @property
    def has_changed(self) -> bool:
        return self.has_changed_decision or self.has_changed_label


class ComparedSet(NamedTuple):
    """The N pairs of one set of images, and their (N,) patient ids, which are comparable across sets.

    The images of an `unknown` set should be deferred. With `is_in_sample`, a guard was fitted on them.
    """

    name: str
    kind: SetKind
    pairs: list[DecisionPair]
    patients: np.ndarray
    is_in_sample: bool = False


def decode_labels(indices: Sequence[int], classes: Classes) -> list[Label]:
    """Return stored true labels. The single class that is stored of a multi-label image does not give its findings."""
    return [None if index < 0 or classes.multi_label else classes.names[index] for index in indices]
