"""Immutable, mergeable statistics: the sum of those of two batches or processes is that of their union."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

# The floor on a dead channel's standard deviation, relative to the mean standard deviation and to the mean magnitude.
_MIN_STD_RATIO, _MIN_MAGNITUDE_RATIO = 1e-3, 1e-6

type Statistics = Mapping[str, Any]
"""Accumulators by name. A value may itself be such a mapping."""


@dataclass(frozen=True, eq=False)
class Accumulator:
    """A statistic that merges with `+`. All its fields are tensors, so `cls(**to_tensors())` restores it."""

    def to_tensors(self) -> dict[str, Tensor]:
        return {field.name: getattr(self, field.name) for field in fields(self)}


def merge_statistics[K](parts: Iterable[Mapping[K, Any]]) -> dict[K, Any]:
    """Return the sum of `parts` under each key. Only the running total is held, so `parts` may be a stream."""
    total: dict[K, Any] = {}
    for part in parts:
        for key, value in part.items():
            if key in total:
                value = merge_statistics([total[key], value]) if isinstance(value, Mapping) else total[key] + value
            total[key] = value
    return total


@dataclass(frozen=True, eq=False)
class Moments(Accumulator):
    """The float64 (C,) counts and (C, D) sums by class, and the (D, D) sum of outer products or its (D,) diagonal."""

    counts: Tensor
    sums: Tensor
    squares: Tensor

    @classmethod
    def from_rows(cls, rows: Tensor, labels: Tensor | None = None, classes: int = 1, diagonal: bool = False) -> Self:
        """Return the moments of (N, D) `rows`. Without `labels`, all rows are of one class."""
        rows = rows.double()
        one_hot = rows.new_ones(len(rows), 1) if labels is None else F.one_hot(labels, classes).double()
        return cls(one_hot.sum(0), one_hot.T @ rows, rows.square().sum(0) if diagonal else rows.T @ rows)

    def __add__(self, other: Self) -> Self:
        return type(self)(self.counts + other.counts, self.sums + other.sums, self.squares + other.squares)

    def __sub__(self, subset: Self) -> Self:
        return type(self)(self.counts - subset.counts, self.sums - subset.sums, self.squares - subset.squares)

    def pad_classes(self, class_count: int) -> Self:
        """Return a copy that is extended to `class_count` classes with empty ones."""
        padding = class_count - len(self.counts)
        return type(self)(F.pad(self.counts, (0, padding)), F.pad(self.sums, (0, 0, 0, padding)), self.squares)

    @property
    def count(self) -> Tensor:
        return self.counts.sum()

    @property
    def mean(self) -> Tensor:
        return self.sums.sum(0) / self.count

    @property
    def class_means(self) -> Tensor:
        """The (C, D) class means. That of an empty class is zero."""
        return self.sums / self.counts.clamp(min=1)[:, None]

    @property
    def nonempty_class_means(self) -> Tensor:
        return self.class_means[self.counts > 0]

    def compute_covariance(self) -> Tensor:
        mean = self.mean
        return self.squares / self.count - (mean.square() if self.squares.ndim == 1 else mean.outer(mean))

    def compute_within_class_covariance(self) -> Tensor:
        """Return the covariance about the class means, pooled over all classes, in the shape of `squares`."""
        between = (self.sums * self.class_means).sum(0) if self.squares.ndim == 1 else self.sums.T @ self.class_means
        return (self.squares - between) / self.count

    def compute_clamped_std(self) -> Tensor:
        """Return the (D,) standard deviations, with a floor that makes them safe to divide by."""
        covariance = self.compute_covariance()
        std = (covariance if covariance.ndim == 1 else covariance.diagonal()).clamp(min=0).sqrt()
        return std.clamp(min=_MIN_STD_RATIO * std.mean() + _MIN_MAGNITUDE_RATIO * self.mean.abs().mean() + 1e-12)


@dataclass(frozen=True, eq=False)
class ClassRanges(Accumulator):
    """The (C, ...) elementwise minimum and maximum by class. Those of an empty class are infinite."""

    low: Tensor
    high: Tensor

    @classmethod
    def from_rows(cls, rows: Tensor, labels: Tensor, class_count: int) -> Self:
        infinity = rows.new_full((class_count, *rows.shape[1:]), torch.inf)
        index = labels.view(-1, *[1] * (rows.ndim - 1)).expand_as(rows)
        return cls(infinity.scatter_reduce(0, index, rows, "amin"), (-infinity).scatter_reduce(0, index, rows, "amax"))

    def __add__(self, other: Self) -> Self:
        return type(self)(torch.minimum(self.low, other.low), torch.maximum(self.high, other.high))


@dataclass(frozen=True, eq=False)
class BottomKSample(Accumulator):
    """A uniform random sample: the rows with the `size` lowest `positions` in a seeded shuffle, in that order."""

    size: Tensor
    positions: Tensor
    rows: Tensor
    labels: Tensor

    @classmethod
    def from_rows(cls, size: int, positions: Tensor, rows: Tensor, labels: Tensor) -> Self:
        indices = positions.argsort()[:size]
        if not torch.equal(indices, torch.arange(len(positions))):  # most batches are sorted, and a copy is costly
            positions, rows, labels = positions[indices], rows[indices], labels[indices]
        return cls(torch.tensor(size), positions, rows, labels)

    def __add__(self, other: Self) -> Self:
        if len(self.positions) == self.size and other.positions[0] > self.positions[-1]:
            return self
        pairs = (self.positions, other.positions), (self.rows, other.rows), (self.labels, other.labels)
        return self.from_rows(int(self.size), *map(torch.cat, pairs))
