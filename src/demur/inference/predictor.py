"""The predictor: the single entry point from a guard, a guard file or an exported file to final decisions.

This module imports torch only when a job needs the torch backend.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from demur.data.sources import DataSource
from demur.data.tables import TableOptions
from demur.decision.criteria import PolicySettings
from demur.errors import DemurError, format_command, format_option
from demur.inference.backend import Backend
from demur.inference.columns import OutputColumns
from demur.inference.job import ScoringJob
from demur.inference.onnx_backend import ExportedBackend, Int8Backend
from demur.io.preprocessing import Preprocessing
from demur.models.runtime_options import RuntimeOptions
from demur.options import FilePath, InferenceKeywords, Names, ScoringKeywords, build_options, parse_names
from demur.serialization.exported import ExportedFile, read_exported_file
from demur.serialization.migrations import read_guard_file
from demur.serialization.schema import DecisionConfig, ScoringGraph, parse_metadata
from demur.utils.console import logger

if TYPE_CHECKING:
    import torch

    from demur.inference.torch_backend import TorchBackend
    from demur.models.runtime import TorchRuntime
    from demur.serialization.guard_state import GuardState


@dataclass(eq=False)
class Predictor:
    """Selects a backend and a precision for the given options, and creates scoring jobs on them.

    Attributes:
        load_state: Returns the torch modules. None for an exported file, which has none.
        create_onnx_backend: Takes a thread count. None if the predictor has no graph from pixels to scores.
    """

    config: DecisionConfig
    preprocessing: Preprocessing
    default_precision: str
    load_state: "Callable[[], GuardState] | None"
    create_onnx_backend: Callable[[int], Backend] | None = None
    _backends: dict[tuple[Any, ...], Any] = field(default_factory=dict, init=False)

    @classmethod
    def from_state(cls, state: "GuardState") -> Self:
        classifier = state.classifier
        config = DecisionConfig(state.id, classifier.classes, list(state.detectors), state.calibration, state.settings)
        return cls(config, classifier.extractor.preprocessing, state.precision, lambda: state)

    @classmethod
    def from_exported(cls, exported: ExportedFile) -> Self:
        precision = exported.description.precision
        return cls(exported.config, exported.preprocessing, precision, None, partial(ExportedBackend, exported))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_backends": {}}

    @cached_property
    def state(self) -> "GuardState":
        """The guard's torch modules, loaded on first use."""
        if self.load_state is None:
            raise DemurError(
                "an exported ONNX file can only score; this operation needs the guard file that "
                f"{format_command('export')} was given"
            )
        return self.load_state()

    def build_table_options(self, keywords: InferenceKeywords) -> TableOptions:
        """Return the options that list inputs in the form that this predictor takes."""
        return replace(build_options(TableOptions, keywords), form=self.preprocessing.form)

    def build_policy_settings(self, keywords: ScoringKeywords) -> PolicySettings:
        """Return the stored settings, overridden by those in `keywords`."""
        return self.config.settings.override(keywords)

    def create_job(
        self,
        source: DataSource | None = None,
        keywords: ScoringKeywords | None = None,
        per: str = "image",
        keep: Names = None,
        probabilities: bool = False,
        candidates: bool = False,
        with_features: bool = False,
    ) -> ScoringJob:
        """Validate the options and return a job for `source`. `with_features` keeps each frame's pooled features."""
        keywords, config = keywords or {}, self.config
        backend, runtime = self._select_backend(keywords, with_features)
        probability_classes = config.classes.names if probabilities else ()
        return ScoringJob(
            guard_id=config.guard_id,
            backend=backend,
            policy=config.get_policy(backend.precision_key, self.build_policy_settings(keywords), per, candidates),
            columns=OutputColumns.from_options(
                config.detectors, source or DataSource([]), parse_names(keep), per, probability_classes, candidates
            ),
            ignore_groups=build_options(TableOptions, keywords).ignore_groups,
            batch_size=runtime.get_batch_size(self.preprocessing, per_image=backend.precision_key == "int8"),
            worker_count=runtime.get_worker_count(),
        )

    def build_runtime(self, keywords: InferenceKeywords, require_calibration: bool = True) -> "TorchRuntime":
        """Return the torch runtime for `keywords`, in float32 if its precision lacks a required calibration table."""
        from demur.models.runtime import TorchRuntime

        runtime = build_options(TorchRuntime, keywords).with_default_precision(self.default_precision)
        if not self.state.classifier.extractor.int8_graph and runtime.precision == "int8":
            raise DemurError(f"this guard has no int8 graph; fit a new one with {format_option('precision', 'int8')}")
        precision_key = self.resolve_precision_key(runtime)
        if not require_calibration or precision_key in self.config.calibration:
            return runtime
        logger.info("Running in float32: the guard has no calibration for bfloat16 on %s", runtime.get_device().type)
        return replace(runtime, precision="fp32")

    def resolve_precision_key(self, runtime: "TorchRuntime") -> str:
        """Return the key of the calibration table for the precision in which the guard runs on `runtime`."""
        from demur.models.runtime import get_precision_key

        precision = runtime.resolve_precision(bool(self.state.classifier.extractor.int8_graph))
        return get_precision_key(runtime.get_device(), precision)

    def get_torch_backend(self, device: "torch.device", precision: str, with_features: bool = False) -> "TorchBackend":
        """Return the cached torch backend for `device` and `precision` (fp32, bf16 or int8)."""
        from demur.inference.torch_backend import TorchBackend

        state = self.state
        create = partial(TorchBackend, state.classifier.extractor, state.detector_set, state.pixel_check)
        return self._get_cached_backend(create, device, precision, with_features)

    def compute_embedding(self, pooled_features: np.ndarray) -> np.ndarray | None:
        """Return one frame's unit-norm embedding for cosine similarity, or None if the guard has no LDA."""
        import torch

        lda = self.state.classifier.heads.lda
        return None if lda is None else lda.compute_embeddings(torch.from_numpy(pooled_features[None]))[0].numpy()

    def _select_backend(self, keywords: ScoringKeywords, with_features: bool) -> tuple[Backend, RuntimeOptions]:
        """Return ONNX Runtime for an exported file or where torch would run the same int8 graph, and else torch."""
        options = build_options(RuntimeOptions, keywords)
        if self.load_state is None:
            _check_exported_options(options, self.default_precision)
        is_int8 = options.with_default_precision(self.default_precision).selects_int8 and not with_features
        if self.create_onnx_backend and (self.load_state is None or is_int8):
            return self._get_cached_backend(self.create_onnx_backend, options.get_model_thread_count()), options
        runtime = self.build_runtime(keywords)
        precision = runtime.resolve_precision(bool(self.state.classifier.extractor.int8_graph))
        return self.get_torch_backend(runtime.get_device(), precision, with_features), runtime

    def _get_cached_backend[B](self, create: Callable[..., B], *arguments: Any) -> B:
        key = os.getpid(), *arguments  # a forked worker may have inherited a backend whose lock is held
        if key not in self._backends:
            self._backends[key] = create(*arguments)
        return self._backends[key]


def load_predictor(path: FilePath, model: Any = None) -> Predictor:
    """Return the predictor of a guard file or an exported ONNX file. `model` is the user's own architecture.

    The file is read at once, so it may be replaced while the predictor is in use.
    """
    if Path(path).suffix.lower() == ".onnx":
        if model is not None:
            raise DemurError(f"{path} is an exported file, which holds its model: leave out {format_option('model')}")
        return Predictor.from_exported(read_exported_file(path))
    stored = read_guard_file(path)
    metadata, scoring_graph = parse_metadata(stored, path), ScoringGraph.from_stored(stored)

    def load_state() -> "GuardState":
        from demur.serialization.guard_state import restore_state

        return restore_state(stored, path, model)

    if scoring_graph is None or model is not None:
        return Predictor.from_state(load_state())
    config = DecisionConfig.from_stored(metadata, stored)
    predictor = Predictor(config, metadata.preprocessing, metadata.precision, load_state)

    def compute_saliency(pixels: np.ndarray) -> np.ndarray:
        return predictor.create_job(with_features=True).backend.compute_saliency(pixels)

    predictor.create_onnx_backend = partial(
        Int8Backend, stored, metadata.preprocessing, scoring_graph, compute_saliency
    )
    return predictor


def _check_exported_options(options: RuntimeOptions, precision: str) -> None:
    if options.precision not in (None, "auto", precision) or str(options.device) not in ("None", "auto", "cpu"):
        raise DemurError(
            f"this exported file runs in {precision} on the CPU, but precision is {options.precision!r} and device is "
            f"{options.device!r}: leave out {format_option('precision')} and {format_option('device')}"
        )
