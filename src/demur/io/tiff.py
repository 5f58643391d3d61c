"""Reading of TIFF files: single images, stacks with an ImageJ or OME description, and whole slides."""

import logging
import math
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, BinaryIO
from xml.etree import ElementTree

import numpy as np
import tifffile
from PIL import Image
from tifffile import COMPRESSION, PHOTOMETRIC

from demur.errors import DemurError
from demur.io import raster, slide
from demur.io.limits import MAX_PIXELS, check_image_size, open_regular_file
from demur.io.pixels import convert_to_uint8, rescale_to_uint8
from demur.io.records import ReadContext

type _Planes = Iterator[np.ndarray]
type _PlaneSource = Callable[[], _Planes]
type _Stacks = list[tuple[Any, np.ndarray]]

# The tifffile flags of formats whose description may say that a page is not a whole frame.
_STACK_FLAGS = {"imagej", "ome", "shaped", "stk", "fluoview", "mmstack", "sis"}
# None, the three of CCITT, LZW, both JPEGs, both Deflates, PackBits and ThunderScan: every build of Pillow has these.
_PILLOW_COMPRESSIONS = {1, 2, 3, 4, 5, 6, 7, 8, 32946, 32773, 32809}
_IMAGEJ_LINEAR_CALIBRATION = 0
_PRIMARY_COLORS = ((255, 0, 0), (0, 255, 0), (0, 0, 255))
_TO_UM = {"m": 1e6, "cm": 1e4, "mm": 1e3, "µm": 1, "μm": 1, "um": 1, "nm": 1e-3, "Å": 1e-4, "pm": 1e-6, "in": 25_400}
_RESOLUTION_UNIT_TO_UM = {2: 25_400, 3: 10_000}
_ASSOCIATED_IMAGE_NAME = re.compile(r"(label|macro|overview|thumbnail)( image)?", re.IGNORECASE)
_SEGMENT_CACHE_SIZE = 48
_MISSING_PLANES_MESSAGE = "the TIFF file is truncated: it lacks planes that its description lists"


def _reject_padded_segment(record: logging.LogRecord) -> bool:
    """Raise if tifffile pads a tile or strip that has too few pixels, which it reports only in its log."""
    if record.getMessage().endswith("samples) padded"):
        raise DemurError("the TIFF file is truncated or corrupt")
    return True


tifffile.logger().addFilter(_reject_padded_segment)  # This module runs in decoder workers, not in the user's process.


class _TiffMetadata:
    """The ImageJ and OME descriptions of an open `tifffile.TiffFile`."""

    def __init__(self, tiff: Any) -> None:
        self._imagej: dict[str, Any] = tiff.imagej_metadata or {}
        try:
            self._ome = ElementTree.fromstring(tiff.ome_metadata or "<OME/>")
        except ElementTree.ParseError:
            raise DemurError("the OME description of the TIFF file is not valid XML") from None
        for element in self._ome.iterfind("{*}Image/{*}Pixels"):  # Before tifffile allocates a list of all planes.
            check_image_size(1, 1, math.prod(int(element.get(f"Size{axis}", 1)) for axis in "ZCT"))

    def group_planes(self, series: Any) -> np.ndarray:
        """Return the plane indices of each frame of a series: (N, 1), or (N, 3) for red, green and blue.

        With two channels, the unused color is -1. With more than three, each channel is a frame.
        """
        page = series.keyframe
        plane_count = series.size // page.size
        check_image_size(page.imagelength, page.imagewidth, plane_count)
        indices = np.arange(plane_count)
        axis = series.axes.find("C")
        channel_count = series.shape[axis] if axis >= 0 else 1
        if channel_count not in (2, 3) or page.samplesperpixel > 1 or plane_count % math.prod(series.shape[: axis + 1]):
            return indices[:, None]
        by_channel = indices.reshape(math.prod(series.shape[:axis]), channel_count, -1).swapaxes(1, 2)
        frames = np.full((plane_count // channel_count, 3), -1)
        frames[:, self._assign_colors(page, channel_count)] = by_channel.reshape(-1, channel_count)
        return frames

    def get_pixel_size(self, page: Any) -> tuple[float, float] | None:
        """Return a pixel's (width, height) in microns, or None if OME does not specify it."""
        ome = self._find_ome_pixels(page)
        width, height = (
            float(ome.get(f"PhysicalSize{axis}", 0)) * _TO_UM.get(ome.get(f"PhysicalSize{axis}Unit", "µm"), 0)
            for axis in "XY"
        )
        return (width, height or width) if width > 0 else None

    def get_pixel_aspect(self, page: Any) -> float:
        """Return a pixel's height over its width, from OME or else from the resolution tags."""
        if pixel_size := self.get_pixel_size(page):
            return raster.compute_pixel_aspect(*pixel_size[::-1])
        has_resolution = all(tag in page.tags for tag in raster.RESOLUTION_TAGS)
        return raster.compute_pixel_aspect(*page.resolution) if has_resolution else 1

    def apply_calibration(self, plane: np.ndarray) -> np.ndarray:
        """Apply ImageJ's linear calibration, with which it stores signed values as unsigned."""
        if self._imagej.get("cf") != _IMAGEJ_LINEAR_CALIBRATION or plane.dtype != np.uint16 or plane.shape[2] > 1:
            return plane
        return plane * np.float32(self._imagej.get("c1", 1)) + np.float32(self._imagej.get("c0", 0))

    def _assign_colors(self, page: Any, channel_count: int) -> list[int]:
        """Return each channel's RGB index: the declared ones if they are distinct primaries, or else in order."""
        declared = [tuple(table[:, -1]) for table in self._imagej.get("LUTs", ()) if np.ndim(table) == 2] or [
            tuple(int(channel.get("Color", -1)) >> shift & 255 for shift in (24, 16, 8))
            for channel in self._find_ome_pixels(page).iterfind("{*}Channel")
        ]
        indices = [_PRIMARY_COLORS.index(color) for color in declared if color in _PRIMARY_COLORS]
        return indices if len(set(indices)) == len(declared) == channel_count else list(range(channel_count))

    def _find_ome_pixels(self, page: Any) -> ElementTree.Element:
        element = self._ome.find(f"{{*}}Image/{{*}}Pixels[@SizeX='{page.imagewidth}'][@SizeY='{page.imagelength}']")
        return ElementTree.Element("Pixels") if element is None else element


def read(context: ReadContext) -> Iterator[raster.RasterImage]:
    """Yield each frame at 8 bits, or each tissue tile of a whole slide."""
    with _open_tiff(context.stream) as tiff:
        _check_pages(tiff)
        metadata = _TiffMetadata(tiff)
        if slide_series := _find_slide_series(tiff):
            pyramids = [pyramid for series in slide_series for pyramid in _open_pyramids(series, metadata)]
            yield from slide.iter_tiles(pyramids, context)
        elif _needs_openslide(tiff):
            yield from slide.read(context)
        else:
            yield from _read_frames(tiff, metadata, context)


def is_slide(path: Path) -> bool:
    with suppress(Exception), open_regular_file(path) as stream, _open_tiff(stream) as tiff:  # `read` reports errors.
        _TiffMetadata(tiff)  # Enforces the frame limit before `tiff.series` is built.
        return bool(_find_slide_series(tiff)) or _needs_openslide(tiff)
    return False


def _open_tiff(stream: BinaryIO) -> Any:
    """Open one file, and none of the others that its OME description refers to."""
    return tifffile.TiffFile(stream, _multifile=False)


def _check_pages(tiff: Any) -> None:
    """Raise `DemurError` if pages are missing, which both tifffile and Pillow would ignore."""
    page_count = len(tiff.pages)
    if page_count:
        tiff.filehandle.seek(tiff.pages.next_page_offset)
    if not page_count or (not tiff.is_ndpi and any(tiff.filehandle.read(tiff.tiff.offsetsize))):
        raise DemurError("the TIFF file is truncated")
    check_image_size(1, 1, page_count)
    if page_count == 1 and tiff.is_imagej:
        page = tiff.pages.first
        if tiff.imagej_metadata.get("images", 1) > tiff.series[0].size // (page.imagelength * page.imagewidth):
            raise DemurError(_MISSING_PLANES_MESSAGE)


def _needs_openslide(tiff: Any) -> bool:
    """Return whether the top-level pages are a whole slide: tiled, and a pyramid or larger than `MAX_PIXELS`."""
    first = tiff.pages.first
    if not first.is_tiled:
        return False
    is_level = (page.keyframe.is_tiled and page.keyframe.imagewidth < first.imagewidth for page in tiff.pages[1:4])
    return first.is_svs or first.imagewidth * first.imagelength > MAX_PIXELS or any(is_level)


def _find_slide_series(tiff: Any) -> list[Any]:
    """Return the slides in an OME-TIFF or a SubIFD pyramid, for which OpenSlide finds neither scale nor levels."""
    if not tiff.is_ome and not (tiff.pages.first.is_tiled and tiff.pages.first.subifds):
        return []
    slides = (series for series in tiff.series if _is_slide_page(series.keyframe))
    return [series for series in slides if not _ASSOCIATED_IMAGE_NAME.fullmatch(series.name)]


def _is_slide_page(page: Any) -> bool:
    if not page.is_tiled:
        return False
    # Outside OME, a smaller copy in strips is the preview of an ordinary image.
    has_levels = any(page.parent.is_ome or level.is_tiled for level in slide.list_pyramid_levels(page)[1:])
    return has_levels or page.imagewidth * page.imagelength > MAX_PIXELS


def _open_pyramids(series: Any, metadata: _TiffMetadata) -> list[slide.TiffPyramid]:
    """Return a pyramid for each focal plane and time point of a series."""
    page, frames = series.keyframe, metadata.group_planes(series)
    is_rgb = page.photometric.name == "RGB" or _is_ycbcr_jpeg(page)
    is_gray = page.photometric.name == "MINISBLACK" and page.samplesperpixel in (1, 3)
    is_brightfield = page.bitspersample == 8 and page.dtype == np.uint8 and series.sizes.get("channel", 1) in (1, 3)
    if not (is_brightfield and (is_rgb or is_gray)):
        raise DemurError("only 8-bit brightfield slides are tiled; save this one as 8-bit RGB, or score its tiles")
    pixel_size = metadata.get_pixel_size(page)
    tag_mpp = _RESOLUTION_UNIT_TO_UM.get(page.resolutionunit, 0) / (page.resolution[0] or math.inf)
    mpp = pixel_size[0] if pixel_size else tag_mpp
    decode_segment = lru_cache(_SEGMENT_CACHE_SIZE)(slide.decode_tiff_segment)
    return [slide.TiffPyramid([_get_page(series, index) for index in frame], mpp, decode_segment) for frame in frames]


def _read_frames(tiff: Any, metadata: _TiffMetadata, context: ReadContext) -> Iterator[raster.RasterImage]:
    """Yield the frames of a file that is not a slide: by series, with Pillow, or by page."""
    if stacks := _find_stacks(tiff, metadata):
        frame_count = sum(len(frames) for _, frames in stacks)
        check_image_size(1, 1, frame_count)
        pages = (series.keyframe for series, frames in stacks for _ in frames)
        return _render_planes(partial(_iter_stack_planes, stacks), pages, frame_count, metadata, context)
    frame_count, uses_pillow = 0, not tiff.is_ome and not (tiff.is_bigtiff and tiff.byteorder == ">")
    for page in _iter_pages(tiff):
        frame_count += _count_frames(page)
        check_image_size(page.imagedepth * page.imagelength, page.imagewidth, frame_count)
        uses_pillow = uses_pillow and _can_pillow_decode(page)
    if uses_pillow:
        context.stream.seek(0)
        return raster.read(context)
    pages = (page for page in _iter_pages(tiff) for _ in range(_count_frames(page)))
    return _render_planes(partial(_iter_page_planes, tiff), pages, frame_count, metadata, context)


def _find_stacks(tiff: Any, metadata: _TiffMetadata) -> _Stacks:
    """Return each series with its `group_planes`, or [] if each page is a frame or some page is in no series."""
    if not tiff.flags & _STACK_FLAGS:
        return []
    full_size = [series for index, series in enumerate(tiff.series) if not (index and series.keyframe.is_reduced)]
    stacks = [(series, metadata.group_planes(series)) for series in full_size]
    if any(series.is_truncated for series in tiff.series):
        return stacks
    has_channels = any(frames.shape[1] > 1 for _, frames in stacks)
    plane_count = sum(int(frames.max()) + 1 for _, frames in stacks)
    return stacks if has_channels and plane_count >= sum(1 for _ in _iter_pages(tiff)) else []


def _iter_pages(tiff: Any) -> Iterator[Any]:
    """Yield all pages except reduced-resolution previews."""
    for index in range(len(tiff.pages)):
        page = tiff.pages.get(index)
        if not (index and page.is_reduced):
            yield page


def _get_page(series: Any, index: int) -> Any:
    with suppress(IndexError):
        if (page := series[int(index)]) is not None:
            return page
    raise DemurError(_MISSING_PLANES_MESSAGE)


def _can_pillow_decode(page: Any) -> bool:
    """Return whether Pillow, which supports more color spaces than tifffile, decodes a page without loss."""
    is_gray = page.photometric in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE)
    return (
        np.max(page.bitspersample) <= 8
        and page.sampleformat == tifffile.SAMPLEFORMAT.UINT
        and page.compression in _PILLOW_COMPRESSIONS
        and page.imagedepth == 1
        and not (is_gray and page.samplesperpixel > 1)
    )


def _is_ycbcr_jpeg(page: Any) -> bool:
    """Return whether a page is YCbCr that the JPEG decoder converts to RGB."""
    return page.photometric == PHOTOMETRIC.YCBCR and page.compression == COMPRESSION.JPEG


def _is_multiband(page: Any) -> bool:
    """Return whether a page has more grayscale samples than RGBA, so that each sample is a frame."""
    return page.photometric == PHOTOMETRIC.MINISBLACK and page.samplesperpixel > 4


def _count_frames(page: Any) -> int:
    return page.imagedepth * (page.samplesperpixel if _is_multiband(page) else 1)


def _iter_page_planes(tiff: Any) -> _Planes:
    for page in _iter_pages(tiff):
        for plane in _to_channels_last(page, page.asarray()):
            for values in np.dsplit(plane, page.samplesperpixel) if _is_multiband(page) else [plane]:
                yield _convert_color_space(page, values)


def _iter_stack_planes(stacks: _Stacks) -> _Planes:
    for series, frames in stacks:
        for indices in frames:
            if len(indices) == 1:
                yield from (_convert_color_space(series.keyframe, plane) for plane in _read_plane(series, indices[0]))
            else:
                channels = {color: _read_plane(series, index)[0] for color, index in enumerate(indices) if index >= 0}
                black = np.zeros_like(next(iter(channels.values())))
                yield np.concatenate([channels.get(color, black) for color in range(3)], axis=-1)


def _read_plane(series: Any, index: int) -> np.ndarray:
    """Return a plane as (depth, H, W, samples). A "truncated" series has one IFD, followed by contiguous planes."""
    page, handle = series.keyframe, series.parent.filehandle
    if not series.is_truncated:
        return _to_channels_last(page, _get_page(series, index).asarray())
    if series.dataoffset is None or series.dataoffset + series.nbytes > handle.size:
        raise DemurError(_MISSING_PLANES_MESSAGE)
    handle.seek(series.dataoffset + int(index) * page.nbytes)
    return _to_channels_last(page, handle.read_array(series.parent.byteorder + page.dtype.char, page.size))


def _to_channels_last(page: Any, values: np.ndarray) -> np.ndarray:
    """Return a page's values as (depth, H, W, samples), for either planar configuration."""
    return np.moveaxis(values.reshape(page.shaped), 0, -1).reshape(*page.shaped[1:4], -1)


def _convert_color_space(page: Any, values: np.ndarray) -> np.ndarray:
    """Return a page's (H, W, samples) values as grayscale or RGB."""
    photometric, bit_depth = page.photometric, int(np.max(page.bitspersample))
    if photometric in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.RGB):
        return rescale_to_uint8(values, 0, 2**bit_depth - 1) if bit_depth < 8 else values
    if _is_ycbcr_jpeg(page):
        return values
    if photometric == PHOTOMETRIC.PALETTE and bit_depth <= 8:
        return (page.colormap.T >> 8).astype(np.uint8)[values[..., 0].astype(np.uint8)]
    if photometric == PHOTOMETRIC.SEPARATED and bit_depth == 8:
        return np.asarray(Image.frombytes("CMYK", values.shape[1::-1], values[..., :4].tobytes()).convert("RGB"))
    name = getattr(photometric, "name", "unknown")
    raise DemurError(f"a {bit_depth}-bit {name} TIFF is not supported; save it as RGB")


def _render_planes(
    iter_planes: _PlaneSource, pages: Iterable[Any], frame_count: int, metadata: _TiffMetadata, context: ReadContext
) -> Iterator[raster.RasterImage]:
    """Yield (H, W, samples) planes at 8 bits, with the orientation and pixel aspect ratio of each one's page."""
    preprocessing = context.preprocessing

    def iter_values() -> _Planes:
        return map(metadata.apply_calibration, iter_planes()) if preprocessing.window else iter_planes()

    for page, plane in zip(pages, convert_to_uint8(iter_values, frame_count, preprocessing.window), strict=True):
        if page.photometric == PHOTOMETRIC.MINISWHITE:
            plane = 255 - plane
        orientation = int(page.tags.valueof(raster.ORIENTATION_TAG, 1))
        yield raster.apply_geometry(plane, orientation, metadata.get_pixel_aspect(page), preprocessing)
