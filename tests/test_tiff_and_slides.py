"""Round trips of high-bit-depth, signed and multi-plane images, and of whole slides."""

import sys
import tracemalloc

import imagecodecs
import numpy as np
import pytest
import tifffile
from dicom_factory import make_dicom, make_sequence, save_dicom
from PIL import Image
from pydicom import uid
from reader_helpers import assert_decodes_to, decode, disable_workers

from demur.io import slide
from demur.io.preprocessing import Preprocessing
from demur.io.reader import read_frames
from demur.io.records import Item, ReadContext, SkippedFileError

STACK = np.random.default_rng(0).integers(256, size=(4, 3, 32, 48), dtype=np.uint8)
COLOR_STACK = STACK.transpose(0, 2, 3, 1)
GRAY, COLOR = STACK[0, 0], COLOR_STACK[0]
GRADIENT_12_BIT = np.linspace(0, 4095, GRAY.size).astype(np.uint16).reshape(GRAY.shape)
SIGNED = GRADIENT_12_BIT.astype(np.int16) - 2048


@pytest.fixture
def write_tiff(tmp_path):
    def write(values, **options):
        tifffile.imwrite(tmp_path / "a.tif", values, **options)
        return tmp_path / "a.tif"

    return write


def encode_pnm(values, maximum, plain=False):
    magic_number = (2 if plain else 5) + (values.ndim == 3)
    body = " ".join(map(str, values.flat)).encode() if plain else values.astype(">u2").tobytes()
    return b"P%d\n# a comment\n48 32\n%d\n" % (magic_number, maximum) + body


def encode_jpeg2000(values, **options):
    return bytes(imagecodecs.jpeg2k_encode(values, reversible=True, **options))


def test_int8_is_rescaled(write_tiff):
    signed = (GRAY.astype(int) - 128).astype(np.int8)
    assert_decodes_to(write_tiff(signed), [GRAY])
    assert_decodes_to(encode_jpeg2000(signed), [GRAY])


def test_12_bit_color_in_16_bits_is_rescaled():
    color_12_bit = COLOR.astype(np.uint16) * 16
    for content in (
        encode_jpeg2000(color_12_bit),
        encode_jpeg2000(color_12_bit, codecformat="j2k"),
        encode_pnm(color_12_bit, 65535),
        encode_pnm(color_12_bit, 65535, True),
    ):
        assert_decodes_to(content, [COLOR])
    assert "truncated" in decode(encode_pnm(color_12_bit, 65535)[:-3])[0].error


def test_window_applies_to_stored_values(write_tiff):
    calibration = {"cf": 0, "c0": -32768.0, "c1": 1.0}
    for source, values in [
        (encode_jpeg2000(GRADIENT_12_BIT, bitspersample=12), GRADIENT_12_BIT),
        (encode_jpeg2000(SIGNED, bitspersample=12), SIGNED),
        (encode_jpeg2000(SIGNED), SIGNED),
        (encode_pnm(GRADIENT_12_BIT, 4095), GRADIENT_12_BIT),
        (encode_pnm(GRADIENT_12_BIT, 4095, plain=True), GRADIENT_12_BIT),
        (write_tiff((SIGNED.astype(int) + 32768).astype(np.uint16), imagej=True, metadata=calibration), SIGNED),
    ]:
        expected = ((values - 999.5) / 1499 + 0.5).clip(0, 1) * 255
        assert_decodes_to(source, [expected], tolerance=0.51, window=(1000, 1500))


@pytest.mark.parametrize("scale", [np.uint8(1), np.uint16(16)])
@pytest.mark.parametrize(
    ("axes", "options"),
    [
        ("ZCYX", {"imagej": True}),
        ("TCYX", {"imagej": True, "truncate": True, "byteorder": ">"}),
        ("ZCYX", {"ome": True, "compression": "zlib"}),
        ("CZYX", {"ome": True}),
        ("CTYX", {}),
    ],
)
def test_channels_merge_into_rgb_frames(axes, options, scale, write_tiff):
    values = (STACK.swapaxes(0, 1) if axes[0] == "C" else STACK) * scale
    assert_decodes_to(write_tiff(values, metadata={"axes": axes}, photometric="minisblack", **options), COLOR_STACK)


def test_channels_use_declared_colors(write_tiff):
    tables = [np.outer(color, np.arange(256)).astype(np.uint8) for color in np.eye(3)[::-1]]
    assert_decodes_to(write_tiff(STACK[0, ::-1], imagej=True, metadata={"axes": "CYX", "LUTs": tables}), [COLOR])
    blue_and_green = {"axes": "CYX", "Channel": {"Color": [0x0000FFFF, 0x00FF00FF]}}
    assert_decodes_to(write_tiff(STACK[0, :0:-1], ome=True, metadata=blue_and_green), [COLOR * [0, 1, 1]])


def test_five_channels_become_separate_frames(write_tiff):
    planes = STACK.reshape(-1, 32, 48)[:5]
    assert_decodes_to(write_tiff(planes, imagej=True, metadata={"axes": "CYX"}), planes)
    assert_decodes_to(write_tiff(planes, photometric="minisblack", planarconfig="separate"), planes)


@pytest.mark.parametrize(
    "options",
    [
        {"imagej": True, "truncate": True, "metadata": {"axes": "TYX"}},
        {"imagej": True, "truncate": True, "metadata": {"axes": "ZYX"}},
        {"truncate": True},
        {"volumetric": True, "tile": (2, 16, 16)},
    ],
)
def test_single_ifd_stack_yields_all_frames(options, write_tiff):
    path = write_tiff(STACK[:, 0], photometric="minisblack", **options)
    assert_decodes_to(path, STACK[:, 0])
    assert decode(path.read_bytes()[:-2000])[-1].error


@pytest.mark.parametrize("options", [{"tile": (16, 16)}, {"rowsperstrip": 4, "compression": "lzw"}])
def test_short_segment_is_an_error(options, write_tiff):
    path = write_tiff(GRADIENT_12_BIT, **options)
    assert "truncated or corrupt" in decode(path.read_bytes()[:-100])[-1].error
    with tifffile.TiffFile(path, mode="r+") as file:  # The file is complete, but its second segment is too short.
        counts = file.pages.first.tags["TileByteCounts" if "tile" in options else "StripByteCounts"]
        counts.overwrite([count // 2 if index == 1 else count for index, count in enumerate(counts.value)])
    assert "truncated or corrupt" in decode(path)[-1].error


def test_single_ifd_stack_is_limited_and_streamed(write_tiff, monkeypatch):
    disable_workers(monkeypatch)
    peaks = []
    for count in (20, 20, 200):
        path = write_tiff(np.tile(GRADIENT_12_BIT, (count, 4, 4)), imagej=True, truncate=True, metadata={"axes": "TYX"})
        tracemalloc.start()
        assert sum(not frame.error for frame in read_frames(Item("", path), Preprocessing((8, 8)))) == count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.5 * peaks[1]
    monkeypatch.setattr("demur.io.limits.MAX_FRAMES", 199)
    assert "exceeds the limit" in decode(path)[0].error


@pytest.mark.parametrize(
    "options",
    [{"bigtiff": True, "byteorder": ">"}, *({"compression": name} for name in ("jpeg2000", "jpegxl", "png", "zstd"))],
)
def test_tifffile_decodes_what_pillow_does_not_support(options, write_tiff):
    assert_decodes_to(write_tiff(GRAY, **options), [GRAY])
    assert_decodes_to(write_tiff(COLOR_STACK, photometric="rgb", **options), COLOR_STACK)


@pytest.mark.parametrize(
    ("values", "options"),
    [
        (GRAY, {"photometric": "miniswhite"}),
        (GRAY > 99, {}),
        (GRAY >> 4, {"bitspersample": 4}),
        (GRAY, {"colormap": STACK.reshape(3, -1)[:, :256].astype(np.uint16) * 257}),
        (np.dstack([COLOR, GRAY // 3]), {"photometric": "separated"}),
        (COLOR, {"compression": "jpeg"}),
    ],
)
def test_tifffile_and_pillow_agree_on_color_spaces(values, options, write_tiff):
    with Image.open(write_tiff(values, **options)) as image:
        expected = np.asarray(image.convert("RGB"))
    assert_decodes_to(write_tiff(values, bigtiff=True, byteorder=">", **options), [expected])


def iter_anisotropic_files(write_tiff, directory):
    """Yield files of a white square whose pixels are twice as tall as they are wide."""
    white = np.full((16, 32), 255, np.uint8)
    for name in ("a.png", "a.jpg", "a.bmp"):
        Image.fromarray(white).save(directory / name, dpi=(200, 100))
        yield directory / name
    for values in (white, white.astype(np.uint16)):
        yield write_tiff(values, resolution=(200, 100))
        yield write_tiff(values, resolution=(200, 100), extratags=[(274, "H", 1, 6)])
    yield write_tiff(white, ome=True, metadata={"PhysicalSizeX": 500, "PhysicalSizeXUnit": "nm", "PhysicalSizeY": 1})


def test_pixel_aspect_ratio_is_applied(write_tiff, tmp_path):
    for path in iter_anisotropic_files(write_tiff, tmp_path):
        assert_decodes_to(path, [np.full((32, 32), 255)], resize="pad")
    assert_decodes_to(write_tiff(GRAY, resolution=(200, 100)), [GRAY])
    for resolution in ((3780, 3779), (72, 1)):
        assert_decodes_to(write_tiff(GRAY, resolution=resolution), [GRAY], resize="crop")


SLIDE = np.full((500, 700, 3), 245, np.uint8)
SLIDE[128:256, 320:512] = np.random.default_rng(0).integers(200, size=(128, 192, 3))
TISSUE_CORNERS = [(x, y) for y in (128, 192) for x in (320, 384, 448)]
OME_PIXEL_SIZE = {"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5}


def write_pyramid(path, values=SLIDE, axes="YXS", metadata=OME_PIXEL_SIZE, **options):
    options = {"tile": (48, 80), "photometric": "rgb" if "S" in axes else "minisblack", **options}
    with tifffile.TiffWriter(path) as writer:
        for step in (1, 2, 4):
            level = values[::step, ::step].transpose(2, 0, 1) if axes[0] != "Y" else values[::step, ::step]
            level_options = {"subifds": 2, "metadata": {"axes": axes, **metadata}} if step == 1 else {"subfiletype": 1}
            writer.write(level, **level_options, **options)
        writer.write(COLOR, metadata={"Name": "label"})
    return path


def assert_tissue_tiles(tiles):
    assert [corner for corner, _ in tiles] == TISSUE_CORNERS
    for (x, y), pixels in tiles:
        np.testing.assert_array_equal(pixels, SLIDE[y : y + 64, x : x + 64])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.ome.tif", {"compression": "zlib"}),
        ("a.ome.tif", {"axes": "CYX"}),
        ("a.ome.tif", {"axes": "SYX", "planarconfig": "separate"}),
        ("a.ome.tif", {"metadata": {"PhysicalSizeX": 500, "PhysicalSizeXUnit": "nm"}}),
        ("a.tif", {"metadata": {}, "resolution": (20_000, 20_000), "resolutionunit": "CENTIMETER"}),
    ],
)
def test_subifd_pyramid_is_tiled_without_openslide(name, options, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "openslide", None)
    frames = decode(write_pyramid(tmp_path / name, **options), (64, 64))
    assert [tile.error for tile in frames] == [""] * len(TISSUE_CORNERS)
    assert_tissue_tiles([((tile.tags["x"], tile.tags["y"]), tile.pixels) for tile in frames])


def test_large_mpp_reads_downsampled_level(tmp_path):
    frames = decode(write_pyramid(tmp_path / "a.ome.tif"), (32, 32), mpp=1)
    for tile, (x, y) in zip(frames, TISSUE_CORNERS, strict=True):
        np.testing.assert_array_equal(tile.pixels, SLIDE[y : y + 64 : 2, x : x + 64 : 2])


def test_ome_slide_rows_have_coordinates(guard, tmp_path):
    table = guard.score(write_pyramid(tmp_path / "a.ome.tif", compression="jpeg"))
    assert table[["x", "y"]].values.tolist() == [[x, y] for y in range(128, 256, 32) for x in range(320, 512, 32)]


def test_unsupported_slides_are_rejected(tmp_path, monkeypatch):
    disable_workers(monkeypatch)
    assert "brightfield" in decode(write_pyramid(tmp_path / "a.ome.tif", SLIDE.astype(np.uint16)))[0].error
    monkeypatch.setattr(slide, "MAX_TILES", 10)
    assert "exceeds the limit" in decode(write_pyramid(tmp_path / "a.ome.tif"))[0].error


@pytest.mark.parametrize("dpi", [1, 72, 300, 1200])
def test_implausible_resolution_counts_as_missing(dpi, tmp_path):
    options = {"resolution": (dpi, dpi), "resolutionunit": "INCH"}
    with tifffile.TiffWriter(tmp_path / "a.tif") as writer:
        for level, step in enumerate((1, 4)):
            writer.write(SLIDE[::step, ::step], tile=(64, 64), subfiletype=level, **options)
    for path in (tmp_path / "a.tif", write_pyramid(tmp_path / "b.tif", metadata={}, **options)):
        assert "no scale" in decode(path)[0].error


def write_dicom_level(path, image_type, step):
    level = np.pad(SLIDE, ((0, 12), (0, 68), (0, 0)), constant_values=245)[::step, ::step]
    tiles = level.reshape(-1, 64, level.shape[1] // 64, 64, 3).swapaxes(1, 2).reshape(-1, 64, 64, 3)
    pixel_measures = make_sequence(PixelSpacing=[0.0005 * step] * 2)
    dataset = make_dicom(
        tiles if image_type == "VOLUME" else level,
        "RGB",
        SOPClassUID=uid.VLWholeSlideMicroscopyImageStorage,
        SeriesInstanceUID="1.2.3",
        ImageType=["ORIGINAL", "PRIMARY", image_type, "NONE"],
        DimensionOrganizationType="TILED_FULL",
        TotalPixelMatrixRows=level.shape[0],
        TotalPixelMatrixColumns=level.shape[1],
        SharedFunctionalGroupsSequence=make_sequence(PixelMeasuresSequence=pixel_measures),
    )
    return save_dicom(dataset, path)


def test_dicom_slide_is_tiled_once(tmp_path):
    def read_tiles(path):
        with path.open("rb") as stream:
            context = ReadContext(stream, path, Preprocessing((64, 64)), (), {})
            return [((context.tags["x"], context.tags["y"]), np.asarray(tile)) for tile in slide.read(context)]

    finest = write_dicom_level(tmp_path / "1.2.3.4", "VOLUME", 1)
    skipped_paths = {
        skip_reason: write_dicom_level(tmp_path / f"{skip_reason}.dcm", skip_reason.upper(), 4)
        for skip_reason in ("label", "overview")
    }
    skipped_paths["coarser"] = write_dicom_level(tmp_path / "coarser.dcm", "VOLUME", 2)
    assert_tissue_tiles(read_tiles(finest))
    for skip_reason, path in skipped_paths.items():
        with pytest.raises(SkippedFileError, match=skip_reason):
            read_tiles(path)
