"""`compare` on images: its counts against two calls of `score`, its inputs, and its files."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from model_factory import make_embeddings
from PIL import Image
from scipy.stats import binomtest
from test_tiff_and_slides import write_pyramid
from tiny_model import TinyCNN, load_tensors
from torch.utils.data import DataLoader, IterableDataset, TensorDataset
from torchvision.datasets import ImageFolder
from torchvision.transforms import PILToTensor

import demur
from demur import DemurError

FIXTURES = Path(__file__).with_name("fixtures")


def count_differences(old_table, new_table):
    """Return the numbers of changed decisions and labels in two tables of `score`."""
    old, new = (table[["decision", "label"]].fillna("(none)") for table in (old_table, new_table))
    return tuple((old != new).sum())


def get_counts(comparison):
    return comparison.changed_decisions, comparison.changed_labels


@pytest.fixture(scope="module")
def embedding_guards():
    """A guard, and one with a fourth class and a higher false-alarm rate."""
    old = demur.fit(make_embeddings(240, 0))
    return old, demur.fit(make_embeddings(240, 1, (0, 1, 2, 3)), false_alarm=0.2)


@pytest.fixture(scope="module")
def strict_guard(guard, cell_images):
    return guard.calibrate(cell_images / "val", false_alarm=0.3)


@pytest.fixture(scope="module")
def strict_guard_file(strict_guard, tmp_path_factory):
    path = tmp_path_factory.mktemp("strict") / "strict.demur"
    strict_guard.save(path)
    return path


def test_counts_of_each_set_and_class_equal_scoring(embedding_guards):
    (vectors, labels), far = make_embeddings(400, 2, range(5)), make_embeddings(50, 3, [4])[0] + 1
    comparison = demur.compare(*embedding_guards, (vectors, labels), {"far": far})
    old, new = (guard.score(np.r_[vectors, far]) for guard in embedding_guards)
    labels = np.array([*labels, *["far"] * 50])
    assert get_counts(comparison) == count_differences(old, new)
    assert min(get_counts(comparison)) > 50
    assert {name: metrics["images"] for name, metrics in comparison["sets"].items()} == {
        "known": 320,
        "novel": 80,
        "far": 50,
    }
    groups = comparison["sets"]["known"]["classes"] | comparison["sets"]["novel"]["classes"]
    for name, metrics in (groups | {"far": comparison["sets"]["far"]}).items():
        before, after = old[labels == name], new[labels == name]
        was_deferred, is_deferred = before["decision"] == "defer", after["decision"] == "defer"
        expected = {
            "changed_labels": (before["label"] != after["label"]).sum(),
            "newly_accepted": (was_deferred & ~is_deferred).sum(),
            "newly_deferred": (~was_deferred & is_deferred).sum(),
            "old_deferred": was_deferred.sum(),
            "new_deferred": is_deferred.sum(),
            "old_accuracy": (before["label"] == name).sum(),
            "new_accuracy": (after["label"] == name).sum(),
        }
        assert {key: metrics[key]["count"] for key in expected} == expected, name
        assert metrics["newly_accepted"]["of"] == was_deferred.sum()
    assert (groups["new"]["old_accuracy"]["rate"], groups["new"]["new_accuracy"]["rate"]) == (0, 1)
    assert groups["newer"]["old_accuracy"]["rate"] is None
    assert "The new guard adds the classes new." in str(comparison)

    rows = comparison.changed_rows.query("set != 'far'").sort_values("frame")
    is_changed = ((old["decision"] != new["decision"]) | (old["label"] != new["label"]))[:400]
    assert rows["frame"].tolist() == np.flatnonzero(is_changed).tolist()
    assert rows["new_p_value"].tolist() == pytest.approx(new["p_value"][:400][is_changed].tolist())
    assert rows["true_label"].tolist() == labels[:400][is_changed].tolist()


def test_intervals_count_patients(embedding_guards):
    vectors, labels = make_embeddings(60, 4)
    rate = demur.compare(*embedding_guards, (vectors, labels))["overall"]["changed_decisions"]
    assert rate["count"] > 0
    assert rate["interval"] == pytest.approx(list(binomtest(rate["count"], 60).proportion_ci()))
    jitter = np.random.default_rng(0).normal(size=(600, 40)).astype(np.float32) * 1e-4
    repeated = np.tile(vectors, (10, 1)) + jitter, labels * 10, list(range(60)) * 10
    overall = demur.compare(*embedding_guards, repeated)["overall"]
    assert (overall["images"], overall["patients"]) == (600, 60)
    assert overall["changed_decisions"]["interval"] == pytest.approx(rate["interval"])


@pytest.mark.parametrize("settings", [{"max_error": 0.1}, {"per_class": True}])
def test_stored_settings_and_overrides_count(settings):
    def make_noisy_embeddings(count, seed):
        vectors, labels = make_embeddings(count, seed)
        return vectors + 3 * np.random.default_rng(seed + 9).normal(size=vectors.shape).astype(np.float32), labels

    old, new = (demur.fit(make_noisy_embeddings(600, 0), **options) for options in ({}, settings))
    vectors, _ = make_noisy_embeddings(900, 1)
    comparison = demur.compare(old, new, vectors)
    assert get_counts(comparison) == count_differences(old.score(vectors), new.score(vectors))
    assert comparison.changed_decisions > 0
    assert comparison["sets"]["unlabelled"]["classes_by"] == "old_label"
    assert get_counts(demur.compare(old, new, vectors, **settings)) == (0, 0)


def test_guards_use_their_own_model_and_preprocessing(guard, fit_user_model_guard, cell_images, tmp_path):
    other, inputs = fit_user_model_guard(size=24), [cell_images / "test", cell_images / "foreign"]
    comparison = demur.compare(guard, other, inputs[0], {"novel": inputs[1]})
    assert get_counts(comparison) == count_differences(guard.score(inputs), other.score(inputs))
    assert comparison.changed_labels > 0
    assert list(comparison["sets"]) == ["known", "novel (DATA)", "novel"]
    assert comparison["sets"]["novel"]["images"] == 20
    write_pyramid(tmp_path / "slide.ome.tif")
    with pytest.raises(DemurError, match=r"different frames or tiles.*per='file'"):
        demur.compare(guard, other, tmp_path / "slide.ome.tif")


def test_one_shot_inputs_are_read_once(guard, strict_guard, cell_images):
    dataset = ImageFolder(cell_images / "val", PILToTensor())

    class OneShotDataset(IterableDataset):
        entries = iter(dataset)

        def __iter__(self):
            return self.entries

    paths = sorted((cell_images / "val").glob("*/*"))
    expected = count_differences(guard.score(paths), strict_guard.score(paths))
    assert expected[0] > 10
    shuffled = DataLoader(dataset, 7, shuffle=True)
    for data in (
        iter(paths),
        map(Image.open, paths),
        shuffled,
        OneShotDataset(),
        iter(dataset),
    ):
        comparison = demur.compare(guard, strict_guard, data, batch_size=9)
        assert (comparison["images"], get_counts(comparison)) == (120, expected)
    assert comparison["overall"]["new_accuracy"]["of"] == 120
    assert get_counts(demur.compare(guard, strict_guard, paths[:1], {"x": iter(paths[1:])})) == expected


def test_error_rows_are_changes_only_where_one_guard_has_them(guard, model, cell_images, tmp_path):
    shutil.copytree(cell_images / "test" / "round", tmp_path / "round")
    for name in ("a.png", "b.png"):
        (tmp_path / "round" / name).write_text("not an image")
    tifffile.imwrite(tmp_path / "round" / "stack.tif", np.zeros((3, 32, 32, 3), np.uint8), photometric="rgb")
    same = demur.compare(guard, guard, tmp_path)
    assert (get_counts(same), same["overall"]["old_errors"], same["overall"]["old_deferred"]["of"]) == ((0, 0), 2, 23)
    assert same["overall"]["patients"] == 23

    train, val = (TensorDataset(*load_tensors(cell_images / split)) for split in ("train", "val"))
    tensors_only = demur.fit(train, model=model, calibrate_on=val, detectors="energy")
    assert set(tensors_only.score(tmp_path)["decision"]) == {"error"}
    comparison = demur.compare(tensors_only, guard, tmp_path)
    assert (comparison["images"], get_counts(comparison)) == (25, (23, 23))
    assert {change["old"] for change in comparison["overall"]["decision_changes"]} == {"error"}
    assert "25 old, 2 new" in str(comparison)


def test_files_are_compared_as_units(guard, cell_images, tmp_path):
    pixels = np.stack([Image.open(path) for path in sorted((cell_images / "val").glob("*/*"))])
    for index, frames in enumerate(np.random.default_rng(0).permutation(pixels).reshape(40, 3, 32, 32, 3)):
        tifffile.imwrite(tmp_path / f"{index}.tif", frames, photometric="rgb")
    guards = [guard.calibrate(tmp_path, false_alarm=rate) for rate in (0.05, 0.3)]
    for per in ("file", "series"):
        comparison = demur.compare(*guards, tmp_path, per=per)
        assert comparison["images"] == 40
        assert get_counts(comparison) == count_differences(*(version.score(tmp_path, per=per) for version in guards))


def test_multi_label_guards_are_compared_by_findings(fit_user_model_guard, cell_images, tmp_path):
    old, paths = fit_user_model_guard(multi_label=True), sorted((cell_images / "val").glob("*/*"))
    new = old.calibrate(cell_images / "val", finding_thresholds=0.01)
    truth = [["", "granular|lobed", path.parent.name][index % 3] for index, path in enumerate(paths)]
    table_path = tmp_path / "findings.csv"
    table_path.write_text("\n".join(["path,label", *map(",".join, zip(map(str, paths), truth, strict=True))]))
    comparison, tables = demur.compare(old, new, table_path), [version.score(paths) for version in (old, new)]
    assert comparison.changed_labels == count_differences(*tables)[1] > 0
    known = comparison["sets"]["known"]
    for side, table in zip(("old", "new"), tables, strict=True):
        assert (known[f"{side}_accuracy"]["count"], known["images"]) == ((table["label"] == truth).sum(), 120)
    assert known["classes"]["No Finding"]["images"] == 40
    assert known["classes"]["lobed"]["images"] == sum("lobed" in label for label in truth)


@pytest.mark.parametrize(
    ("guard_name", "exported_name"),
    [("format-1-own.demur", "format-1-own.onnx"), ("3c98cda/learned.demur", "3c98cda/learned.onnx")],
)
def test_released_formats_are_compared_by_path(guard_name, exported_name, cell_images):
    from safetensors.torch import load_file

    model = None
    if "own" in guard_name:
        model, tensors = TinyCNN(), load_file(FIXTURES / guard_name)
        model.load_state_dict({key[6:]: value for key, value in tensors.items() if key.startswith("model/")})
    paths, data = (FIXTURES / guard_name, FIXTURES / exported_name), cell_images / "test"
    comparison = demur.compare(*paths, data, model=model)
    tables = demur.load(paths[0], model).score(data), demur.load(paths[1]).score(data)
    assert (comparison["images"], get_counts(comparison)) == (80, count_differences(*tables))
    assert (comparison["old"]["type"], comparison["new"]["type"]) == ("guard", "exported file")
    with pytest.raises(DemurError, match="as DATA"):
        demur.compare(*paths, model=model)


def test_table_of_scores_lists_images_without_labels(guard, strict_guard, cell_images, tmp_path):
    old_table = guard.score(cell_images / "val", output=tmp_path / "scores.csv")
    comparison = demur.compare(guard, strict_guard, tmp_path / "scores.csv")
    assert get_counts(comparison) == count_differences(old_table, strict_guard.score(cell_images / "val"))
    assert (list(comparison["sets"]), comparison["overall"]["old_accuracy"]["rate"]) == (["unlabelled"], None)


def test_invalid_arguments_are_rejected(guard, embedding_guards, cell_images):
    for arguments, message in (
        ((guard, embedding_guards[0], cell_images / "test"), "no input suits both"),
        ((guard, torch.nn.Identity()), "not Identity"),
        ((guard, guard, None, cell_images / "foreign"), "expected sets by name"),
        ((guard, guard, cell_images / "absent"), "does not exist"),
    ):
        with pytest.raises(DemurError, match=message):
            demur.compare(*arguments)


def test_command_writes_json_and_report(
    run_cli, guard, guard_file, strict_guard, strict_guard_file, cell_images, tmp_path
):
    data, markup = tmp_path / "secret-data", "<img src=x onerror=alert(1)>"
    shutil.copytree(cell_images / "val", data)
    shutil.copytree(cell_images / "test" / "round", data / markup)
    arguments = "compare", guard_file, strict_guard_file, data, "--unknown", f"<b>x={cell_images / 'test' / 'lobed'}"
    json_path, page_path = tmp_path / "record.json", tmp_path / "record.html"
    result = run_cli(*arguments, "--json", json_path, "--report", page_path)
    expected = demur.compare(guard, strict_guard, data, {"<b>x": cell_images / "test" / "lobed"})
    assert (result.returncode, result.stdout.strip()) == (0, str(expected))
    record, page = json.loads(json_path.read_text()), page_path.read_text()
    assert (record["old"]["id"], record["new"]["id"]) == (guard.id, strict_guard.id)
    assert record["sets"] == expected["sets"]
    assert len(record["changed_rows"]) == record["changed_decisions"] == expected.changed_decisions > 10
    assert all(Path(row["path"]).is_file() for row in record["changed_rows"])
    assert ("<b>x" in page, markup in page, "&lt;img src=x" in page, "&lt;b&gt;x" in page) == (False, False, True, True)
    assert page.count("data:image/jpeg") == page.count("<figure>") >= 12
    assert "secret-data" in page

    run_cli(*arguments, "--json", json_path, "--report", page_path, "--no-images", "--no-paths")
    for text in (json_path.read_text(), page_path.read_text()):
        assert [part for part in ("secret-data", ".png", "data:image") if part in text] == []
    for output in (guard_file, f"{strict_guard_file}.memory"):
        assert "also an input" in run_cli(*arguments, "--json", output).stderr
    (data / "round" / "broken.png").write_text("not an image")
    assert run_cli(*arguments).returncode == 1
