"""Aggregation by series: duplicated and missing slices, and the label, score and UID of the resulting row."""

import shutil

import numpy as np
import pandas as pd
import pytest
from dicom_factory import make_dicom, save_dicom
from fastapi.testclient import TestClient
from pydicom import uid

from demur.data.classes import Classes
from demur.data.decoding import DecodedImages
from demur.decision.aggregation import aggregate_frames
from demur.decision.records import FrameOrigin, FramePrediction, ScoredFrame
from demur.demo import synthetic
from demur.guard import get_predictor
from demur.inference.job import ScoringJob
from demur.io.preprocessing import Preprocessing
from demur.io.records import GroupKeys, Item
from demur.server.app import create_app

ALL_NUMBERS = range(1, 13)
NUMBERS_WITH_GAP = [number for number in ALL_NUMBERS if number != 6]


def write_series(directory, slices, series_uid="1.2.3", seed=0, **shared_tags):
    """Write a CT file for each of `slices`: a tuple of its InstanceNumber, its z position in mm and optional tags."""
    rng = np.random.default_rng(seed)
    for index, (instance_number, z_position, *slice_tags) in enumerate(slices):
        tags = {
            "Modality": "CT",
            "SOPClassUID": uid.CTImageStorage,
            "SeriesInstanceUID": series_uid,
            "InstanceNumber": instance_number,
        }
        if z_position is not None:
            tags |= {"ImagePositionPatient": [-9, -9, z_position], "ImageOrientationPatient": [1, 0, 0, 0, 1, 0]}
        pixels = np.asarray(synthetic.draw_image(synthetic.ID_CLASSES[0], rng, 32))
        dataset = make_dicom(pixels, "RGB", **tags | shared_tags | dict(*slice_tags))
        save_dicom(dataset, directory / f"{series_uid}-{index:02}.dcm")
    return directory


def make_slices(numbers):
    """Return slices with these InstanceNumbers, at 5 mm for each number."""
    return [(number, 5 * number) for number in numbers]


@pytest.fixture(scope="module")
def series_guard(guard, tmp_path_factory):
    directory = tmp_path_factory.mktemp("calibration")
    for number in range(20):
        write_series(directory, make_slices(ALL_NUMBERS), f"1.{number}", seed=100 + number)
    shutil.copy(directory / "1.0-00.dcm", directory / "duplicate.dcm")
    return guard.calibrate(directory, unlabelled=True, random_sample=True)


LOCALIZER = {"ImageType": ["ORIGINAL", "PRIMARY", "LOCALIZER"]}
SAGITTAL = {"ImageOrientationPatient": [0, 1, 0, 0, 0, -1]}
COMPLETE_SERIES = {
    "evenly spaced": (make_slices(ALL_NUMBERS), {"ImagesInAcquisition": 12, "SliceThickness": 5}),
    "from head to foot, numbered from 40": ([(40 + n, -0.625 * n) for n in ALL_NUMBERS], {}),
    "positions rounded": ([(n, round(0.625 * n, 1)) for n in ALL_NUMBERS], {}),
    "numbered in tens": ([(10 * n, 5 * n) for n in ALL_NUMBERS], {"SliceThickness": 5}),
    "numbered in tens, with no positions": ([(10 * n, None) for n in ALL_NUMBERS], {}),
    "two alternating echoes": ([(n, 5 * ((n - 1) // 2)) for n in ALL_NUMBERS], {"SliceThickness": 2.5}),
    "two echoes in blocks": ([(100 * echo + n, 5 * n) for echo in (1, 2) for n in range(6)], {}),
    "interleaved": (list(enumerate([0, 10, 20, 30, 5, 15, 25])), {"SliceThickness": 5}),
    "a localizer took a number": (
        [*make_slices(range(1, 6)), (6, 0, LOCALIZER), *((n + 1, 5 * n) for n in range(6, 12))],
        {},
    ),
    "the spacing changes": (list(enumerate([0, 2.5, 5, 7.5, 12.5, 17.5, 22.5])), {}),
    "thin slices far apart": ([(n, 10 * n) for n in ALL_NUMBERS], {"SliceThickness": 1}),
    "two slabs": (list(enumerate([0, 4, 8, 30, 34, 38])), {}),
    "a slice in another plane": ([(0, 500, SAGITTAL), *make_slices(ALL_NUMBERS)], {}),
    "all numbered 1": ([(1, 5 * n) for n in ALL_NUMBERS], {}),
    "a reformat": (make_slices(ALL_NUMBERS), {"ImageType": ["DERIVED", "SECONDARY"], "ImagesInAcquisition": 300}),
    "radiographs, one rejected": ([(n, None) for n in (1, 2, 4)], {"Modality": "DX"}),
}
# The keys are part of the expected error message.
INCOMPLETE_SERIES = {
    "2 of the 12 images that ImagesInAcquisition": (make_slices([1, 2]), {"ImagesInAcquisition": 12}),
    "11 of the 12 images that NumberOfSlices": (
        make_slices(ALL_NUMBERS[:-1]),
        {"Modality": "PT", "NumberOfSlices": 12},
    ),
    "NumberOfSeriesRelatedInstances": (make_slices([1]), {"Modality": "DX", "NumberOfSeriesRelatedInstances": 2}),
    "between the positions 25 and 35 mm": (make_slices(NUMBERS_WITH_GAP), {}),
    "5 and 60 mm": (make_slices([1, 12]), {"SliceThickness": 4}),
    "5 and 15 mm": (make_slices(ALL_NUMBERS[::2]), {"SpacingBetweenSlices": 5}),
    "positions 25 and 35": ([(None, 5 * n) for n in NUMBERS_WITH_GAP], {}),
    "25 and 35": (list(enumerate(5 * n for n in NUMBERS_WITH_GAP)), {}),
    "jumps from 5 to 7": ([(n, None) for n in NUMBERS_WITH_GAP], {}),
    "jumps from 50 to 70": ([(10 * n, None) for n in NUMBERS_WITH_GAP], {}),
    "InstanceNumber jumps": ([(n, 5 * ((n - 1) // 2)) for n in NUMBERS_WITH_GAP], {"Modality": "MR"}),
}


@pytest.mark.parametrize("name", COMPLETE_SERIES)
def test_complete_series_is_not_an_error(name, series_guard, tmp_path):
    slices, tags = COMPLETE_SERIES[name]
    (row,) = series_guard.score(write_series(tmp_path, slices, **tags), per="series").itertuples()
    assert row.decision != "error", row.reason


@pytest.mark.parametrize("expected_message", INCOMPLETE_SERIES)
def test_incomplete_series_is_an_error_with_its_cause(expected_message, series_guard, tmp_path):
    slices, tags = INCOMPLETE_SERIES[expected_message]
    (row,) = series_guard.score(write_series(tmp_path, slices, **tags), per="series").itertuples()
    assert (row.decision, row.series, row.frames) == ("error", "1.2.3", len(slices))
    assert row.reason.startswith("the series is incomplete")
    assert expected_message in row.reason
    assert "error" not in set(series_guard.score(tmp_path)["decision"])


def test_duplicated_slice_counts_once(series_guard, tmp_path):
    assert series_guard.info()["calibration"]["image"] == 20 * 12
    expected = series_guard.score(
        write_series(tmp_path, make_slices(ALL_NUMBERS), ImagesInAcquisition=12), per="series"
    )
    shutil.copy(tmp_path / "1.2.3-00.dcm", tmp_path / "duplicate.dcm")
    pd.testing.assert_frame_equal(series_guard.score(tmp_path, per="series"), expected, atol=1e-4)
    (tmp_path / "1.2.3-11.dcm").unlink()
    assert "11 of the 12" in series_guard.score(tmp_path, per="series")["reason"][0]


def test_distinct_slices_are_not_deduplicated(series_guard, tmp_path):
    blank = np.zeros((32, 32), np.uint8)
    for name in "ab":
        save_dicom(make_dicom(blank, SeriesInstanceUID="1.1"), tmp_path / f"{name}.dcm")
    save_dicom(make_dicom(np.stack([blank] * 3), SeriesInstanceUID="1.2"), tmp_path / "c.dcm")
    write_series(tmp_path, [(None, None)] * 4, "1.3", SOPInstanceUID="9.9")
    table = series_guard.score(tmp_path, per="series")
    assert dict(zip(table["series"], table["frames"], strict=True)) == {"1.1": 2, "1.2": 3, "1.3": 4}
    assert len(DecodedImages(Preprocessing((8, 8)), 0).add([Item("", path) for path in tmp_path.iterdir()], False)) == 9


@pytest.mark.parametrize("per", ["file", "series"])
def test_aggregation_takes_max_score_and_mean_probabilities(per):
    frames = [
        ScoredFrame(
            FrameOrigin("a", index, 0, GroupKeys("1.1", (), b"")),
            FramePrediction((score,), (probability, 1 - probability), ""),
        )
        for index, (score, probability) in enumerate([(1, 0.9), (7, 0.1), (2, 0.8)])
    ]
    (aggregated,) = aggregate_frames(frames, per, 0, Classes(("a", "b")))
    assert (aggregated.origin.frame_index, aggregated.frame_count, aggregated.prediction.score) == (1, 3, 7)
    assert aggregated.prediction.probabilities == pytest.approx((0.6, 0.4))


def test_python_server_and_resumed_cli_agree_per_series(series_guard, cell_images, run_cli, tmp_path, monkeypatch):
    directory = write_series(tmp_path / "in", make_slices(ALL_NUMBERS), "7.7.1")
    write_series(directory, make_slices(NUMBERS_WITH_GAP), "7.7.2")
    shutil.copy(directory / "7.7.1-00.dcm", directory / "duplicate.dcm")
    shutil.copy(next((cell_images / "test").glob("*/*.png")), directory / "image.png")
    assert "series" not in series_guard.score(directory, per="file")
    columns = ["series", "frames", "decision", "label", "reason"]
    expected = series_guard.score(directory, per="series")[columns].fillna("").values.tolist()
    assert [row[:2] for row in expected] == [["7.7.1", 12], ["7.7.2", 11], ["", 1]]
    assert "incomplete" in expected[1][-1]

    client = TestClient(create_app(get_predictor(series_guard)), base_url="http://127.0.0.1")
    uploads = [("files", (path.name, path.read_bytes())) for path in sorted(directory.iterdir())]
    server_table = pd.DataFrame(client.post("/score?per=series", files=uploads).json())
    assert server_table[columns].fillna("").values.tolist() == expected

    series_guard.save(tmp_path / "a.demur")
    command = ["score", tmp_path / "a.demur", directory, "--batch-size", 1, "-o", tmp_path / "out.csv"]
    score_batch = ScoringJob.score_batch

    def interrupt_at_position_20(self, batch):
        if batch[0].position == 20:
            raise KeyboardInterrupt
        return score_batch(self, batch)

    with monkeypatch.context() as patch:
        patch.setattr(ScoringJob, "score_batch", interrupt_at_position_20)
        run_cli(*command)
        assert "7.7.1" not in (tmp_path / "out.csv.partial").read_text().replace("7.7.1-", "")
        assert "other options" in run_cli(*command, "--per", "series", "--resume").stderr
        run_cli(*command, "--per", "series")
    assert "Resuming after 19" in run_cli(*command, "--per", "series", "--resume").stderr
    assert pd.read_csv(tmp_path / "out.csv")[columns].fillna("").values.tolist() == expected
