"""`audit`, on synthetic images with injected faults."""

import hashlib
import io
import re
import shutil

import nibabel
import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from dicom_factory import make_dicom, save_dicom
from PIL import Image, ImageOps
from playwright.sync_api import sync_playwright
from pydicom import uid
from scipy.ndimage import gaussian_filter
from sklearn.neighbors import NearestNeighbors
from tiny_model import build_dataset

import demur
from demur import DemurError
from demur.auditing import alignment, duplicates
from demur.demo import synthetic

TINY_BACKBONE_ARGUMENTS = ("--backbone", "test_resnet", "--weights", "none", "--size", 48, "--precision", "fp32")
CLASS_TINTS = {"red": (70, 0, 0), "green": (0, 70, 0), "<blue>": (0, 0, 70)}


def make_texture(rng, *shape):
    noise = gaussian_filter(rng.normal(size=shape), 1.5)
    return (100 + 25 * noise / noise.std()).clip(0, 180).astype(np.uint8)


def make_image(rng, label):
    return Image.fromarray(make_texture(rng, 64, 64)[..., None] + np.array(CLASS_TINTS[label], np.uint8))


def make_thin_slices(rng):
    """Return a (12, 48, 48) volume whose adjacent slices are nearly equal, and whose first two are empty."""
    volume = gaussian_filter(make_texture(rng, 12, 48, 48).astype(float), (3, 0, 0))
    volume[:2] = 0
    return volume.astype(np.uint8)


def compress_as_jpeg(image):
    image.save(buffer := io.BytesIO(), "JPEG", quality=50)
    return Image.open(buffer)


DUPLICATE_TRANSFORMS = {
    "exact": lambda image: image,
    "recompressed": compress_as_jpeg,
    "resized": lambda image: image.resize((40, 40)),
    "cropped": lambda image: image.crop((4, 7, 58, 61)),
    "mirrored": ImageOps.mirror,
    "rotated": lambda image: image.rotate(90),
    "brighter": lambda image: image.point(lambda value: value + 12),
    "all": lambda image: compress_as_jpeg(ImageOps.flip(image.crop((0, 6, 56, 60)))),
}


def save_image(image, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path)
    return str(path)


def select_rows(table, finding, *columns, root=""):
    """Return the set of values, or of tuples, in `columns` for one kind of finding, with paths relative to `root`."""
    rows = table[table["finding"] == finding][list(columns)].astype(object)
    rows = rows.map(lambda cell: cell.removeprefix(f"{root}/") if isinstance(cell, str) and root else cell)
    return set(rows[columns[0]]) if len(columns) == 1 else set(rows.itertuples(index=False, name=None))


@pytest.fixture(scope="module")
def run_audit(tiny_backbone_options):
    return lambda data, **options: demur.audit(data, **tiny_backbone_options | {"size": 48} | options)


@pytest.fixture(scope="module")
def faulty_data(tmp_path_factory):
    root, rng = tmp_path_factory.mktemp("faulty_data"), np.random.default_rng(0)
    for split, count in (("train", 25), ("test", 5)):
        for label in CLASS_TINTS:
            for index in range(count):
                save_image(make_image(rng, label), root / split / label / f"{index}.png")
    for index, (name, transform) in enumerate(DUPLICATE_TRANSFORMS.items()):
        save_image(transform(Image.open(root / f"train/red/{index}.png")), root / f"train/red/{name}.png")
    shutil.copy(root / "train/red/20.png", root / "train/green/two labels.png")
    save_image(ImageOps.mirror(Image.open(root / "train/green/3.png")), root / "test/green/leak.png")
    save_image(make_image(rng, "<blue>"), root / "train/green/<b>wrong.png")
    save_image(Image.new("RGB", (64, 64), "white"), root / "train/red/blank.png")
    save_image(Image.fromarray(rng.integers(2, size=(8, 8, 3), dtype=np.uint8) * 255), root / "train/red/noise.png")
    (root / "train/red/broken.png").write_bytes(b"not an image")
    return root


@pytest.fixture(scope="module")
def findings(faulty_data, run_audit):
    return run_audit(faulty_data)


def test_audit_finds_exactly_the_injected_faults(findings, faulty_data):
    def select(finding, *columns):
        return select_rows(findings, finding, *columns, root=faulty_data)

    assert list(findings.columns[:6]) == ["path", "frame", "finding", "strength", "other", "suggestion"]
    assert select("unreadable", "path") == {"train/red/broken.png"}
    outliers = select("outlier", "path") - {"train/red/brighter.png"}  # no other image is as bright
    assert outliers == {"train/red/blank.png", "train/red/noise.png"}
    assert select("leak", "path", "other") == {("test/green/leak.png", "train/green/3.png")}
    assert select("label", "path", "suggestion") == {
        ("train/green/<b>wrong.png", "<blue>"),
        ("train/green/two labels.png", "red"),
    }
    expected = {(f"train/red/{name}.png", f"train/red/{index}.png") for index, name in enumerate(DUPLICATE_TRANSFORMS)}
    assert select("duplicate", "path", "other") == expected | {("train/green/two labels.png", "train/red/20.png")}


def test_findings_are_sorted_by_strength(findings):
    assert findings["strength"].is_monotonic_decreasing and findings["strength"].between(0, 1).all()
    assert findings["finding"][0] == "unreadable"
    duplicate_rows = findings[findings["finding"] == "duplicate"]
    assert [path.rsplit("/")[-1] for path in duplicate_rows["path"][:2]] == ["two labels.png", "exact.png"]
    assert duplicate_rows["suggestion"].iloc[0] == "red"


def test_clean_data_has_no_duplicates_or_leaks(cell_images, run_audit, tmp_path):
    for split in ("train", "val"):
        shutil.copytree(cell_images / split, tmp_path / split)
    table = run_audit(tmp_path, size=32)
    assert not {"duplicate", "leak"} & set(table["finding"])
    assert (table["strength"] > 0.5).sum() <= 0.03 * 330


def test_command_writes_table_and_modifies_no_input(run_cli, faulty_data, findings, tmp_path):
    def hash_inputs():
        return {path: hashlib.sha256(path.read_bytes()).digest() for path in faulty_data.rglob("*") if path.is_file()}

    digests, table_path = hash_inputs(), tmp_path / "findings.csv"
    result = run_cli("audit", faulty_data, "-o", table_path, *TINY_BACKBONE_ARGUMENTS)
    assert result.returncode == 0 and re.search(r"duplicate +9", result.stdout)
    table = pd.read_csv(table_path)
    for column in ("path", "finding", "other", "suggestion"):
        assert table[column].fillna("").tolist() == findings[column].fillna("").tolist()
    image_path = faulty_data / "test/red/0.png"
    for arguments, message in (
        (["-o", image_path], "also an input"),
        (["-o", table_path, "--report", image_path], "also an input"),
        (["-o", tmp_path / "output", "--report", tmp_path / "output"], "same file"),
        (["-o", tmp_path / "missing" / "findings.csv"], "does not exist"),
    ):
        result = run_cli("audit", faulty_data, *arguments, "--backbone", "never opened")
        assert result.returncode == 2 and message in result.stderr
    with pytest.raises(DemurError, match="also an input"):
        demur.audit(faulty_data, report=image_path, backbone="never opened")
    assert hash_inputs() == digests


def test_report_shows_comparisons_in_mobile_viewport(faulty_data, run_audit, tmp_path):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    run_audit(faulty_data, report=tmp_path / "audit.html")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page(viewport={"width": 390, "height": 800})
        page.goto((tmp_path / "audit.html").as_uri())
        assert page.evaluate("document.documentElement.scrollWidth") <= 390
        assert page.locator("img").evaluate_all("images => images.every(img => img.naturalWidth > 0 && img.width > 80)")
        label_card, leak_card = (page.locator(".finding", has_text=name) for name in ("<b>wrong.png", "leak.png"))
        assert label_card.locator("img").count() == 3 and label_card.inner_text().count("Typical: <blue>") == 2
        assert leak_card.locator("img").count() == 2 and "green/3.png" in leak_card.inner_text()


def test_report_limits_cards_and_omits_images_or_paths(faulty_data, run_audit, tmp_path, monkeypatch):
    monkeypatch.setattr("demur.auditing.audit.MAX_CARDS_PER_CHECK", 1)
    for option, absent, present in (("no_images", "<img", ".png"), ("no_paths", ".png", "<img")):
        run_audit(faulty_data, report=tmp_path / "audit.html", **{option: True})
        html = (tmp_path / "audit.html").read_text()
        assert absent not in html and present in html and html.count('class="finding"') == 5


def test_patient_in_two_splits_is_leak_not_duplicate(run_audit, tmp_path):
    rng = np.random.default_rng(1)
    data = pd.DataFrame({"patient_id": [0, 0, 1, 2, 3, 1, 4], "split": ["train"] * 4 + ["val", "test", "test"]})
    data["path"] = [save_image(make_image(rng, "red"), tmp_path / f"{index}.png") for index in range(7)]
    data.assign(label="red").to_csv(tmp_path / "labeled.csv", index=False)
    data.to_csv(tmp_path / "unlabeled.csv", index=False)
    for name in ("labeled.csv", "unlabeled.csv"):
        table = run_audit(tmp_path / name)
        assert table[["finding", "path", "other"]].values.tolist() == [["leak", data["path"][5], data["path"][2]]]
    assert run_audit(tmp_path / "labeled.csv", group_column="none").empty


def test_copied_volume_is_duplicate_but_adjacent_slices_are_not(run_audit, tmp_path):
    rng = np.random.default_rng(2)
    volumes = {name: make_thin_slices(rng) for name in "abc"}
    volumes |= {"exact": volumes["a"], "mirrored": volumes["b"][:, ::-1]}
    for name, volume in volumes.items():
        nibabel.save(nibabel.Nifti1Image(volume.T.copy(), np.eye(4)), tmp_path / f"{name}.nii")
    table = run_audit(tmp_path, window=(100, 100))
    assert set(table["finding"]) == {"duplicate"} and table["frame"].tolist() == table["other_frame"].tolist()
    expected = {("exact.nii", "a.nii"), ("mirrored.nii", "b.nii")}
    assert select_rows(table, "duplicate", "path", "other", root=tmp_path) == expected


def test_dicom_retransmission_and_patient_leak(run_audit, tmp_path):
    rng = np.random.default_rng(3)
    for directory, patient_id in (("train/a/1", "P1"), ("train/a/2", "P2"), ("test/a/3", "P1")):
        series_uid = uid.generate_uid()
        for index, pixels in enumerate(make_thin_slices(rng)):
            tags = {"PatientID": patient_id, "SeriesInstanceUID": series_uid, "InstanceNumber": index}
            save_dicom(make_dicom(pixels, **tags), tmp_path / directory / f"{index}.dcm")
    shutil.copy(tmp_path / "train/a/2/5.dcm", tmp_path / "train/a/2/again.dcm")
    table = run_audit(tmp_path)
    expected = {("train/a/2/again.dcm", "train/a/2/5.dcm")}
    assert select_rows(table, "duplicate", "path", "other", root=tmp_path) == expected
    assert select_rows(table, "leak", "path", root=tmp_path) == {f"test/a/3/{index}.dcm" for index in range(12)}
    assert len(table) == 13


def test_exported_slices_of_one_patient_are_not_duplicates(run_audit, tmp_path):
    for index, pixels in enumerate(make_thin_slices(np.random.default_rng(4))[2:]):
        save_image(Image.fromarray(pixels), tmp_path / f"patient1_{index}.png")
    assert run_audit(tmp_path, group_pattern=r"patient\d+").empty


def test_shared_circular_border_does_not_cause_duplicates(run_audit):
    rng, mask = np.random.default_rng(9), np.hypot(*np.mgrid[-1:1:64j, -1:1:64j]) < 0.95
    discs = [
        (mask * (brightness + make_texture(rng, 64, 64) / 25)).astype(np.uint8) for brightness in range(100, 240, 7)
    ]
    assert select_rows(run_audit([*discs, discs[3][:, ::-1]]), "duplicate", "frame", "other_frame") == {(20, 3)}


def test_multi_label_npz_archive(run_audit, tmp_path):
    rng = np.random.default_rng(5)
    images, labels = np.stack([make_texture(rng, 28, 28) for _ in range(30)]), rng.integers(2, size=(30, 3))
    images[7], labels[2], labels[7] = images[2], (1, 1, 0), (0, 1, 1)
    np.savez(tmp_path / "data.npz", train_images=images, train_labels=labels, test_images=images[9:10])
    table = run_audit(tmp_path / "data.npz")
    assert select_rows(table, "duplicate", "frame", "other_frame", "suggestion") == {(7, 2, "0|1")}
    assert select_rows(table, "leak", "frame", "other_frame") == {(30, 9)}


def test_datasets_and_in_memory_images(run_audit, tmp_path):
    synthetic.write_images(tmp_path, synthetic.ID_CLASSES[:2], 4, 0, size=48)
    original = tmp_path / "lobed/synthetic_000.png"
    mirrored = save_image(ImageOps.mirror(Image.open(original)), tmp_path / "lobed/z.png")
    assert select_rows(run_audit(build_dataset(tmp_path)), "duplicate", "path", "other") == {(mirrored, str(original))}
    images = [Image.open(path) for path in sorted(tmp_path.rglob("*.png"))]
    for data in (images, np.stack(images), [(image, "one") for image in images]):
        assert select_rows(run_audit(data), "duplicate", "frame", "other_frame") == {(8, 4)}


def test_few_or_no_readable_images(run_audit, tmp_path, caplog):
    rng = np.random.default_rng(6)
    (tmp_path / "broken.png").write_bytes(b"x")
    with pytest.raises(DemurError, match="no image can be read"):
        run_audit(tmp_path)
    for index, label in enumerate(["red", "green", "red", "green"]):
        save_image(make_image(rng, label), tmp_path / label / f"{index}.png")
        with caplog.at_level("INFO", "demur"):
            assert run_audit(tmp_path)["finding"].tolist() == ["unreadable"]
        assert f"The labels of {index + 1} images were not checked" in caplog.text


def test_missing_label_gets_suggestion(faulty_data, run_audit, tmp_path):
    shutil.copytree(faulty_data / "test", tmp_path, dirs_exist_ok=True)
    path = save_image(make_image(np.random.default_rng(7), "green"), tmp_path / "unlabeled.png")
    assert select_rows(run_audit(tmp_path), "label", "path", "suggestion") == {(path, "green")}


@pytest.mark.parametrize("box", [(0, 0, 96, 96), (10, 5, 90, 85), (30, 0, 96, 75), (14, 17, 76, 79)])
def test_alignment_recovers_crop(box):
    rng = np.random.default_rng(8)
    original, unrelated = (Image.fromarray(make_texture(rng, 48, 48)).resize((96, 96)) for _ in range(2))
    crop = ImageOps.mirror(original.crop(box))
    queries, references = (
        torch.tensor(np.stack([image.resize((48, 48), Image.Resampling.BILINEAR) for image in images])).float()
        for images in ((crop, unrelated), (original, original))
    )
    coarse = alignment.search_alignment(*map(alignment.compute_descriptors, (queries, references)))
    similarity, shading_error, area_fraction = alignment.refine_and_compare(queries, references, coarse)
    assert similarity[0] > 0.95 and similarity[1] < 0.4
    assert shading_error[0] < 1.5 and shading_error[1] > 10
    assert area_fraction[0] == pytest.approx(crop.width * crop.height / 96**2, abs=0.02)


def test_neighbor_search_is_exact_in_one_block_and_finds_duplicates_across_blocks(monkeypatch):
    vectors = F.normalize(torch.randn(1000, 32))
    vectors = torch.cat([vectors, F.normalize(vectors + 0.02 * torch.randn(1000, 32))])
    expected = NearestNeighbors(n_neighbors=3).fit(vectors).kneighbors(return_distance=False)
    assert (duplicates.find_neighbor_pairs(vectors, 3)[:, 1].reshape(-1, 3) == expected).mean() > 0.999
    monkeypatch.setattr(duplicates, "NEIGHBOR_BLOCK_SIZE", 100)
    blocks = list(duplicates._partition_vectors(vectors, torch.arange(2000), torch.Generator()))
    assert max(map(len, blocks)) <= 100 and sorted(torch.cat(blocks).tolist()) == list(range(2000))
    assert (duplicates.find_neighbor_pairs(vectors, 3)[::3, 1] == expected[:, 0]).mean() > 0.98


@pytest.mark.parametrize("count", [2, 15, 45])
def test_only_blank_images(run_audit, count):
    table = run_audit(np.zeros((count, 16, 16), np.uint8))
    assert select_rows(table, "duplicate", "frame", "other_frame") == {(frame, 0) for frame in range(1, count)}
    assert len(table) == count - 1
    assert run_audit([np.full((16, 16), 5 * index, np.uint8) for index in range(count)]).empty


def test_unlabeled_splits_and_file_listed_twice(faulty_data, run_audit, tmp_path):
    for name, source_index in (("train/0", 0), ("train/1", 1), ("test/2", 2), ("test/3", 1)):
        save_image(Image.open(faulty_data / f"test/red/{source_index}.png"), tmp_path / f"{name}.png")
    assert select_rows(run_audit(tmp_path), "leak", "path", "other", root=tmp_path) == {("test/3.png", "train/1.png")}
    (tmp_path / "data.csv").write_text("path,label\ntrain/0.png,a\ntrain/0.png,A\ntrain/1.png,a\nmissing.png,a\n")
    with torch.inference_mode():
        table = run_audit(tmp_path / "data.csv")
    assert table["finding"].tolist() == ["unreadable", "duplicate"] and table["suggestion"].isna().all()


def test_rare_class_is_not_reported_as_label_noise(run_audit):
    rng = np.random.default_rng(10)
    labels = ["red"] * 60 + ["green"] * 60 + ["<blue>"] * 5
    with torch.inference_mode():
        assert not select_rows(run_audit([(make_image(rng, label), label) for label in labels]), "label", "frame")


@pytest.mark.parametrize(
    ("original_size", "copy_size", "copy_quality"), [(224, 100, 95), (224, 224, 40), (1600, 800, 100)]
)
def test_best_copy_is_kept(original_size, copy_size, copy_quality, run_audit, tmp_path):
    """The copy comes first in one pair and last in the other. Both large JPEG files decode at the same reduced size."""
    rng, expected = np.random.default_rng(0), set()
    for index in range(12):
        save_image(make_image(rng, "red"), tmp_path / f"other{index}.png")
    for original_name, copy_name in (("a.jpg", "b.jpg"), ("d.jpg", "c.jpg")):
        image = make_image(rng, "red")
        image.resize((original_size,) * 2).save(tmp_path / original_name, quality=95 if original_size < 999 else 40)
        image.resize((copy_size,) * 2).save(tmp_path / copy_name, quality=copy_quality)
        expected.add((copy_name, original_name))
    assert select_rows(run_audit(tmp_path), "duplicate", "path", "other", root=tmp_path) == expected


def test_report_distinguishes_files_in_nested_directories(run_audit, tmp_path):
    image = make_image(np.random.default_rng(0), "red")
    for patient in ("p1", "p2"):
        save_image(image, tmp_path / "data" / "red" / patient / "scan" / "1.png")
    run_audit(tmp_path / "data", report=tmp_path / "audit.html")
    page = (tmp_path / "audit.html").read_text()
    assert re.findall(r"<br>(\S+\.png)", page) == ["p2/scan/1.png", "p1/scan/1.png"]
