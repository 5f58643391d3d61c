"""The false-alarm rate, for images, for whole series, and at a new site."""

from dataclasses import replace

import numpy as np
import pytest
import tifffile
import torch
from dicom_factory import make_dicom, save_dicom
from hardware import PRECISIONS
from PIL import Image
from tiny_model import load_tensors, train_tiny_model
from torch.utils.data import TensorDataset

import demur
from demur import DemurError
from demur.calibration.score_shift import shift_scores
from demur.calibration.screening import generate_far_ood_images
from demur.decision.conformal import ConformalPValues, count_required_patients
from demur.demo import synthetic
from demur.detectors.outliers import PixelCheck, compute_pixel_statistics
from demur.guard import get_comparison, get_predictor


def compute_p_values(id_scores, scores):
    return ConformalPValues.from_scores(id_scores.astype(float)).compute_p_values(scores)


def test_p_values_match_worked_example():
    assert compute_p_values(np.array([1, 2, 2, 3]), np.array([0, 2, 2.5, 9])).tolist() == [1, 0.8, 0.4, 0.2]
    assert [count_required_patients(rate) for rate in (0.05, 0.01, 0.3)] == [19, 99, 3]


@pytest.mark.parametrize(("count", "rate"), [(19, 0.05), (50, 0.05), (336, 0.05), (99, 0.01)])
def test_false_alarm_rate_by_simulation(count, rate):
    rng = np.random.default_rng(0)
    rates = [
        np.mean(compute_p_values(np.sort(rng.gamma(2, size=count)), rng.gamma(2, size=200)) <= rate)
        for _ in range(2000)
    ]
    assert np.mean(rates) == pytest.approx(np.floor(rate * (count + 1) + 1e-9) / (count + 1), rel=0.08)


def generate_images(count, seed):
    rng = np.random.default_rng(seed)
    return np.stack([synthetic.draw_image(synthetic.ID_CLASSES[index % 3], rng, 32) for index in range(count)])


@pytest.mark.parametrize("precision", PRECISIONS)
def test_rate_holds_around_an_overfitted_model(precision, cell_images):
    images, _ = load_tensors(cell_images / "train")
    labels = torch.randint(3, (len(images),))
    model = train_tiny_model(cell_images / "train", 200, labels)
    assert (model(images).argmax(1) == labels).float().mean() > 0.95
    for name in ("fusion", "gram-star"):
        guard = demur.fit(
            TensorDataset(images, labels),
            model=model,
            calibrate_on=generate_images(900, 10),
            detectors=name,
            resize="stretch",
        )
        table = guard.score(generate_images(900, 11), precision=precision)
        assert 0.025 <= np.mean(table["decision"] == "defer") <= 0.075
        assert table["p_value"].mean() == pytest.approx(0.5, abs=0.04)
        assert table["score"].equals(guard.score(generate_images(900, 11))["score"]) == (precision == "fp32")


def test_decisions_follow_the_p_value(guard, cell_images):
    table = guard.score([cell_images / "test", cell_images / "foreign"], false_alarm=0.2)
    assert (table["decision"] == "defer").equals(table["p_value"] <= 0.2)
    assert (table["reason"] == "").equals(table["decision"] == "accept")
    assert set(table["reason"][-20:]) == {"unfamiliar appearance"}
    for rate, message in ((0.001, "needs 999"), (5, "between 0 and 1"), (float("nan"), "between 0 and 1")):
        with pytest.raises(DemurError, match=message):
            guard.score(cell_images / "test", false_alarm=rate)


def write_volumes(directory, count, seed):
    directory.mkdir(parents=True)
    for index, volume in enumerate(generate_images(12 * count, seed).reshape(count, 12, 32, 32, 3)):
        tifffile.imwrite(directory / f"{index:03}.tif", volume, photometric="rgb")
    return directory


def test_files_are_ranked_against_calibration_files(guard, tmp_path):
    calibration_files, test_files = write_volumes(tmp_path / "known", 59, 20), write_volumes(tmp_path / "new", 60, 21)
    assert "calibrated on single images" in guard.score(test_files / "000.tif", per="file")["reason"][0]
    guard = guard.calibrate(calibration_files)
    frames, files = guard.score(test_files), guard.score(test_files, per="file")
    assert files["frames"].tolist() == [12] * 60
    assert files["score"].tolist() == frames.groupby("path")["score"].max().tolist()
    assert (
        (files["decision"] == "defer").mean()
        < 0.15
        < (frames["decision"] == "defer").groupby(frames["path"]).any().mean()
    )
    with pytest.raises(DemurError, match="needs 99 independent"):
        guard.score(test_files, per="series", false_alarm=0.01)

    slices = generate_images(6, 22)
    slices[2] = 0
    for index, pixels in enumerate(slices):
        save_dicom(
            make_dicom(pixels, "RGB", SeriesInstanceUID=f"1.{index % 2}", PatientID=f"P{index % 2}"),
            tmp_path / "ct" / f"{index}.dcm",
        )
    save_dicom(
        make_dicom(slices[0], "RGB", SeriesInstanceUID="1.1", PatientID="P1", Rows=64), tmp_path / "ct" / "cut.dcm"
    )
    series = guard.score(tmp_path / "ct", per="series", keep="patientid")
    assert series[["decision", "frames", "patientid"]].values.tolist() == [["defer", 3, "P0"], ["error", 4, "P1"]]
    assert series["path"][0].endswith("2.dcm")


def test_calibrate_restores_the_rate_at_a_new_site(guard):
    def generate_darker_images(seed):
        return (generate_images(400, seed) * 0.85).astype(np.uint8)

    recalibrated, before = (
        guard.calibrate(generate_darker_images(1), random_sample=True),
        guard.score(generate_darker_images(2)),
    )
    after = recalibrated.score(generate_darker_images(2))
    assert (before["decision"] == "defer").mean() > 0.5
    assert 0.02 < (after["decision"] == "defer").mean() < 0.09
    assert after["score"].equals(before["score"])
    assert guard.info()["calibration"]["image"] == 210


def test_other_classes_are_excluded_from_calibration(guard, cell_images, tmp_path):
    assert guard.calibrate(cell_images / "test").info()["calibration"]["image"] == 60
    with pytest.raises(DemurError, match="unlabelled=True"):
        guard.calibrate(cell_images / "foreign")
    Image.new("L", (8, 8)).save(tmp_path / "a.png")
    with pytest.raises(DemurError, match="at least 19"):
        guard.calibrate(tmp_path)


def test_calibrate_reports_the_old_guards_final_decisions(fit_user_model_guard):
    """Stripes fail the pixel check, whatever score the model gives them."""
    guard, images = fit_user_model_guard(detectors="energy"), generate_images(60, 30)
    images[:, :, ::2] = images[:, :, ::2] * 0.6
    table = guard.score(images)
    deferral_rate = (table["decision"] == "defer").mean()
    assert deferral_rate > (table["score"] > get_predictor(guard).create_job().policy.threshold).mean()
    comparison = get_comparison(guard.calibrate(images, random_sample=True))
    assert comparison["sets"]["new calibration"]["old_deferred"]["rate"] == deferral_rate


def test_unscored_rows_shift_like_the_nearest_rescored_row():
    scores = np.array([[1.0], [3], [2], [2.4], [9], [0]])
    shifted = shift_scores(scores, np.arange(3), np.array([[2.0], [6], [4]]))
    np.testing.assert_allclose(shifted[:, 0], [2, 6, 4, 4.4, 12, 1])


def generate_site_images(gains, seed, count=90):
    """Return ID images from a microscope whose channels have these `gains`."""
    return (generate_images(count, seed) * gains).astype(np.uint8)


def compute_deferral_rate(guard, images):
    return (guard.score(images)["decision"] == "defer").mean()


@pytest.mark.parametrize("has_memory", [True, False])
def test_training_site_stays_familiar_after_calibration_elsewhere(has_memory, guard_file, cell_images, tmp_path):
    guard, sites = demur.load(guard_file, memory=has_memory), [(0.6, 0.8, 0.6), (0.5, 0.5, 0.9)]
    for index, gains in enumerate(sites):
        site_images = generate_site_images(gains, index)
        assert guard.state.pixel_check(compute_statistics(guard, site_images)).all()
        calibrated = guard.calibrate(site_images, random_sample=True)
        reported = get_comparison(calibrated)["sets"]["new calibration"]
        assert reported["old_deferred"]["rate"] == 1
        assert reported["new_deferred"]["count"] == pytest.approx(
            90 * compute_deferral_rate(calibrated, site_images), abs=1.01
        )
        if index == 0:
            unseen_rate = compute_deferral_rate(calibrated, generate_images(200, 9))
            assert get_comparison(calibrated)["out_of_fold"]["new_deferred"]["rate"] == pytest.approx(
                unseen_rate, abs=0.02
            )
        calibrated.save(tmp_path / "guard")
        guard = demur.load(tmp_path / "guard")
        assert compute_deferral_rate(guard, generate_images(200, 9)) <= 0.05
        assert compute_deferral_rate(guard, generate_site_images(gains, 8)) < 0.15
    for gains in sites:
        assert not guard.state.pixel_check(compute_statistics(guard, generate_site_images(gains, 7))).any()
    far_ood = np.stack([Image.open(path) for path in (cell_images / "foreign").glob("*/*")])
    synthetic_images = np.stack(list(generate_far_ood_images(get_predictor(guard).preprocessing).values()))
    for images in (np.broadcast_to(far_ood.reshape(20, 32, 32, -1), (20, 32, 32, 3)).copy(), synthetic_images):
        assert guard.state.pixel_check(compute_statistics(guard, images)).all()


def compute_statistics(guard, images):
    return compute_pixel_statistics(torch.from_numpy(images), get_predictor(guard).preprocessing)


def test_calibration_at_the_same_site_keeps_the_pixel_check(guard, cell_images):
    assert guard.calibrate(cell_images / "val").state.pixel_check is guard.state.pixel_check


def test_guard_without_pixel_check_gains_none_from_another_site(guard):
    """Guards of format 1 have no pixel check, and one that is fitted elsewhere would fail their own images."""
    old = demur.Guard.from_state(replace(guard.state, pixel_check=None))
    assert old.calibrate(generate_images(90, 1)).state.pixel_check is not None
    calibrated = old.calibrate(generate_site_images((0.8, 0.9, 0.8), 1), random_sample=True)
    assert compute_deferral_rate(calibrated, generate_images(200, 9)) <= 0.05


@pytest.mark.parametrize("synthetic_distance", [12, 100])
def test_former_site_passes_without_its_margin(synthetic_distance):
    """The largest ID distance, here 9, follows from the threshold, whether or not a synthetic image lowered that."""
    statistics = torch.randn(2000, 8, generator=torch.Generator().manual_seed(0))
    statistics[0] = 9 * torch.eye(8)[0]
    synthetic_statistics = synthetic_distance * torch.eye(8)[1:2]
    check = PixelCheck().fit(statistics, synthetic_statistics)
    other_site = PixelCheck().fit(statistics[1:] - 30, synthetic_statistics)
    extended = check.remove_margin(synthetic_statistics).extend(other_site)
    assert not extended(torch.cat([statistics, statistics[1:] - 30])).any()
    within_margin = 1.05 * statistics[:1]
    assert (check(within_margin).item(), extended(within_margin).item()) == (False, True)
    assert extended(torch.full((1, 8), -15.0)).item()
