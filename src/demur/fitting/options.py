"""The options that `fit` and `train` share, validated and with their defaults."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch

from demur.data import sources
from demur.data.image_options import ImageOptions
from demur.data.sources import DataSource
from demur.data.tables import TableOptions
from demur.decision.criteria import PolicySettings
from demur.detectors.registry import check_detector_names
from demur.errors import DemurError, format_option
from demur.fitting.dataset_preprocessing import infer_dataset_preprocessing
from demur.io.records import get_input_form
from demur.models.extractor import ModelRequest
from demur.models.features import GRAM_ORDERS
from demur.models.runtime import TorchRuntime, use_ieee_float32
from demur.options import FilePath, FittingKeywords, Names, build_options, parse_names, select_fields

_MAX_GRAM_ORDERS = 10


@dataclass(frozen=True)
class FitOptions:
    """The parsed `FittingKeywords`.

    `calibrate_all_precisions=False` calibrates only the precision in use, for a guard that is evaluated and discarded.
    """

    table: TableOptions
    runtime: TorchRuntime
    image_options: ImageOptions
    policy: PolicySettings
    detectors: Names = "fusion"
    hold_out: Names = None
    calibrate_on: Any = None
    tune_on: Any = None
    layers: Names = None
    head: str | None = None
    gram_orders: int = GRAM_ORDERS
    seed: int = 0
    skip_bad: bool = False
    calibrate_all_precisions: bool = True

    @classmethod
    def from_keywords(cls, keywords: FittingKeywords) -> "FitOptions":
        return cls(
            build_options(TableOptions, keywords),
            build_options(TorchRuntime, keywords),
            build_options(ImageOptions, keywords),
            build_options(PolicySettings, keywords),
            **select_fields(cls, keywords),
        )

    def __post_init__(self) -> None:
        check_detector_names(parse_names(self.detectors), self.tune_on is not None)
        if not 1 <= self.gram_orders <= _MAX_GRAM_ORDERS:
            raise DemurError(
                f"{format_option('gram_orders')} must be between 1 and {_MAX_GRAM_ORDERS}, not {self.gram_orders}"
            )
        if not 0 <= self.seed < 2**32:
            raise DemurError(f"{format_option('seed')} must be between 0 and {2**32 - 1}, not {self.seed}")

    def build_model_request(
        self, model: Any, weights: FilePath | None, source: DataSource, *, is_backbone: bool
    ) -> ModelRequest:
        """Return the request that opens `model`, with the preprocessing of a Dataset inferred from its transform."""
        layers, example = tuple(parse_names(self.layers)), sources.get_example_input(source)
        # A user's model, like their Dataset, was given JPEGs that were decoded in full.
        image_options = replace(self.image_options, draft_jpeg=is_backbone and source.dataset is None)
        if source.dataset is not None and get_input_form(example) == "image":
            image_options = infer_dataset_preprocessing(source.dataset, example, image_options, self.calibrate_on)
        return ModelRequest(model, is_backbone, weights, image_options, example, layers, self.head, self.gram_orders)

    @contextmanager
    def use_seed(self) -> Iterator[None]:
        """Seed torch and use IEEE float32, then restore the caller's random state and settings."""
        device = self.runtime.get_device()
        forked_rng = torch.random.fork_rng([device] if device.type == "cuda" else [])
        with forked_rng, torch.inference_mode(False), use_ieee_float32(device):
            torch.default_generator.manual_seed(self.seed)
            yield
