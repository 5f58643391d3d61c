"""The false-alarm rate at awkward dataset sizes, and its division between exemplars and the primary detector."""

import numpy as np
import pytest
import torch
from embedding_population import EmbeddingPopulation, compute_deferral_rate

import demur
from demur.calibration.score_shift import compute_step_ratio, shift_scores
from demur.detectors.exemplars import EXEMPLAR_FALSE_ALARM_FRACTION, Exemplars, ExemplarScorer


def compute_mean_false_alarm_rate(class_count, dimension, row_count, seed_count):
    rates = []
    for seed in range(seed_count):
        population = EmbeddingPopulation(class_count, dimension, 8, seed)
        rates.append(
            compute_deferral_rate(demur.fit(population.sample_known(row_count)), population.sample_known(1000)[0])
        )
    return np.mean(rates)


def test_rate_holds_with_three_rows_per_class():
    assert 0.02 < compute_mean_false_alarm_rate(100, 128, 300, seed_count=5) < 0.055


@pytest.mark.parametrize(("dimension", "row_count"), [(768, 480), (128, 160)])
def test_rate_holds_where_a_fold_has_as_many_rows_as_principal_directions(dimension, row_count):
    assert 0.025 < compute_mean_false_alarm_rate(4, dimension, row_count, seed_count=3) < 0.075


@pytest.mark.parametrize("rows_per_class", [3, 5, 10, 40])
def test_step_ratio_matches_the_variance_of_a_class_mean(rows_per_class):
    labels, fold_ids = np.arange(100).repeat(rows_per_class), np.arange(100 * rows_per_class) % 10

    def compute_variance(group_ids):
        """The mean variance of a row's class mean, estimated without the row's group."""
        is_fitted = (labels[:, None] == labels) & (group_ids[:, None] != group_ids)
        return np.mean(1 / is_fitted.sum(1))

    fold_variance = compute_variance(fold_ids)
    expected = (fold_variance - 1 / rows_per_class) / (compute_variance(fold_ids // 2) - fold_variance)
    assert compute_step_ratio([labels[fold_ids == fold] for fold in range(10)]) == pytest.approx(expected)


@pytest.mark.parametrize("rate", [0.02, 0.05, 0.2])
def test_exemplars_take_a_fixed_fraction_of_any_rate(rate):
    def sample_id_images(count):
        return torch.randn(count).exp(), torch.nn.functional.normalize(torch.randn(count, 16))

    exemplars = Exemplars(
        torch.nn.functional.normalize(torch.randn(20, 16) + 1), torch.ones(20), torch.zeros(20).long()
    )
    scores, embeddings = sample_id_images(20_000)
    scorer = ExemplarScorer([""]).fit(exemplars, scores, embeddings.sum(1, keepdim=True) / 4)
    # At another site, every image is more similar to the exemplars and has a higher score.
    for score_offset, embedding_offset in ((0, 0), (2, 0.1)):
        scorer = scorer.recalibrate(scores + score_offset, (embeddings + embedding_offset) @ scorer.centroids.T)
        new_scores, new_embeddings = sample_id_images(200_000)
        adjusted, _ = scorer(new_scores + score_offset, new_embeddings + embedding_offset)
        base_rate = float((new_scores + score_offset > adjusted.quantile(1 - rate)).float().mean())
        assert 1 - base_rate / rate == pytest.approx(EXEMPLAR_FALSE_ALARM_FRACTION, abs=0.04)


def test_other_novel_class_keeps_its_deferrals():
    counts = np.zeros((2, 2))
    for seed in range(3):
        population = EmbeddingPopulation(3, 64, 4, seed)
        guard = demur.fit(population.sample_known(600))
        updated = guard.learn(unknown=population.sample_novel(0, 20))
        for novel_index in (0, 1):
            rows = population.sample_novel(novel_index, 1000)
            counts[novel_index] += [compute_deferral_rate(guard, rows), compute_deferral_rate(updated, rows)]
    learned_ratio, other_ratio = counts[:, 1] / counts[:, 0]
    assert learned_ratio > 1.3
    assert other_ratio > 0.88


def test_other_novel_class_keeps_its_deferrals_at_a_site_that_resembles_the_exemplars():
    population = EmbeddingPopulation(3, 64, 5, seed=0)
    guard, exemplars = demur.fit(population.sample_known(600)), population.sample_novel(0, 20)
    site_offset = 0.3 * exemplars.mean(0)
    site, other_class = population.sample_known(600)[0] + site_offset, population.sample_novel(1, 1000) + site_offset
    before, after = (
        compute_deferral_rate(version.calibrate(site, random_sample=True), other_class)
        for version in (guard, guard.learn(unknown=exemplars))
    )
    assert after > 0.88 * before


def test_guard_with_more_classes_than_dimensions_learns_and_discovers():
    population = EmbeddingPopulation(20, 16, 12, seed=0)
    guard = demur.fit(population.sample_known(400)).learn(population.sample_known(20), population.sample_novel(0, 9))
    rows, labels = population.sample_known(200)
    assert (guard.score(rows)["label"] == labels).mean() > 0.95
    found = demur.discover(guard, np.r_[rows, population.sample_novel(1, 30)])["found"]
    assert found[200:].mean() > 0.8 > 0.1 > found[:200].mean()


def test_per_class_rate_holds_after_learning_with_a_partial_memory(monkeypatch):
    monkeypatch.setattr("demur.calibration.feature_store.MAX_MEMORY_IMAGES", 300)
    population = EmbeddingPopulation(3, 32, 4, seed=0)
    guard = demur.fit(population.sample([0] * 1000 + [1] * 500 + [2] * 60), per_class=True)
    assert np.bincount(guard.memory.fitting.labels)[2] < 19
    for _ in range(2):
        guard = guard.learn(population.sample_known(9))
    rates = [compute_deferral_rate(guard, population.sample([label] * 1000)[0]) for label in range(3)]
    assert 0.02 < max(rates) < 0.1
    assert guard.summary()["classes"]["class 000"]["images"] < 300


def test_unscored_rows_shift_like_their_own_stratum():
    scores, strata = np.arange(10.0)[:, None], np.arange(10) % 2
    shifted = shift_scores(scores, np.arange(6), scores[:6] + 100 * strata[:6, None], strata)
    np.testing.assert_allclose(shifted[:, 0], scores[:, 0] + 100 * strata)
