"""Accumulators merge in any order to the statistics of all rows, and survive serialization."""

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load, save

from demur.stats.accumulators import BottomKSample, ClassRanges, Moments, merge_statistics


def compute_statistics(rows, labels, positions):
    ranges, sample = ClassRanges.from_rows(rows, labels, 3), BottomKSample.from_rows(7, positions, rows, labels)
    return {"moments": Moments.from_rows(rows, labels, 3), "nested": {"ranges": ranges, "sample": sample}}


def serialize_and_restore(accumulator):
    return type(accumulator)(**load(save(accumulator.to_tensors())))


@given(st.integers(0, 1000), st.integers(1, 12))
def test_merged_batches_equal_statistics_of_all_rows(seed, batch_count):
    rng = np.random.default_rng(seed)
    rows, labels, positions = rng.normal(5, 2, (40, 4)), np.arange(40) % 3, rng.permutation(40)
    batch_statistics = [
        compute_statistics(*(torch.tensor(column[indices]) for column in (rows, labels, positions)))
        for indices in np.array_split(rng.permutation(40), batch_count)
    ]
    moments_before_merge = serialize_and_restore(batch_statistics[0]["moments"])
    merged = merge_statistics(batch_statistics)
    moments, ranges, sample = map(serialize_and_restore, (merged["moments"], *merged["nested"].values()))

    class_means = np.stack([rows[labels == label].mean(0) for label in range(3)])
    within_class_covariance = np.cov((rows - class_means[labels]).T, bias=True)
    np.testing.assert_allclose(moments.class_means, class_means)
    np.testing.assert_allclose(moments.compute_covariance(), np.cov(rows.T, bias=True), atol=1e-9)
    np.testing.assert_allclose(moments.compute_within_class_covariance(), within_class_covariance, atol=1e-9)
    np.testing.assert_array_equal(ranges.low, [rows[labels == label].min(0) for label in range(3)])
    np.testing.assert_array_equal(ranges.high, [rows[labels == label].max(0) for label in range(3)])
    np.testing.assert_array_equal(sample.rows, rows[np.argsort(positions)[:7]])
    torch.testing.assert_close(batch_statistics[0]["moments"].to_tensors(), moments_before_merge.to_tensors())
