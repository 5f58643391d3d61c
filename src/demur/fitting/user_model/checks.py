"""Checks that a user's model is run as it was trained: its logit order, its preprocessing and `transform_input`.

Each check compares the model's predictions on a sample of labeled images under alternative settings.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeGuard

import numpy as np
import torch

from demur.calibration.feature_store import ExtractorRunner
from demur.data.classes import Classes
from demur.errors import DemurError, check_choice, format_option
from demur.fitting.dataset_preprocessing import list_common_resizings
from demur.fitting.prepare import PreparedData
from demur.io.preprocessing import IMAGENET_MEAN, IMAGENET_STD, Preprocessing, format_size
from demur.io.reader import read_frames
from demur.io.records import Item
from demur.models.extractor import Extractor, Normalizer
from demur.models.runtime import TorchRuntime
from demur.models.torch.extractor import TorchExtractor
from demur.utils.console import logger

_SCREENING_SAMPLE_SIZE = 64

_ORDER_MIN_IMAGES_PER_CLASS = 8
_ORDER_CONFIRMATION_FACTOR = 10
_ORDER_MIN_ACCURACY, _EXPLICIT_ORDER_MIN_ACCURACY = 0.45, 0.85  # of a new order, on the classes that it moves
_ORDER_MIN_Z_SCORE = 2.5

_COMMON_SIZES = (28, 32, 64, 96, 128, 160, 224, 256, 299, 384)
_COMMON_NORMALIZATIONS: Sequence[Any] = ((IMAGENET_MEAN, IMAGENET_STD), ((0.0,), (1.0,)), ((0.5,), (0.5,)))
_CONFIRMATION_SAMPLE_SIZE, _PRUNING_SAMPLE_SIZE, _MIN_IMAGES_PER_CLASS = 400, 12, 2
_MAX_SEARCH_STEPS = 3  # one each for size, resizing and normalization
_MIN_ACCURACY_GAIN, _MIN_ERROR_REDUCTION = 0.05, 0.25
_PREPROCESSING_ALPHA = 1e-4  # small, because the best of dozens of candidates is tested
# A model that collapses to one class can gain by collapsing to two, so most classes must have above-chance recall.
_MIN_ABOVE_CHANCE_FRACTION = 0.75

_BATCH_NORM_SAMPLE_SIZE, _TRANSFORM_INPUT_SAMPLE_SIZE = 48, 160
_MAX_BATCH_NORM_SHIFT = 0.2  # the wrong transform_input scales the input by 2.2, which alone is a shift of 0.8
_TRANSFORM_INPUT_ALPHA = 0.005


def sample_per_class(order: np.ndarray, labels: np.ndarray, count: int) -> np.ndarray:
    """Return the first `count` indices in `order` for each class in `labels`."""
    ordered_labels = labels[order]
    return np.concatenate([order[ordered_labels == label][:count] for label in np.unique(labels[labels >= 0])])


def predict_logits(
    runner: ExtractorRunner, read_batch: Callable[[np.ndarray], np.ndarray], indices: np.ndarray, cache: bool = False
) -> np.ndarray:
    """Return the (N, C) logits of the images at `indices`. `cache` keeps their features for fitting."""
    extract = runner.extract_and_cache if cache else runner.extract
    batches = np.split(indices, range(runner.batch_size, len(indices), runner.batch_size))
    return np.concatenate([extract(read_batch(batch))["logits"].numpy() for batch in batches])


def predict_classes(
    runner: ExtractorRunner, read_batch: Callable[[np.ndarray], np.ndarray], indices: np.ndarray, cache: bool = False
) -> np.ndarray:
    """Return the (N,) argmax of `predict_logits`."""
    return predict_logits(runner, read_batch, indices, cache).argmax(1)


def compute_confusion_matrix(labels: np.ndarray, predictions: np.ndarray, class_count: int) -> np.ndarray:
    """Return the (classes, classes) counts, with true classes as rows and predicted classes as columns."""
    return np.bincount(labels * class_count + predictions, minlength=class_count**2).reshape(class_count, class_count)


def match_classes_to_logits(confusion: np.ndarray) -> np.ndarray:
    """Return each class's logit index under the permutation that maximizes accuracy. Ties keep the current index."""
    from scipy.optimize import linear_sum_assignment

    return linear_sum_assignment(confusion + 0.1 * np.eye(len(confusion)), maximize=True)[1]


def compute_sign_test_p_value(was_correct: np.ndarray, is_correct: np.ndarray) -> float:
    """Return the one-sided p-value of the paired sign test that `is_correct` is more accurate than `was_correct`."""
    from scipy.stats import binom

    fixed_count, discordant_count = (is_correct & ~was_correct).sum(), (is_correct != was_correct).sum()
    return float(binom.sf(fixed_count - 1, discordant_count, 0.5))


def check_logit_order(runner: ExtractorRunner, prepared: PreparedData, is_explicit: bool) -> None:
    """Raise DemurError if a permutation of the classes is significantly more accurate than the current order."""
    class_count = len(prepared.classes)
    screening_count = max(_ORDER_MIN_IMAGES_PER_CLASS, _SCREENING_SAMPLE_SIZE // class_count)
    for images_per_class in (screening_count, _ORDER_CONFIRMATION_FACTOR * screening_count):
        indices = sample_per_class(prepared.splits.fit, prepared.labels, images_per_class)
        predictions = predict_classes(runner, prepared.images.read_pixels, indices, cache=True)
        confusion = compute_confusion_matrix(prepared.labels[indices], predictions, class_count)
        permutation = match_classes_to_logits(confusion)
        is_moved = permutation != np.arange(class_count)
        if not is_moved.any():
            return
    support, old_hits, new_hits = confusion.sum(1), confusion.diagonal(), confusion[:, permutation].diagonal()
    # A weak model that is biased toward one class can look better permuted, so every moved class must improve.
    all_improve = (new_hits > old_hits)[is_moved & (support > 0)].all()
    total, old_correct, new_correct = (counts[is_moved].sum() for counts in (support, old_hits, new_hits))
    is_accurate = new_correct >= (_EXPLICIT_ORDER_MIN_ACCURACY if is_explicit else _ORDER_MIN_ACCURACY) * total
    is_significant = new_correct - old_correct > _ORDER_MIN_Z_SCORE * np.sqrt(new_correct + old_correct)
    if all_improve and is_accurate and is_significant:
        names = prepared.classes.names
        suggestion = format_option("classes", ",".join(names[label] for label in np.argsort(permutation)))
        raise DemurError(
            f"the model's logits do not appear to be in the order {','.join(names)}: it classifies {old_correct} of "
            f"{total} images of the affected classes correctly, and {new_correct} with {suggestion}"
        )


@dataclass(frozen=True)
class _PreprocessingEvaluator:
    """Classifies the first frame of labeled `items`, decoding them again for each preprocessing."""

    runner: ExtractorRunner
    items: list[Item]
    labels: np.ndarray

    @cached_property
    def _logits_runner(self) -> ExtractorRunner:
        return ExtractorRunner(self.runner.extractor, ["logits"], self.runner.runtime)

    def sample_indices(self, sample_size: int) -> np.ndarray:
        """Return about `sample_size` random indices, balanced over the classes."""
        order = np.random.default_rng(0).permutation(len(self.items))
        images_per_class = max(_MIN_IMAGES_PER_CLASS, sample_size // len(np.unique(self.labels)))
        return sample_per_class(order, self.labels, images_per_class)

    def evaluate(self, preprocessing: Preprocessing, indices: np.ndarray) -> np.ndarray:
        """Return an (N,) mask of the items at `indices` that are classified correctly under `preprocessing`."""
        is_current = preprocessing == self.runner.extractor.preprocessing

        def read_batch(batch: np.ndarray) -> np.ndarray:
            frames = (next(read_frames(self.items[index], preprocessing)) for index in batch)
            blank = np.zeros((*preprocessing.size, preprocessing.channels), np.uint8)  # replaces an unreadable file
            pixels = np.stack([blank if frame.pixels is None else frame.pixels for frame in frames])
            return pixels if is_current else preprocessing.normalize(pixels)

        try:
            runner = self.runner if is_current else self._logits_runner
            return predict_classes(runner, read_batch, indices, cache=is_current) == self.labels[indices]
        except (RuntimeError, AssertionError, ValueError):  # the model does not accept this input size
            return np.zeros(len(indices), bool)


def check_preprocessing(runner: ExtractorRunner, items: list[Item], classes: Classes, is_size_explicit: bool) -> None:
    """Raise DemurError if the model is significantly more accurate on `items` under another common preprocessing."""
    items = [item for item in items if item.label is not None and classes.contains_label(item.label)]
    if not items:
        return
    evaluator = _PreprocessingEvaluator(runner, items, classes.encode([item.label for item in items]))
    current = runner.extractor.preprocessing
    best = _search_preprocessing(evaluator, current, is_size_explicit)
    if best == current:
        return
    indices = evaluator.sample_indices(_CONFIRMATION_SAMPLE_SIZE)
    was_correct, is_correct = evaluator.evaluate(current, indices), evaluator.evaluate(best, indices)
    labels = evaluator.labels[indices]
    recalls = np.array([is_correct[labels == label].mean() for label in np.unique(labels)])
    is_above_chance = (recalls > 1 / len(classes)).mean() >= _MIN_ABOVE_CHANCE_FRACTION
    is_large_gain = is_correct.sum() - was_correct.sum() >= _compute_min_gain(was_correct)
    if is_above_chance and is_large_gain and compute_sign_test_p_value(was_correct, is_correct) < _PREPROCESSING_ALPHA:
        raise DemurError(
            f"the preprocessing appears to differ from that used in training: the model classifies {was_correct.sum()} "
            f"of {len(indices)} images correctly with {_format_difference(current, best)}, and {is_correct.sum()} with "
            f"{_format_difference(best, current)}. Pass the options used in training, which may be close to the latter"
        )


def _compute_min_gain(is_correct: np.ndarray) -> float:
    """Return how many more images another preprocessing must classify correctly to be reported."""
    return max(_MIN_ACCURACY_GAIN * len(is_correct), _MIN_ERROR_REDUCTION * (~is_correct).sum())


def _search_preprocessing(evaluator: _PreprocessingEvaluator, current: Preprocessing, keep_size: bool) -> Preprocessing:
    """Return the best preprocessing by hill climbing on a small sample, or `current` if the gain is too small."""
    indices = evaluator.sample_indices(_SCREENING_SAMPLE_SIZE)
    best, best_correct = current, evaluator.evaluate(current, indices)
    min_correct_count = best_correct.sum() + _compute_min_gain(best_correct)
    if min_correct_count > len(indices):
        return current
    visited = {current}
    for _ in range(_MAX_SEARCH_STEPS):
        previous_best = best
        for candidate in _iter_neighbors(previous_best, keep_size):
            if candidate in visited or best_correct.all():
                continue
            visited.add(candidate)
            is_correct = _evaluate_with_pruning(evaluator, candidate, indices, best_correct)
            if is_correct.sum() > best_correct.sum():
                best, best_correct = candidate, is_correct
        if best == previous_best:
            break
    return best if best_correct.sum() >= min_correct_count else current


def _evaluate_with_pruning(
    evaluator: _PreprocessingEvaluator, candidate: Preprocessing, indices: np.ndarray, was_correct: np.ndarray
) -> np.ndarray:
    """Return the correctness mask of `candidate`, or `was_correct` if it fixes too few in a subset of the errors."""
    errors = np.random.default_rng(0).permutation(np.flatnonzero(~was_correct))
    subset, is_correct = errors[:_PRUNING_SAMPLE_SIZE], was_correct.copy()
    is_correct[subset] = evaluator.evaluate(candidate, indices[subset])
    if is_correct[subset].mean() < _MIN_ERROR_REDUCTION * (1 if len(subset) == len(errors) else 0.5):
        return was_correct
    if len(remaining := np.setdiff1d(np.arange(len(indices)), subset)):
        is_correct[remaining] = evaluator.evaluate(candidate, indices[remaining])
    return is_correct


def _iter_neighbors(base: Preprocessing, keep_size: bool) -> Iterator[Preprocessing]:
    """Yield the common preprocessings that differ from `base` in only the resizing, normalization or size."""
    for resizing in list_common_resizings(base.size):
        yield replace(base, **resizing)
    for mean, std in _COMMON_NORMALIZATIONS:
        if len(mean) != base.channels:
            mean, std = ((float(np.mean(values)),) * base.channels for values in (mean, std))
        yield replace(base, mean=mean, std=std)
    for side in () if keep_size else _COMMON_SIZES:
        crop_from = base.crop_from and max(side, round(np.max(base.crop_from) * side / max(base.size)))
        yield replace(base, size=(side, side), crop_from=crop_from)


def _format_difference(preprocessing: Preprocessing, reference: Preprocessing) -> str:
    """Return the options of `preprocessing` that differ from `reference`, as a user would pass them."""
    options: dict[str, object] = {}
    if preprocessing.size != reference.size:
        options["size"] = format_size(preprocessing.size)
    if (preprocessing.resize, preprocessing.crop_from) != (reference.resize, reference.crop_from):
        options["resize"] = preprocessing.resize
        if preprocessing.crop_from is not None:
            options["crop_from"] = format_size(preprocessing.crop_from)
    if (preprocessing.mean, preprocessing.std) != (reference.mean, reference.std):
        for name, values in (("mean", preprocessing.mean), ("std", preprocessing.std)):
            options[name] = ",".join(f"{value:g}" for value in (values if len(set(values)) > 1 else values[:1]))
    return " ".join(format_option(name, value) for name, value in options.items())


def _is_inception(extractor: Extractor) -> TypeGuard[TorchExtractor]:
    return isinstance(extractor, TorchExtractor) and extractor.architecture.is_inception


def set_transform_input(extractor: Extractor, value: bool | str) -> Extractor:
    """Return `extractor` with the user's `transform_input`, which is a bool, "yes" or "no"."""
    option = format_option("transform_input")
    if not _is_inception(extractor):
        raise DemurError(f"{option} applies only to torchvision:inception_v3 and torchvision:googlenet")
    if not isinstance(value, bool):
        check_choice(option, value, ("yes", "no"))
    return extractor.with_transform_input(value in (True, "yes"))


def infer_transform_input(extractor: Extractor, prepared: PreparedData, runtime: TorchRuntime) -> Extractor:
    """Return `extractor` with `transform_input` inferred from the images, if it is an Inception model that lacks it.

    torchvision enables this input rescaling only when it loads pretrained weights, and a state dict does not record it.
    """
    if not _is_inception(extractor) or extractor.architecture.transform_input is not None:
        return extractor
    variants = [extractor.with_transform_input(flag) for flag in (False, True)]
    order = np.random.default_rng(0).permutation(prepared.splits.fit)
    pixels = prepared.images.read_pixels(order[:_BATCH_NORM_SAMPLE_SIZE])
    match = _select_by_batch_norm(variants, pixels) or _select_by_accuracy(variants, prepared, order, runtime)
    if match is None:
        raise DemurError(
            f"cannot infer whether this {extractor.architecture.name} rescales its input, which changes its "
            f"predictions: pass {format_option('transform_input', 'yes')} if it was built from torchvision's "
            f"pretrained weights, or {format_option('transform_input', 'no')} if it was randomly initialized"
        )
    logger.info("Inferred from the images: transform_input=%s", match.architecture.transform_input)
    return match


def _select_by_batch_norm(variants: list[TorchExtractor], pixels: np.ndarray) -> TorchExtractor | None:
    """Return the only variant that matches the first batch norm's running statistics. None does if it was frozen."""
    images = Normalizer(variants[0].preprocessing)(torch.from_numpy(pixels))
    matches = [variant for variant in variants if _measure_shift(variant.model, images) < _MAX_BATCH_NORM_SHIFT]
    return matches[0] if len(matches) == 1 else None


@torch.no_grad()
def _measure_shift(model: Any, images: torch.Tensor) -> float:
    """Return how far the first convolution's statistics are from its batch norm's, in standard deviations."""
    stem = next(model.children())
    variance, mean = torch.var_mean(stem.conv(model._transform_input(images)), (0, 2, 3))
    variance, running_variance = variance + stem.bn.eps, stem.bn.running_var + stem.bn.eps
    mean_shift = (mean - stem.bn.running_mean) / running_variance.sqrt()
    return float(torch.hypot(mean_shift, (variance / running_variance).log() / 2).mean())


def _select_by_accuracy(
    variants: list[TorchExtractor], prepared: PreparedData, order: np.ndarray, runtime: TorchRuntime
) -> TorchExtractor | None:
    """Return the significantly more accurate variant, each under its best logit order, which is checked later."""
    if prepared.classes.multi_label:
        return None
    class_count = len(prepared.classes)
    indices = sample_per_class(order, prepared.labels, -(-_TRANSFORM_INPUT_SAMPLE_SIZE // class_count))
    labels, is_correct = prepared.labels[indices], []
    for variant in variants:
        runner = ExtractorRunner(variant, ["logits"], runtime)
        predictions = predict_classes(runner, prepared.images.read_pixels, indices)
        permutation = match_classes_to_logits(compute_confusion_matrix(labels, predictions, class_count))
        is_correct.append(permutation[labels] == predictions)
    worse, better = np.argsort(np.sum(is_correct, 1))
    p_value = compute_sign_test_p_value(is_correct[worse], is_correct[better])
    return variants[better] if p_value < _TRANSFORM_INPUT_ALPHA else None
