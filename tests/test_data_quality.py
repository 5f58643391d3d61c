"""Duplicates, invalid images, weak models and biased samples give a correct result or an error."""

import io

import numpy as np
import pandas as pd
import pytest
import tifffile
import torch
from dicom_factory import make_dicom, save_dicom
from PIL import Image
from tiny_model import TinyCNN

import demur
from demur import DemurError
from demur.calibration.score_shift import LearningCurve, compute_step_ratio
from demur.decision.aggregation import find_similar_length_units
from demur.demo import synthetic
from demur.detectors.outliers import FeatureOutlierScorer, PixelCheck
from demur.guard import get_predictor
from demur.stats.modules import compute_eigenpairs

BLACK_IMAGE = np.zeros((32, 32, 3), np.uint8)


def make_samples(count, seed, classes=synthetic.ID_CLASSES):
    """Return synthetic (pixels, label) pairs that cycle through `classes`."""
    rng, labels = np.random.default_rng(seed), [classes[index % len(classes)] for index in range(count)]
    return [(np.array(synthetic.draw_image(label, rng, 32).convert("RGB")), label) for label in labels]


def make_images(count, seed, classes=synthetic.ID_CLASSES):
    return np.stack([pixels for pixels, _ in make_samples(count, seed, classes)])


def make_far_ood_images(count, seed=1):
    return make_images(count, seed, [synthetic.FAR_OOD_CLASS])


def compute_deferral_rate(guard, images):
    return (guard.score(images)["decision"] == "defer").mean()


def resize_and_compress(pixels, quality):
    buffer = io.BytesIO()
    Image.fromarray(pixels).resize((96, 96), Image.Resampling.BICUBIC).save(buffer, "JPEG", quality=quality)
    return np.array(Image.open(buffer))


@pytest.fixture(scope="module")
def id_images():
    """In-distribution images that no guard was fitted on."""
    return make_images(600, 99)


def test_mean_false_alarm_rate_holds_on_small_datasets(tiny_backbone_options, id_images):
    guards = (demur.fit(make_samples(60, seed), seed=seed, **tiny_backbone_options) for seed in range(12))
    assert 0.025 <= np.mean([compute_deferral_rate(guard, id_images) for guard in guards]) <= 0.065


def test_exact_duplicates_count_once(tiny_backbone_options, id_images):
    samples = make_samples(40, 0)
    guard = demur.fit(samples * 5 + samples[:1] * 150, **tiny_backbone_options)
    assert guard.score(id_images).equals(demur.fit(samples, **tiny_backbone_options).score(id_images))
    assert guard.info()["history"]["left_out"] == {"copies": 310, "junk": 0}
    with pytest.raises(DemurError, match="at least 19"):
        demur.fit(samples[:10] * 20, **tiny_backbone_options)


def test_near_duplicates_count_once(tiny_backbone_options):
    samples = [
        (resize_and_compress(pixels, quality), label)
        for pixels, label in make_samples(40, 0)
        for quality in (95, 90, 85, 80)
    ]
    assert demur.fit(samples, **tiny_backbone_options).info()["calibration"]["patient"] == 40


def test_eigendecomposition_falls_back_to_float64(monkeypatch):
    eigh = torch.linalg.eigh

    def raise_for_float32(matrix):
        if matrix.dtype == torch.float32:
            raise torch.linalg.LinAlgError("failed to converge")
        return eigh(matrix)

    monkeypatch.setattr(torch.linalg, "eigh", raise_for_float32)
    assert compute_eigenpairs(torch.tensor([[2.0, 1], [1, 2]]))[0].tolist() == pytest.approx([1, 3])


def test_invalid_images_are_excluded_logged_and_deferred(tiny_backbone_options, tmp_path, caplog):
    far_ood_images = make_far_ood_images(24)
    noise = np.random.default_rng(0).integers(256, size=(12, 32, 32, 3), dtype=np.uint8)
    invalid_samples = [(pixels, "round") for pixels in (BLACK_IMAGE, *far_ood_images[:4], *noise[:2])]
    for index, (pixels, label) in enumerate(make_samples(150, 0) + invalid_samples):
        (tmp_path / label).mkdir(exist_ok=True)
        Image.fromarray(pixels).save(tmp_path / label / f"{index}.png")
    guard = demur.fit(tmp_path, **tiny_backbone_options)
    assert guard.info()["history"]["left_out"]["junk"] == 7
    assert all(f"round/{index}.png" in caplog.text for index in range(150, 157))
    assert compute_deferral_rate(guard, [BLACK_IMAGE, far_ood_images[4:], noise[2:]]) == 1


def test_rare_class_and_subtype_are_kept(tiny_backbone_options):
    rare_class = make_samples(4, 1, [synthetic.FAR_OOD_CLASS])
    subtype = [(pixels, "round") for pixels in make_images(8, 2, [synthetic.NOVEL_CLASS])]
    guard = demur.fit(make_samples(200, 0) + rare_class + subtype, **tiny_backbone_options)
    assert guard.info()["history"]["left_out"]["junk"] == 0
    assert set(guard.score(make_far_ood_images(9, seed=3))["label"]) == {synthetic.FAR_OOD_CLASS}


def test_subtype_requires_similar_outliers_with_one_label():
    outliers = torch.randn(12, 20) + 40 * torch.eye(20)[[0] * 6 + [1] * 6]
    scorer = FeatureOutlierScorer(torch.cat([torch.randn(300, 20), outliers]), [20])
    assert scorer.is_sample_outlier.tolist() == [False] * 300 + [True] * 12
    labels = torch.tensor([0] * 6 + [0, 1, 2] * 2)
    assert scorer.find_subtypes(outliers, labels).tolist() == [True] * 6 + [False] * 6


def test_blank_slices_of_volumes_are_kept(tiny_backbone_options, tmp_path):
    (tmp_path / "a").mkdir()
    for index, volume in enumerate(make_images(160, 0).reshape(20, 8, 32, 32, 3)):
        volume[0] = 0
        tifffile.imwrite(tmp_path / "a" / f"{index}.tif", volume, photometric="rgb")
    guard = demur.fit(tmp_path, **tiny_backbone_options)
    assert guard.info()["history"]["left_out"] == {"copies": 0, "junk": 0}
    assert guard.score(tmp_path / "a" / "0.tif", per="file")["decision"][0] == "accept"


class OverconfidentCNN(TinyCNN):
    """An untrained model whose logits are highest for images without color."""

    def forward(self, images):
        return super().forward(images) - images.std(1).mean((1, 2))[:, None]


def test_pixel_check_defers_far_ood_for_weak_model(cell_images, tmp_path):
    import onnxruntime

    guard = demur.fit(cell_images / "val", model=OverconfidentCNN().eval(), unseen=True, size=32, detectors="energy")
    images = np.stack([*make_far_ood_images(30), BLACK_IMAGE, BLACK_IMAGE + 255])
    rows, threshold = guard.score(images), get_predictor(guard).create_job().policy.threshold
    assert (rows["score"] <= threshold).mean() > 0.9  # the detector alone would accept them
    assert (rows["decision"] == "defer").all()
    assert (rows["p_value"] <= 0.05).all()
    assert compute_deferral_rate(guard, cell_images / "train") < 0.12
    assert demur.drift(guard, images)["drifted"]
    demur.export(guard, tmp_path / "g.onnx")
    assert (onnxruntime.InferenceSession(tmp_path / "g.onnx").run(["p_value"], {"images": images})[0] <= 0.05).all()


def test_fit_rejects_guard_that_accepts_synthetic_outliers(cell_images, monkeypatch):
    monkeypatch.setattr(PixelCheck, "forward", lambda self, statistics: torch.zeros(len(statistics), dtype=torch.bool))
    with pytest.raises(DemurError, match="would accept a"):
        demur.fit(cell_images / "val", model=OverconfidentCNN().eval(), unseen=True, size=32, detectors="energy")


def test_learning_curve_extrapolates_to_full_fit():
    full_fit_scores = np.random.default_rng(0).gamma(3, size=(500, 1))

    def simulate_scores(training_fraction):
        return full_fit_scores + (0.3 + 0.2 * full_fit_scores) * (1 / training_fraction - 1)

    curve = LearningCurve.from_scores(
        simulate_scores(0.6), simulate_scores(0.8), compute_step_ratio([np.zeros(100)] * 5)
    )
    actual = curve.extrapolate(simulate_scores(0.8))
    np.testing.assert_allclose(np.sort(actual, 0)[25:], np.sort(full_fit_scores, 0)[25:], atol=0.01)


def test_calibrate_excludes_unlabeled_rows(guard, cell_images, tmp_path):
    id_paths = sorted((cell_images / "val").glob("*/*"))
    novel_paths = sorted((cell_images / "test" / synthetic.NOVEL_CLASS).iterdir())
    labels = [path.parent.name for path in id_paths] + [""] * len(novel_paths)
    pd.DataFrame({"path": id_paths + novel_paths, "label": labels}).to_csv(tmp_path / "t.csv", index=False)
    assert guard.calibrate(tmp_path / "t.csv").id == guard.calibrate(cell_images / "val").id


def test_calibrate_excludes_invalid_images(guard, id_images):
    images = np.concatenate([id_images[:200], make_far_ood_images(20)])
    assert guard.calibrate(images).info()["calibration"]["image"] == 200


def test_calibrate_rejects_sample_selected_by_deferral(guard, run_cli, guard_file, id_images, tmp_path):
    p_values = guard.score(id_images)["p_value"].to_numpy()
    deferred_images = id_images[np.argsort(p_values)[:30]]
    for sample in (deferred_images, np.concatenate([deferred_images, id_images[:60]])):
        with pytest.raises(DemurError, match=r"selected for.*old guard finds \d.*random_sample=True"):
            guard.calibrate(sample)
    assert guard.calibrate(id_images[:30]).info()["calibration"]["image"] == 30
    (tmp_path / "in").mkdir()
    for index, pixels in enumerate(deferred_images):
        Image.fromarray(pixels).save(tmp_path / "in" / f"{index}.png")
    result = run_cli("calibrate", guard_file, tmp_path / "in", "-o", tmp_path / "g", "--random-sample")
    assert result.returncode == 0
    assert "Deferred by the old guard" in result.stdout


def test_calibrate_accepts_mild_covariate_shift(guard, id_images):
    darker_images = (id_images * 0.95).astype(np.uint8)
    assert compute_deferral_rate(guard, darker_images) > 0.12
    assert compute_deferral_rate(guard.calibrate(darker_images[:300]), darker_images[300:]) < 0.09


def test_volume_is_calibrated_against_volumes_of_similar_length():
    lengths = np.array([1] * 200 + [2])
    assert find_similar_length_units(1, lengths, np.arange(201), 19).sum() == 200
    assert [find_similar_length_units(length, lengths, np.arange(201), 19) for length in (2, 12)] == [None, None]
    lengths = np.repeat([1, 12, 100], 25)
    assert set(lengths[find_similar_length_units(15, lengths, np.arange(75), 19)]) == {12}
    assert find_similar_length_units(300, np.linspace(100, 300, 20), np.arange(20), 19) is not None


@pytest.fixture(scope="module")
def volume_directory(tmp_path_factory):
    """Two samples of 60 in-distribution volumes with 8 slices each, in `reference` and `batch`."""
    root = tmp_path_factory.mktemp("volumes")
    for seed, name in enumerate(("reference", "batch"), 10):
        (root / name / "round").mkdir(parents=True)
        for index, volume in enumerate(make_images(480, seed, ["round"]).reshape(60, 8, 32, 32, 3)):
            tifffile.imwrite(root / name / "round" / f"{index}.tif", volume, photometric="rgb")
    return root


def test_single_multi_page_file_does_not_calibrate_volumes(guard, id_images, volume_directory, tmp_path):
    tifffile.imwrite(tmp_path / "two.tif", id_images[-2:], photometric="rgb")
    guard = guard.calibrate([tmp_path / "two.tif", id_images[:100]], unlabelled=True)
    assert set(guard.score(volume_directory / "batch", per="file")["decision"]) == {"error"}


def test_drift_and_evaluate_compare_same_aggregation_unit(guard, volume_directory):
    reference, batch = volume_directory / "reference", volume_directory / "batch"
    guard = guard.calibrate(reference)
    assert demur.drift(guard, batch, per="file")["p_value"] == demur.drift(guard, batch)["p_value"]
    assert demur.drift(guard, batch, per="file", split="test")["drifted"] is False
    result = demur.evaluate(guard, reference, {"same": reference}, per="file")
    for metrics in result["unknown"]["same"]["detectors"].values():
        assert (metrics["auroc"], metrics["deferred"]) == (0.5, pytest.approx(2.5 / 60, abs=0.6 / 60))


def test_drift_is_inconclusive_with_too_few_patients(guard, run_cli, cell_images, tmp_path):
    def write_table(split, slide_count):
        paths = sorted((cell_images / split).glob("*/*"))
        labels, slides = [path.parent.name for path in paths], np.arange(len(paths)) % slide_count
        table = pd.DataFrame({"path": paths, "label": labels, "slide_id": slides})
        table.to_csv(tmp_path / f"{split}.csv", index=False)
        return tmp_path / f"{split}.csv"

    guard, batch = guard.calibrate(write_table("val", 9), false_alarm=0.1), write_table("foreign", 1)
    result = demur.drift(guard, batch)
    assert (result["drifted"], result["deferred_share"]) == (None, 1)
    assert "1 independent" in result["reason"]
    guard.save(tmp_path / "g")
    assert run_cli("drift", tmp_path / "g", batch).stdout.startswith("CANNOT TELL")


def test_drift_is_detected_with_shared_anonymized_patient_id(guard, tmp_path):
    for index, pixels in enumerate(make_far_ood_images(30)):
        dataset = make_dicom(pixels, "RGB", PatientID="TRIAL", StudyInstanceUID=f"1.{index}")
        save_dicom(dataset, tmp_path / f"{index}.dcm")
    result = demur.drift(guard, tmp_path)
    assert (result["drifted"], result["patients"]) == (True, 30)


def test_caller_precision_settings_do_not_affect_scores(guard, cell_images, tiny_backbone_options):
    expected_rows = guard.score(cell_images / "test")
    expected_id = demur.fit(cell_images / "val", **tiny_backbone_options).id
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cpu", torch.bfloat16):
            assert guard.score(cell_images / "test").equals(expected_rows)
            assert demur.fit(cell_images / "val", **tiny_backbone_options).id == expected_id
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")
