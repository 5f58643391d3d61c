"""Reading reviewed images, assigning each to fitting or to the exemplars to defer, and adding them to the memory."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

import numpy as np
import torch

from demur.calibration.feature_store import ExtractorRunner, FeatureStore, get_pixel_digests, read_feature_sample
from demur.calibration.tables import score_held_out
from demur.cases.repository import CaseRepository, is_case_store
from demur.data.classes import NO_FINDING, NO_SINGLE_CLASS, Classes
from demur.data.decoding import DecodedImages
from demur.data.output_tables import OOD_REVIEW
from demur.data.patients import group_by_patient
from demur.data.sources import Inputs, LabeledData, is_table, load_labeled_data, load_ood_inputs
from demur.data.tables import TableOptions
from demur.decision.policy import Policy
from demur.decision.records import PRIMARY_DETECTOR, ScoreBatch, mask_pixel_outliers
from demur.detectors.fitting import FoldModel
from demur.errors import DemurError, format_command, format_list, format_option
from demur.io.records import OOD_LABEL, Label, get_label_names, normalize_name
from demur.models.runtime import TorchRuntime
from demur.options import FilePath
from demur.serialization.guard_state import GuardState
from demur.serialization.memory import FeatureSample, Memory
from demur.utils.console import logger


class ReviewPredictions(NamedTuple):
    """A guard's (N,) outputs for the reviews. `base_scores` are the primary detector's, before the exemplar scorer."""

    base_scores: np.ndarray
    predicted_classes: np.ndarray
    labels: np.ndarray  # as in the column `label`
    is_accepted: np.ndarray


@dataclass(frozen=True)
class Reviews:
    """The distinct reviewed images and their features. A label is None for an image that was given as `unknown`.

    `screen_reviews` sets the two (N,) masks. A feature outlier is not fitted on, and a discarded review is no exemplar
    either.
    """

    store: FeatureStore
    labels: list[Label]
    is_feature_outlier: np.ndarray
    is_discarded: np.ndarray

    def get_patients(self) -> np.ndarray:
        return group_by_patient([self.store.images.records[index].group_keys for index in self.store.order])

    def get_label_keys(self, classes: Classes) -> list[Hashable]:
        return [_get_label_key(label, classes) for label in self.labels]

    def find_pixel_outliers(self, state: GuardState) -> np.ndarray:
        """Return the (N,) mask of the reviews that fail the guard's pixel check."""
        return self.store.find_pixel_outliers(self.store.order, state.pixel_check)

    def predict(self, state: GuardState) -> ReviewPredictions:
        """Return the guard's scores, labels and final decisions."""
        outputs = score_held_out(self.store, [FoldModel(state.detector_set, self.store.order)])
        scores, probabilities = outputs.scores, outputs.probabilities
        policy = Policy(state.calibration[self.store.precision_key], state.classifier.classes, state.settings)
        effective_scores = mask_pixel_outliers(scores[:, PRIMARY_DETECTOR], self.find_pixel_outliers(state))
        is_accepted = policy.compute_accept_mask(ScoreBatch(effective_scores, probabilities))
        base_scores = scores[:, -1 if state.exemplar_scorer else PRIMARY_DETECTOR]
        labels = np.array(policy.labeler.predict_labels(probabilities), object)
        return ReviewPredictions(base_scores, probabilities.argmax(1), labels, is_accepted)


def read_reviews(
    state: GuardState,
    data: LabeledData | None,
    unknown: Inputs | None,
    table_options: TableOptions,
    runtime: TorchRuntime,
    skip_bad: bool,
) -> Reviews:
    """Return the labelled images of `data`, outside any test split, and the `unknown` images, with their features."""
    if data is None and unknown is None:
        raise DemurError(
            f"{format_command('learn')} needs reviewed images with labels, or {format_option('unknown')}, or both"
        )
    main_input = unknown if data is None else data
    entries = main_input if isinstance(main_input, list | tuple) else [main_input]
    for keyword in ("group", "accept_suggestions"):
        if getattr(table_options, keyword) and not all(map(is_table, entries)):
            raise DemurError(f"{format_option(keyword)} selects rows of a table, and the reviewed images are no table")
    extractor, classes = state.classifier.extractor, state.classifier.classes
    images = DecodedImages(extractor.preprocessing, runtime.get_worker_count(), skip_bad)
    if is_case_store(data):
        if not (items := CaseRepository(cast(FilePath, data)).get_reviewed_items()) and unknown is None:
            raise DemurError(f"no case in {data} has had a review that its reviewers agree on")
        for item in items:  # a reviewer may type what a table's review would say
            if normalize_name(str(item.label)) == OOD_REVIEW and classes.get_index(OOD_REVIEW) is None:
                item.label = None
        images.add(classes.interpret_items(items), require_labels=False)
    elif data is not None:
        source = load_labeled_data(data, table_options, classes.dataset_class_names)
        images.add(item for item in classes.interpret_items(source.items) if item.split != "test")
    labels = [None if label == OOD_LABEL else label for label in images.labels]
    if unknown is not None:
        source = load_ood_inputs(unknown, table_options if data is None else table_options.drop_user_options())
        labels += [None] * len(images.add(source.items, require_labels=False))
    if not labels:
        raise DemurError("there is no reviewed image outside the test split, which is never learned from")
    indices = _deduplicate_reviews(images, labels, classes)
    runner = ExtractorRunner(extractor, state.detector_set.required_features | {"pooled_features"}, runtime)
    store = FeatureStore(runner, images, indices, np.full(len(images), NO_SINGLE_CLASS), "Running the model")
    return Reviews(store, [labels[index] for index in indices], *np.zeros((2, len(indices)), bool))


def _deduplicate_reviews(images: DecodedImages, labels: list[Label], classes: Classes) -> np.ndarray:
    """Return the index of each distinct image. One with conflicting labels is an error, or skipped if it is a frame
    that several volumes share."""
    first_indices: dict[int, int] = {}
    conflicts: dict[int, tuple[int, int]] = {}
    normalized_labels = [_get_label_key(label, classes) for label in labels]
    for index, digest in enumerate(get_pixel_digests(images, np.arange(len(images))).tolist()):
        if normalized_labels[index] != normalized_labels[first_indices.setdefault(digest, index)]:
            conflicts[digest] = first_indices[digest], index
    frame_counts = Counter(record.item_index for record in images.records)
    pairs = [[images.records[index] for index in pair] for pair in conflicts.values()]
    if pairs := [pair for pair in pairs if all(frame_counts[record.item_index] == 1 for record in pair)]:
        lines = (" and ".join(record.name for record in pair) for pair in pairs)
        raise DemurError(f"the same image was given two different labels:{format_list(lines)}")
    return np.array([index for digest, index in first_indices.items() if digest not in conflicts])


def _get_label_key(label: Label, classes: Classes) -> Hashable:
    """Return a key that is equal for labels that mean the same."""
    if label is None:
        return None
    if classes.contains_label(label):
        return classes.format_label(label)
    return frozenset(map(normalize_name, get_label_names(label)))


class ReviewAssignment(NamedTuple):
    """For each review: its class index and its label's name, and whether it is fitted on or is an exemplar to defer."""

    classes: Classes
    labels: np.ndarray
    label_names: np.ndarray
    is_fitted: np.ndarray
    is_exemplar: np.ndarray


def assign_reviews(reviews: Reviews, state: GuardState, predictions: ReviewPredictions) -> ReviewAssignment:
    """Return the use of each review. A cosine classifier can learn a class; a user's model cannot, so the images
    that it misclassifies become exemplars. So do those of a new name whose images are mostly outliers."""
    classes, is_trainable = state.classifier.classes, state.classifier.model_spec.has_cosine_classifier
    reviewed_classes = Classes.from_labels(label for label in reviews.labels if label is not None)
    is_pixel_outlier = reviews.find_pixel_outliers(state)
    is_outlier = is_pixel_outlier | reviews.is_feature_outlier
    if is_trainable:
        if reviewed_classes.multi_label:
            raise DemurError("some reviewed images have several labels or none, and this guard gives one to each image")
        classes = _add_new_classes(classes, reviewed_classes, reviewed_classes.encode(reviews.labels), is_outlier)
    is_learnable = np.array([label is not None and classes.contains_label(label) for label in reviews.labels])
    if not is_trainable:
        is_learnable &= np.array(list(map(classes.format_label, reviews.labels)), object) == predictions.labels
    is_fitted, is_exemplar = is_learnable & ~is_outlier, ~is_learnable & ~reviews.is_discarded
    _log_left_out(reviews, ~is_fitted & ~is_exemplar, is_pixel_outlier)

    def format_name(label: Label) -> str:
        if label is None:
            return ""
        names = (classes if classes.contains_label(label) else reviewed_classes).resolve_label(label)
        return ", ".join(sorted(names)) or NO_FINDING

    names = np.array(list(map(format_name, reviews.labels)), object)
    return ReviewAssignment(classes, classes.encode(reviews.labels), names, is_fitted, is_exemplar)


def _add_new_classes(
    classes: Classes, reviewed_classes: Classes, labels: np.ndarray, is_outlier: np.ndarray
) -> Classes:
    """Return `classes` and the new `reviewed_classes`, which the (N,) `labels` index, unless mostly outliers."""
    new_names = []
    for index, name in enumerate(reviewed_classes.names):
        if classes.get_index(name) is not None:
            continue
        if is_outlier[labels == index].mean() <= 0.5:
            new_names.append(name)
        else:
            logger.warning(
                f"{name!r} does not become a class, since its images are outliers: similar images are deferred. To "
                "classify them, fit a new guard with them"
            )
    return replace(classes, names=(*classes.names, *new_names), learned_count=classes.learned_count + len(new_names))


def _log_left_out(reviews: Reviews, is_left_out: np.ndarray, is_pixel_outlier: np.ndarray) -> None:
    if lines := [
        f"{reviews.store.images.records[reviews.store.order[index]].name}: "
        + ("it fails the pixel check" if is_pixel_outlier[index] else "its features are far from all the others'")
        for index in np.flatnonzero(is_left_out)
    ]:
        logger.warning(
            f"Left out {len(lines)} reviewed images that are outliers, which would distort the guard or make it accept "
            f"similar images. If they are valid, fit a new guard with them:{format_list(lines)}"
        )


class BufferUpdate(NamedTuple):
    """The new memory, the mask of the old calibration sample's rows that remain, and whether a refit is needed."""

    memory: Memory
    is_calibration_row_kept: np.ndarray
    needs_refit: bool


def update_memory(
    memory: Memory,
    reviews: Reviews,
    assignment: ReviewAssignment,
    predictions: ReviewPredictions,
    old_state: GuardState,
) -> BufferUpdate:
    """Return the memory with the reviews added. The latest review of an image replaces any earlier one.

    A review of a training or calibration image relabels it in place, and so never adds to the calibration. If it
    assigns none of the old classes, the image is removed from its sample.
    """
    store, labels = reviews.store, torch.from_numpy(assignment.labels)
    patients = reviews.get_patients()
    incoming = read_feature_sample(store, store.order, memory.next_review_patient_id + patients, old_state.detector_set)
    incoming = incoming._replace(
        labels=labels, fitted_labels=labels.where(labels >= 0, torch.from_numpy(predictions.predicted_classes))
    )
    is_fitted, is_exemplar = torch.from_numpy(assignment.is_fitted), torch.from_numpy(assignment.is_exemplar)
    has_old_class = (labels >= 0) & (labels < len(old_state.classifier.classes))
    removed_digests = incoming.digests[(is_fitted | is_exemplar) & ~has_old_class]
    samples = {
        name: _relabel_sample(getattr(memory, name).exclude(removed_digests), incoming.select(has_old_class))
        for name in ("fitting", "tuning", "calibration")
    }
    is_new = ~torch.isin(incoming.digests, torch.cat([sample.digests for sample in samples.values()]))
    is_fitted, is_exemplar = is_fitted & is_new, is_exemplar & is_new
    names = tuple(dict.fromkeys([*memory.exemplar_labels, *assignment.label_names[assignment.is_exemplar]]))
    name_indices = torch.tensor([names.index(name) if name in names else -1 for name in assignment.label_names])
    is_exemplar_kept = ~torch.isin(memory.exemplars.digests, incoming.digests)
    new_exemplars = incoming._replace(labels=name_indices).select(is_exemplar)
    new_exemplar_scores = torch.from_numpy(predictions.base_scores)[is_exemplar]
    class_count = len(assignment.classes)
    new_memory = replace(
        memory,
        moments=memory.compute_evicted_moments(class_count) + samples["fitting"].compute_moments(class_count),
        reviewed=FeatureSample.concatenate([memory.reviewed.exclude(incoming.digests), incoming.select(is_fitted)]),
        exemplars=FeatureSample.concatenate([memory.exemplars.select(is_exemplar_kept), new_exemplars]),
        exemplar_scores=torch.cat([memory.exemplar_scores[is_exemplar_kept], new_exemplar_scores]),
        exemplar_labels=names,
        **samples,
    )
    needs_refit = any(
        _get_labels_by_digest(getattr(new_memory, name)) != _get_labels_by_digest(getattr(memory, name))
        for name in (*samples, "reviewed")
    )
    return BufferUpdate(
        new_memory, ~torch.isin(memory.calibration_sample.digests, removed_digests).numpy(), needs_refit
    )


def _relabel_sample(sample: FeatureSample, corrections: FeatureSample) -> FeatureSample:
    corrected_labels = _get_labels_by_digest(corrections)
    labels = torch.tensor([corrected_labels.get(digest, -1) for digest in sample.digests.tolist()], dtype=torch.long)
    return sample._replace(
        labels=labels.where(labels >= 0, sample.labels), fitted_labels=labels.where(labels >= 0, sample.fitted_labels)
    )


def _get_labels_by_digest(sample: FeatureSample) -> dict[int, int]:
    return dict(zip(sample.digests.tolist(), sample.labels.tolist(), strict=True))
