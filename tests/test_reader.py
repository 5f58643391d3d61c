"""The decoded pixels of each file format, and the handling of invalid files and in-memory images."""

import io
import struct
import sys
import time
import tracemalloc
import zlib
from pathlib import Path

import imagecodecs
import nibabel
import numpy as np
import pydicom
import pytest
import tifffile
import torch
from dicom_factory import make_dicom, make_sequence, save_dicom
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pydicom import uid
from pydicom.pixels import convert_color_space
from reader_helpers import GRADIENT, assert_decodes_to, decode, disable_workers

from demur.data import sources
from demur.data.decoding import decode_frames
from demur.data.tables import TableOptions
from demur.io.preprocessing import Preprocessing
from demur.io.reader import read_frames
from demur.io.records import Item

COLOR = np.stack([GRADIENT, GRADIENT[::-1], GRADIENT[:, ::-1]], 2)
GRADIENT_16_BIT = GRADIENT.astype(np.uint16) * 257
HU = GRADIENT.astype(np.int16) * 4 - 500


def make_pillow_writer(pixels, mode=None, **options):
    image = Image.fromarray(pixels)
    return lambda path: (image.convert(mode) if mode else image).save(path, **options)


def make_tiff_writer(pixels, **options):
    return lambda path: tifffile.imwrite(path, pixels, **options)


def make_exif(orientation):
    exif = Image.Exif()
    exif[274] = orientation
    return exif


RASTER_CASES = {
    "gray.png": (make_pillow_writer(GRADIENT), GRADIENT),
    "gray-alpha.png": (make_pillow_writer(GRADIENT, "LA"), GRADIENT),
    "rgb.bmp": (make_pillow_writer(COLOR), COLOR),
    "rgba.png": (make_pillow_writer(COLOR, "RGBA"), COLOR),
    "palette.png": (make_pillow_writer(GRADIENT, "P"), GRADIENT),
    "cmyk.Tiff": (make_pillow_writer(COLOR, "CMYK"), COLOR),
    "bits.png": (make_pillow_writer(GRADIENT > 100), (GRADIENT > 100) * 255),
    "rotated.png": (make_pillow_writer(np.rot90(COLOR), exif=make_exif(6)), COLOR),
    "rotated.tif": (make_pillow_writer(np.rot90(COLOR), exif=make_exif(6)), COLOR),
    "16.png": (make_pillow_writer(GRADIENT_16_BIT), GRADIENT),
    "12-in-16.png": (make_pillow_writer(GRADIENT.astype(np.uint16) * 16), GRADIENT),
    "12-in-16-rgb.png": (lambda path: path.write_bytes(imagecodecs.png_encode(COLOR.astype(np.uint16) * 16)), COLOR),
    "little.tif": (make_tiff_writer(GRADIENT_16_BIT, byteorder="<"), GRADIENT),
    "big.tif": (make_tiff_writer(GRADIENT_16_BIT, byteorder=">"), GRADIENT),
    "signed.tif": (make_tiff_writer(HU), GRADIENT),
    "float.tif": (make_tiff_writer(GRADIENT.astype(np.float32) / 255), GRADIENT),
    "double.tif": (make_tiff_writer(GRADIENT * 1e-9 - 1e-7), GRADIENT),
    "white-is-zero.tif": (make_tiff_writer(65535 - GRADIENT_16_BIT, photometric="miniswhite"), GRADIENT),
    "12-in-16-lzw.tif": (make_tiff_writer(COLOR.astype(np.uint16) * 16, compression="lzw"), COLOR),
    "planar.tif": (
        make_tiff_writer(COLOR.transpose(2, 0, 1) * np.uint16(257), photometric="rgb", planarconfig="separate"),
        COLOR,
    ),
    "rotated-16.tif": (make_tiff_writer(np.rot90(GRADIENT_16_BIT), extratags=[(274, "H", 1, 6)]), GRADIENT),
    "4x6.png": (make_pillow_writer(GRADIENT[::8, ::8].copy()), GRADIENT[::8, ::8]),
}


@pytest.mark.parametrize("name", RASTER_CASES)
def test_raster_formats_decode_to_expected_pixels(name, tmp_path):
    write, expected = RASTER_CASES[name]
    write(tmp_path / name)
    assert_decodes_to(tmp_path / name, [expected], tolerance=1)


@pytest.mark.parametrize(
    "write",
    [make_pillow_writer(np.rot90(COLOR), exif=make_exif(6), quality=98), make_pillow_writer(COLOR, "CMYK", quality=98)],
)
def test_jpeg_orientation_and_cmyk(write, tmp_path):
    write(tmp_path / "a.JPG")
    assert_decodes_to(tmp_path / "a.JPG", [COLOR], tolerance=10)


def test_jpeg_draft_mode_matches_full_decode(tmp_path):
    Image.fromarray(COLOR).resize((1536, 1024), Image.Resampling.BICUBIC).save(tmp_path / "a.jpg", quality=95)
    full_decode = Image.open(tmp_path / "a.jpg").resize((48, 32), Image.Resampling.BILINEAR)
    assert_decodes_to(tmp_path / "a.jpg", [np.asarray(full_decode)], tolerance=3)


def test_tiff_pages_share_one_value_range(tmp_path):
    stack = np.stack([GRADIENT_16_BIT // 2, GRADIENT_16_BIT, GRADIENT_16_BIT // 4])
    tifffile.imwrite(tmp_path / "16-bit.tif", stack, photometric="minisblack")
    assert_decodes_to(tmp_path / "16-bit.tif", [GRADIENT // 2, GRADIENT, GRADIENT // 4], tolerance=1)
    tifffile.imwrite(tmp_path / "8-bit.tif", np.stack([GRADIENT // 2, GRADIENT]), photometric="minisblack")
    assert_decodes_to(tmp_path / "8-bit.tif", [GRADIENT // 2, GRADIENT], tolerance=1)


@pytest.mark.parametrize("plane", [GRADIENT, GRADIENT_16_BIT])
def test_tiff_truncated_between_pages_is_an_error(plane, tmp_path):
    for _ in range(4):
        tifffile.imwrite(tmp_path / "a.tif", plane, append=True)
    with tifffile.TiffFile(tmp_path / "a.tif") as tiff_file:
        end = tiff_file.pages[2].offset
    assert "truncated" in decode((tmp_path / "a.tif").read_bytes()[:end])[0].error


def apply_linear_window(values, center, width):
    return (((values - (center - 0.5)) / (width - 1) + 0.5).clip(0, 1) * 255).round()


def make_compressed_dicom(pixels, syntax, photometric="MONOCHROME2"):
    dataset = make_dicom(pixels, photometric)
    dataset.compress(syntax)
    return dataset


def make_jpeg_dicom():
    buffer = io.BytesIO()
    Image.fromarray(COLOR).save(buffer, "JPEG", quality=100, subsampling=1)
    dataset = make_dicom(COLOR, "RGB", PhotometricInterpretation="YBR_FULL_422")
    dataset.PixelData = pydicom.encaps.encapsulate([buffer.getvalue()])
    dataset.file_meta.TransferSyntaxUID = uid.JPEGBaseline8Bit
    return dataset


def make_palette_dicom():
    dataset = make_dicom(GRADIENT, "PALETTE COLOR")
    ramp = np.arange(256, dtype="<u2") * 257
    for name, table in zip(("Red", "Green", "Blue"), (ramp, ramp[::-1], 0 * ramp), strict=True):
        dataset.add_new(f"{name}PaletteColorLookupTableDescriptor", "US", [256, 0, 16])
        dataset.add_new(f"{name}PaletteColorLookupTableData", "OW", table.tobytes())
    return dataset


def make_lut_dicom():
    table = make_sequence()
    table[0].add_new("LUTDescriptor", "US", [256, 0, 12])
    table[0].add_new("LUTData", "US", [min(4095, 32 * level) for level in range(256)])
    return make_dicom(GRADIENT.astype(np.uint16), VOILUTSequence=table)


RESCALE_TAGS = {"RescaleSlope": 2, "RescaleIntercept": -100}
SHARED_GROUPS = make_sequence(
    PixelValueTransformationSequence=make_sequence(**RESCALE_TAGS),
    FrameVOILUTSequence=make_sequence(WindowCenter=40, WindowWidth=400),
)
DICOM_CASES = {
    "8-bit unchanged": (lambda: make_dicom(GRADIENT // 2), [GRADIENT // 2]),
    "no window": (lambda: make_dicom(HU), [GRADIENT]),
    "monochrome1": (lambda: make_dicom(255 - GRADIENT, "MONOCHROME1"), [GRADIENT]),
    "inverted once": (
        lambda: make_dicom(65535 - GRADIENT_16_BIT, "MONOCHROME1", PresentationLUTShape="INVERSE"),
        [GRADIENT],
    ),
    "monochrome1 window": (
        lambda: make_dicom(HU, "MONOCHROME1", WindowCenter=0, WindowWidth=300),
        [255 - apply_linear_window(HU, 0, 300)],
    ),
    "rescale then window": (
        lambda: make_dicom(HU, WindowCenter=40, WindowWidth=400, **RESCALE_TAGS),
        [apply_linear_window(2 * HU - 100, 40, 400)],
    ),
    "first of two windows": (
        lambda: make_dicom(HU, WindowCenter=[40, 9], WindowWidth=[400, 9]),
        [apply_linear_window(HU, 40, 400)],
    ),
    "sigmoid": (
        lambda: make_dicom(HU, WindowCenter=0, WindowWidth=400, VOILUTFunction="SIGMOID"),
        [255 / (1 + np.exp(-4 * HU / 400))],
    ),
    "lookup table": (make_lut_dicom, [(GRADIENT.astype(int) * 2).clip(max=255)]),
    "functional groups": (
        lambda: make_dicom(np.stack([HU, -HU]), SharedFunctionalGroupsSequence=SHARED_GROUPS),
        [apply_linear_window(2 * HU - 100, 40, 400), apply_linear_window(-2 * HU - 100, 40, 400)],
    ),
    "three gray frames": (
        lambda: make_dicom(np.stack([GRADIENT_16_BIT // 2, GRADIENT_16_BIT, GRADIENT_16_BIT // 4])),
        [GRADIENT // 2, GRADIENT, GRADIENT // 4],
    ),
    "planar": (
        lambda: make_dicom(COLOR, "RGB", PlanarConfiguration=1, PixelData=COLOR.transpose(2, 0, 1).tobytes()),
        [COLOR],
    ),
    "ybr": (lambda: make_dicom(convert_color_space(COLOR, "RGB", "YBR_FULL"), "YBR_FULL"), [COLOR]),
    "palette": (make_palette_dicom, [np.stack([GRADIENT, 255 - GRADIENT, 0 * GRADIENT], 2)]),
    "rle": (lambda: make_compressed_dicom(COLOR, uid.RLELossless, "RGB"), [COLOR]),
    "jpeg-ls": (
        lambda: make_compressed_dicom(np.stack([GRADIENT_16_BIT, GRADIENT_16_BIT // 2]), uid.JPEGLSLossless),
        [GRADIENT, GRADIENT // 2],
    ),
    "jpeg 2000": (lambda: make_compressed_dicom(HU, uid.JPEG2000Lossless), [GRADIENT]),
    "jpeg 422": (make_jpeg_dicom, [COLOR]),
}


@pytest.mark.parametrize("name", DICOM_CASES)
def test_dicom_without_extension_decodes_to_expected_pixels(name, tmp_path):
    make_dataset, expected = DICOM_CASES[name]
    path = save_dicom(make_dataset(), tmp_path / "IM0001")
    assert_decodes_to(path, expected, tolerance=4 if name == "jpeg 422" else 1)


def test_window_option_overrides_dicom_window(tmp_path):
    path = save_dicom(make_dicom(HU, WindowCenter=40, WindowWidth=400, **RESCALE_TAGS), tmp_path / "a.dcm")
    assert_decodes_to(path, [apply_linear_window(2 * HU - 100, -200, 1000)], tolerance=1, window=(-200, 1000))


@pytest.mark.filterwarnings("ignore")
def test_all_pydicom_sample_images_are_scored(guard):
    decodable = []
    for path in sorted((Path(pydicom.__file__).parent / "data").glob("*_files/*.dcm")):
        try:
            decodable.append((str(path), pydicom.dcmread(path, force=True).pixel_array))
        except Exception:
            continue
    table = guard.score([path for path, _ in decodable])
    assert table["path"].nunique() == len(decodable) > 55
    assert table[table["decision"] == "error"].empty


@given(st.permutations(range(3)), st.tuples(*[st.sampled_from([1, -1])] * 3), st.booleans())
def test_nifti_slices_are_invariant_to_axis_order(order, signs, is_gzipped):
    slices = [GRADIENT // 2, GRADIENT, GRADIENT // 4]
    volume = nibabel.Nifti1Image(np.stack(slices).T[::-1, ::-1].astype(np.int16) * 7, np.eye(4))
    content = volume.as_reoriented(np.column_stack([order, signs])).to_bytes()
    upload = Item("a.nii.gz", zlib.compress(content, wbits=31)) if is_gzipped else Item("a.nii", content)
    frames = [frame.pixels[..., 0] for frame in read_frames(upload, Preprocessing(GRADIENT.shape))]
    np.testing.assert_array_equal(frames, slices)


def write_slide(path, **options):
    pixels = np.full((1024, 1536, 3), 245, np.uint8)
    pixels[256:512, 512:1024] = 190, 90, 160
    with tifffile.TiffWriter(path) as writer:
        for level, step in enumerate((1, 4)):
            writer.write(pixels[::step, ::step], tile=(128, 128), compression="zlib", subfiletype=level, **options)
    return path


def test_slide_yields_tissue_tiles_with_coordinates(guard, tmp_path):
    path = write_slide(tmp_path / "a.tif", resolution=(160_000, 160_000), resolutionunit="CENTIMETER")
    tiles = decode(path, (64, 64), mpp=0.25)
    assert [(tile.tags["x"], tile.tags["y"]) for tile in tiles] == [(512, 256), (768, 256)]
    assert all((tile.pixels == (190, 90, 160)).all() for tile in tiles)
    assert guard.score(path)[["x", "y"]].values.tolist() == [[512, 256], [768, 256]]
    assert "no scale" in decode(write_slide(tmp_path / "b.tif"))[0].error


@pytest.mark.parametrize(
    ("module", "name", "extra"), [("nibabel", "a.nii", "volumes"), ("openslide", "a.svs", "slides")]
)
def test_error_names_missing_extra(module, name, extra, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    (tmp_path / name).write_bytes(b"content")
    assert f"pip install 'demur[{extra}]'" in decode(tmp_path / name)[0].error


def encode_sample(format_name):
    buffer = io.BytesIO()
    if format_name == "DICOM":
        make_dicom(np.stack([HU, HU])).save_as(buffer, enforce_file_format=True)
    else:
        noise = np.random.default_rng(0).integers(256, size=(32, 48, 3), dtype=np.uint8)
        Image.fromarray(noise).save(buffer, format_name)
    return buffer.getvalue()


def test_invalid_files_become_error_rows(guard, tmp_path):
    (tmp_path / "empty.png").touch()
    (tmp_path / "good.png").write_bytes(encode_sample("PNG"))
    (tmp_path / "half.jpg").write_bytes(encode_sample("JPEG")[:1000])
    tifffile.imwrite(tmp_path / "nan.tif", np.full((8, 8), np.nan, np.float32))
    save_dicom(make_dicom(None, SOPClassUID=uid.BasicTextSRStorage), tmp_path / "report.dcm")
    table = guard.score([tmp_path, tmp_path / "missing.png"])
    assert (table["decision"] == "error").tolist() == [True, False, True, True, True, True]
    reasons = table["reason"][table["decision"] == "error"]
    for reason, expected in zip(reasons, ["empty", "truncated", "NaN", "no image", "No such file"], strict=True):
        assert expected in reason


@pytest.mark.filterwarnings("ignore")
@given(st.sampled_from(["PNG", "JPEG", "TIFF", "BMP", "DICOM"]), st.floats(0, 0.9))
def test_truncated_file_ends_with_error_frame(format_name, fraction):
    content = encode_sample(format_name)
    assert decode(content[: int(fraction * len(content))])[-1].pixels is None


@pytest.mark.filterwarnings("ignore")
@given(st.sampled_from(["PNG", "JPEG", "TIFF", "DICOM"]), st.integers(0, 400), st.binary(min_size=1, max_size=4))
def test_corrupt_header_does_not_raise(format_name, offset, replacement):
    content = encode_sample(format_name)
    frames = decode(content[:offset] + replacement + content[offset + len(replacement) :])
    assert frames
    assert all(frame.error or frame.pixels.shape == (32, 48, 3) for frame in frames)


def test_oversized_images_are_rejected_from_header(tmp_path):
    png, bmp = bytearray(encode_sample("PNG")), bytearray(encode_sample("BMP"))
    png[16:24], bmp[18:26] = struct.pack(">II", 100_000, 100_000), struct.pack("<II", 100_000, 100_000)
    too_many_frames = save_dicom(make_dicom(GRADIENT, NumberOfFrames=2_000_000), tmp_path / "many.dcm")
    too_many_pixels = save_dicom(make_dicom(GRADIENT, Rows=65000, Columns=65000), tmp_path / "wide.dcm")
    start_time = time.monotonic()
    for source in (bytes(png), bytes(bmp), too_many_frames, too_many_pixels):
        assert "exceeds the limit of" in decode(source)[0].error
    assert time.monotonic() - start_time < 20


@pytest.mark.parametrize("suffix", [".dcm", ".tif", ".nii"])
def test_memory_does_not_grow_with_frames(suffix, tmp_path, monkeypatch):
    disable_workers(monkeypatch)
    monkeypatch.setattr("demur.io.nifti._VOXELS_PER_SLAB", 200_000)
    peaks = []
    for count in (40, 400):
        path, volume = tmp_path / f"{count}{suffix}", np.tile(GRADIENT_16_BIT, (count, 6, 4))
        if suffix == ".dcm":
            save_dicom(make_dicom(volume), path)
        elif suffix == ".tif":
            tifffile.imwrite(path, volume)
        else:
            nibabel.Nifti1Image(volume.T, np.eye(4)).to_filename(path)
        tracemalloc.start()
        frames = decode_frames([(0, Item("", path))], Preprocessing((64, 64)), 2)
        assert sum(frame.pixels is not None for frame in frames) == count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0]


@pytest.mark.parametrize(("mode", "corner"), [("stretch", 200), ("crop", 200), ("pad", 0)])
def test_resize_modes(mode, corner):
    image = np.full((20, 60), 200, np.uint8)
    image[8:12, :10] = 50
    pixels = decode(image, (20, 20), resize=mode)[0].pixels
    assert pixels[0, 0, 0] == corner
    assert (pixels[10, 0, 0] == 200) == (mode == "crop")


def test_non_image_files_are_skipped_and_counted(tmp_path):
    non_image_names = [
        ".DS_Store",
        "Thumbs.db",
        "._x.jpg",
        "__MACOSX/x.jpg",
        ".ipynb_checkpoints/x.png",
        "README.md",
        "DICOMDIR",
    ]
    for name in [*(f"a/{name}" for name in non_image_names), "a/b.JPG", "a/a.Tiff", "__MACOSX/a/x.jpg"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(b"text")
    save_dicom(make_dicom(GRADIENT), tmp_path / "a" / "1.2.840.7")
    (tmp_path / "a" / "loop").symlink_to(tmp_path)
    source = sources.load_labeled_data(tmp_path, TableOptions())
    assert [(Path(item.name).name, item.label) for item in source.items] == [
        ("1.2.840.7", "a"),
        ("a.Tiff", "a"),
        ("b.JPG", "a"),
    ]
    assert source.skipped_count == 8


def test_in_memory_images_score_like_their_file(guard, cell_images):
    path = next((cell_images / "test" / "round").iterdir())
    array = np.array(Image.open(path))
    tensor = torch.from_numpy(array).permute(2, 0, 1)
    preprocessing = guard.state.classifier.extractor.preprocessing
    mean, std = torch.tensor([preprocessing.mean, preprocessing.std])[..., None, None]
    normalized = (tensor / 255 - mean) / std
    arrays, tensors = [array, array / 255, array[None]], [tensor, normalized, normalized[None]]
    table = guard.score([path, Image.open(path), *arrays, *tensors, path.read_bytes()])
    np.testing.assert_allclose(table["score"], table["score"][0], atol=2e-3)


def test_blank_and_non_finite_images_are_never_accepted(guard):
    blank_rows = guard.score(
        [np.zeros((32, 32), np.uint8), np.full((32, 32), 255, np.uint8), np.full((1, 1), 90, np.uint8)]
    )
    assert np.isfinite(blank_rows["score"]).all()
    assert set(blank_rows["decision"]) == {"defer"}
    extreme_rows = guard.score([torch.full((3, 32, 32), value) for value in (np.nan, np.inf, 3e38)])
    assert set(extreme_rows["decision"]) <= {"defer", "error"}
