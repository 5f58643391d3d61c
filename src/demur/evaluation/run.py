"""A guard's decisions on labeled in-distribution (ID) test images and on out-of-distribution (OOD) sets."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from typing import NamedTuple, Self

import numpy as np

from demur.data.classes import Classes
from demur.data.patients import group_by_patient
from demur.data.sources import DataSource
from demur.decision.records import PRIMARY_DETECTOR, Decision, ScoredFrame
from demur.errors import DemurError, format_list
from demur.guard import Guard
from demur.inference.job import ScoringJob, track_frames
from demur.io.records import GroupKeys, Item, get_label_names
from demur.utils.console import logger

NOVEL_SET_NAME = "novel"


class ScoringFailure(NamedTuple):
    """An item that is excluded from all metrics."""

    item: Item
    reason: str

    def __str__(self) -> str:
        return f"{self.item.name}: {self.reason}"


class ScoredSample(NamedTuple):
    """One aggregation unit of `item`, which has `frame_count` frames, with the decision that each detector gives."""

    item: Item
    detector_decisions: tuple[Decision, ...]
    frame_count: int

    @property
    def decision(self) -> Decision:
        return self.detector_decisions[PRIMARY_DETECTOR]


@dataclass(frozen=True)
class SampleSet:
    """The N scored samples of one ID or OOD set. Every array has shape (N,).

    `error_count` counts failed images. `source_name` is empty for the ID and novel sets, which share one source.
    """

    samples: list[ScoredSample]
    classes: Classes
    error_count: int
    source_name: str = ""

    def __len__(self) -> int:
        return len(self.samples)

    def select(self, mask: np.ndarray) -> Self:
        return replace(self, samples=list(compress(self.samples, mask)))

    @property
    def decisions(self) -> list[Decision]:
        return [sample.decision for sample in self.samples]

    @cached_property
    def scores(self) -> np.ndarray:
        return self.get_scores(PRIMARY_DETECTOR)

    def get_scores(self, detector_index: int) -> np.ndarray:
        """Return one detector's scores. A secondary detector's non-finite scores become +inf, the most anomalous."""
        decisions = self.get_decisions(detector_index)
        scores = np.array([decision.prediction.scores[detector_index] for decision in decisions])
        return np.where(np.isfinite(scores), scores, np.inf)

    def get_decisions(self, detector_index: int) -> list[Decision]:
        return [sample.detector_decisions[detector_index] for sample in self.samples]

    def get_p_values(self, detector_index: int = PRIMARY_DETECTOR) -> np.ndarray:
        return np.array([decision.p_value for decision in self.get_decisions(detector_index)])

    def get_deferral_mask(self, detector_index: int = PRIMARY_DETECTOR) -> np.ndarray:
        return np.array([decision.outcome == "defer" for decision in self.get_decisions(detector_index)])

    def compute_ranking_scores(self, detector_index: int, per: str) -> np.ndarray:
        """Return scores for AUROC. Maxima over unequal frame counts compare only by p-value, so scores break ties."""
        scores = self.get_scores(detector_index)
        return scores if per == "image" else 1e-7 * np.arctan(scores) - self.get_p_values(detector_index)

    @cached_property
    def true_labels(self) -> np.ndarray:
        label_names = (self.classes.resolve_label(sample.item.label) for sample in self.samples)
        return np.array([" + ".join(names) or "no label" for names in label_names])

    @cached_property
    def true_findings(self) -> np.ndarray:
        """The (N, findings) mask of the true findings, for a multi-label guard."""
        return self.classes.encode_findings([sample.item.label for sample in self.samples])

    @cached_property
    def is_correct(self) -> np.ndarray:
        """Whether the label is the true one: no finding is missed, and none is added."""
        format_label = self.classes.format_label
        return np.array([sample.decision.label == format_label(sample.item.label) for sample in self.samples])

    @cached_property
    def group_keys(self) -> list[GroupKeys]:
        """Keys that are comparable across sets: a series id is unique only within its source, so it gets a prefix."""
        all_keys = (decision.origin.group_keys for decision in self.decisions)
        return [keys._replace(series=f"{self.source_name}/{keys.series}") for keys in all_keys]

    @cached_property
    def patient_ids(self) -> np.ndarray:
        return group_by_patient(self.group_keys)


@dataclass(frozen=True)
class EvaluationRun:
    """The scored sets of one evaluation. `error_count` includes unlabeled images, which belong to no set."""

    guard: Guard
    data_name: str
    job: ScoringJob
    id_set: SampleSet
    ood_sets: dict[str, SampleSet]
    error_count: int


def run_evaluation(
    guard: Guard, job: ScoringJob, labeled_source: DataSource, ood_sources: Mapping[str, DataSource]
) -> EvaluationRun:
    """Score all sources. Labeled images of a class that the guard lacks form the OOD set `NOVEL_SET_NAME`."""
    classes = job.policy.classes
    samples, failures = _score_source(job, labeled_source, "Scoring", require_labels=True)
    id_samples = [sample for sample in samples if classes.contains_label(sample.item.label)]
    novel_samples = [sample for sample in samples if not classes.contains_label(sample.item.label)]
    if not id_samples:
        raise DemurError(f"no image of a known class could be scored{format_list(map(str, failures))}")
    if novel_samples and NOVEL_SET_NAME in ood_sources:
        raise DemurError(f"the set name {NOVEL_SET_NAME!r} is taken by the images of unknown classes; use another name")
    is_id_failure = [classes.contains_label(item.label) for item, _ in failures if item.label is not None]
    id_set = SampleSet(id_samples, classes, is_id_failure.count(True))
    ood_sets = {NOVEL_SET_NAME: SampleSet(novel_samples, classes, is_id_failure.count(False))} if novel_samples else {}
    for name, source in ood_sources.items():
        ood_samples, ood_failures = _score_source(job, source, f"Scoring {name}", require_labels=False)
        if not ood_samples:
            raise DemurError(f"no image of the set {name!r} could be scored{format_list(map(str, ood_failures))}")
        ood_sets[name] = SampleSet(ood_samples, classes, len(ood_failures), name)
        failures += ood_failures
    if failures:
        logger.warning("Excluded %d images that could not be scored:%s", len(failures), format_list(map(str, failures)))
    return EvaluationRun(guard, labeled_source.name, job, id_set, ood_sets, len(failures))


def _score_source(
    job: ScoringJob, source: DataSource, description: str, require_labels: bool
) -> tuple[list[ScoredSample], list[ScoringFailure]]:
    items: list[Item] = []

    def record_items() -> Iterator[Item]:
        for item in source.items:
            items.append(replace(item, source=None) if source.is_streaming else item)  # frees a Dataset's pixels
            yield item

    scored_frames = list(track_frames(job.score_items(record_items()), source.item_count, description))
    if job.policy.classes.multi_label and job.policy.per == "series":
        _merge_series_findings(items, scored_frames)
    frame_counts = Counter(frame.origin.position for frame in scored_frames)
    policies = map(job.policy.with_detector, range(len(job.columns.detectors)))
    samples, failures = [], []
    for detector_decisions in zip(*(policy.decide(scored_frames) for policy in policies), strict=True):
        decision = detector_decisions[PRIMARY_DETECTOR]
        item = items[decision.origin.position]
        if require_labels and item.label is None:
            failures.append(ScoringFailure(item, "it has no label"))
        elif decision.outcome == "error":
            failures.append(ScoringFailure(item, decision.reason))
        else:
            samples.append(ScoredSample(item, detector_decisions, frame_counts[decision.origin.position]))
    return samples, failures


def _merge_series_findings(items: list[Item], frames: list[ScoredFrame]) -> None:
    """Give each item the true findings of its whole series, in place, as the series' predicted label has them."""
    positions_by_series: dict[str, set[int]] = defaultdict(set)
    for frame in frames:
        positions_by_series[frame.origin.group_keys.series].add(frame.origin.position)
    for positions in positions_by_series.values():
        if labels := [items[position].label for position in positions if items[position].label is not None]:
            findings = tuple(sorted({name for label in labels for name in get_label_names(label)}))
            for position in positions:
                items[position] = replace(items[position], label=findings)
