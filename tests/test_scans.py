"""DICOM and NIfTI from scanners: lookup tables, padding, orientation, pixel spacing and ancillary images."""

import itertools
import os

import nibabel
import numpy as np
import pytest
from dicom_factory import make_dicom, make_sequence, save_dicom
from pydicom import Dataset, uid
from reader_helpers import GRADIENT, decode, disable_workers
from scipy.spatial.transform import Rotation

from demur.io import reader, slide
from demur.io.records import Item

GRADIENT_12_BIT = np.rint(GRADIENT * (4095 / 255)).astype(np.uint16)
RAMP = np.arange(4096)
CT_TAGS = {"Modality": "CT", "SOPClassUID": uid.CTImageStorage}


def decode_grayscale(path, size=GRADIENT.shape, **options):
    """Return the first channel of all frames as an (N, H, W) array."""
    decoded = decode(path, size, **options)
    assert [frame.error for frame in decoded] == [""] * len(decoded)
    return np.array([frame.pixels[..., 0] for frame in decoded])


def make_lut(descriptor, entries, dtype="<u2"):
    """Return a LUT sequence whose data is `dtype` bytes (OW), or a list (US) if `dtype` is None."""
    item = Dataset()
    item.add_new("LUTDescriptor", "SS" if descriptor[1] < 0 else "US", descriptor)
    item.add_new("LUTData", *(("OW", entries.astype(dtype).tobytes()) if dtype else ("US", entries.tolist())))
    return [item]


LUT_CASES = {
    "8 bits in words": (GRADIENT_12_BIT, {"VOILUTSequence": make_lut([4096, 0, 8], np.rint(RAMP * 255 / 4095))}),
    "8 bits packed": (GRADIENT_12_BIT, {"VOILUTSequence": make_lut([4096, 0, 8], np.rint(RAMP * 255 / 4095), "u1")}),
    "declares 16, has 12": (GRADIENT_12_BIT, {"VOILUTSequence": make_lut([4096, 0, 16], RAMP)}),
    "declares 8, has 12": (GRADIENT_12_BIT, {"VOILUTSequence": make_lut([4096, 0, 8], RAMP)}),
    "as numbers": (GRADIENT_12_BIT, {"VOILUTSequence": make_lut([4096, 0, 12], RAMP, None)}),
    "inverts": (4095 - GRADIENT_12_BIT, {"VOILUTSequence": make_lut([4096, 0, 12], RAMP[::-1])}),
    "negative start": (
        GRADIENT_12_BIT,
        {"VOILUTSequence": make_lut([4096, -1024, 12], RAMP), "RescaleIntercept": -1024},
    ),
    "high start": (GRADIENT_12_BIT + 40000, {"VOILUTSequence": make_lut([4096, 40000, 12], RAMP)}),
    "modality, 12 bits": (GRADIENT_12_BIT, {"ModalityLUTSequence": make_lut([4096, 0, 12], RAMP)}),
    "modality, signed": (
        (GRADIENT.astype(int) * 257 - 32768).astype(np.int16),
        {"ModalityLUTSequence": make_lut([0, -32768, 16], np.arange(65536))},
    ),
    "signed, then both": (
        GRADIENT_12_BIT.astype(np.int16) - 2048,
        {
            "ModalityLUTSequence": make_lut([4096, -2048, 16], RAMP + 40000),
            "VOILUTSequence": make_lut([4096, 40000, 12], RAMP),
        },
    ),
}


@pytest.mark.parametrize("syntax", [uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian])
@pytest.mark.parametrize("name", LUT_CASES)
def test_lut_entries_override_descriptor(name, syntax, tmp_path):
    stored, tags = LUT_CASES[name]
    dataset = make_dicom(stored, **tags)
    dataset.file_meta.TransferSyntaxUID = syntax
    np.testing.assert_array_equal(decode_grayscale(save_dicom(dataset, tmp_path / "a.dcm")), [GRADIENT])


def test_big_endian_lut(tmp_path):
    dataset = make_dicom(GRADIENT_12_BIT, VOILUTSequence=make_lut([4096, 0, 12], RAMP, ">u2"))
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRBigEndian
    dataset.PixelData = GRADIENT_12_BIT.astype(">u2").tobytes()
    np.testing.assert_array_equal(decode_grayscale(save_dicom(dataset, tmp_path / "a.dcm")), [GRADIENT])


def test_truncated_lut_is_an_error(tmp_path):
    dataset = make_dicom(GRADIENT_12_BIT, VOILUTSequence=make_lut([4096, 0, 12], RAMP[:3000]))
    assert "3000 of 4096 entries" in decode(save_dicom(dataset, tmp_path / "a.dcm"))[0].error


@pytest.mark.parametrize("photometric", ["MONOCHROME1", "MONOCHROME2"])
@pytest.mark.parametrize("window", ["none", "file", "option"])
@pytest.mark.parametrize(
    ("padding", "attributes"),
    [
        ([-32768], [("SS", -32768)]),
        ([-2000], [("US", 63536)]),
        ([9000, 9005, 9010], [("SS", 9010), ("SS", 9000)]),
    ],
)
def test_padding_is_black_and_excluded_from_value_range(padding, attributes, window, photometric, tmp_path):
    stored = np.stack([GRADIENT, GRADIENT]).astype(np.int16) * 4
    padding_mask = np.zeros(stored.shape, bool)
    padding_mask[0, 8:12] = padding_mask[1] = True
    stored[padding_mask] = np.resize(padding, padding_mask.sum())
    window_tags = {"WindowCenter": 410.5, "WindowWidth": 1021} if window == "file" else {}
    dataset = make_dicom(stored, photometric, RescaleIntercept=-100, RescaleSlope=1, **window_tags)
    for keyword, value in zip(("PixelPaddingValue", "PixelPaddingRangeLimit"), attributes, strict=False):
        dataset.add_new(keyword, *value)
    path = save_dicom(dataset, tmp_path / "a.dcm")
    decoded = decode_grayscale(path, window=(410.5, 1021) if window == "option" else None)
    expected = 255 - GRADIENT if photometric == "MONOCHROME1" else GRADIENT
    np.testing.assert_array_equal(decoded, np.where(padding_mask, 0, expected))


def test_fully_padded_slice_is_black(tmp_path):
    dataset = make_dicom(np.full(GRADIENT.shape, 3000, np.uint16), "MONOCHROME1", PixelPaddingValue=3000)
    assert not decode_grayscale(save_dicom(dataset, tmp_path / "a.dcm")).any()


# The displayed row and column directions of each plane, in DICOM's patient coordinates.
DISPLAY_DIRECTIONS = {
    "axial": ((1, 0, 0), (0, 1, 0)),
    "coronal": ((1, 0, 0), (0, 0, -1)),
    "sagittal": ((0, 1, 0), (0, 0, -1)),
}


def iter_stored_orientations(plane):
    """Yield all eight rotations and flips of `GRADIENT`, each with its slightly oblique direction cosines."""
    rotation = Rotation.from_euler("xyz", [12, -9, 15], degrees=True)
    row_direction, column_direction = rotation.apply(DISPLAY_DIRECTIONS[plane]).round(6)
    for x_step, y_step in itertools.product((1, -1), repeat=2):
        stored = GRADIENT[::y_step, ::x_step]
        yield stored, x_step * row_direction, y_step * column_direction
        yield stored.T, y_step * column_direction, x_step * row_direction


def write_nifti(path, slices, row_direction, column_direction, spacing):
    """Write a volume whose `spacing` is between (columns, rows, slices)."""
    affine = np.eye(4)
    directions = np.array([row_direction, column_direction, np.cross(row_direction, column_direction)])
    affine[:3, :3] = (directions * (-1, -1, 1)).T * spacing
    nibabel.save(nibabel.Nifti1Image(np.array(slices).T, affine), path)
    return path


@pytest.mark.parametrize("plane", DISPLAY_DIRECTIONS)
def test_dicom_and_nifti_are_reoriented_for_display(plane, tmp_path):
    for stored, row_direction, column_direction in iter_stored_orientations(plane):
        orientation_tags = {"ImageOrientationPatient": [*row_direction, *column_direction]}
        groups = make_sequence(PlaneOrientationSequence=make_sequence(**orientation_tags))
        two_frames = np.stack([stored] * 2)
        shared = make_dicom(two_frames, **CT_TAGS, SharedFunctionalGroupsSequence=groups)
        per_frame = make_dicom(two_frames, **CT_TAGS, PerFrameFunctionalGroupsSequence=groups * 2)
        files = [
            (1, save_dicom(make_dicom(stored, **CT_TAGS, **orientation_tags), tmp_path / "a.dcm")),
            (2, save_dicom(shared, tmp_path / "b.dcm")),
            (2, save_dicom(per_frame, tmp_path / "c.dcm")),
            (6, write_nifti(tmp_path / "a.nii", [stored] * 6, row_direction, column_direction, (0.5, 0.5, 5))),
        ]
        for frame_count, path in files:
            np.testing.assert_array_equal(decode_grayscale(path), [GRADIENT] * frame_count)


def test_nearly_isotropic_volume_is_sliced_axially(tmp_path):
    path = write_nifti(tmp_path / "a.nii", [GRADIENT] * 6, *DISPLAY_DIRECTIONS["sagittal"], (1, 1, 1.2))
    assert len(decode(path)) == len(GRADIENT)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "tags",
    [
        {"Modality": "DX"},
        {"Modality": "MG"},
        {"Modality": "XC"},
        {"SOPClassUID": uid.ComputedRadiographyImageStorage},
        {**CT_TAGS, "ImageOrientationPatient": [0] * 6},
        {**CT_TAGS, "ImageOrientationPatient": [-1, 0, 0]},
        {**CT_TAGS, "ImageOrientationPatient": ["nan"] * 6},
    ],
)
def test_projections_and_invalid_orientations_are_not_reoriented(tags, tmp_path):
    dataset = make_dicom(GRADIENT, **{"ImageOrientationPatient": [-1, 0, 0, 0, -1, 0]} | tags)
    np.testing.assert_array_equal(decode_grayscale(save_dicom(dataset, tmp_path / "a.dcm")), [GRADIENT])


@pytest.mark.parametrize(
    "tags",
    [
        {"PixelSpacing": [1.5, 0.5]},
        {"PixelSpacing": [1.5, 0.5], **CT_TAGS, "ImageOrientationPatient": [0, 1, 0, 1, 0, 0]},
        {"PixelSpacing": [0, 0], "ImagerPixelSpacing": [0.3, 0.1]},
        {"PixelAspectRatio": [3, 1]},
        {"SharedFunctionalGroupsSequence": make_sequence(PixelMeasuresSequence=make_sequence(PixelSpacing=[3, 1]))},
        None,
    ],
)
def test_anisotropic_spacing_is_resampled(tags, tmp_path):
    stored = np.zeros((20, 48), np.uint8)
    stored[6:14, 12:36] = 255  # With square pixels, this is 24×24 in a 60×48 image.
    if tags is None:
        path = write_nifti(tmp_path / "a.nii", [stored] * 2, *DISPLAY_DIRECTIONS["axial"], (0.5, 1.5, 5))
    else:
        path = save_dicom(make_dicom(stored, **tags), tmp_path / "a.dcm")

    def measure_sides(**options):
        coverage = decode_grayscale(path, (60, 60), **options)[0] / 255
        return sorted([coverage[30].sum(), coverage[:, 30].sum()])

    assert measure_sides(resize="pad") == pytest.approx([24, 24], abs=0.1)
    assert measure_sides(resize="crop") == pytest.approx([30, 30], abs=0.1)
    assert measure_sides(resize="crop", crop_from=60) == pytest.approx([30, 30], abs=0.1)
    assert measure_sides(resize="stretch") == pytest.approx([24, 30], abs=0.1)


SCREEN_SAVE_TYPE = ["DERIVED", "SECONDARY", "SCREEN SAVE"]


@pytest.mark.parametrize(
    ("tags", "skip_reason"),
    [
        ({**CT_TAGS, "ImageType": ["ORIGINAL", "PRIMARY", "LOCALIZER"]}, "localiser"),
        ({"Modality": "MR", "ImageType": ["ORIGINAL", "PRIMARY", "LOCALIZER", "NONE"]}, "localiser"),
        ({"Modality": "CT", "ImageType": SCREEN_SAVE_TYPE, "SeriesDescription": "Dose Report"}, "dose screen"),
        ({"Modality": "CT", "ImageType": ["DERIVED", "SECONDARY", "OTHER", "CT_SOM5 PROT"]}, "dose screen"),
        ({**CT_TAGS, "ImageType": ["DERIVED", "SECONDARY", "DOSE_INFO"]}, "dose screen"),
        ({"Modality": "CT", "ImageType": SCREEN_SAVE_TYPE}, "saved screen"),
        ({**CT_TAGS, "ImageType": ["ORIGINAL", "PRIMARY", "AXIAL"], "SeriesDescription": "Low dose chest"}, None),
        ({"Modality": "CT", "ImageType": ["DERIVED", "SECONDARY"]}, None),
        ({"Modality": "OT", "ImageType": SCREEN_SAVE_TYPE}, None),
        ({"Modality": "DX", "ImageType": ["ORIGINAL", "PRIMARY", "LOCALIZER"]}, None),
    ],
)
def test_only_ancillary_scanner_images_are_skipped(tags, skip_reason, tmp_path):
    (frame,) = decode(save_dicom(make_dicom(GRADIENT, **tags), tmp_path / "a.dcm"))
    assert frame.is_skipped == (frame.pixels is None) == bool(skip_reason)
    assert frame.error == (f"a {skip_reason}, not a slice of the scan" if skip_reason else "")


def test_dicom_slide_is_dispatched_to_slide_reader(tmp_path, monkeypatch):
    disable_workers(monkeypatch)
    dataset = make_dicom(GRADIENT, SOPClassUID=uid.VLWholeSlideMicroscopyImageStorage, PatientID="P1")
    slide_path = save_dicom(dataset, tmp_path / "slide.dcm")
    image_path = save_dicom(make_dicom(GRADIENT), tmp_path / "image.dcm")
    os.mkfifo(tmp_path / "pipe.dcm")
    paths = (slide_path, image_path, tmp_path / "missing.dcm", tmp_path / "pipe.dcm")
    assert [reader.is_slide(Item(str(path), path)) for path in paths] == [True, False, False, False]
    monkeypatch.setattr(slide, "read", lambda context: [GRADIENT] * 3)
    assert [frame.tags["PatientID"] for frame in decode(slide_path)] == ["P1"] * 3
