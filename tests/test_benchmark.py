"""`demur benchmark`: the built-in protocols on miniatures of their published layouts, and reuse of saved results."""

import hashlib
import json
import os
import re
import shutil

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from PIL import Image

import demur
from demur import DemurError
from demur.benchmarking import caching
from demur.benchmarking.datasets import DatasetCatalog, occlude_center
from demur.benchmarking.protocol import BUILTIN_PROTOCOL_DIRECTORY, list_builtin_protocols, read_protocol
from demur.benchmarking.runner import ExperimentRunner
from demur.io.preprocessing import Preprocessing
from demur.io.records import Item
from demur.utils.outputs import lock_output

DIAGNOSES = ["MEL", "NV", "BCC", "AK", "BKL", "DF", "VASC", "SCC"]
RNG = np.random.default_rng(0)


def write_noise_image(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(RNG.integers(256, size=(12, 12, 3), dtype=np.uint8)).save(path)


def write_isic2019(directory):
    """Write 120 training images, of which the first 80 show 40 lesions twice each."""
    names = [f"ISIC_{index:07}" for index in range(120)]
    for name in names:
        write_noise_image(directory / "ISIC_2019_Training_Input" / f"{name}.jpg")
    ground_truth = pd.DataFrame(np.eye(9)[np.arange(120) % 8], pd.Index(names, name="image"), [*DIAGNOSES, "UNK"])
    ground_truth.to_csv(directory / "ISIC_2019_Training_GroundTruth.csv")
    lesions = [f"HAM_{index % 40}" if index < 80 else "" for index in range(120)]
    metadata = pd.DataFrame({"image": names, "age_approx": 55.0, "lesion_id": lesions})
    metadata.to_csv(directory / "ISIC_2019_Training_Metadata.csv", index=False)


def write_nct(directory):
    for tissue in ("ADI", "BACK", "DEB", "LYM", "MUC", "MUS", "NORM", "STR", "TUM"):
        write_noise_image(directory / "CRC-VAL-HE-7K" / tissue / f"{tissue}-TCGA-A.tif")
        for index in range(14):
            write_noise_image(directory / "NCT-CRC-HE-100K" / tissue / f"{tissue}-{index}.tif")


def write_camelyon17(directory):
    """Write 30 patches for each of five hospitals, a fifth of them in the ID validation split."""
    rows = [(f"{n // 5:03}", n % 3, n, 7, n % 2, n // 5, n // 30, int(n % 5 == 0)) for n in range(150)]
    for patient, node, x, y, *_ in rows:
        stem = f"patient_{patient}_node_{node}"
        write_noise_image(directory / "patches" / stem / f"patch_{stem}_x_{x}_y_{y}.png")
    columns = ["patient", "node", "x_coord", "y_coord", "tumor", "slide", "center", "split"]
    pd.DataFrame(rows, columns=columns).to_csv(directory / "metadata.csv")


def write_medmnist(root):
    (root / "medmnist").mkdir()
    for name, dataset in read_protocol("medmnist").datasets.items():
        arrays, image_shape = {}, (28, 28, 3) if name == "blood" else (28, 28)
        for split, count in (("train", 66), ("val", 33), ("test", 22)):
            arrays[f"{split}_images"] = RNG.integers(256, size=(count, *image_shape), dtype=np.uint8)
            arrays[f"{split}_labels"] = (np.arange(count) % 11)[:, None]
        np.savez(root / dataset.path, **arrays)


@pytest.fixture(scope="module")
def data_root(tmp_path_factory):
    """A data directory with a miniature of every dataset of the built-in protocols."""
    root = tmp_path_factory.mktemp("miniatures")
    write_isic2019(root / "isic2019")
    write_nct(root / "nct")
    ood_directories = "clin_skin", "derm_skin", "imagenet", "knee_xray", "chest_xray", "retina_oct"
    for directory in (*ood_directories, "isic2019/ISIC_2019_Test_Input"):
        for index in range(4):
            write_noise_image(root / directory / f"ISIC_9{index}.jpg")
    write_camelyon17(root / "camelyon17_v1.0")
    write_medmnist(root)
    return root


def write_tiny_protocol(name, directory):
    """Write a built-in protocol with a tiny network and no checksums, and return its path."""
    text = re.sub(r"(?m)^(md5|url) = .*\n", "", (BUILTIN_PROTOCOL_DIRECTORY / f"{name}.toml").read_text())
    text = re.sub(r"backbones = .*", 'backbones = ["test_resnet"]', text, count=1)
    text = re.sub(r"options = .*", 'options = { size = 32, epochs = 1, weights = "none" }', text)
    (directory / f"{name}.toml").write_text(text)
    return directory / f"{name}.toml"


def write_custom_protocol(directory, dataset_keys="", task_keys="", comparison_keys=""):
    """Write a protocol of one task on custom.npz with two seeds, and return its path."""
    (directory / "custom.toml").write_text(
        f'[datasets.custom]\npath = "custom.npz"\n{dataset_keys}\n'
        f'[[tasks]]\nname = "t"\nknown = "custom"\nhold_out = [1]\n{task_keys}\n'
        '[[compare]]\nbackbones = ["test_resnet"]\nseeds = [0, 1]\noptions = { size = 32, weights = "none" }\n'
        f"{comparison_keys}\n"
    )
    return directory / "custom.toml"


@pytest.mark.parametrize(
    ("name", "only", "ood_set_count"),
    [
        ("medmnist", "oct,dual", 8),
        ("isic2019", "vos", 8),
        ("nct", "nda++", 7),
        ("camelyon17", "g-odin", 1),
        ("skin-gram", "test_resnet", 6),
    ],
)
def test_builtin_protocol_runs(name, only, ood_set_count, data_root, run_cli, tmp_path):
    protocol = write_tiny_protocol(name, tmp_path)
    process = run_cli("benchmark", protocol, "--data", data_root, "-o", tmp_path, "--only", f"{only},0")
    assert process.returncode == 0, process.stderr
    results = json.loads((tmp_path / "results.json").read_text())
    evaluation = results["runs"][0]["evaluation"]
    assert len(evaluation["unknown"]) == ood_set_count
    assert ("Published, not measured here" in (tmp_path / "results.md").read_text()) == (name != "camelyon17")
    assert "Scores by recipe" in (tmp_path / "report.html").read_text()
    if name == "camelyon17":
        assert (evaluation["images"], evaluation["unknown"]["hospital-5"]["images"]) == (24, 30)
        assert "hospital-5" in results["summary"][0]["balanced_accuracy_on"]
    if name == "skin-gram":
        detectors = [entry["detector"] for entry in results["summary"]]
        assert detectors == ["gram-star", "gram", "odin (unbiased)", "mahalanobis-layers (unbiased)"]
        submission = pd.read_csv(next((tmp_path / "runs").glob("*.submission.csv")), index_col="image")
        assert list(submission.columns) == [*DIAGNOSES, "UNK"]
        assert (submission["UNK"].min(), submission["UNK"].max()) == (0, 1)
        np.testing.assert_allclose(submission[DIAGNOSES].sum(axis=1), 1, atol=1e-5)


def test_auroc_curve_is_recorded_at_its_interval(data_root, tmp_path):
    shutil.copy(data_root / "medmnist" / "octmnist.npz", tmp_path / "custom.npz")
    protocol = write_custom_protocol(
        tmp_path, task_keys='unknown.occluded = "box:0.5"', comparison_keys='recipes = ["plain"]\ncurve_every = 2'
    )
    curve = demur.benchmark(protocol, data=tmp_path, output=tmp_path, only="0", epochs=3)["runs"][0]["curve"]
    assert {epoch: list(aurocs) for epoch, aurocs in curve.items()} == {"2": ["novel", "occluded"]}
    assert f"| test_resnet | plain | novel | {100 * curve['2']['novel']:.1f} |" in (tmp_path / "results.md").read_text()


def test_test_split_keeps_lesions_together(data_root):
    items = DatasetCatalog(read_protocol("isic2019"), data_root).load_labeled("isic2019")
    assert len({(item.groups, item.split) for item in items[:80]}) == 40
    assert {item.split for item in items} == {"train", "test"}


def test_occlusion_covers_requested_fraction():
    pixels = occlude_center(Item("", np.ones((100, 100), np.uint8)), Preprocessing((100, 100)), 0.7)
    assert (pixels == 0).mean() == pytest.approx(0.7, abs=0.01)


@pytest.mark.parametrize("name", list_builtin_protocols())
def test_missing_data_is_reported_before_any_output(name, tmp_path):
    with pytest.raises(DemurError, match=r"(?s)get it from: .*expected: "):
        demur.benchmark(name, data=tmp_path, output=tmp_path / "out", download=False)
    assert not list(tmp_path.iterdir())


def test_download_checksum_and_resume(data_root, tmp_path, monkeypatch):
    archive = data_root / "medmnist" / "octmnist.npz"
    directories = {"data": tmp_path / "data", "output": tmp_path / "out"}
    with pytest.raises(DemurError, match="MD5"):
        demur.benchmark(write_custom_protocol(tmp_path, f'url = "{archive.as_uri()}"\nmd5 = "0"'), **directories)
    assert not list((tmp_path / "data").iterdir())
    md5 = hashlib.md5(archive.read_bytes()).hexdigest()
    protocol = write_custom_protocol(tmp_path, f'url = "{archive.as_uri()}"\nmd5 = "{md5}"')
    demur.benchmark(protocol, only="0", **directories)
    executed_seeds, execute = [], ExperimentRunner.execute

    def record_seed(runner, experiment):
        executed_seeds.append(experiment.seed)
        execute(runner, experiment)

    monkeypatch.setattr(ExperimentRunner, "execute", record_seed)
    results = demur.benchmark(protocol, **directories)
    aurocs = [run["evaluation"]["unknown"]["novel"]["detectors"]["fusion"]["auroc"] for run in results["runs"]]
    assert executed_seeds == [1]
    expected = {"mean": np.mean(aurocs), "std": np.std(aurocs, ddof=1)}
    assert results["summary"][0]["unknown"]["novel"]["auroc"] == pytest.approx(expected)


@pytest.fixture
def workspace(tmp_path):
    """A directory with a protocol that uses every type of input, and with its data and weights."""
    for directory in ("images", "ood", "outliers", "submission"):
        for index in range(4):
            write_noise_image(tmp_path / "data" / directory / f"{index}.png")
    (tmp_path / "data" / "labels.csv").write_text("image,label\n0,a\n1,a\n2,b\n3,b\n")
    (tmp_path / "data" / "patients.csv").write_text("image,patient\n0,p\n1,q\n2,r\n3,s\n")
    (tmp_path / "weights.pt").write_bytes(b"first")
    (tmp_path / "protocol.toml").write_text(
        '[datasets.custom]\npath = "labels.csv"\nimages = "images"\nmetadata = ["patients.csv"]\n'
        '[[tasks]]\nname = "t"\nknown = "custom"\nunknown.x = "ood"\n'
        'outliers = "outliers"\nsubmission = "submission"\n'
        f"[[compare]]\nbackbones = ['test_resnet']\noptions.weights = '{tmp_path / 'weights.pt'}'\n"
    )
    return tmp_path


def compute_file_stem(workspace, data_directory="data"):
    protocol = read_protocol(workspace / "protocol.toml")
    runner = ExperimentRunner(DatasetCatalog(protocol, workspace / data_directory), workspace, {})
    return runner.get_file_stem(next(protocol.iter_experiments()))


@pytest.mark.parametrize(
    ("relative_path", "old_bytes", "new_bytes"),
    [
        *((f"data/{directory}/1.png", b"IDAT", b"IDAX") for directory in ("images", "ood", "outliers", "submission")),
        ("data/labels.csv", b"1,a", b"1,b"),
        ("data/patients.csv", b"1,q", b"1,p"),
        ("weights.pt", b"first", b"other"),
    ],
)
def test_fingerprint_depends_on_content_not_path_or_mtime(relative_path, old_bytes, new_bytes, workspace):
    path = workspace / relative_path
    original_stem, stat = compute_file_stem(workspace), path.stat()
    shutil.copytree(workspace / "data", workspace / "moved", copy_function=shutil.copy)
    path.write_bytes(path.read_bytes().replace(old_bytes, new_bytes))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert compute_file_stem(workspace) != original_stem
    assert (compute_file_stem(workspace, "moved") == original_stem) == relative_path.startswith("data")


def test_fingerprint_depends_on_pretrained_weights_source_and_version(workspace, monkeypatch):
    assert caching._PACKAGE_DIRECTORY.samefile(*demur.__path__)
    protocol = workspace / "protocol.toml"
    protocol.write_text(protocol.read_text().partition("options.weights")[0])
    pretrained_model = torch.nn.Linear(2, 2)
    monkeypatch.setattr(caching, "load_pretrained_backbone", lambda *_: pretrained_model)
    monkeypatch.setattr(caching, "_PACKAGE_DIRECTORY", workspace)
    stems = [compute_file_stem(workspace), compute_file_stem(workspace)]
    torch.nn.init.zeros_(pretrained_model.weight)
    stems.append(compute_file_stem(workspace))
    (workspace / "detector.py").write_text("pass")
    stems.append(compute_file_stem(workspace))
    monkeypatch.setattr(caching, "version", lambda _: "99")
    stems.append(compute_file_stem(workspace))
    assert stems[0] == stems[1]
    assert len(set(stems)) == 4


def test_changed_data_or_weights_invalidate_results(data_root, tmp_path):
    protocol, weights = write_custom_protocol(tmp_path), tmp_path / "weights.pt"
    protocol.write_text(protocol.read_text().replace('"none"', f"'{weights}'"))

    def run_seed(seed):
        """Return the guard ID of each seed in the results."""
        results = demur.benchmark(protocol, data=tmp_path, output=tmp_path / "out", only=str(seed))
        return {run["seed"]: run["evaluation"]["guard"] for run in results["runs"]}

    torch.save(timm.create_model("test_resnet").state_dict(), weights)
    shutil.copy(data_root / "medmnist" / "octmnist.npz", tmp_path / "custom.npz")
    original_id = run_seed(0)[0]
    shutil.copy(data_root / "medmnist" / "bloodmnist.npz", tmp_path / "custom.npz")
    assert list(run_seed(1)) == [1]  # the stale result of seed 0 is not reported
    new_data_id = run_seed(0)[0]
    torch.save(timm.create_model("test_resnet").state_dict(), weights)
    assert len({original_id, new_data_id, run_seed(0)[0]}) == 3


def test_feature_cache_separates_seeds_with_random_weights(data_root, tmp_path, monkeypatch):
    shutil.copy(data_root / "medmnist" / "octmnist.npz", tmp_path / "custom.npz")
    protocol = write_custom_protocol(tmp_path)
    cached = demur.benchmark(protocol, data=tmp_path, output=tmp_path / "cached")["runs"][1]
    monkeypatch.setattr(caching.PooledFeatureCache, "wrap", lambda _, extractor: extractor)
    uncached = demur.benchmark(protocol, data=tmp_path, output=tmp_path / "uncached", only="1")["runs"][0]
    np.testing.assert_allclose(cached["score_quantiles"]["known"], uncached["score_quantiles"]["known"], atol=1e-2)


def test_locked_output_directory_is_refused(workspace):
    with lock_output(workspace / "results.json"), pytest.raises(DemurError, match="another run is writing"):
        demur.benchmark(workspace / "protocol.toml", data=workspace / "data", output=workspace)


@pytest.mark.parametrize(
    ("task_keys", "message"),
    [
        ("holdout = []", "did you mean 'hold_out'"),
        ("accuracy_on = 1", "valid list"),
        ("options.sise = 3", "did you mean 'size'"),
        ("=", "line"),
        ('outliers = "a"\nunknown.x = "a"', "reported"),
        ('unknown.x = "box:2"', "'box:2' must be between 0 and 1"),
    ],
)
def test_invalid_protocol_is_refused(task_keys, message, tmp_path):
    with pytest.raises(DemurError, match=message):
        read_protocol(write_custom_protocol(tmp_path, task_keys=task_keys))
