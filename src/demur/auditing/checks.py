"""The audit's checks, one class for each kind of finding, and their registry `CHECKS`."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from demur.auditing.context import LISTING_THRESHOLD, MIN_IMAGES_FOR_OUTLIER_SCORES, AuditContext
from demur.auditing.label_noise import PRIOR_NOISE_RATE
from demur.data.classes import NO_FINDING, join_findings
from demur.detectors.outliers import OUTLIER_THRESHOLD
from demur.io.records import Frame, Label

_DUPLICATE_LEAK_SEVERITY, _PATIENT_LEAK_SEVERITY = 0.98, 0.85
_OUTLIER_SEVERITY, _MIN_OUTLIER_CONFIDENCE = 0.95, 0.1
_WRONG_LABEL_SEVERITY, _MISSING_LABEL_SEVERITY = 0.9, 0.5
_DUPLICATE_SEVERITY, _LABEL_CONFLICT_SEVERITY = 0.8, 0.97


class Finding(NamedTuple):
    """One row of an audit. `image` and `other` index decoded images; for an unreadable file `image` is its frame.

    `strength` is confidence times severity, in [0, 1]. `reason` contains no file name, unless the file is unreadable.
    """

    image: int | Frame
    strength: float
    reason: str
    other: int | None = None
    suggestion: str | None = None


class AuditCheck(ABC):
    """A kind of finding. `name` fills the column `finding`; `title` and `advice` head its section of the report."""

    name: str
    title: str
    advice: str

    @abstractmethod
    def iter_findings(self, context: AuditContext) -> Iterator[Finding]: ...

    def describe_skipped(self, context: AuditContext) -> str | None:
        """Return a sentence on what could not be checked, so that no findings is not mistaken for clean data."""
        return None

    def select_comparisons(self, finding: Finding, context: AuditContext) -> list[tuple[int, str]]:
        """Return the (index, caption) of each image that the report shows beside `finding`."""
        return [] if finding.other is None else [(finding.other, "Its duplicate")]


class UnreadableCheck(AuditCheck):
    """Files that are missing or cannot be decoded."""

    name = "unreadable"
    title = "Unreadable"
    advice = "These stop a fit. Repair or remove them."

    def iter_findings(self, context: AuditContext) -> Iterator[Finding]:
        return (Finding(frame, 1.0, frame.error) for frame in context.unreadable_frames)


class LeakCheck(AuditCheck):
    """Data leakage: images whose duplicate or patient is also in an earlier split."""

    name = "leak"
    title = "Leaks between splits"
    advice = "These make results look better than they are. Keep each image, and each patient, in one split."

    def iter_findings(self, context: AuditContext) -> Iterator[Finding]:
        findings = [*self._iter_patient_leaks(context), *self._iter_duplicate_leaks(context)]
        findings.sort(key=lambda finding: finding.strength)  # so that each image keeps its strongest finding
        return iter({finding.image: finding for finding in findings}.values())

    def _iter_patient_leaks(self, context: AuditContext) -> Iterator[Finding]:
        ranks, first_by_patient = context.split_ranks, dict[int, int]()
        for index in np.argsort(ranks, kind="stable").tolist():
            first = first_by_patient.setdefault(context.patient_ids[index], index) if ranks[index] else index
            if ranks[index] > ranks[first]:
                reason = f"its patient or series is also in {context.images.records[first].split}"
                yield Finding(index, _PATIENT_LEAK_SEVERITY, reason, first)

    def _iter_duplicate_leaks(self, context: AuditContext) -> Iterator[Finding]:
        ranks = context.split_ranks
        for group in context.duplicate_groups:
            indices = [index for index in group if ranks[index]]
            for index in indices:
                if ranks[index] > ranks[first := indices[0]]:
                    pair = context.get_pair(index, first)
                    reason = f"a copy of an image in {context.images.records[first].split}: {pair.description}"
                    yield Finding(index, _DUPLICATE_LEAK_SEVERITY * pair.confidence, reason, first)

    def describe_skipped(self, context: AuditContext) -> str | None:
        split_count = len(np.setdiff1d(context.split_ranks, [0]))
        return "Leaks were not checked, since the data has fewer than two splits." if split_count < 2 else None

    def select_comparisons(self, finding: Finding, context: AuditContext) -> list[tuple[int, str]]:
        assert isinstance(finding.image, int) and finding.other is not None
        is_duplicate = context.duplicate_ids[finding.image] == context.duplicate_ids[finding.other]
        return [(finding.other, "Its duplicate" if is_duplicate else "The same patient")]


class OutlierCheck(AuditCheck):
    """Invalid images, such as blank ones, and outliers in feature space."""

    name = "outlier"
    title = "Outliers"
    advice = "A guard fitted on these accepts similar images. Remove them; if they are valid, make them a class."

    def iter_findings(self, context: AuditContext) -> Iterator[Finding]:
        half_life = OUTLIER_THRESHOLD - LISTING_THRESHOLD  # the score increase that halves 1 − confidence
        for index in sorted({*context.invalid_reasons, *np.flatnonzero(context.outlier_scores).tolist()}):
            score = context.outlier_scores[index]
            reason = f"its features are {'far from' if score > OUTLIER_THRESHOLD else 'unusual among'} all the others'"
            if index in context.invalid_reasons:
                score, reason = score + OUTLIER_THRESHOLD + half_life, context.invalid_reasons[index]
            confidence = 1 - (1 - _MIN_OUTLIER_CONFIDENCE) * 0.5 ** ((score - LISTING_THRESHOLD) / half_life)
            yield Finding(index, _OUTLIER_SEVERITY * confidence, reason)

    def describe_skipped(self, context: AuditContext) -> str | None:
        if len(context.images) < MIN_IMAGES_FOR_OUTLIER_SCORES:
            return f"With fewer than {MIN_IMAGES_FOR_OUTLIER_SCORES} images, outliers are found only by their pixels."
        return None

    def select_comparisons(self, finding: Finding, context: AuditContext) -> list[tuple[int, str]]:
        assert isinstance(finding.image, int)
        label = context.feature_store.labels[finding.image]
        return [(index, "Typical") for index in context.select_typical_images(label)]


class LabelCheck(AuditCheck):
    """Labels that are probably wrong, or missing."""

    name = "label"
    title = "Doubtful labels"
    advice = "The other images suggest another class. A hard case looks the same, so have a specialist decide."

    def iter_findings(self, context: AuditContext) -> Iterator[Finding]:
        error_probability, predicted, _ = context.label_assessment
        labels, names = context.feature_store.labels, context.classes.names
        is_suspect = (labels >= 0) & (error_probability > PRIOR_NOISE_RATE) & (predicted != labels)
        for index in np.flatnonzero(is_suspect).tolist():
            name, strength = names[predicted[index]], _WRONG_LABEL_SEVERITY * error_probability[index]
            yield Finding(index, strength, f"it looks like the class {name}", suggestion=name)
        # A split with no labels at all is unlabeled by design.
        is_unlabeled = np.array([label is None for label in context.images.labels])
        in_labeled_split = np.isin(context.split_ranks, context.split_ranks[~is_unlabeled])
        for index in np.flatnonzero(is_unlabeled & in_labeled_split).tolist():
            suggestion = names[predicted[index]] if predicted[index] >= 0 else None
            yield Finding(index, _MISSING_LABEL_SEVERITY, "it has no label", suggestion=suggestion)

    def describe_skipped(self, context: AuditContext) -> str | None:
        is_assessed = (context.label_assessment.predicted_class >= 0) & (context.feature_store.labels >= 0)
        if count := int((context.is_usable & ~is_assessed).sum()):
            return (
                f"The labels of {count} images were not checked. That requires a single label, and at least two "
                "classes with a few images of other patients each."
            )
        return None

    def select_comparisons(self, finding: Finding, context: AuditContext) -> list[tuple[int, str]]:
        label = None if finding.suggestion is None else context.classes.get_index(finding.suggestion)
        return [] if label is None else [(index, "Typical") for index in context.select_typical_images(label)]


class DuplicateCheck(AuditCheck):
    """Duplicates within a split, and duplicates with conflicting labels."""

    name = "duplicate"
    title = "Duplicates"
    advice = "Where the labels agree, keep the second image, which is the better copy. Otherwise one label is wrong."

    def iter_findings(self, context: AuditContext) -> Iterator[Finding]:
        for group in context.duplicate_groups:
            conflicts = {finding.image: finding for finding in self._iter_label_conflicts(group, context)}
            yield from conflicts.values()
            first_by_split: dict[int, int] = {}
            for index in (index for index in group if index not in conflicts):
                if (first := first_by_split.setdefault(context.split_ranks[index], index)) != index:
                    pair = context.get_pair(index, first)
                    yield Finding(index, _DUPLICATE_SEVERITY * pair.confidence, f"a copy: {pair.description}", first)

    def _iter_label_conflicts(self, group: list[int], context: AuditContext) -> Iterator[Finding]:
        """Yield the duplicates whose label differs from the one with the lowest error probability."""
        labels = {index: label for index in group if (label := context.images.records[index].label) is not None}
        class_sets = {index: frozenset(context.classes.resolve_label(label)) for index, label in labels.items()}
        if len(set(class_sets.values())) < 2:
            return
        trusted = min(labels, key=lambda index: context.label_assessment.error_probability[index])
        for index, class_set in class_sets.items():
            if class_set != class_sets[trusted]:
                pair, suggestion = context.get_pair(index, trusted), format_label(labels[trusted])
                reason = f"a copy under another label: {pair.description}"
                yield Finding(index, _LABEL_CONFLICT_SEVERITY * pair.confidence, reason, trusted, suggestion)


def format_label(label: Label) -> str | None:
    return None if label is None else join_findings(label) or NO_FINDING


# In the order of the report's sections.
CHECKS: tuple[AuditCheck, ...] = (UnreadableCheck(), LeakCheck(), OutlierCheck(), LabelCheck(), DuplicateCheck())
