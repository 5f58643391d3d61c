"""Checks around calibration: excluding feature outliers from the data, and fitting and verifying the pixel check."""

from functools import partial
from itertools import compress
from typing import NamedTuple

import numpy as np
import torch

from demur.calibration.feature_store import FeatureStore
from demur.data.classes import Classes
from demur.data.cleaning import filter_outlier_mask, log_invalid_images
from demur.decision.calibration_table import CalibrationTable
from demur.decision.criteria import PolicySettings
from demur.decision.policy import Policy
from demur.decision.records import PRIMARY_DETECTOR, ScoreBatch
from demur.detectors.detector_set import DetectorSession, DetectorSet
from demur.detectors.fitting import FeatureSource, map_features
from demur.detectors.outliers import (
    MIN_OUTLIER_SAMPLE_SIZE,
    OUTLIER_SAMPLE_SIZE,
    OUTLIER_THRESHOLD,
    FeatureOutlierScorer,
    PixelCheck,
    compute_pixel_statistics,
    count_pixel_statistics,
    has_pixel_check,
)
from demur.errors import DemurError, format_option
from demur.inference.backend import PIXEL_STATISTICS
from demur.io.preprocessing import Preprocessing
from demur.models.classifier import ModelSpec
from demur.models.features import POOLING_NAMES, Features

CERTAIN_OUTLIER_THRESHOLD = 1.3 * OUTLIER_THRESHOLD
_UNUSUAL_PIXEL_FRACTION = 0.8  # of the largest pixel distance among the inliers
_MIN_FAR_OOD_DISTANCE = 4.0  # a synthetic image within so many standard deviations of an ID image is not far-OOD
_MIN_IMAGES_WITHOUT_MARGIN = 100  # then about 1% of a site's other images lie beyond all these


class ScoringRule(NamedTuple):
    """The parts of a guard that decide whether an image is out-of-distribution, given its features and pixels."""

    detector_set: DetectorSet
    policy: Policy
    pixel_check: PixelCheck | None


def get_mean_pool(features: Features) -> Features:
    """Return the (N, channels) spatial means of all layers, on the CPU, under the name `means`."""
    return {"means": features["pooled_features"][:, POOLING_NAMES.index("mean")].cpu()}


def _get_deep_layer_channels(model_spec: ModelSpec) -> tuple[int, ...]:
    """Return the channel counts after the first third of the layers. Those encode mostly color, which varies widely."""
    layer_channels = model_spec.layer_channels["pooled_features"]
    return layer_channels[len(layer_channels) // 3 :]


def get_deep_means(model_spec: ModelSpec, features: Features) -> Features:
    """Return the (N, channels) spatial means of the deeper layers, under the name `means`."""
    return {"means": get_mean_pool(features)["means"][:, -sum(_get_deep_layer_channels(model_spec)) :]}


@torch.no_grad()
def compute_feature_outlier_scores(
    store: FeatureSource, indices: np.ndarray, model_spec: ModelSpec
) -> tuple[FeatureOutlierScorer, np.ndarray]:
    """Return a scorer fitted on the first images, and all (N,) outlier scores. `indices` follow `store.order`."""
    get_means = partial(get_deep_means, model_spec)
    sample = map_features(store, indices[:OUTLIER_SAMPLE_SIZE], ["pooled_features"], get_means)["means"]
    scorer = FeatureOutlierScorer(sample, _get_deep_layer_channels(model_spec))

    def score_batch(features: Features) -> Features:
        return {"scores": scorer.compute_outlier_scores(get_means(features)["means"])}

    scores = [scorer.sample_outlier_scores]
    if len(indices) > OUTLIER_SAMPLE_SIZE:
        scores.append(map_features(store, indices[OUTLIER_SAMPLE_SIZE:], ["pooled_features"], score_batch)["scores"])
    return scorer, torch.cat(scores).numpy()


@torch.no_grad()
def find_feature_outliers(store: FeatureStore, indices: np.ndarray, model_spec: ModelSpec) -> np.ndarray:
    """Return the indices of gross outliers, such as another modality, and log them. `indices` follow `store.order`."""
    if len(indices) < MIN_OUTLIER_SAMPLE_SIZE:
        return indices[:0]
    scorer, scores = compute_feature_outlier_scores(store, indices, model_spec)
    is_outlier = scores > OUTLIER_THRESHOLD
    if is_outlier.any():
        is_outlier &= (scores > CERTAIN_OUTLIER_THRESHOLD) | _has_unusual_pixels(store, indices, ~is_outlier)
    if is_outlier.any():
        outliers = map_features(store, indices[is_outlier], ["pooled_features"], partial(get_deep_means, model_spec))
        is_subtype = scorer.find_subtypes(outliers["means"], outliers["labels"]).numpy()
        subtype_rows = np.flatnonzero(is_outlier)[is_subtype]
        is_outlier = filter_outlier_mask(store.images, indices, store.labels, is_outlier)
        is_outlier[subtype_rows] = False
    reason = "its features are far from all the others'"
    log_invalid_images(store.images, dict.fromkeys(indices[is_outlier].tolist(), reason))
    return indices[is_outlier]


def _has_unusual_pixels(store: FeatureStore, indices: np.ndarray, is_inlier: np.ndarray) -> np.ndarray:
    """Return an (N,) mask. A valid image can have outlying features, but its pixel statistics are then typical."""
    if not has_pixel_check(store.images.preprocessing):
        return np.ones(len(indices), bool)
    statistics = store.read_feature(indices, PIXEL_STATISTICS)
    distances = PixelCheck().fit(statistics[is_inlier], statistics[:0]).compute_distances(statistics).numpy()
    return distances > _UNUSUAL_PIXEL_FRACTION * distances[is_inlier].max()


def generate_far_ood_images(preprocessing: Preprocessing) -> dict[str, np.ndarray]:
    """Return synthetic (H, W, C) uint8 images that no guard should accept, by their description."""
    shape = (*preprocessing.size, preprocessing.channels)
    y, x = np.mgrid[-1 : 1 : shape[0] * 1j, -1 : 1 : shape[1] * 1j][..., None]
    images = {
        "a black image": np.zeros(shape),
        "a white image": np.full(shape, 255),
        "a plain grey image": np.full(shape, 128),
        "noise": np.random.default_rng(0).integers(256, size=shape),
        "vivid stripes": 255 * (np.sin(9 * x + 2 * np.arange(shape[2])) > 0),
        "a grey chequerboard": 255 * (np.sin(9 * x) * np.sin(9 * y) > 0),
    }
    return {name: np.broadcast_to(values, shape).astype(np.uint8) for name, values in images.items()}


@torch.no_grad()
def fit_pixel_check(
    store: FeatureStore,
    indices: np.ndarray,
    detector_set: DetectorSet,
    table: CalibrationTable,
    classes: Classes,
    settings: PolicySettings,
) -> PixelCheck | None:
    """Return the pixel check of the images at `indices`, or None if the inputs have no pixels.

    Raises DemurError if the guard would accept a synthetic far-OOD image, unless an ID image has similar pixel
    statistics, as the blank slices of a volume do.
    """
    if not has_pixel_check(store.images.preprocessing):
        return None
    check, descriptions = _fit_pixel_component(store, indices)
    rule = ScoringRule(detector_set, Policy(table, classes, PolicySettings(settings.false_alarm)), check)
    _check_none_accepted(_find_accepted_far_ood(store, rule, descriptions))
    return check


def _compute_far_ood_statistics(store: FeatureStore) -> torch.Tensor:
    """Return the (N, D) pixel statistics of the synthetic far-OOD images. There are none for volumes."""
    preprocessing = store.images.preprocessing
    if not preprocessing.is_image:
        return torch.zeros(0, count_pixel_statistics(preprocessing))
    pixels = np.stack(list(generate_far_ood_images(preprocessing).values()))
    return compute_pixel_statistics(torch.from_numpy(pixels), preprocessing)


def _fit_pixel_component(store: FeatureStore, indices: np.ndarray) -> tuple[PixelCheck, list[str]]:
    """Return a check of one component, and the descriptions of the synthetic images that resemble no ID image."""
    id_statistics, ood_statistics = store.read_feature(indices, PIXEL_STATISTICS), _compute_far_ood_statistics(store)
    check = PixelCheck().fit(id_statistics, ood_statistics)
    if not len(ood_statistics):
        return check, []
    distances = torch.cdist(check.whiten_statistics(ood_statistics), check.whiten_statistics(id_statistics)).amin(1)
    return check, list(compress(generate_far_ood_images(store.images.preprocessing), distances > _MIN_FAR_OOD_DISTANCE))


@torch.no_grad()
def extend_pixel_check(
    store: FeatureStore, indices: np.ndarray, old: ScoringRule, new: ScoringRule, is_shifted: bool
) -> PixelCheck | None:
    """Return a pixel check that passes the images at `indices`, and those that `old.pixel_check` was fitted on.

    A guard of format 1 has no check, nor any record of its training images' pixels. It gains one from these images,
    unless they are shifted from its own, which that check would then fail.

    Raises DemurError if the new guard would accept a synthetic far-OOD image that the old one deferred.
    """
    if not has_pixel_check(store.images.preprocessing):
        return None
    component, descriptions = _fit_pixel_component(store, indices)
    if (check := old.pixel_check) is None:
        check = None if is_shifted else component
    elif not check.covers(store.read_feature(indices, PIXEL_STATISTICS)):
        # Other modalities can lie within the margin, where the old site's threshold deferred them by their scores.
        if len(old.policy.table) >= _MIN_IMAGES_WITHOUT_MARGIN:
            check = check.remove_margin(_compute_far_ood_statistics(store))
        check = check.extend(component)
    if accepted := _find_accepted_far_ood(store, new._replace(pixel_check=check), descriptions):
        previously_accepted = _find_accepted_far_ood(store, old, accepted) if old.pixel_check else []
        _check_none_accepted([description for description in accepted if description not in previously_accepted])
    return check


def _find_accepted_far_ood(store: FeatureStore, rule: ScoringRule, descriptions: list[str]) -> list[str]:
    """Return the `descriptions` of those synthetic far-OOD images that `rule` accepts."""
    if not descriptions:
        return []
    preprocessing = store.images.preprocessing
    images = generate_far_ood_images(preprocessing)
    pixels = torch.from_numpy(np.stack([images[description] for description in descriptions]))
    if rule.pixel_check is not None:
        passes_check = ~rule.pixel_check(compute_pixel_statistics(pixels, preprocessing))
        pixels, descriptions = pixels[passes_check], list(compress(descriptions, passes_check))
    if not descriptions:
        return []
    scores, probabilities, _ = DetectorSession(rule.detector_set, store.session, store.device)(store.session(pixels))
    batch = ScoreBatch(scores[:, PRIMARY_DETECTOR].cpu().numpy(), probabilities.cpu().numpy())
    return list(compress(descriptions, rule.policy.compute_accept_mask(batch)))


def _check_none_accepted(descriptions: list[str]) -> None:
    if descriptions:
        raise DemurError(
            f"this guard would accept {descriptions[0]}, so it would not protect anyone. Look for invalid images in "
            f"the data, put fusion first in {format_option('detectors')}, or use a stronger model"
        )
