"""Patient-level splits and folds, and the false-alarm rate that they give."""

import numpy as np
import pytest
from dicom_factory import make_dicom, save_dicom
from hypothesis import given
from hypothesis import strategies as st

import demur
from benchmarks.simulation import simulate_false_alarm_rate, split_patients
from demur import DemurError
from demur.data.patients import count_patients, group_by_patient
from demur.data.splits import SplitMode
from demur.io.records import GroupKeys

MODES = [SplitMode.CROSS_FIT, SplitMode.TO_BE_TRAINED]


@given(st.integers(0, 1000), st.integers(1, 6), st.integers(90, 300), st.sampled_from(MODES))
def test_no_patient_leaks_between_fit_and_held_out(seed, class_count, image_count, mode):
    rng = np.random.default_rng(seed)
    patients, labels = rng.integers(image_count, size=image_count), rng.integers(class_count, size=image_count)
    splits = split_patients(patients, labels, model=mode, seed=seed)
    assert sorted(splits.all_indices) == list(range(image_count))
    assert set(labels[splits.fit]) == set(labels)
    calibration_fold = np.r_[splits.fit, splits.tune], splits.calibrate
    for fit, held_out in [*splits.get_folds(), *splits.get_double_folds(), calibration_fold]:
        assert not set(patients[fit]) & set(patients[held_out.astype(int)])
    if mode is SplitMode.CROSS_FIT:
        assert sorted(np.concatenate([fold.held_out for fold in splits.get_folds()])) == list(range(image_count))
    else:
        assert count_patients(patients[splits.calibrate]) >= 19
        assert len(splits.tune)


def test_splits_are_stratified():
    labels = np.repeat([0, 1], [900, 100])
    cross_fitted, held_out = (split_patients(range(1000), labels, model=mode) for mode in MODES)
    counts = [np.bincount(labels[indices]).tolist() for indices in (held_out.fit, held_out.tune, held_out.calibrate)]
    assert counts == [[630, 70], [90, 10], [180, 20]]
    assert [np.bincount(labels[indices]).tolist() for indices in cross_fitted.partitions] == [[90, 10]] * 10


def test_validation_split_drops_training_patients():
    splits = split_patients([*range(100), *range(90, 130)], is_val=np.arange(140) >= 100)
    assert sorted(splits.calibrate) == list(range(110, 140))


def test_explicit_calibration_images_are_never_fitted():
    is_val = np.arange(110) >= 100
    with pytest.raises(DemurError, match=r"at least 19 .* to calibrate on.*found 10"):
        split_patients(range(110), is_val=is_val, is_val_explicit=True)
    assert len(split_patients(range(110), is_val=is_val).fit) == 110


@pytest.mark.parametrize("correlation", [0, 0.5, 0.8])
@pytest.mark.parametrize("is_unequal", [False, True])
@pytest.mark.parametrize(
    ("patient_count", "mode"), [(20, SplitMode.CROSS_FIT), (60, SplitMode.CROSS_FIT), (40, SplitMode.TO_BE_TRAINED)]
)
def test_false_alarm_rate_holds_for_correlated_images(patient_count, mode, is_unequal, correlation):
    assert 0.025 <= simulate_false_alarm_rate(patient_count, is_unequal, correlation, mode, 150) <= 0.065


def test_too_few_patients_are_rejected_regardless_of_image_count():
    with pytest.raises(DemurError, match=r"at least 19 .*found 10, with 400 images.*0\.1 or more.*group_column='none'"):
        split_patients(np.arange(400) // 40)
    assert 0.05 <= simulate_false_alarm_rate(9, False, 0.8, SplitMode.CROSS_FIT, 150, false_alarm=0.1) <= 0.115
    with pytest.raises(DemurError, match=r"at least 38 .*demur\.fit needs only"):
        split_patients(np.arange(800) // 40, model=SplitMode.TO_BE_TRAINED)


@pytest.mark.parametrize(
    ("patient_ids", "expected_count"),
    [
        (["ANON-TRIAL"] * 40, 20),  # the only id, across twenty studies
        (["Anonymous"] * 20 + ["P1"] * 10 + ["P2"] * 10, 12),
        (["ANON1"] * 20 + ["ANON2"] * 20, 2),
        (["P1"] * 6, 1),
    ],
)
def test_placeholder_patient_id_falls_back_to_study(patient_ids, expected_count):
    frames = [
        GroupKeys(f"series {index}", (), bytes([index]), patient_id, f"study {index // 2}")
        for index, patient_id in enumerate(patient_ids)
    ]
    assert count_patients(group_by_patient(frames)) == expected_count


@pytest.mark.parametrize("is_anonymized", [False, True])
def test_patients_come_from_dicom_tags(is_anonymized, tiny_backbone_options, tmp_path):
    for index, pixels in enumerate(np.random.default_rng(0).integers(256, size=(60, 8, 8), dtype=np.uint8)):
        tags = {"PatientID": "X17" if is_anonymized else f"P{index // 3}", "StudyInstanceUID": f"1.{index // 2}"}
        save_dicom(make_dicom(pixels, **tags), tmp_path / "a" / f"{index:02}.dcm")
    guard = demur.fit(tmp_path, **tiny_backbone_options)
    assert guard.info()["calibration"]["patient"] == (30 if is_anonymized else 20)
