"""Both guards' decisions on the user's images, each from its own scoring job."""

import heapq
import os
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import compress, repeat, tee
from pathlib import Path

import numpy as np

from demur.comparison.records import ComparedSet, DecisionPair, SetKind
from demur.data import in_memory
from demur.data.classes import Classes
from demur.data.output_tables import UnreviewedTableError
from demur.data.patients import group_by_patient
from demur.data.sources import DataSource, Inputs, is_table, load_inputs, load_labeled_data
from demur.data.tables import TableOptions
from demur.decision.records import Decision, ScoredFrame
from demur.errors import DemurError, format_option
from demur.inference.job import ScoringJob
from demur.io.records import MASK_LABEL, Item, Label
from demur.utils.console import track_progress

_DATA_SET_NAMES: dict[SetKind, str] = {"known": "known", "unknown": "novel", "unlabelled": "unlabelled"}

type JobPair = tuple[ScoringJob, ScoringJob]


def load_compared_data(data: Inputs, options: TableOptions, classes: Classes) -> DataSource:
    """Return the items of anything that `score` takes, with their labels if the data has any."""
    if isinstance(data, DataSource):
        return data
    if isinstance(data, Iterator) and not in_memory.is_dataset(data):
        data = list(data)
    if not _can_have_labels(data):
        return load_inputs(data, options)
    try:
        source = load_labeled_data(data, options, classes.dataset_class_names, allow_unlabeled=True)
    except DemurError as error:
        # A table of predictions lists images without labels, as does a directory that mixes splits and others.
        if isinstance(error, UnreviewedTableError) or _is_directory(data):
            return load_inputs(data, options)
        raise
    return source if source.missing_labels_error else replace(source, items=classes.interpret_items(source.items))


def _is_directory(data: Inputs) -> bool:
    return isinstance(data, str | os.PathLike) and Path(data).is_dir()


def _can_have_labels(data: Inputs) -> bool:
    if is_table(data) or _is_directory(data):
        return True
    if isinstance(data, str | os.PathLike):
        return Path(data).suffix.lower() == ".npz"
    has_entries = isinstance(data, list | tuple) and len(data) > 0 and isinstance(data[0], tuple | dict)
    return has_entries or in_memory.is_dataset(data) or in_memory.is_labeled_embeddings(data)


def compare_data(jobs: JobPair, source: DataSource) -> list[ComparedSet]:
    """Return the sets `known`, `novel` for the classes that both guards lack, and `unlabelled`, if they have images."""

    def get_kind(label: Label) -> str:
        if label is None or label == MASK_LABEL:
            return "unlabelled"
        return "known" if any(job.policy.classes.contains_label(label) for job in jobs) else "unknown"

    pairs = _score_pairs(jobs, source, "Comparing")
    patients, kinds = _group_patients(pairs), np.array([get_kind(pair.item.label) for pair in pairs])
    return [
        ComparedSet(name, kind, list(compress(pairs, kinds == kind)), patients[kinds == kind])
        for kind, name in _DATA_SET_NAMES.items()
        if kind in kinds
    ]


def compare_unknown_set(jobs: JobPair, name: str, source: DataSource, first_patient_id: int) -> ComparedSet:
    """Return the set `name` of out-of-distribution images, whose patient ids start at `first_patient_id`."""
    pairs = _score_pairs(jobs, source, f"Comparing {name}")
    return ComparedSet(name, "unknown", pairs, first_patient_id + _group_patients(pairs))


def _group_patients(pairs: Sequence[DecisionPair]) -> np.ndarray:
    """Return (N,) patient ids. Files that cannot be read have no pixels to tell them apart, so their positions do."""
    origins = [(pair.new if pair.old.outcome == "error" else pair.old).origin for pair in pairs]
    keys = [
        origin.group_keys if any(origin.group_keys.digest) else origin.group_keys._replace(digest=b"%d" % index)
        for index, origin in enumerate(origins)
    ]
    return group_by_patient(keys)


def _score_pairs(jobs: JobPair, source: DataSource, description: str) -> list[DecisionPair]:
    """Return both decisions on each unit. `source` is read once, since a loader may shuffle or augment its images."""
    items: list[Item] = []

    def record_items() -> Iterator[Item]:
        for item in source.items:
            items.append(replace(item, source=None) if source.is_streaming else item)  # frees a Dataset's pixels
            yield item

    # The jobs advance together, so `tee` holds only the items that one of them has prefetched.
    streams = [
        zip(repeat(side), job.score_items(job_items))
        for side, (job, job_items) in enumerate(zip(jobs, tee(record_items()), strict=True))
    ]
    merged = heapq.merge(*streams, key=lambda entry: entry[1].origin.position)
    frames: tuple[list[ScoredFrame], list[ScoredFrame]] = [], []

    def count_new_items(entry: tuple[int, ScoredFrame]) -> int:
        side, frame = entry
        return int(side == 0 and (len(frames[0]) < 2 or frames[0][-2].origin.position != frame.origin.position))

    for side, frame in track_progress(merged, description, source.item_count, count_new_items):
        frames[side].append(frame)
    if not frames[0]:
        raise DemurError("the data has no images")
    old, new = (_index_units(job.decide(scored), job.policy.per) for job, scored in zip(jobs, frames, strict=True))
    matches = sorted(_match_units(old, new), key=lambda match: match[0].origin.position)
    return [DecisionPair(*match, items[match[0].origin.position]) for match in matches]


def _index_units(decisions: Iterable[Decision], per: str) -> dict[Hashable, Decision]:
    """Return the decisions by a key that does not depend on the guard."""

    def get_key(decision: Decision) -> Hashable:
        origin = decision.origin
        if per == "image":
            return origin.position, origin.frame_index, origin.tile_corner
        return origin.position if per == "file" else origin.group_keys.series

    return {get_key(decision): decision for decision in decisions}


def _match_units(old: dict[Hashable, Decision], new: dict[Hashable, Decision]) -> Iterator[tuple[Decision, Decision]]:
    """Yield the (old, new) decisions on each unit. One error row stands for all the frames that a guard cannot read."""
    old_errors, new_errors = (
        {decision.origin.position: decision for decision in side.values() if decision.outcome == "error"}
        for side in (old, new)
    )
    for key in old | new:
        decision = old.get(key) or new[key]
        position = decision.origin.position
        old_decision, new_decision = old.get(key, old_errors.get(position)), new.get(key, new_errors.get(position))
        if key in old and key in new:
            yield old[key], new[key]
        elif decision.outcome == "error":
            continue  # it is paired with each frame that only the other guard has
        elif old_decision and new_decision:
            yield old_decision, new_decision
        else:
            raise DemurError(
                f"the two guards split {decision.origin.path} into different frames or tiles; compare whole files with "
                f"{format_option('per', 'file')}"
            )
