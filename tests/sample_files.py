"""Small valid files of every format and compression that demur reads, and corrupted copies of them."""

import re
from pathlib import Path
from typing import Any

import imagecodecs
import nibabel
import numpy as np
import pydicom
import tifffile
from PIL import Image
from pydicom import uid
from pydicom.encaps import encapsulate

_HEADER_BYTES, _CODESTREAM_HEADER_BYTES = 512, 64
_CODESTREAM = re.compile(rb"\xff\xd8\xff|\xff\x4f\xff\x51")
_TIFF_COMPRESSIONS = ("none", "lzw", "zlib", "packbits", "zstd", "lzma")
_ENCODERS = {
    uid.JPEGBaseline8Bit: imagecodecs.jpeg8_encode,
    uid.JPEGExtended12Bit: lambda frame: imagecodecs.jpeg8_encode(frame, bitspersample=12),
    uid.JPEGLosslessSV1: lambda frame: imagecodecs.jpeg8_encode(frame, lossless=True, predictor=1, bitspersample=12),
    uid.JPEGLossless: lambda frame: imagecodecs.jpeg8_encode(frame, lossless=True, predictor=4, bitspersample=12),
    uid.JPEGLSLossless: imagecodecs.jpegls_encode,
    uid.JPEG2000Lossless: lambda frame: imagecodecs.jpeg2k_encode(frame, codecformat="j2k", bitspersample=12),
}
DICOM_SYNTAXES = (
    uid.ImplicitVRLittleEndian,
    uid.ExplicitVRLittleEndian,
    uid.DeflatedExplicitVRLittleEndian,
    uid.RLELossless,
    *_ENCODERS,
)


def write_dicom(path: Path, frames: np.ndarray, syntax: uid.UID, **tags: Any) -> Path:
    """Write (N, H, W) uint16 `frames` of 12-bit values in the transfer syntax `syntax`."""
    bit_depth = 8 if syntax == uid.JPEGBaseline8Bit else 12
    frames = (frames >> 4).astype(np.uint8) if bit_depth == 8 else frames
    dataset = pydicom.Dataset()
    dataset.SOPClassUID = uid.SecondaryCaptureImageStorage
    dataset.SOPInstanceUID = uid.generate_uid(entropy_srcs=[path.name])
    dataset.set_pixel_data(
        frames if len(frames) > 1 else frames[0], "MONOCHROME2", bit_depth, generate_instance_uid=False
    )
    dataset.update(tags)
    if syntax == uid.RLELossless:
        dataset.compress(syntax, encoding_plugin="pydicom", generate_instance_uid=False)
    elif syntax in _ENCODERS:
        dataset.PixelData = encapsulate([bytes(_ENCODERS[syntax](frame)) for frame in frames])
        dataset["PixelData"].VR = "OB"
    dataset.file_meta.TransferSyntaxUID = syntax
    dataset.save_as(path, enforce_file_format=True)
    return path


def write_sample_files(directory: Path) -> list[Path]:
    """Write one file of each kind into the empty `directory`, and return their sorted paths."""
    rng = np.random.default_rng(0)
    color = np.asarray(Image.fromarray(rng.integers(200, size=(8, 8, 3), dtype=np.uint8)).resize((48, 48)))
    color_12_bit = color.astype(np.uint16) * 16
    stack = np.ascontiguousarray(np.moveaxis(color_12_bit, 2, 0))
    for syntax in DICOM_SYNTAXES:
        write_dicom(directory / f"{syntax.keyword}.dcm", stack[:1], syntax)
        write_dicom(directory / f"{syntax.keyword}-frames.dcm", stack, syntax)
    _write_rasters(directory, color, color_12_bit)
    _write_tiffs(directory, color, stack)
    for name, image_class in (("nifti1.nii", nibabel.Nifti1Image), ("nifti2.nii.gz", nibabel.Nifti2Image)):
        image_class(color_12_bit, np.eye(4)).to_filename(directory / name)
    for name, save in (("stored.npz", np.savez), ("compressed.npz", np.savez_compressed)):
        save(directory / name, test_images=np.stack([color[:28, :28]] * 2), test_labels=np.array([[0], [1]]))
    return sorted(directory.iterdir())


def _write_rasters(directory: Path, color: np.ndarray, color_12_bit: np.ndarray) -> None:
    image = Image.fromarray(color)
    for suffix in ("jpg", "png", "jp2", "webp", "avif", "gif", "bmp", "ppm"):
        image.save(directory / f"color.{suffix}")
    for suffix in ("png", "jp2", "pgm"):
        Image.fromarray(color_12_bit[..., 0]).save(directory / f"16-bit.{suffix}")
    for suffix in ("png", "webp", "gif"):
        image.save(directory / f"animated.{suffix}", save_all=True, append_images=[image.rotate(90)])
    for suffix in ("png", "bmp"):
        image.quantize().save(directory / f"palette.{suffix}")
    image.save(directory / "progressive.jpg", progressive=True)
    image.save(directory / "lossless.webp", lossless=True)
    (directory / "16-bit-color.png").write_bytes(imagecodecs.png_encode(color_12_bit))


def _write_tiffs(directory: Path, color: np.ndarray, stack: np.ndarray) -> None:
    for compression in _TIFF_COMPRESSIONS:
        tifffile.imwrite(directory / f"color-{compression}.tif", color, compression=compression)
        tifffile.imwrite(
            directory / f"stack-{compression}.tif", stack, compression=compression, photometric="minisblack"
        )
    tifffile.imwrite(directory / "color-jpeg.tif", color, compression="jpeg")
    tifffile.imwrite(directory / "16-bit-jpeg2000.tif", stack[0], compression="jpeg2000")
    tifffile.imwrite(directory / "big-tiled.tif", stack[0].astype(np.float32), bigtiff=True, tile=(16, 16))
    tifffile.imwrite(directory / "imagej.tif", stack, imagej=True, metadata={"axes": "ZYX"})
    tifffile.imwrite(directory / "stack.ome.tif", stack, metadata={"axes": "ZYX"})
    Image.fromarray(color[..., 0] > 99).save(directory / "fax.tif", compression="group4")
    tissue = np.tile(color[:32, :32], (2, 2, 1))
    for name, compression, description in (
        ("slide.tif", "zlib", None),
        ("slide.svs", "jpeg", "Aperio Image Library\n64x64 |AppMag = 20|MPP = 0.5"),
    ):
        with tifffile.TiffWriter(directory / name) as writer:
            for level, step in enumerate((1, 2)):
                writer.write(
                    tissue[::step, ::step],
                    tile=(32, 32),
                    compression=compression,
                    description=description,
                    metadata=None,
                    subfiletype=level,
                    resolution=(2e4 / step,) * 2,
                    resolutionunit="CENTIMETER",
                )


def corrupt_bytes(content: bytes, rng: np.random.Generator) -> bytes:
    """Return `content` with up to 8 bytes changed: anywhere, in the file header, or in a JPEG codestream header."""
    corrupted = np.frombuffer(content, np.uint8).copy()
    regions = [(0, len(content)), (0, _HEADER_BYTES)]
    if codestream := _CODESTREAM.search(content):
        regions.append((codestream.start(), codestream.start() + _CODESTREAM_HEADER_BYTES))
    start, end = regions[rng.integers(len(regions))]
    offsets = rng.integers(start, min(end, len(content)), size=rng.choice([1, 1, 2, 8]))
    corrupted[offsets] ^= rng.integers(1, 256, len(offsets), dtype=np.uint8)
    return corrupted.tobytes()


def write_fuzz_corpus(directory: Path, sample_paths: list[Path], corrupt_count: int, seed: int) -> list[Path]:
    """Write corrupted copies of the samples, with intact ones in every fourth round, and return the intact paths."""
    directory.mkdir(exist_ok=True)
    rng = np.random.default_rng(seed)
    intact_paths = []
    for index in range(corrupt_count):
        round_index, sample_index = divmod(index, len(sample_paths))
        sample_path = sample_paths[sample_index]
        content = sample_path.read_bytes()
        (directory / f"{index:06}-corrupt-{sample_path.name}").write_bytes(corrupt_bytes(content, rng))
        if round_index % 4 == 0:
            intact_paths.append(directory / f"{index:06}-intact-{sample_path.name}")
            intact_paths[-1].write_bytes(content)
    return intact_paths
