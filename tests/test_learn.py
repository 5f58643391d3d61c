"""`learn`: its gains in detection, what it must leave unchanged, and its interfaces."""

import pickle
import shutil
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
from gaussian_features import (
    compute_deferral_rate,
    compute_scores,
    fit_guard,
    register_pixel_source,  # noqa: F401
    sample_id_items,
    sample_items,
)
from PIL import Image
from safetensors.torch import load_file

import demur
from demur import DemurError
from demur.data.sources import DataSource
from demur.demo import synthetic
from demur.metrics import auroc


@pytest.fixture
def rng():
    return np.random.default_rng(7)


@pytest.fixture(scope="module")
def training_items():
    return sample_id_items(150, np.random.default_rng(0))


@pytest.fixture(scope="module")
def base_guard(training_items):
    return fit_guard(training_items)


def compute_ranking_error(guard, id_items, ood_items):
    return 1 - auroc(compute_scores(guard, id_items), compute_scores(guard, ood_items))


def sample_source(class_name, count, rng):
    return DataSource(sample_items(class_name, count, rng))


def test_exemplars_improve_their_class_and_barely_affect_others(base_guard, rng):
    id_items = sample_id_items(400, rng)
    same_class, other_class = sample_items("new0", 300, rng), sample_items("new1", 300, rng)
    few_shot, many_shot = (base_guard.learn(unknown=sample_source("new0", count, rng)) for count in (5, 20))
    base_error, base_other_error = (
        compute_ranking_error(base_guard, id_items, ood) for ood in (same_class, other_class)
    )
    assert compute_ranking_error(few_shot, id_items, same_class) < 0.8 * base_error
    assert compute_ranking_error(many_shot, id_items, same_class) < 0.4 * base_error
    assert compute_ranking_error(many_shot, id_items, other_class) < base_other_error + 0.02
    assert 0.025 < compute_deferral_rate(many_shot, id_items) < 0.065
    assert many_shot.score(DataSource(id_items))["label"].equals(base_guard.score(DataSource(id_items))["label"])
    assert many_shot.score(DataSource(same_class))["reason"].mode()[0] == "like reviewed examples"


def test_extreme_exemplars_generalize_to_mild_cases(base_guard, rng):
    def amplify_contrast(item):
        return replace(item, source=(128 + 1.8 * (item.source - 128.0)).clip(0, 255).astype(np.uint8))

    updated = base_guard.learn(unknown=DataSource(list(map(amplify_contrast, sample_items("new0", 20, rng)))))
    mild_items = sample_items("new0", 200, rng)
    assert compute_deferral_rate(updated, mild_items) > compute_deferral_rate(base_guard, mild_items) + 0.15


@pytest.mark.parametrize("images_per_patient", [1, 8])
def test_false_alarm_rate_holds_over_ten_rounds_of_biased_reviews(images_per_patient, rng):
    """The reviews have the greatest selection bias: all deferred images, and no others."""
    rates, sampling = [], {"images_per_patient": images_per_patient, "correlation": 0.4 * (images_per_patient > 1)}
    for _ in range(2):
        guard = initial_guard = fit_guard(sample_id_items(120 // images_per_patient, rng, **sampling))
        for round_index in range(10):
            batch = sample_id_items(80 // images_per_patient, rng, **sampling)
            is_deferred = (guard.score(DataSource(batch))["decision"] == "defer").tolist()
            reviewed = [item for item, flag in zip(batch, is_deferred, strict=True) if flag] or batch[:1]
            guard = guard.learn(DataSource(reviewed), sample_source(f"new{round_index % 4}", 4, rng))
        id_items = sample_id_items(600, rng)
        rates.append([compute_deferral_rate(initial_guard, id_items), compute_deferral_rate(guard, id_items)])
        assert guard.info()["calibration"] == initial_guard.info()["calibration"]
        assert guard.info()["history"]["learned"]["rounds"] == 10
    before, after = np.mean(rates, 0)
    if images_per_patient == 1:
        assert after == pytest.approx(before, abs=0.02)
    # With 45 patients, one guard's rate varies by 2.5 points.
    assert 0.01 < after < (0.065 if images_per_patient == 1 else 0.08)


def test_learning_a_new_class_matches_refitting(base_guard, training_items, rng):
    reviewed = sample_items("new0", 60, rng)
    test_source = DataSource(sample_items("new0", 200, rng) + sample_id_items(70, rng))
    learned, refitted = base_guard.learn(DataSource(reviewed)), fit_guard(training_items + reviewed)
    assert learned.classes == refitted.classes == ["a", "b", "hard", "new0"]
    labels = learned.score(test_source)["label"]
    assert (labels == refitted.score(test_source)["label"]).mean() > 0.995
    assert (labels[:200] == "new0").mean() > 0.8
    assert "do not yet cover new0" in learned.changes()
    assert len(learned.score(test_source, per_class=True, candidates=True, max_error=0.2)) == 410


def test_images_evicted_from_the_memory_still_count(training_items, rng, monkeypatch):
    with_full_memory = fit_guard(training_items)
    monkeypatch.setattr("demur.calibration.feature_store.MAX_MEMORY_IMAGES", 200)
    reviewed, id_items = sample_source("new0", 20, rng), sample_id_items(500, rng)
    with_small_memory = fit_guard(training_items).learn(reviewed, sample_source("new1", 5, rng))
    assert (with_small_memory.memory.fitting.size, with_small_memory.info()["calibration"]["image"]) == (200, 450)
    guards = with_small_memory, with_full_memory.learn(reviewed)
    np.testing.assert_allclose(*(guard.state.classifier.heads.lda.origin for guard in guards), atol=1e-4)
    exemplars = sample_source("new1", 5, rng)
    rates = [
        compute_deferral_rate(fit_guard(sample_id_items(150, rng)).learn(reviewed, exemplars), id_items)
        for _ in range(6)
    ]
    assert 0.03 < np.mean(rates) < 0.065


def test_reviews_relabel_training_images_in_place(base_guard, training_items):
    relabeled, removed = replace(training_items[0], label="b"), training_items[1]
    updated = base_guard.learn(DataSource([relabeled, *training_items[2:40]]), DataSource([removed]))
    assert (updated.memory.reviewed.size, updated.memory.exemplars.size) == (0, 1)
    assert updated.info()["calibration"]["image"] == 449
    assert updated.info()["history"]["images_by_class"] == {"a": 148, "b": 151, "hard": 150}
    assert np.bincount(updated.state.calibration["fp32"].labels).tolist() == [148, 151, 150]


def test_latest_review_wins_and_learning_is_idempotent(base_guard, rng):
    items = sample_items("a", 5, rng)
    updated = base_guard.learn(unknown=DataSource(items * 2))
    assert updated.memory.exemplars.size == 5
    assert updated.learn(unknown=DataSource(items)).id == updated.id
    reverted = updated.learn(DataSource(items))
    assert (reverted.memory.exemplars.size, reverted.memory.reviewed.size) == (0, 5)
    assert reverted.state.exemplar_scorer is None
    assert reverted.state.calibration["fp32"].scores.shape == (450, 1)
    with pytest.raises(DemurError, match="two different labels"):
        base_guard.learn(DataSource(items), DataSource(items[:1]))


def test_learn_and_calibrate_compose_in_either_order(base_guard, rng):
    site, exemplars = DataSource(sample_id_items(150, rng)), sample_source("new0", 10, rng)
    id_items = sample_id_items(400, rng)
    guards = base_guard.calibrate(site).learn(unknown=exemplars), base_guard.learn(unknown=exemplars).calibrate(site)
    for guard in guards:
        guard = guard.learn(DataSource(sample_id_items(5, rng)), sample_source("new1", 10, rng))
        assert 0.02 < compute_deferral_rate(guard, id_items) < 0.08
        for class_name in ("new0", "new1"):
            ood_items = sample_items(class_name, 99, rng)
            base_error = compute_ranking_error(base_guard, id_items, ood_items)
            assert compute_ranking_error(guard, id_items, ood_items) < 0.6 * base_error


@pytest.fixture(scope="module")
def reviewed_directory(tmp_path_factory):
    """Images of a known class under another letter case, and of a new class."""
    directory = tmp_path_factory.mktemp("reviewed")
    synthetic.write_images(directory, ("round", synthetic.NOVEL_CLASS), 10, seed=11, size=32)
    (directory / "round").rename(directory / "Round")
    return directory


def test_learn_command(run_cli, guard, guard_file, reviewed_directory, cell_images, tmp_path):
    output, far_ood, novel = tmp_path / "new.demur", cell_images / "foreign", cell_images / "test" / "spiked"
    result = run_cli("learn", guard_file, reviewed_directory, "--unknown", far_ood, "-o", output)
    updated = demur.load(output)
    assert result.returncode == 0
    assert result.stdout.strip() == updated.changes().replace("guard.calibrate", "demur calibrate")
    rows = [" ".join(line.split()[:4]) for line in result.stdout.splitlines()[1:4]]
    assert rows == ["round a known class", "spiked a new class", "(unknown) examples to defer"]
    assert "lacks gram-star" in result.stderr
    assert (updated.classes, updated.detectors) == ([*guard.classes, "spiked"], ["fusion", "energy"])
    table = updated.score(novel)
    assert (table["label"] == "spiked").mean() > 0.9
    assert list(table)[-2:] == ["score_fusion", "score_energy"]
    assert table.equals(guard.learn(reviewed_directory, far_ood).score(novel))
    assert table.equals(pickle.loads(pickle.dumps(updated)).score(novel))
    assert "20 reviewed images and 20 examples" in run_cli("info", output).stdout
    assert not any("pools" in key for key in load_file(output))
    evaluation = demur.evaluate(updated, cell_images / "test", {"x": far_ood})
    assert evaluation["unknown"]["x"]["detectors"]["fusion"]["deferred"] == 1
    assert len(demur.explain(updated, far_ood, tmp_path / "maps")) == 20


def test_export_includes_the_exemplar_scorer(guard, reviewed_directory, cell_images, tmp_path):
    updated = guard.learn(unknown=reviewed_directory / synthetic.NOVEL_CLASS)
    demur.export(updated, tmp_path / "guard.onnx")
    images = np.stack([Image.open(path) for path in sorted((cell_images / "test").glob("*/*"))])
    (scores,) = onnxruntime.InferenceSession(tmp_path / "guard.onnx").run(["score"], {"images": images})
    np.testing.assert_allclose(scores, updated.score(images)["score"], rtol=0.01, atol=0.05)
    assert not np.allclose(scores, guard.score(images)["score"], rtol=0.01, atol=0.05)


@pytest.mark.parametrize("detectors", ["fusion,gram-star", "energy", "odin"])
def test_user_model_keeps_its_predictions(detectors, fit_user_model_guard, reviewed_directory, cell_images):
    original = fit_user_model_guard(detectors=detectors)
    updated = original.learn(reviewed_directory)
    before, after = (guard.score(cell_images / "test", probabilities=True) for guard in (original, updated))
    assert (updated.classes, updated.detectors) == (original.classes, original.detectors)
    assert after["label"].equals(before["label"])
    np.testing.assert_allclose(after.filter(like="probability"), before.filter(like="probability"), atol=1e-6)
    assert (after["decision"][60:] == "defer").mean() >= 0.9
    assert (after["decision"][:60] == "defer").mean() <= 0.15
    assert "like reviewed examples of spiked" in set(after["reason"])


def test_exemplars_defer_images_that_were_accepted(fit_user_model_guard, tmp_path):
    exemplars, test_images = (
        synthetic.write_images(tmp_path / str(seed), (synthetic.SUBTLE_CLASS,), 20, seed, size=32) for seed in (1, 2)
    )
    original = fit_user_model_guard(detectors="energy")
    updated = original.learn(unknown=exemplars)
    before, after = ((guard.score(test_images)["decision"] == "defer").mean() for guard in (original, updated))
    assert after > before + 0.15


def test_user_model_errors_become_exemplars(fit_user_model_guard, reviewed_directory, tmp_path):
    shutil.copytree(reviewed_directory / "Round", tmp_path / "lobed")
    memory = fit_user_model_guard().learn(tmp_path).memory
    assert (memory.reviewed.size, memory.exemplars.size, memory.exemplar_labels) == (0, 10, ("lobed",))


def test_pixel_outliers_are_excluded_from_reviews(guard, reviewed_directory, cell_images, tmp_path, caplog):
    shutil.copytree(reviewed_directory / "Round", tmp_path / "round")
    black_image = np.zeros((32, 32, 3), np.uint8)
    Image.fromarray(black_image).save(tmp_path / "round" / "black.png")
    updated = guard.learn(tmp_path)
    assert "black.png" in caplog.text
    assert (updated.memory.reviewed.size, updated.score(black_image)["decision"][0]) == (10, "defer")
    updated = guard.learn(cell_images / "foreign")
    assert (updated.classes, updated.memory.exemplar_labels) == (guard.classes, ("scan",))
    assert (updated.memory.reviewed.size, updated.memory.exemplars.size) == (0, 20)


def test_invalid_arguments_are_rejected(run_cli, guard_file, reviewed_directory, tmp_path):
    shutil.copy(guard_file, tmp_path / "without-memory.demur")
    for arguments, message in (
        ((tmp_path / "without-memory.demur", reviewed_directory), "GUARD.memory"),
        ((guard_file,), "or --unknown, or both"),
        ((guard_file, reviewed_directory / "Round"), "no subdirectory per class"),
    ):
        result = run_cli("learn", *arguments, "-o", tmp_path / "new.demur")
        assert (result.returncode, message in result.stderr, (tmp_path / "new.demur").exists()) == (2, True, False)
    assert "also an input" in run_cli("learn", guard_file, reviewed_directory, "-o", guard_file).stderr


def test_gram_guard_learns_only_exemplars(reviewed_directory, cell_images, tiny_backbone_options):
    guard = demur.fit(cell_images / "train", detectors="gram-star", **tiny_backbone_options)
    with pytest.raises(DemurError, match=r"gram-star, cannot be refitted.*unknown="):
        guard.learn(reviewed_directory)
    assert guard.learn(unknown=reviewed_directory).state.exemplar_scorer is not None
