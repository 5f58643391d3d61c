"""`discover`: false discovery rate (FDR) control and power in simulation, and its table, summary and report."""

import re
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from gaussian_features import (
    compute_scores,
    fit_guard,
    register_pixel_source,  # noqa: F401
    sample_id_items,
    sample_items,
)
from sklearn.metrics import adjusted_rand_score

import demur
from demur import DemurError
from demur.data.sources import DataSource
from demur.decision.conformal import ConformalPValues
from demur.demo import synthetic
from demur.discovery.search import estimate_label_shift_weights, select_discoveries
from demur.stats.clustering import cluster_unit_vectors


@pytest.fixture(scope="module")
def guards():
    return [fit_guard(sample_id_items(150, np.random.default_rng(seed))) for seed in range(6)]


def discover_items(guard, items, **options):
    return demur.discover(guard, DataSource(items), **options)


def drop_patient_ids(items):
    return [replace(item, groups=()) for item in items]


ID_BATCH_SAMPLERS = {
    "training proportions": lambda rng: sample_id_items(15, rng),
    "only the hard class": lambda rng: sample_items("hard", 45, rng),
    "only an easy class": lambda rng: sample_items("a", 45, rng),
    "few patients": lambda rng: sample_id_items(2, rng, images_per_patient=8, correlation=0.7),
    "duplicates": lambda rng: drop_patient_ids(sample_id_items(5, rng)) * 3,
    "near duplicates": lambda rng: drop_patient_ids(sample_id_items(5, rng, images_per_patient=3, correlation=0.98)),
}


@pytest.mark.parametrize("sample_batch", ID_BATCH_SAMPLERS.values(), ids=ID_BATCH_SAMPLERS)
def test_discover_controls_fdr_on_id_batch(sample_batch, guards):
    """The bound is 10%. Over 120 runs, a true rate of 10% exceeds 16% with probability 1/40."""
    rng = np.random.default_rng(1)
    assert np.mean([discover_items(guard, sample_batch(rng))["found"].any() for guard in guards * 20]) <= 0.16


def test_discover_controls_fdr_with_few_calibration_patients():
    rng, has_discovery = np.random.default_rng(2), []
    options = {"images_per_patient": 10, "correlation": 0.5}
    for _ in range(6):
        guard = fit_guard(sample_id_items(8, rng, **options))
        has_discovery += [discover_items(guard, sample_id_items(2, rng, **options))["found"].any() for _ in range(10)]
    assert np.mean(has_discovery) <= 0.16


@pytest.mark.parametrize("bound", [0.1, 0.3])
def test_joint_scores_control_fdr_and_improve_auroc(bound, guards):
    rng, false_fractions, recalls, aurocs = np.random.default_rng(3), [], [], []
    for guard in guards * 5:
        items = sample_id_items(33, rng) + sample_items("new0", 20, rng)
        table, single_scores = discover_items(guard, items, false_discovery=bound), compute_scores(guard, items)
        false_fractions.append(table["found"][:99].sum() / max(1, table["found"].sum()))
        recalls.append(table["found"][99:].mean())
        aurocs.append([demur.metrics.auroc(scores[:99], scores[99:]) for scores in (single_scores, table["score"])])
    assert np.mean(false_fractions) <= bound + 0.02
    assert np.mean(recalls) > 0.3
    single_error, joint_error = 1 - np.mean(aurocs, 0)
    assert joint_error < 0.5 * single_error


def test_multi_block_batch_keeps_order_and_clusters_across_blocks(guards, monkeypatch):
    monkeypatch.setattr("demur.discovery.search.BLOCK_SIZE", 150)
    rng = np.random.default_rng(4)
    items = sample_id_items(70, rng) + sample_items("new1", 91, rng)
    items = [items[index] for index in rng.permutation(len(items))]
    table, is_novel = discover_items(guards[0], items), np.array([item.label == "new1" for item in items])
    assert table["path"].tolist() == [item.name for item in items]
    assert table["found"][is_novel].mean() > 0.7
    assert table["group"][is_novel & table["found"]].value_counts().iloc[0] > 60


def test_benjamini_hochberg_matches_definition():
    p_values = np.random.default_rng(0).uniform(size=200) ** 3
    sorted_p_values = np.sort(p_values)
    cutoff = sorted_p_values[sorted_p_values <= 0.1 * np.arange(1, 201) / 200].max()
    assert (select_discoveries(p_values, 0.1) == (p_values <= cutoff)).all()


def test_label_shift_weights_recover_class_proportions():
    rng = np.random.default_rng(0)

    def predict_labels(labels):
        return np.where(rng.uniform(size=len(labels)) < 0.7, labels, rng.integers(3, size=len(labels)))

    labels, batch_labels = rng.integers(3, size=30_000), rng.choice(3, 30_000, p=[0.8, 0.2, 0])
    weights = estimate_label_shift_weights(labels, predict_labels(labels), predict_labels(batch_labels))
    np.testing.assert_allclose(np.bincount(labels, weights) / weights.sum(), [0.8, 0.2, 0], atol=0.02)


def test_weighted_p_values_are_uniform_under_label_shift():
    rng, rejection_rates = np.random.default_rng(0), []
    for _ in range(300):
        is_hard = rng.uniform(size=300) < 0.2
        conformal = ConformalPValues.from_scores(rng.normal(2 * is_hard), None, np.where(is_hard, 0.9 / 0.2, 0.1 / 0.8))
        shifted_scores = rng.normal(2 * (rng.uniform(size=50) < 0.9))
        rejection_rates.append(np.mean(conformal.compute_p_values(shifted_scores) <= 0.1))
    assert 0.08 < np.mean(rejection_rates) <= 0.105


@pytest.mark.parametrize("sizes", [(40,), (30, 12, 5), (1,), (2500, 900, 60)])
def test_clustering_recovers_true_clusters(sizes):
    expected = torch.repeat_interleave(torch.tensor(sizes))[torch.randperm(sum(sizes))]
    centers = 0.7 * torch.randn(len(sizes), 400)
    vectors = torch.nn.functional.normalize(centers[expected] + torch.randn(len(expected), 400))
    cluster_ids = cluster_unit_vectors(len(expected), vectors.__getitem__)
    assert adjusted_rand_score(expected, cluster_ids) > 0.97
    assert cluster_ids.bincount().tolist() == sorted(cluster_ids.bincount().tolist(), reverse=True)


@pytest.fixture(scope="module")
def mixed_batch(cell_images, tmp_path_factory):
    """A directory of ID, novel and far-OOD images, with one unreadable file and one file name that needs escaping."""
    directory = tmp_path_factory.mktemp("batch")
    shutil.copytree(cell_images / "test", directory, dirs_exist_ok=True)
    shutil.copytree(cell_images / "foreign", directory, dirs_exist_ok=True)
    (directory / "broken.png").write_bytes(b"not an image")
    far_ood_directory = directory / synthetic.FAR_OOD_CLASS
    next(far_ood_directory.iterdir()).rename(far_ood_directory / "<script>x.png")
    return directory


def test_command_writes_table_and_report(run_cli, guard, guard_file, mixed_batch, cell_images, tmp_path):
    table_path, report_path = tmp_path / "found.csv", tmp_path / "report.html"
    result = run_cli("discover", guard_file, mixed_batch, "-o", table_path, "--report", report_path)
    table, html = pd.read_csv(table_path), report_path.read_text()
    assert result.returncode == 1
    assert list(table)[:6] == ["path", "frame", "score", "p_value", "found", "group"]
    assert table["path"].tolist() == guard.score(mixed_batch)["path"].tolist()
    assert set(pd.read_csv(table_path, dtype=str)["found"]) == {"true", "false"}
    assert table["found"].equals(table["group"].notna())
    assert table["found"].equals(demur.discover(guard, mixed_batch)["found"])
    labels = table["path"].str.split("/").str[-2]
    novel_counts = table["group"][labels == synthetic.NOVEL_CLASS].value_counts()
    far_ood_counts = table["group"][labels == synthetic.FAR_OOD_CLASS].value_counts()
    assert min(novel_counts.iloc[0], far_ood_counts.iloc[0]) >= 15
    assert novel_counts.index[0] != far_ood_counts.index[0]
    assert table[table["path"].str.endswith("broken.png")][["found", "decision"]].values.tolist() == [[False, "error"]]
    assert f"{table['found'].sum()} of 100 images look new" in result.stdout
    assert re.search(r"Group 1: these \d+ images are something else", html)
    assert all(text in html for text in ("Nearest known class", guard.id, "&lt;script&gt;", "most typical"))
    assert "<script>" not in html
    demur.discover(guard, mixed_batch, report=report_path, known=cell_images / "train", no_paths=True)
    html = report_path.read_text()
    assert "Images with that label" in html
    assert "synthetic_" not in html
    demur.discover(guard, mixed_batch, report=report_path, no_images=True)
    assert "<img" not in report_path.read_text()


def test_summary_states_minimum_discovery_count(guard, cell_images):
    far_ood_path = next((cell_images / "foreign" / synthetic.FAR_OOD_CLASS).iterdir())
    table = demur.discover(guard, [cell_images / "val", far_ood_path])
    assert not table["found"].any()
    assert table["decision"].iloc[-1] == "defer"
    assert re.search(r"a discovery needs at least \d+ new images.*\n.*still need a person", table.attrs["summary"])


@pytest.mark.parametrize("detectors", ["fusion", "energy"])
def test_discover_with_user_model(detectors, fit_user_model_guard, cell_images):
    table = demur.discover(fit_user_model_guard(detectors=detectors), [cell_images / "test", cell_images / "foreign"])
    assert table["found"][-20:].all()
    assert table["found"][:60].sum() <= 8


def test_invalid_arguments_are_rejected(run_cli, guard, guard_file, cell_images, tmp_path):
    inputs = cell_images / "test"
    with pytest.raises(DemurError, match=r"GUARD\.memory.*fit it again"):
        demur.discover(demur.load(guard_file, memory=False), inputs)
    with pytest.raises(DemurError, match="between 0 and 1"):
        demur.discover(guard, inputs, false_discovery=10)
    with pytest.raises(DemurError, match="none of the images could be scored"):
        demur.discover(guard, [b"broken"])
    result = run_cli("discover", guard_file, inputs, "-o", tmp_path / "x", "--report", tmp_path / "x")
    assert (result.returncode, list(tmp_path.iterdir())) == (2, [])
    assert "also an input" in run_cli("discover", guard_file, inputs, "-o", f"{guard_file}.memory").stderr
