"""Both guards' decisions on the images that their memories hold, in sets by how each image was used."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from demur.calibration.feature_store import get_pixel_digests
from demur.comparison.fingerprints import compute_detector_id, compute_extractor_id
from demur.comparison.out_of_fold import compare_calibration_tables
from demur.comparison.records import ComparedSet, DecisionPair, GuardVersion, SetKind, decode_labels
from demur.comparison.replay import STORED_SCORES, Replayer
from demur.data.decoding import DecodedImages
from demur.errors import DemurError, format_command
from demur.inference.backend import PIXEL_STATISTICS
from demur.io.records import Item, Label
from demur.options import ScoringKeywords
from demur.reports.rendering import encode_thumbnail
from demur.serialization.memory import FeatureSample
from demur.stored_keys import MEMORY_PRECISIONS

_OLD, _NEW = 0, 1
# An image is counted once, in the first of these samples that holds it, so its latest review determines its set.
_SAMPLE_ORDER = (
    *((_NEW, name) for name in ("exemplars", "reviewed", "fitting", "tuning")),
    *((_OLD, "fitting"), (_OLD, "tuning"), (_NEW, "calibration"), (_OLD, "calibration")),
    *((_OLD, "exemplars"), (_OLD, "reviewed")),
)
# For each sample, the names of its sets: images in both memories, only in the old one, and only in the new one.
_SET_NAMES = {
    "calibration": ("calibration", "old calibration", "new calibration"),
    "fitting": ("fitted",) * 3,
    "tuning": ("fitted",) * 3,
    "reviewed": ("earlier reviews", "earlier reviews", "new reviews"),
    "exemplars": ("earlier examples", "earlier examples", "new examples"),
}
_INCOMPLETE_NOTE = "{} images are left out: they were stored in memory format 1, without the model's outputs."
_NO_PIXELS_NOTE = "The counts leave out the pixel check for {} images, since memory format 1 has no pixel statistics."
_PRECISION_NOTE = "{{}} images were stored in {stored}; in {default}, which scoring uses here, decisions can differ."


class MemoryUnavailableError(DemurError):
    """Raised if the two guards cannot be compared without images. `reason` says why."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason

    def __str__(self) -> str:
        return f"{self.reason}; give {format_command('compare')} the images to compare on, as DATA"


class MemoryComparison(NamedTuple):
    """The sets of stored images, an estimate from the calibration tables, and the limits of both as sentences."""

    sets: list[ComparedSet]
    out_of_fold: ComparedSet | None
    notes: list[str]


class _StoredRows(NamedTuple):
    """The rows of one memory sample that belong to one set. `indices` are their positions in that sample."""

    set_name: str
    sample_name: str
    sample: FeatureSample
    indices: np.ndarray
    labels: list[Label]


def create_replayers(old: GuardVersion, new: GuardVersion, keywords: ScoringKeywords) -> tuple[Replayer, Replayer]:
    """Return both guards' replayers, or raise `MemoryUnavailableError` if stored features cannot represent both."""
    versions = old, new
    if all(version.memory is None and version.calibration is None for version in versions):
        raise MemoryUnavailableError("neither guard has its memory, the file GUARD.memory")
    replayers = Replayer(old, keywords), Replayer(new, keywords)
    states = [version.predictor.state for version in versions if not version.is_exported]
    if len(states) == 1 or states[0].classifier.extractor is not states[1].classifier.extractor:
        extractor_ids = {
            getattr(replayer.scorer, "extractor_id", None)
            if version.is_exported
            else compute_extractor_id(version.predictor.state)
            for version, replayer in zip(versions, replayers, strict=True)
        }
        if None in extractor_ids:
            raise MemoryUnavailableError("the exported file is of a format that takes only images, not stored features")
        if len(extractor_ids) > 1:
            raise MemoryUnavailableError(
                "the guards differ in model or preprocessing, so they share no stored features"
            )
    if len(keys := dict.fromkeys(replayer.precision_key for replayer in replayers)) > 1:
        raise MemoryUnavailableError(f"the guards run in {' and '.join(keys)}, and a memory holds only one precision")
    feature_names = {name for replayer in replayers for name in replayer.scorer.feature_names}
    lacks_scores = STORED_SCORES in feature_names and (
        len(states) < 2 or compute_detector_id(states[0]) != compute_detector_id(states[1])
    )
    if lacks_scores or feature_names - set(FeatureSample._fields):
        raise MemoryUnavailableError("a primary detector needs features that the memory does not hold")
    return replayers


def compare_memories(
    versions: Sequence[GuardVersion], replayers: Sequence[Replayer], new_images: DecodedImages | None = None
) -> MemoryComparison:
    """Return both guards' decisions on each distinct image of either memory.

    `new_images` are those that `learn` or `calibrate` has just read, which gives their rows a path and a thumbnail.
    """
    sets: dict[str, ComparedSet] = {}
    note_counts, first_patient_id = Counter[str](), 0
    for rows in _iter_stored_rows(versions):
        for mask, precision_key in _split_by_precision(rows.sample, replayers, note_counts):
            sample = rows.sample.select(mask)
            items = [Item("", None, int(rows.indices[row]), rows.labels[row]) for row in np.flatnonzero(mask)]
            pairs = list(map(DecisionPair, *(replayer.decide(sample, precision_key) for replayer in replayers), items))
            pairs = _attach_images(pairs, sample.digests.tolist(), new_images) if new_images else pairs
            patients = first_patient_id + sample.patients.numpy()
            if earlier := sets.get(rows.set_name):
                pairs, patients = earlier.pairs + pairs, np.r_[earlier.patients, patients]
            kind: SetKind = "unknown" if rows.sample_name == "exemplars" else "known"
            sets[rows.set_name] = ComparedSet(rows.set_name, kind, pairs, patients, rows.sample_name != "calibration")
        first_patient_id += int(rows.sample.patients.max()) + 1
    has_held_out_set = bool(sets.keys() & {"calibration", "old calibration"})
    return MemoryComparison(
        [sets[name] for name in dict.fromkeys(chain.from_iterable(_SET_NAMES.values())) if name in sets],
        None if has_held_out_set else compare_calibration_tables(versions, replayers),
        [f"{note.format(count)} Compare on the images for exact counts." for note, count in (+note_counts).items()],
    )


def _split_by_precision(
    sample: FeatureSample, replayers: Sequence[Replayer], note_counts: Counter[str]
) -> Iterator[tuple[Tensor, str]]:
    """Yield (N,) masks of the rows that both guards can decide, each with the key of the calibration table to use.

    Adds the rows whose decisions may not be those of `score` to `note_counts`.
    """
    default_key = replayers[_NEW].precision_key
    is_complete = replayers[_OLD].find_complete_rows(sample) & replayers[_NEW].find_complete_rows(sample)
    note_counts[_INCOMPLETE_NOTE] += int((~is_complete).sum())
    if any(PIXEL_STATISTICS in replayer.scorer.feature_names for replayer in replayers):
        note_counts[_NO_PIXELS_NOTE] += int((is_complete & ~sample.has_values(PIXEL_STATISTICS)).sum())
    for code in sample.precision_codes[is_complete].unique().tolist():
        mask, key = (
            is_complete & (sample.precision_codes == code),
            MEMORY_PRECISIONS[code] if code >= 0 else default_key,
        )
        if key != default_key:
            note_counts[_PRECISION_NOTE.format(stored=key, default=default_key)] += int(mask.sum())
        yield mask, key if all(key in replayer.config.calibration for replayer in replayers) else default_key


def _get_sample(version: GuardVersion, name: str) -> FeatureSample:
    if version.memory is not None:
        return getattr(version.memory, name)
    return version.calibration if version.calibration and name == "calibration" else FeatureSample.create_empty()


def _iter_stored_rows(versions: Sequence[GuardVersion]) -> Iterator[_StoredRows]:
    seen_digests = torch.zeros(0, dtype=torch.long)
    for side, name in _SAMPLE_ORDER:
        version, sample = versions[side], _get_sample(versions[side], name)
        is_unseen = ~torch.isin(sample.digests, seen_digests)
        is_shared = torch.isin(sample.digests, _get_sample(versions[1 - side], name).digests)
        seen_digests = torch.cat([seen_digests, sample.digests])
        # A guard without a memory, such as an exported file, says nothing about which images are new.
        has_other_memory = versions[1 - side].memory is not None or version.calibration is not None
        set_names = np.where(
            is_shared.numpy() | (not has_other_memory), _SET_NAMES[name][0], _SET_NAMES[name][1 + side]
        )
        for set_name in dict.fromkeys(set_names[is_unseen.numpy()].tolist()):
            mask = is_unseen & torch.from_numpy(set_names == set_name)
            label_indices, labels = sample.labels[mask].tolist(), list[Label]()
            if name == "exemplars" and version.memory:
                labels += (version.memory.exemplar_labels[index] or None for index in label_indices)
            else:
                labels += decode_labels(label_indices, version.predictor.config.classes)
            yield _StoredRows(set_name, name, sample.select(mask), np.flatnonzero(mask), labels)


def _attach_images(pairs: list[DecisionPair], digests: list[int], images: DecodedImages) -> list[DecisionPair]:
    """Return `pairs`, with a path and a thumbnail for each changed image that is among `images`."""
    if not any(pair.has_changed for pair in pairs):
        return pairs
    indices = {digest: index for index, digest in enumerate(get_pixel_digests(images, np.arange(len(images))).tolist())}

    def attach_image(pair: DecisionPair, digest: int) -> DecisionPair:
        if digest not in indices or not pair.has_changed:
            return pair
        record, preprocessing, thumbnail = images.records[indices[digest]], images.preprocessing, None
        if preprocessing.form != "vector":
            thumbnail = encode_thumbnail(preprocessing, images.read_pixels([indices[digest]])[0])
        return pair._replace(item=Item(record.path, None, record.frame_index, pair.item.label), thumbnail=thumbnail)

    return list(map(attach_image, pairs, digests))
