"""`compare` without images, and the comparison that ends `learn` and `calibrate`, against scoring those images."""

import hashlib
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from model_factory import build_unet, make_embeddings, make_volumes
from PIL import Image
from test_compare import count_differences, get_counts
from test_serialization import load_fixture_guard

import demur
from demur import DemurError
from demur.demo import synthetic
from demur.guard import get_comparison, get_predictor

FIXTURES = Path(__file__).with_name("fixtures")


def read_images(directory):
    return np.stack([Image.open(path) for path in sorted(directory.rglob("*.png"))])


def generate_images(class_names, count, seed):
    rng = np.random.default_rng(seed)
    images = [np.atleast_3d(synthetic.draw_image(name, rng, 32)) for name in np.resize(class_names, count)]
    return np.stack([np.broadcast_to(image, (32, 32, 3)) for image in images])


def split_by_sample(images, sample):
    """Return the `images` that a sample of a memory holds, and the others."""
    digests = [int.from_bytes(hashlib.sha256(image.tobytes()).digest()[:7]) for image in images]
    is_held = np.isin(digests, sample.digests)
    return images[is_held], images[~is_held]


def assert_sets_equal_scoring(comparison, old, new, images_by_set):
    """Assert equal counts in each set. The calibration image whose score is a threshold can round to either side."""
    assert list(comparison["sets"]) == list(images_by_set)
    policies = [get_predictor(version).create_job().policy for version in (old, new)]
    for name, images in images_by_set.items():
        metrics, tables = comparison["sets"][name], [version.score(images) for version in (old, new)]
        is_tied = [
            np.abs(table["score"] - policy.threshold) < 1e-3 * policy.id_scores.std()
            for policy, table in zip(policies, tables, strict=True)
        ]
        tie_count, (decision_count, label_count) = np.any(is_tied, 0).sum(), count_differences(*tables)
        assert tie_count <= 3
        assert (metrics["images"], metrics["changed_labels"]["count"]) == (len(tables[0]), label_count), name
        assert abs(metrics["changed_decisions"]["count"] - decision_count) <= tie_count, name
        for side, table, is_side_tied in zip(("old", "new"), tables, is_tied, strict=True):
            deferred_count = (table["decision"] == "defer").sum()
            assert abs(metrics[f"{side}_deferred"]["count"] - deferred_count) <= is_side_tied.sum(), (name, side)


def test_each_step_on_embeddings_equals_scoring(tmp_path):
    train, site, reviews = make_embeddings(150, 0), make_embeddings(100, 1), make_embeddings(40, 2, (0, 3))
    examples, later_examples = make_embeddings(10, 3, [4])[0], make_embeddings(8, 4, [1])[0]
    fitted = demur.fit(train)
    learned = fitted.learn(reviews, examples)
    sets = {"fitted": train[0], "new reviews": reviews[0], "new examples": examples}
    assert_sets_equal_scoring(get_comparison(learned), fitted, learned, sets)
    assert min(get_counts(get_comparison(learned))) >= 15

    calibrated = learned.calibrate(site, false_alarm=0.3)
    sets = {"new calibration": site[0], "fitted": train[0], "earlier reviews": reviews[0], "earlier examples": examples}
    assert_sets_equal_scoring(get_comparison(calibrated), learned, calibrated, sets)
    assert [metrics["in_sample"] for metrics in get_comparison(calibrated)["sets"].values()] == [
        False,
        True,
        True,
        True,
    ]

    calibrated.save(tmp_path / "calibrated")
    last = demur.load(tmp_path / "calibrated").learn(unknown=later_examples)
    sets = {"calibration": sets.pop("new calibration"), **sets, "new examples": later_examples}
    assert_sets_equal_scoring(get_comparison(last), calibrated, last, sets)
    assert demur.compare(tmp_path / "calibrated", last) == get_comparison(last)
    assert get_comparison(last)["overall"]["patients"] == 308


@pytest.mark.parametrize(
    ("model_type", "detectors"),
    [("backbone", "fusion"), ("backbone", "knn"), ("int8", None), *(("user", name) for name in ("energy", "odin"))],
)
def test_each_step_on_images_equals_scoring(
    model_type, detectors, cell_images, tiny_backbone_options, request, tmp_path
):
    if model_type == "int8":
        old = request.getfixturevalue("int8_guard")
    elif model_type == "user":
        old = request.getfixturevalue("fit_user_model_guard")(detectors=detectors, max_error=0.3)
    else:
        old = demur.fit(cell_images / "train", detectors=detectors, **tiny_backbone_options)
    train, val = read_images(cell_images / "train"), read_images(cell_images / "val")
    site = (generate_images(synthetic.ID_CLASSES, 60, 1) * [0.6, 0.8, 0.6]).astype(np.uint8)
    examples = generate_images([synthetic.FAR_OOD_CLASS, synthetic.NOVEL_CLASS], 20, 2)

    calibrated = old.calibrate(site, random_sample=True, max_error=1)
    sets = {}
    if model_type == "user":
        sets["old calibration"], tuning = split_by_sample(val, old.memory.calibration)
        train = np.r_[train, tuning]
    assert_sets_equal_scoring(
        get_comparison(calibrated), old, calibrated, sets | {"new calibration": site, "fitted": train}
    )
    assert get_comparison(calibrated)["sets"]["new calibration"]["newly_accepted"]["count"] > 50

    if model_type == "backbone":
        calibrated.save(tmp_path / "calibrated")
        calibrated = demur.load(tmp_path / "calibrated")
    learned = calibrated.learn(unknown=examples)
    sets = {"calibration": site, "fitted": train, "new examples": examples}
    assert_sets_equal_scoring(get_comparison(learned), calibrated, learned, sets)
    assert get_comparison(learned)["notes"] == []


def test_exported_file_is_compared_from_the_guards_memory(guard, cell_images, tmp_path):
    """The file's own graph decides on the stored features, with a pixel check of two sites."""
    site = (generate_images(synthetic.ID_CLASSES, 60, 1) * [0.6, 0.8, 0.6]).astype(np.uint8)
    examples = generate_images([synthetic.FAR_OOD_CLASS], 10, 2)
    old, path = guard.learn(unknown=examples), tmp_path / "new.onnx"
    demur.export(old.calibrate(site, random_sample=True), path)
    exported = demur.load(path)
    sets = {"fitted": read_images(cell_images / "train"), "earlier examples": examples}
    assert_sets_equal_scoring(demur.compare(old, path), old, exported, sets)
    assert demur.compare(old, path, site).changed_decisions > 50
    assert set(exported.score(examples)["reason"]) == {"unfamiliar appearance"}


def test_volumes_are_compared_from_the_memory():
    old = demur.fit(make_volumes(30, 0), model=build_unet(3), calibrate_on=make_volumes(30, 1))
    site = make_volumes(30, 2, noise=0.5)
    new = old.calibrate(site, random_sample=True, unlabelled=True)
    metrics = get_comparison(new)["sets"]["new calibration"]
    assert metrics["old_deferred"]["count"] == (old.score(site)["decision"] == "defer").sum() > 20
    assert metrics["new_deferred"]["count"] <= 1
    assert (get_comparison(new)["images"], get_comparison(new)["notes"]) == (90, [])


@pytest.mark.parametrize("has_exemplars", [False, True])
def test_out_of_fold_estimate_predicts_new_images(has_exemplars):
    """Fitted images are almost never deferred, so only their out-of-fold scores show what a threshold does."""
    old = demur.fit(make_embeddings(300, 0), false_alarm=0.2)
    old = old.learn(unknown=make_embeddings(20, 3, [3])[0]) if has_exemplars else old
    new = old.calibrate(make_embeddings(600, 1), false_alarm=0.1)
    estimate, unseen = get_comparison(new)["out_of_fold"], make_embeddings(3000, 2)[0]
    actual = demur.compare(old, new, unseen)["overall"]
    assert actual["newly_accepted"]["rate"] > 0.3
    for key in ("old_deferred", "new_deferred", "newly_accepted"):
        rate = actual[key]["rate"]
        assert abs(estimate[key]["rate"] - rate) < 3 * np.sqrt(rate * (1 - rate) / estimate[key]["of"])
    assert get_comparison(new)["images"] == 900 + 20 * has_exemplars


def test_learn_shows_the_deferrals_that_are_lost():
    old = demur.fit(make_embeddings(600, 0), false_alarm=0.2)
    new = old.learn(unknown=make_embeddings(20, 1, [3])[0])
    tables = [version.state.calibration["fp32"] for version in (old, new)]
    was_deferred, is_deferred = (table.scores[:, 0] > np.sort(table.scores[:, 0])[-120] for table in tables)
    lost = get_comparison(new)["out_of_fold"]["newly_accepted"]
    assert (lost["count"], lost["of"]) == ((was_deferred & ~is_deferred).sum(), was_deferred.sum())
    assert lost["count"] > 0
    assert f"Out-of-fold estimate {lost['of']} {lost['count']} =" in " ".join(new.changes().split())


def test_memory_that_cannot_serve_asks_for_data(guard, guard_file, fit_user_model_guard, cell_images):
    without_memory = demur.load(guard_file, memory=False)
    gram_guards = [fit_user_model_guard(detectors="gram-star", seed=seed) for seed in (0, 1)]
    for guards, keywords, reason in (
        ((without_memory, without_memory), {}, "neither guard has its memory"),
        ((guard, gram_guards[0]), {}, "differ in model or preprocessing"),
        (gram_guards, {}, "needs features that the memory does not hold"),
        ((guard, guard), {"per": "file"}, "needs whole files"),
    ):
        with pytest.raises(DemurError, match=f"{reason}.*as DATA"):
            demur.compare(*guards, **keywords)
    comparison = demur.compare(guard, gram_guards[0], unknown={"x": cell_images / "foreign"})
    assert list(comparison["sets"]) == ["x"]
    assert "No known image was compared" in str(comparison)
    assert list(demur.compare(without_memory, guard, unknown={"x": cell_images / "foreign"})["sets"]) == ["fitted", "x"]


def test_separate_fits_on_one_backbone_share_their_memories(guard, cell_images, tiny_backbone_options):
    other = demur.fit(cell_images / "val", false_alarm=0.4, **tiny_backbone_options)
    images = np.r_[read_images(cell_images / "train"), read_images(cell_images / "val")]
    comparison = demur.compare(guard, other)
    assert_sets_equal_scoring(comparison, guard, other, {"fitted": images})
    assert comparison.changed_decisions > 20


def test_images_stored_in_another_precision_are_noted(int8_guard, cell_images):
    new = int8_guard.calibrate(cell_images / "val", precision="fp32", device="cpu")
    assert "120 images were stored in fp32; in int8" in new.changes()


def test_memory_format_1_says_what_it_cannot_show(cell_images, tmp_path):
    old = demur.load(FIXTURES / "3c98cda" / "learned.demur")
    comparison = demur.compare(old, old)
    assert {name: metrics["images"] for name, metrics in comparison["sets"].items()} == {
        "calibration": 90,
        "fitted": 120,
        "earlier reviews": 12,
        "earlier examples": 20,
    }
    assert comparison["sets"]["calibration"]["old_deferred"]["count"] == pytest.approx(
        90 * (1 - old.summary()["accepted"]), abs=1.01
    )
    assert "leave out the pixel check for 242 images" in str(comparison)
    old.learn(unknown=cell_images / "test" / "spiked").save(tmp_path / "new")
    mixed = demur.compare(old, tmp_path / "new")
    assert (mixed["images"], "leave out the pixel check for 242 images" in str(mixed)) == (262, True)

    user_guard, _ = load_fixture_guard("format-2-own")
    with pytest.raises(DemurError, match="format 1, which lacks the outputs"):
        demur.compare(user_guard, user_guard)
    comparison = get_comparison(user_guard.learn(unknown=cell_images / "test" / "spiked"))
    assert list(comparison["sets"]) == ["new examples"]
    assert comparison["out_of_fold"]["images"] == user_guard.info()["calibration"]["image"]
    assert "are left out: they were stored in memory format 1" in str(comparison)


def test_stored_changes_of_format_2_are_shown(run_cli):
    path = FIXTURES / "3c98cda" / "learned.demur"
    text = " ".join(demur.load(path).changes().split())
    assert "spiked a new class 12 0 11" in text
    assert "Accepted (%) 93.3 93.3" in text
    assert "Parent 00e40bb3873b" in " ".join(run_cli("info", path).stdout.split())


@pytest.mark.parametrize("command", ["learn", "calibrate"])
def test_update_commands_write_an_acceptance_record(command, run_cli, guard, guard_file, cell_images, tmp_path):
    output, json_path, page_path = tmp_path / "new.demur", tmp_path / "record.json", tmp_path / "record.html"
    inputs = {"learn": [cell_images / "test"], "calibrate": [cell_images / "val", "--false-alarm", 0.3]}[command]
    arguments = command, guard_file, *inputs, "-o", output
    for path in (output, f"{output}.memory", guard_file):
        assert (run_cli(*arguments, "--json", path).returncode, output.exists()) == (2, False)
    result = run_cli(*arguments, "--json", json_path, "--report", page_path)
    record, new = json.loads(json_path.read_text()), demur.load(output)
    expected = demur.compare(guard_file, output)
    assert (record["old"]["id"], record["new"]["id"], record["sets"]) == (guard.id, new.id, expected["sets"])
    assert str(expected) in result.stdout
    assert str(expected) in new.changes()
    assert any(row["path"] and Path(row["path"]).is_file() for row in record["changed_rows"])
    assert "data:image/jpeg" in page_path.read_text()
    assert f"Parent {guard.id}, changed by demur {command}" in " ".join(run_cli("info", output).stdout.split())
    assert new.info()["history"]["parent"] == guard.id
    assert [path for path in (output, Path(f"{output}.memory")) if b".png" in path.read_bytes()] == []
    assert (guard.changes(), "Parent" in run_cli("info", guard_file).stdout) == ("", False)
    assert torch.equal(new.memory.fitting.pixel_statistics, guard.memory.fitting.pixel_statistics)
