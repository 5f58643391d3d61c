"""The backend that runs a classifier and its detectors in torch, on one device."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from demur.decision.records import PRIMARY_DETECTOR
from demur.detectors.base import APPEARANCE_REASON, Detector
from demur.detectors.detector_set import DetectorSession, DetectorSet
from demur.detectors.outliers import PixelCheck, compute_pixel_statistics
from demur.inference.backend import BatchOutputs
from demur.models.classifier import Pipeline
from demur.models.extractor import Extractor
from demur.models.features import Features
from demur.models.runtime import get_precision_key, use_ieee_float32


class TorchBackend(nn.Module):
    """A `Backend` whose `forward` is pure tensor code from pixels to `BatchOutputs`, so it can be exported to ONNX."""

    def __init__(
        self,
        extractor: Extractor,
        detector_set: DetectorSet,
        pixel_check: PixelCheck | None,
        device: torch.device,
        precision: str,
        with_features: bool = False,
    ) -> None:
        super().__init__()
        self.preprocessing, self.device = extractor.preprocessing, device
        self.precision_key, self.with_features = get_precision_key(device, precision), with_features
        self.reasons = (*detector_set.reasons, APPEARANCE_REASON)
        required_features = detector_set.required_features.union(["pooled_features"] if with_features else [])
        self.required_features = required_features
        with torch.inference_mode(False):
            extractor_session = extractor.create_session(required_features, device, precision)
            self.detector_session = DetectorSession(detector_set, extractor_session, device)
        self.pixel_check = pixel_check  # it stays on the CPU, where the pixels are
        # Tracking gradients in the first pass saves a second one, unless hooks also reduce inner layers.
        reuses_gradients = any(detector.reuses_gradients for detector in detector_set.detectors.values())
        has_layer_features = not required_features.isdisjoint(detector_set.model_spec.layer_channels)
        self.tracks_gradients = reuses_gradients and not has_layer_features
        self._lock = threading.Lock()

    @property
    def pipeline(self) -> Pipeline:
        return self.detector_session.pipeline

    @property
    def primary_detector(self) -> Detector:
        return self.detector_session.detectors[PRIMARY_DETECTOR]

    @property
    def supports_saliency(self) -> bool:
        return self.pipeline.model_spec.has_gradients

    def forward(self, pixels: Tensor) -> BatchOutputs:
        if self.tracks_gradients:
            with torch.enable_grad():
                inputs = self.pipeline.extractor_session.prepare_inputs(pixels).detach().requires_grad_()
                features = self.pipeline.forward_inputs(inputs)
        else:
            features = self.pipeline(pixels)
        return self.score_features(pixels, features)

    def score_features(self, pixels: Tensor, features: Features) -> BatchOutputs:
        """Return the outputs, as tensors, from (N, H, W, C) pixels and their features after the classifier heads."""
        statistics = None if self.pixel_check is None else compute_pixel_statistics(pixels, self.preprocessing).cpu()
        return self.score_statistics(statistics, features)

    def score_statistics(self, pixel_statistics: Tensor | None, features: Features) -> BatchOutputs:
        """Return the same from the pixel check's (N, S) input, which is None if the guard has no such check."""
        scores, probabilities, reason_indices = self.detector_session.score_features(features)
        if self.pixel_check is None:
            is_pixel_outlier = torch.zeros_like(reason_indices, dtype=torch.bool)
        else:
            is_pixel_outlier = self.pixel_check(pixel_statistics)
            reason_indices = reason_indices.cpu().masked_fill(is_pixel_outlier, len(self.reasons) - 1)
        pooled_features = features["pooled_features"] if self.with_features else None
        scores = scores[:, : len(self.detector_session.detectors)]
        return BatchOutputs(scores, probabilities, reason_indices, is_pixel_outlier, pooled_features)

    def predict(self, pixels: np.ndarray) -> BatchOutputs:
        with self._use_inference_settings(enable_gradients=False):
            return _to_arrays(self(torch.from_numpy(pixels)))

    def predict_from_features(self, pixels: Tensor, extractor_features: Features) -> BatchOutputs:
        """Return the outputs, as arrays, for features from a user's own forward pass. Both are on this device."""
        with self._use_inference_settings(enable_gradients=False):
            return _to_arrays(self.score_features(pixels, self.pipeline.heads(extractor_features)))

    def compute_saliency(self, pixels: np.ndarray) -> np.ndarray:
        pipeline, detector = self.pipeline, self.primary_detector
        with self._use_inference_settings(enable_gradients=True):
            return pipeline.extractor_session.compute_saliency(
                torch.tensor(pixels),
                pipeline.model_spec.get_extractor_features(detector.required_features),
                lambda features: detector.compute_saliency_target(features, pipeline.heads),
            )

    @contextmanager
    def _use_inference_settings(self, enable_gradients: bool) -> Iterator[None]:
        with (
            self._lock,
            torch.inference_mode(False),
            torch.set_grad_enabled(enable_gradients),
            use_ieee_float32(self.device),
        ):
            yield


def _to_arrays(outputs: BatchOutputs) -> BatchOutputs:
    return BatchOutputs(*(None if tensor is None else tensor.cpu().numpy() for tensor in outputs))
