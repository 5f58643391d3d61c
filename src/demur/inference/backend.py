"""The interface between a scoring job and the backend that runs the model. It does not import torch."""

from typing import Any, NamedTuple, Protocol

import numpy as np

from demur.io.preprocessing import Preprocessing

SALIENCY_UNSUPPORTED = "saliency maps need gradients, which only a torch network for 2-D images provides"
PIXELS = "pixels"
"""The scoring graph's input for the (N, H, W, C) pixels that the reader returns."""
PIXEL_STATISTICS = "pixel_statistics"
"""The name of the pixel check's (N, S) input, among an image's features."""


class BatchOutputs(NamedTuple):
    """A backend's outputs for N images, as arrays, or as tensors inside torch code."""

    scores: Any  # (N, detectors)
    probabilities: Any  # (N, classes)
    reason_indices: Any  # (N,), into the backend's `reasons`
    is_pixel_outlier: Any  # (N,), true where the pixel check failed
    pooled_features: Any = None  # (N, pools, channels), if the job asked for them


class Backend(Protocol):
    """Runs a guard's model and detectors, from any thread. `precision_key` names its calibration table."""

    preprocessing: Preprocessing
    precision_key: str
    reasons: tuple[str, ...]

    @property
    def supports_saliency(self) -> bool: ...

    def predict(self, pixels: np.ndarray) -> BatchOutputs:
        """Return the outputs, as arrays, for (N, H, W, C) pixels."""

    def compute_saliency(self, pixels: np.ndarray) -> np.ndarray:
        """Return (N, H, W) maps in [0, 1] of each position's contribution to the primary detector's score."""
