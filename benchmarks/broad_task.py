"""One task of the broad benchmark: its guard, and its test images with their pooled features."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import torch

import demur
from demur.benchmarking.protocol import Experiment
from demur.benchmarking.runner import ExperimentRunner
from demur.data.patients import group_by_shared_keys
from demur.data.sources import DataSource
from demur.decision.records import PRIMARY_DETECTOR, FramePrediction, ScoreBatch
from demur.guard import get_predictor
from demur.io.records import Item


@dataclass(frozen=True)
class ScoredImages:
    """Images and their predictions. These include the pooled features, so rescoring needs no forward pass."""

    items: list[Item]
    predictions: list[FramePrediction]

    def __len__(self) -> int:
        return len(self.items)

    def __add__(self, other: Self) -> Self:
        return type(self)(self.items + other.items, self.predictions + other.predictions)

    def __getitem__(self, selection: np.ndarray) -> Self:
        """Return the images that an index array or a Boolean mask selects."""
        indices = np.arange(len(self))[selection]
        return type(self)([self.items[index] for index in indices], [self.predictions[index] for index in indices])

    @property
    def labels(self) -> np.ndarray:
        return np.array([item.label for item in self.items])

    @property
    def patients(self) -> np.ndarray:
        return group_by_shared_keys([item.groups for item in self.items])

    @property
    def pooled_features(self) -> torch.Tensor:
        return torch.from_numpy(np.stack([prediction.pooled_features for prediction in self.predictions]))

    @torch.no_grad()
    def rescore(self, guard: demur.Guard) -> tuple[np.ndarray, np.ndarray]:
        """Return the (N,) OOD scores and deferral mask under any guard on the same backbone."""
        job = get_predictor(guard).create_job()
        outputs = job.backend.detector_session({"pooled_features": self.pooled_features.to(job.backend.device)})
        scores, probabilities, _ = (output.cpu().numpy() for output in outputs)
        is_pixel_outlier = [prediction.is_pixel_outlier for prediction in self.predictions]
        batch = ScoreBatch(np.where(is_pixel_outlier, np.inf, scores[:, PRIMARY_DETECTOR]), probabilities)
        return scores[:, PRIMARY_DETECTOR], ~job.policy.compute_accept_mask(batch)


@dataclass
class BroadTask:
    """A leave-classes-out task with one seed. The guard is fitted, and each image set scored, on first use."""

    runner: ExperimentRunner
    experiment: Experiment

    @cached_property
    def items(self) -> list[Item]:
        return self.runner.catalog.load_task_items(self.experiment.task)

    @cached_property
    def guard(self) -> demur.Guard:
        return self.runner.build_guard(self.experiment, DataSource(self.items), "")

    @cached_property
    def id_images(self) -> ScoredImages:
        return self._score(self.select_items("test", is_novel=False))

    @cached_property
    def novel_images(self) -> ScoredImages:
        return self._score(self.select_items("test", is_novel=True))

    @cached_property
    def shifted_items(self) -> dict[str, list[Item]]:
        """The OOD sets from another device and from other modalities."""
        return {
            name: [item for dataset in datasets for item in self.runner.catalog.load_unlabeled(dataset)]
            for name, datasets in self.experiment.task.get_ood_sets().items()
        }

    @cached_property
    def shifted_images(self) -> dict[str, ScoredImages]:
        return {name: self._score(items) for name, items in self.shifted_items.items()}

    def select_items(self, split: str, is_novel: bool) -> list[Item]:
        """Return the items of `split` in either the held-out classes or the in-distribution classes."""
        novel_classes = self.experiment.task.hold_out
        return [item for item in self.items if item.split == split and (item.label in novel_classes) == is_novel]

    def create_rng(self) -> np.random.Generator:
        """Return a new generator that depends only on the task's name and seed."""
        return np.random.default_rng([self.experiment.seed, *self.experiment.task.name.encode()])

    def sample_exemplars(self, label: str, count: int, rng: np.random.Generator) -> tuple[list[Item], ScoredImages]:
        """Return a novel class's exemplars, from the training split if it has any, and other patients' test images."""
        test_images = self.novel_images[self.novel_images.labels == label]
        candidates = [item for item in self.select_items("train", is_novel=True) if item.label == label]
        candidates = candidates or test_images.items
        exemplars = [candidates[index] for index in rng.choice(len(candidates), count, replace=False)]
        used_keys = {key for item in exemplars for key in (item.name, *item.groups)}
        is_independent = [used_keys.isdisjoint((item.name, *item.groups)) for item in test_images.items]
        return exemplars, test_images[np.array(is_independent)]

    def _score(self, items: list[Item]) -> ScoredImages:
        frames = get_predictor(self.guard).create_job(with_features=True).score_items(items)
        return ScoredImages(items, [frame.prediction for frame in frames])
