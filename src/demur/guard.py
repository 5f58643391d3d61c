"""The guard: a classifier, its out-of-distribution (OOD) detectors and their conformal calibration."""

import os
import pickle
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, Unpack

import cloudpickle
import numpy as np
import torch

from demur.calibration.recalibration import recalibrate
from demur.calibration.summary import CalibrationSummary
from demur.comparison.records import GuardVersion
from demur.comparison.result import Comparison, compare_update, compare_versions
from demur.data.decoding import DecodedImages
from demur.data.sources import Inputs, LabeledData, load_calibration_data, load_inputs
from demur.decision.records import Decision
from demur.errors import DemurError
from demur.incremental.changes import format_changes, record_update
from demur.incremental.replay import ReplayDataset, check_memory
from demur.incremental.reviews import read_reviews
from demur.incremental.screening import screen_reviews
from demur.incremental.update import update_guard
from demur.inference.job import ScoringJob, track_frames
from demur.inference.journal import write_decisions
from demur.inference.predictor import Predictor, load_predictor
from demur.inference.scoring_graph import build_scoring_graph
from demur.inference.watch import WatchSession
from demur.models.runtime import limit_threads_after_fork, use_ieee_float32
from demur.models.torch.extractor import TorchExtractor, attach_hooks
from demur.options import (
    FilePath,
    InferenceKeywords,
    LearningKeywords,
    Names,
    PolicyKeywords,
    ScoringKeywords,
    check_keywords,
)
from demur.serialization.container import get_memory_path
from demur.serialization.guard_state import GuardState
from demur.serialization.memory import Memory, read_memory
from demur.serialization.schema import GUARD_FILE
from demur.utils import distributed
from demur.utils.outputs import check_output_path, write_files

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False, repr=False)
class Guard:
    """A classifier that accepts in-distribution (ID) images and defers out-of-distribution (OOD) ones.

    Create one with `demur.fit`, `demur.train` or `demur.load`. A guard is immutable. It can be copied, pickled, and
    used from several threads or worker processes.
    """

    _predictor: Predictor
    memory: Memory | None = None
    _comparison: Comparison | None = None

    @classmethod
    def from_state(cls, state: GuardState, memory: Memory | None = None) -> Self:
        return cls(Predictor.from_state(state), memory)

    def __repr__(self) -> str:
        settings = f"classes={self.classes}, detectors={self.detectors}, false_alarm={self.false_alarm}"
        return f"Guard(id={self.id!r}, {settings})"

    def __reduce__(self) -> tuple[Callable[[bytes], "Guard"], tuple[bytes]]:
        # One bytes object, so that multiprocessing does not move each tensor to shared memory, at a file descriptor
        # each. cloudpickle also handles a model whose class was defined in a script or a function.
        return _restore_pickled, (cloudpickle.dumps((self._predictor, self.memory)),)

    @property
    def state(self) -> GuardState:
        """The fitted modules and calibration tables. Their structure is internal and may change."""
        return self._predictor.state

    @property
    def id(self) -> str:
        """A 12-digit hash of everything that affects decisions."""
        return self._predictor.config.guard_id

    @property
    def classes(self) -> list[str]:
        """The names of the ID classes, in logit order."""
        return list(self._predictor.config.classes.names)

    @property
    def detectors(self) -> list[str]:
        """The names of the detectors. The first is the primary detector, whose score determines the decision."""
        return list(self._predictor.config.detectors)

    @property
    def false_alarm(self) -> float:
        """The target false-alarm rate: the fraction of ID images to defer."""
        return self._predictor.config.settings.false_alarm

    def info(self) -> dict[str, Any]:
        """Return the settings, as `demur info --json` prints them."""
        return self.state.to_metadata()

    def summary(self) -> CalibrationSummary:
        """Return the metrics to expect on ID images, as a dictionary that prints as the table that ends `demur fit`.

        It holds the accuracy, the fraction accepted, the error rate among those, the effect of each `max_error`, and
        the classes with too few images.
        """
        return CalibrationSummary.from_state(self.state)

    def changes(self) -> str:
        """Return what the last `learn` or `calibrate` changed, as that command prints it, or "" if there was none."""
        return format_changes(self.state.history)

    @check_keywords
    def save(self, path: FilePath) -> None:
        """Write the guard and its memory file. Existing files are replaced only after both new ones are complete.

        Args:
            path: The guard file. The memory file has the same name with `.memory` appended.
        """
        if not distributed.is_main_process():
            return
        guard_path, stored = check_output_path(path), self.state.to_stored()
        if self.state.classifier.extractor.int8_graph:
            scoring_graph = build_scoring_graph(self._predictor.get_torch_backend(torch.device("cpu"), "int8"))
            stored = scoring_graph.add_to(stored) if scoring_graph else stored
        files = {guard_path: GUARD_FILE.encode(stored)}
        if self.memory is not None:
            files[check_output_path(get_memory_path(path))] = self.memory.encode(self.id)
        write_files(files)

    @check_keywords
    def score(
        self,
        inputs: Inputs,
        *,
        output: FilePath | None = None,
        resume: bool = False,
        per: str = "image",
        keep: Names = None,
        split: str | None = None,
        probabilities: bool = False,
        candidates: bool = False,
        **keywords: Unpack[ScoringKeywords],
    ) -> "pd.DataFrame":
        """Return one row per image, with the decision `accept`, `defer`, or `error` if it cannot be scored.

        Args:
            inputs: Paths, tables, PIL images, arrays, tensors or a Dataset; or embeddings, for a guard fitted on those.
            output: Also write the rows to this CSV file, through a journal from which `resume` can continue.
        """
        if resume and not (output and _is_on_disk(inputs) and _is_on_disk(keywords.get("embeddings"))):
            raise DemurError("resume=True needs output=, and inputs given as paths: arrays may have changed unnoticed")
        source = load_inputs(inputs, self._predictor.build_table_options(keywords)).select_split(split)
        job = self._predictor.create_job(source, keywords, per, keep, probabilities, candidates)
        if output is None:
            return job.columns.to_data_frame(job.iter_decisions(source))
        decisions: list[Decision] = []
        write_decisions(job, source, check_output_path(output, source.input_paths), resume, decisions.append)
        return job.columns.to_data_frame(decisions)

    @check_keywords
    def calibrate(
        self,
        data: Inputs,
        *,
        unlabelled: bool = False,
        random_sample: bool = False,
        skip_bad: bool = False,
        **keywords: Unpack[ScoringKeywords],
    ) -> "Guard":
        """Return a new guard whose threshold is set on other ID images, such as a new site's. No detector is refitted.

        The new guard's `changes()` compares the two.

        Args:
            data: ID images that were not used for fitting. Invalid images, unlabelled images and other classes are
                excluded, since they would raise the threshold. If the data has splits, `val` is used.
        """
        predictor = self._predictor
        table_options, settings = predictor.build_table_options(keywords), predictor.build_policy_settings(keywords)
        runtime = predictor.build_runtime(keywords, require_calibration=False)
        source = load_calibration_data(data, table_options, predictor.config.classes, unlabelled)
        images = DecodedImages(
            predictor.preprocessing, runtime.get_worker_count(), skip_bad, table_options.ignore_groups
        )
        images.add(source.items, require_labels=False)
        state, calibration_sample = recalibrate(self.state, images, settings, runtime, random_sample)
        memory = self.memory and replace(self.memory, calibration=calibration_sample)
        new_version = GuardVersion(Predictor.from_state(state), memory, calibration_sample)
        return self._create_successor(new_version, "calibrate", images, keywords)

    @check_keywords
    def learn(
        self,
        data: LabeledData | None = None,
        unknown: Inputs | None = None,
        *,
        skip_bad: bool = False,
        **keywords: Unpack[LearningKeywords],
    ) -> "Guard":
        """Return a new guard, updated incrementally from reviewed images. It needs the memory, and no training image.

        Reviewed images never set the threshold. The new guard's `changes()` compares the two.

        Args:
            data: Reviewed images with labels, of known or new classes, or a store of cases. A user's model keeps its
                predictions, so the images that it misclassifies become examples to defer. A table that demur wrote
                needs a column `review`, or else `group` or `accept_suggestions`.
            unknown: Examples of OOD images. Similar images are then deferred.
        """
        runtime, table_options = self._predictor.build_runtime(keywords), self._predictor.build_table_options(keywords)
        check_memory(self.memory, "learn")
        with torch.inference_mode(False), use_ieee_float32(runtime.get_device()):
            reviews = read_reviews(self.state, data, unknown, table_options, runtime, skip_bad)
            reviews = screen_reviews(reviews, self.state, self._replay_dataset, keywords.get("new_class"))
            state, memory = update_guard(self.state, self._replay_dataset, reviews)
        new_version = GuardVersion(Predictor.from_state(state), memory)
        return self._create_successor(new_version, "learn", reviews.store.images, keywords)

    @check_keywords
    def embed(self, inputs: Inputs, *, split: str | None = None, **keywords: Unpack[InferenceKeywords]) -> np.ndarray:
        """Return the (N, D) float32 pooled features of the inputs, in the row order of `score`.

        Args:
            inputs: As for `score`. An unreadable image raises an error, since it would have no row.
        """
        self._predictor.build_runtime(keywords, require_calibration=False)  # rejects an exported file
        source, rows = load_inputs(inputs, self._predictor.build_table_options(keywords)).select_split(split), []
        job = self._predictor.create_job(source, ScoringKeywords(**keywords), with_features=True)
        for frame in track_frames(job.score_items(source.items), source.item_count, "Embedding"):
            if frame.prediction is None:
                raise DemurError(f"{frame.origin.path}: {frame.error}")
            rows.append(frame.prediction.pooled_features.ravel())
        return np.array(rows)

    @contextmanager
    @check_keywords
    def watch(
        self, model: Any, *, probabilities: bool = False, candidates: bool = False, **keywords: Unpack[PolicyKeywords]
    ) -> Iterator[WatchSession]:
        """Score every image that your own code passes to `model` inside a `with` block, using forward hooks.

        The block's object has `table()`, which returns the rows of `score`. The model runs once per image, and neither
        it nor its outputs change.

        Args:
            model: The torch module that the guard was fitted on, in evaluation mode.
        """
        extractor = self.state.classifier.extractor
        if not isinstance(extractor, TorchExtractor):
            raise DemurError(f"watch needs a guard around a torch network, not {extractor.kind!r}; use score instead")

        def create_job(device: torch.device, precision: str) -> ScoringJob:
            job_keywords = ScoringKeywords(**keywords, device=device, precision=precision)
            return self._predictor.create_job(None, job_keywords, probabilities=probabilities, candidates=candidates)

        session = WatchSession(create_job)
        with attach_hooks(extractor, model, self.state.detector_set.required_features, session.record_batch):
            yield session

    def _create_successor(
        self, version: GuardVersion, command: str, images: DecodedImages, keywords: InferenceKeywords
    ) -> "Guard":
        """Return the guard that `command` made from `images`, with its comparison to this one in its history."""
        old_version = GuardVersion(self._predictor, self.memory)
        comparison = compare_update(old_version, version, images, keywords.get("device"))
        state = record_update(version.predictor.state, command, comparison)
        return Guard(Predictor.from_state(state), version.memory, comparison)

    @cached_property
    def _replay_dataset(self) -> ReplayDataset:
        assert self.memory is not None
        return ReplayDataset(self.memory, self.state.classifier)


def get_predictor(guard: Guard) -> Predictor:
    """Return the predictor behind `guard`, from which every analysis creates its scoring job."""
    return guard._predictor


def get_comparison(guard: Guard) -> Comparison:
    """Return the comparison with its parent, with the changed rows, of a guard that `learn` or `calibrate` returned."""
    assert guard._comparison is not None
    return guard._comparison


def get_replay_dataset(guard: Guard) -> ReplayDataset:
    """Return the cached replay dataset of a guard that has its memory."""
    return guard._replay_dataset


def _is_on_disk(inputs: object) -> bool:
    """Return whether `inputs` holds only paths, whose size and modification time the journal can verify."""
    paths = inputs if isinstance(inputs, list | tuple) else [inputs]
    return all(isinstance(path, str | os.PathLike | None) for path in paths)


def _restore_pickled(pickled: bytes) -> Guard:
    limit_threads_after_fork()
    return Guard(*pickle.loads(pickled))


@check_keywords
def load(path: FilePath, model: Any = None, *, memory: bool = True) -> Guard:
    """Return the guard that a file holds.

    Args:
        path: A file written by `save`, `demur fit` or `demur train`; or FILE.onnx from `export`, which can only score.
        model: If the architecture is your own: the module with the weights that the guard was fitted on, or
            `file.py:function`.
        memory: Also read the `.memory` file if it exists. Scoring never needs it.
    """
    limit_threads_after_fork()
    predictor = load_predictor(path, model)
    if predictor.load_state is None:
        return Guard(predictor)
    return Guard.from_state(predictor.state, read_memory(get_memory_path(path), predictor.state.id) if memory else None)


@check_keywords
def compare(
    old: Guard | FilePath,
    new: Guard | FilePath,
    data: Inputs | None = None,
    unknown: Mapping[str, Inputs] | None = None,
    *,
    model: Any = None,
    new_model: Any = None,
    split: str | None = None,
    per: str = "image",
    **keywords: Unpack[ScoringKeywords],
) -> Comparison:
    """Return how many final decisions and labels differ between two guards on the same images.

    The result has the counts `changed_decisions` and `changed_labels`, and the DataFrame `changed_rows`. Each guard
    decides as `score` does, with its own preprocessing and settings unless a keyword overrides them for both.

    Args:
        old: The guard in use: a `Guard`, or the path of a guard file or of an exported file.
        new: The guard that would replace it, likewise.
        data: Anything that `score` takes, with or without labels. Default: the images in the guards' memories.
        unknown: Sets of out-of-distribution images, by name.
        model: As for `load`, for the guards that are given as paths.
        new_model: The same for `new`, if it differs.
    """
    if not isinstance(unknown, Mapping | None):
        raise DemurError(f"unknown= is a {type(unknown).__name__}; expected sets by name, such as {{'x-ray': images}}")
    guards = (
        load_compared_guard(old, model, data is None),
        load_compared_guard(new, model if new_model is None else new_model, data is None),
    )
    old_version, new_version = (GuardVersion(guard._predictor, guard.memory) for guard in guards)
    return compare_versions(old_version, new_version, data, unknown or {}, split, per, keywords)


def load_compared_guard(guard: Guard | FilePath, model: Any, with_memory: bool) -> Guard:
    """Return `guard`, which is loaded if it is a path. An exported file holds its model, so it ignores `model`."""
    if isinstance(guard, Guard):
        return guard
    if not isinstance(guard, str | os.PathLike):
        raise DemurError(f"expected a guard, or the path of a guard or of an exported file, not {type(guard).__name__}")
    return load(guard, None if Path(guard).suffix.lower() == ".onnx" else model, memory=with_memory)
