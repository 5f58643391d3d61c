"""Confidence intervals, compared with the exact binomial and in simulation, and the samples that `evaluate` counts."""

import json
import shutil
from itertools import product

import numpy as np
import pandas as pd
import pytest
from scipy.stats import binomtest

import demur
from benchmarks.intervals import (
    Cohort,
    measure_coverage,
    simulate_auroc,
    simulate_balanced_accuracy,
    simulate_proportion,
)
from demur.stats.intervals import (
    compute_auroc_interval,
    compute_balanced_accuracy_interval,
    compute_proportion_interval,
)

COHORTS = [Cohort("single", 0), Cohort("equal", 0.8), Cohort("unequal", 0.5), Cohort("unequal", 0.8)]


def run_simulation(simulate, cohort, *arguments):
    return measure_coverage(lambda rng: simulate(rng, cohort, *arguments), 200)


@pytest.mark.parametrize(("successes", "count"), [(0, 1), (1, 1), (0, 40), (1, 40), (39, 40), (40, 40), (300, 1000)])
def test_independent_or_duplicated_images_give_clopper_pearson_interval(successes, count):
    flags, patients = np.arange(count) < successes, np.arange(count)
    expected = pytest.approx(binomtest(successes, count).proportion_ci())
    assert compute_proportion_interval(flags, patients) == expected
    assert compute_proportion_interval(flags.repeat(20), patients.repeat(20)) == expected
    assert compute_balanced_accuracy_interval(np.zeros(count), flags, patients) == expected


@pytest.mark.parametrize("image_counts", [[1] * 40, [10] * 8, [1, 2, 5, 30, 3]])
def test_first_success_raises_upper_bound(image_counts):
    patients = np.arange(len(image_counts)).repeat(image_counts)
    baseline = compute_proportion_interval(np.zeros(len(patients)), patients)
    assert all(compute_proportion_interval(flags, patients).high > baseline.high for flags in np.eye(len(patients)))


def test_few_patients_give_wide_interval():
    low, high = compute_proportion_interval(np.arange(70) < 8, np.zeros(70))
    assert low < 0.01 < 0.9 < high
    # If 29% of OOD images scored highest and the rest lowest, 2.5% of samples of three would have an AUROC of 1.
    scores = patients = np.arange(13)
    interval = compute_auroc_interval(scores[:10], scores[10:], patients[:10], patients[10:])
    assert interval == pytest.approx((0.025 ** (1 / 3), 1))


def test_auroc_interval_with_ties_and_infinite_scores():
    patients, ood_scores = np.arange(60), np.r_[np.zeros(15), np.full(15, np.inf)]
    low, high = compute_auroc_interval(np.zeros(30), ood_scores, patients[:30], patients[30:])
    assert 0.6 < low < 0.75 < high < 0.9


@pytest.mark.parametrize("cohort", COHORTS, ids=str)
def test_coverage(cohort):
    for count, proportion in product((1, 5, 40), (0.01, 0.3, 0.95)):
        assert run_simulation(simulate_proportion, cohort, count, proportion, True).coverage >= 0.93
    for count, is_mixed in product((3, 30), (False, True)):
        assert run_simulation(simulate_balanced_accuracy, cohort, count, (0.98, 0.6), is_mixed).coverage >= 0.93
    for counts, auroc, distribution in product([(10, 3), (20, 20)], (0.7, 0.99), ("shared", "missed")):
        assert run_simulation(simulate_auroc, cohort, counts, auroc, distribution).coverage >= 0.93


@pytest.mark.parametrize(
    ("simulate", "arguments"),
    [
        (simulate_proportion, (500, 0.1, False)),
        (simulate_balanced_accuracy, (500, (0.98, 0.6), False)),
        (simulate_auroc, ((500, 500), 0.85, "shared")),
    ],
)
def test_large_sample_width_is_near_empirical_width(simulate, arguments):
    result = run_simulation(simulate, Cohort("equal", 0.5), *arguments)
    assert result.width < 1.3 * result.empirical_width


def test_evaluate_links_patients_across_id_and_ood_sets(guard, cell_images, tmp_path):
    files = sorted((cell_images / "test").glob("*/*"))
    table = pd.DataFrame({"path": files, "label": [file.parent.name for file in files], "patient": np.arange(80) % 10})
    table.to_csv(tmp_path / "t.csv", index=False)
    result = demur.evaluate(guard, tmp_path / "t.csv", {"x": cell_images / "foreign"})
    scores, is_novel, patients = guard.score(files)["score_energy"], table["label"] == "spiked", table["patient"]
    far_ood_scores = guard.score(cell_images / "foreign")["score_energy"]
    for name, ood_scores, ood_patients in (
        ("novel", scores[is_novel], patients[is_novel]),
        ("x", far_ood_scores, 10 + np.arange(20)),
    ):
        expected = compute_auroc_interval(scores[~is_novel], ood_scores, patients[~is_novel], ood_patients)
        assert result["unknown"][name]["detectors"]["energy"]["auroc_interval"] == pytest.approx(expected, abs=1e-3)


def test_evaluate_counts_unreadable_files_per_set(run_cli, guard_file, cell_images, tmp_path):
    for name in ("test", "foreign"):
        shutil.copytree(cell_images / name, tmp_path / name)
    for directory, count in (("test/round", 1), ("test/spiked", 2), ("foreign", 3), ("test", 4)):
        for index in range(count):
            (tmp_path / directory / f"broken{index}.png").write_bytes(b"x")
    outputs = ["--json", tmp_path / "e.json", "--report", tmp_path / "r.html", "--no-images"]
    result = run_cli("evaluate", guard_file, tmp_path / "test", "--unknown", f"x={tmp_path / 'foreign'}", *outputs)
    metrics = json.loads((tmp_path / "e.json").read_text())
    assert (result.returncode, metrics["errors"], metrics["known_errors"]) == (1, 10, 1)
    assert {name: ood_set["errors"] for name, ood_set in metrics["unknown"].items()} == {"novel": 2, "x": 3}
    for text in (result.stdout, (tmp_path / "r.html").read_text()):
        assert "1 known, 2 of the set novel, 3 of the set x, 4 in no set" in text
