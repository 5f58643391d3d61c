"""A model's outputs for a fixed input. They tell architectures apart that have the same tensor names and shapes."""

import numpy as np
import torch
from pydantic import BaseModel

from demur.models.extractor import ExtractorSession
from demur.models.runtime import use_ieee_float32

_MAX_VALUE_COUNT = 48
_SIGNIFICANT_DIGITS = 6
_TOLERANCE = 1e-3  # relative to the norm; float32 results differ between CPUs by about 1e-6


class ReferenceOutputs(BaseModel, extra="forbid", frozen=True):
    """Evenly spaced values of the logits and pooled features, for noise of the channels-first `input_shape`."""

    input_shape: tuple[int, ...]
    logits: tuple[float, ...]
    pooled_features: tuple[float, ...]

    def find_difference(self, other: "ReferenceOutputs") -> str | None:
        """Return the name of the first output that differs by more than rounding error, or None."""
        for name in ("pooled_features", "logits"):
            expected, actual = np.array(getattr(self, name)), np.array(getattr(other, name))
            tolerance = _TOLERANCE * np.linalg.norm(expected)
            if expected.shape != actual.shape or not np.linalg.norm(expected - actual) <= tolerance:
                return name.replace("_", " ")
        return None


def compute_reference_outputs(
    session: ExtractorSession, input_shape: tuple[int, ...], seed: int = 0
) -> ReferenceOutputs:
    """Return the outputs of a float32 CPU session. `seed` affects only a model that is stochastic."""
    noise = np.random.RandomState(0).standard_normal((1, *input_shape))  # NumPy never changes this generator's stream
    with torch.random.fork_rng([]), torch.no_grad(), use_ieee_float32(torch.device("cpu")):
        torch.default_generator.manual_seed(seed)
        features = session(torch.from_numpy(noise).float().movedim(1, -1).contiguous())

    def sample_values(name: str) -> tuple[float, ...]:
        values = features[name].flatten().tolist() if name in features else []
        indices = np.linspace(0, len(values) - 1, min(len(values), _MAX_VALUE_COUNT)).astype(int)
        return tuple(float(f"{values[index]:.{_SIGNIFICANT_DIGITS}g}") for index in indices)

    return ReferenceOutputs(
        input_shape=input_shape, logits=sample_values("logits"), pooled_features=sample_values("pooled_features")
    )
