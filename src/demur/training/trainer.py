"""The training loop, its learning rate schedule and its checkpoint."""

import io
import math
import re
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from demur import metrics
from demur.data.decoding import DecodedImages, iter_batches
from demur.errors import DemurError, describe_exception, format_option
from demur.fitting.prepare import PreparedData
from demur.models.torch.layout import ModelLayout
from demur.stored_keys import CHECKPOINT_NORMALIZER
from demur.training.recipes import TrainingObjective
from demur.utils import distributed
from demur.utils.console import logger, track_progress
from demur.utils.outputs import write_bytes

type EpochCallback = Callable[[int, TrainingObjective], None]
"""Called after each epoch with its number and the objective in evaluation mode. It must not affect training."""

_HALVING_FRACTION, _WARMUP_FRACTION = 0.31, 0.15  # of all steps


@dataclass(frozen=True)
class TrainingSchedule:
    """The first paper's step decay for random weights; a warm-up and a cosine decay for pretrained ones."""

    epochs: int
    batch_size: int
    learning_rate: float
    head_rate: float
    from_scratch: bool

    def compute_rate_factor(self, progress: float) -> float:
        """Return the fraction of the peak learning rate to use at `progress`, from 0 to 1."""
        if self.from_scratch:
            return 0.5 ** int(progress / _HALVING_FRACTION)
        if progress < _WARMUP_FRACTION:
            return 0.04 + 0.96 * progress / _WARMUP_FRACTION
        return (1 + math.cos(math.pi * (progress - _WARMUP_FRACTION) / (1 - _WARMUP_FRACTION))) / 2

    def build_optimizer(self, objective: TrainingObjective) -> torch.optim.Optimizer:
        head = list(objective.head.parameters())
        backbone = [parameter for parameter in objective.model.parameters() if id(parameter) not in map(id, head)]
        decay = 5e-4 if self.from_scratch else 0.01
        groups = [
            {"params": backbone, "peak": self.learning_rate},
            {"params": head, "peak": self.head_rate, "weight_decay": 0 if objective.recipe.divided_head else decay},
        ]
        optimizer_class = torch.optim.Adam if self.from_scratch else torch.optim.AdamW
        return optimizer_class(groups, betas=(0.9, 0.98), weight_decay=decay, fused=True)


@dataclass(frozen=True)
class TrainingOptions:
    """The user's options. None selects the default in `build_schedule`."""

    from_scratch: bool
    epochs: int | None
    learning_rate: float | None

    def __post_init__(self) -> None:
        if self.epochs is not None and self.epochs < 1:
            raise DemurError(f"{format_option('epochs')} must be at least 1, got {self.epochs}")
        if self.learning_rate is not None and not 0 < self.learning_rate < math.inf:
            raise DemurError(f"{format_option('learning_rate')} must be above 0 and finite, got {self.learning_rate}")

    @property
    def needs_gradient_steps(self) -> bool:
        return self.from_scratch or self.epochs is not None or self.learning_rate is not None

    def build_schedule(self, layout: ModelLayout, image_count: int, batch_size: int | None) -> TrainingSchedule:
        is_transformer = layout.hook_points["stages"][-1].tensor_format != "maps"
        epochs = self.epochs or (100 if self.from_scratch else 20)
        learning_rate = self.learning_rate or (3e-5 if is_transformer and not self.from_scratch else 1e-3)
        head_rate = learning_rate if self.from_scratch else max(learning_rate, 2e-3)
        # The paper's 128, or less if that would leave a small dataset with few steps.
        batch_size = batch_size or min(128, max(16, 2 ** int(math.log2(max(1, image_count / 32)))))
        return TrainingSchedule(epochs, batch_size, learning_rate, head_rate, self.from_scratch)


def get_checkpoint_path(output_path: Path) -> Path:
    return output_path.with_name(output_path.name + ".checkpoint")


def _rename_module(state_dict: dict[str, Any], old_name: str, new_name: str) -> dict[str, Any]:
    return {re.sub(rf"^{old_name}\.", f"{new_name}.", key): value for key, value in state_dict.items()}


class TrainingCheckpoint:
    """The training state after an epoch. It is rejected if its `settings`, all that the weights depend on, differ.

    Every key in its settings and its state is a stored key.
    """

    def __init__(self, path: Path | None, resume: bool, settings: dict[str, Any]) -> None:
        self.path, self.resume, self.settings = path, resume, settings

    def save(self, state: dict[str, Any]) -> None:
        if self.path and distributed.is_main_process():
            buffer = io.BytesIO()
            torch.save({"stamp": self.settings, **state}, buffer)
            write_bytes(self.path, buffer.getvalue())

    def load(self) -> dict[str, Any] | None:
        """Return the main process's checkpoint in every process, as machines need not share a file system."""
        return distributed.gather_objects(self._read() if distributed.is_main_process() else None)[0]

    def _read(self) -> dict[str, Any] | None:
        if self.path is None or not self.path.exists():
            if self.resume:
                logger.info("No checkpoint to resume from: starting at the first epoch")
            return None
        if not self.resume:
            raise DemurError(
                f"{self.path} holds an interrupted run, which training would overwrite: pass "
                f"{format_option('resume', True)} to continue it, or delete the file to restart"
            )
        try:
            state: dict[str, Any] = torch.load(self.path, map_location="cpu", weights_only=True)
            changed = [key for key, value in self.settings.items() if state["stamp"].get(key) != value]
        except Exception as error:  # torch raises many types for a corrupt file
            cause = describe_exception(error)
            raise DemurError(
                f"{self.path} is corrupt or from another version ({cause}); delete it to restart"
            ) from error
        if changed:
            raise DemurError(f"{self.path} is from a run with other {', '.join(changed)}; revert them, or delete it")
        return state


def _read_batch(images: DecodedImages, indices: Iterable[int]) -> Tensor:
    return torch.from_numpy(images.read_pixels(indices))


class Trainer:
    """Trains an objective. Each epoch is seeded separately, so a resumed run ends with the same weights."""

    def __init__(
        self,
        objective: TrainingObjective,
        data: PreparedData,
        outliers: DecodedImages | None,
        schedule: TrainingSchedule,
        device: torch.device,
        seed: int,
    ) -> None:
        self.data, self.outliers, self.schedule, self.device, self.seed = data, outliers, schedule, device, seed
        self.objective = objective.to(device).to(memory_format=torch.channels_last)
        self.optimizer = schedule.build_optimizer(objective)
        self.loss_module: nn.Module = objective
        if distributed.get_world_size() > 1:
            self.loss_module = nn.parallel.DistributedDataParallel(objective, broadcast_buffers=False)

    def run(self, checkpoint: TrainingCheckpoint, callback: EpochCallback | None = None) -> dict[str, Any]:
        """Train, leave the model on the CPU with the best epoch's weights, and return that epoch and its accuracy."""
        last_epoch, epochs = 0, self.schedule.epochs
        best: dict[str, Any] = {"epoch": 0, "balanced_accuracy": -1.0, "weights": None}
        if state := checkpoint.load():
            self.objective.load_state_dict(_rename_module(state["objective"], *reversed(CHECKPOINT_NORMALIZER)))
            self.optimizer.load_state_dict(state["optimiser"])
            last_epoch, best = state["epoch"], state["best"]
            logger.info("Resuming after epoch %d", last_epoch)
        start_time = time.monotonic()
        for epoch in range(last_epoch + 1, epochs + 1):
            use_margins = epoch > 1 or epochs == 1
            loss, accuracy = self.train_epoch(epoch, use_margins), self.compute_balanced_accuracy()
            if (use_margins or not self.objective.recipe.has_margins) and accuracy >= best["balanced_accuracy"]:
                weights = {key: value.clone() for key, value in self.objective.model.state_dict().items()}
                best = {"epoch": epoch, "balanced_accuracy": accuracy, "weights": weights}
            if callback:
                callback(epoch, self.objective)
            objective_state = _rename_module(self.objective.state_dict(), *CHECKPOINT_NORMALIZER)
            state = {"objective": objective_state, "optimiser": self.optimizer.state_dict()}
            checkpoint.save(state | {"epoch": epoch, "best": best})
            remaining_seconds = round((time.monotonic() - start_time) / (epoch - last_epoch) * (epochs - epoch))
            message = "Epoch %d of %d: loss %.3f, balanced accuracy %.1f%%, %d:%02d left"
            logger.info(message, epoch, epochs, loss, 100 * accuracy, *divmod(remaining_seconds, 60))
        model = self.objective.model.cpu().to(memory_format=torch.contiguous_format).eval()
        model.zero_grad()
        model.load_state_dict(best["weights"])
        return {"best_epoch": best["epoch"], "balanced_accuracy": best["balanced_accuracy"]}

    def train_epoch(self, epoch: int, use_margins: bool) -> float:
        """Train on one epoch of class-balanced batches, each split between the processes. Return the mean loss."""
        rank, world_size = distributed.get_rank(), distributed.get_world_size()
        rng = np.random.default_rng([self.seed, epoch])
        rank_seed = int(np.random.SeedSequence([self.seed, epoch, rank + 1]).generate_state(1)[0])
        torch.default_generator.manual_seed(rank_seed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(rank_seed)
        batches = self._sample_batches(rng, world_size)
        outlier_batches = rng.integers(len(self.outliers), size=batches.shape) if self.outliers else batches
        self.objective.train()
        total_loss = torch.zeros((), device=self.device)
        for step, indices in track_progress(enumerate(batches[:, rank]), f"Epoch {epoch}", len(batches)):
            factor = self.schedule.compute_rate_factor((epoch - 1 + step / len(batches)) / self.schedule.epochs)
            for group in self.optimizer.param_groups:
                group["lr"] = group["peak"] * factor
            outliers = _read_batch(self.outliers, outlier_batches[step, rank]) if self.outliers else None
            labels = torch.from_numpy(self.data.labels[indices]).to(self.device, non_blocking=True)
            loss = self.loss_module(_read_batch(self.data.images, indices), labels, outliers, use_margins)
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
            total_loss += loss.detach()
        if not distributed.reduce_sum(total_loss).isfinite():
            option = format_option("learning_rate")
            raise DemurError(f"the loss became NaN or infinite in epoch {epoch}; try a lower {option}")
        if world_size > 1:  # each process has batch norm statistics of its own shard
            for buffer in self.objective.model.buffers():
                if buffer.is_floating_point():
                    buffer.copy_(distributed.reduce_sum(buffer.contiguous()) / world_size)
        return total_loss.item() / (len(batches) * world_size)

    def _sample_batches(self, rng: np.random.Generator, world_size: int) -> np.ndarray:
        """Return (steps, ranks, images) indices by systematic sampling: each count is within 1 of its expectation."""
        indices, shard_size = self.data.splits.fit, max(2, self.schedule.batch_size // world_size)
        labels = self.data.labels[indices]
        shape = math.ceil(len(indices) / (shard_size * world_size)), world_size, shard_size
        weights = 1 / np.bincount(labels)[labels]
        quantiles = (np.arange(math.prod(shape)) + rng.random()) / math.prod(shape) * weights.sum()
        sampled = np.searchsorted(weights.cumsum(), quantiles).clip(max=len(indices) - 1)
        return np.asarray(indices[rng.permutation(sampled)].reshape(shape))

    @torch.no_grad()
    def compute_balanced_accuracy(self) -> float:
        """Return the balanced accuracy on the tuning split."""
        self.objective.eval()
        shard = self.data.splits.tune[distributed.get_rank() :: distributed.get_world_size()]
        pairs: list[tuple[int, int]] = []
        for batch in iter_batches(shard.tolist(), self.schedule.batch_size):
            logits = self.objective.compute_logits(self.objective.normalizer(_read_batch(self.data.images, batch)))
            pairs += zip(self.data.labels[batch].tolist(), logits.argmax(1).tolist(), strict=True)
        labels, predictions = zip(*(pair for part in distributed.gather_objects(pairs) for pair in part), strict=True)
        return metrics.balanced_accuracy(labels, predictions)
