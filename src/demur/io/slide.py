"""Tiling of whole-slide images: those that OpenSlide reads, and TIFF pyramids whose levels it does not find."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from PIL import Image

from demur.errors import DemurError, format_option, import_optional
from demur.io.limits import MAX_TILES, check_image_size
from demur.io.preprocessing import Preprocessing
from demur.io.records import ReadContext, SkippedFileError

_MIN_TISSUE_FRACTION = 0.25
_BACKGROUND_THRESHOLD = 220  # A pixel is tissue if its darkest channel is below this value.
_MASK_TILE_SIDE = 8  # The side of a tile in the tissue mask, in pixels.
_MAX_STRIP_WIDTH = 2048
_MPP_AT_1X = 10
_MIN_MPP, _MAX_MPP = 0.01, 20


def is_slide(path: Path) -> bool:
    return True


def read(context: ReadContext) -> Iterator[Image.Image]:
    """Yield the tiles of a slide with OpenSlide. A DICOM slide is read once, from the file of its finest level."""
    dicom_width = _read_dicom_level_width(context.stream)
    if context.path is None:
        raise DemurError("a whole slide must be a file on disk, and cannot be scored from its bytes")
    openslide = import_optional("openslide", "slides", "Reading whole slides")
    with openslide.OpenSlide(context.path) as slide:
        if dicom_width and dicom_width < slide.dimensions[0]:
            raise SkippedFileError("a coarser level of a whole slide, which is scored from its finest level")
        yield from iter_tiles([slide], context)


def iter_tiles(slides: Sequence[Any], context: ReadContext) -> Iterator[Image.Image]:
    """Yield the tiles that are at least 25% tissue. The tags `x` and `y` are a tile's top left corner at level 0."""
    grids = [_TileGrid.from_slide(slide, context.preprocessing) for slide in slides]
    tile_count = sum(grid.column_count * grid.row_count for grid in grids)
    if tile_count > MAX_TILES:
        raise DemurError(f"{tile_count:,} tiles exceeds the limit of {MAX_TILES:,}; increase {format_option('mpp')}")
    has_tissue = False
    for slide, grid in zip(slides, grids, strict=True):
        level = slide.get_best_level_for_downsample(grid.downsample * 1.01)
        for x, y in _find_tissue_tiles(slide, grid):
            has_tissue = True
            context.tags.update(x=x, y=y)
            yield _read_rgb_region(slide, level, x, y, grid.tile_width, grid.tile_height)
    if not has_tissue:
        raise DemurError(f"the slide has no tile of tissue at {context.preprocessing.mpp} microns per pixel")


class _TileGrid(NamedTuple):
    """The tiling of a slide. `downsample` (the size of a tile's pixel) and the tile's sides are in level-0 pixels."""

    downsample: float
    tile_height: int
    tile_width: int
    row_count: int
    column_count: int

    @classmethod
    def from_slide(cls, slide: Any, preprocessing: Preprocessing) -> "_TileGrid":
        downsample = preprocessing.mpp / _get_mpp(slide.properties)
        height, width = (max(1, round(side * downsample)) for side in preprocessing.size)
        return cls(downsample, height, width, slide.dimensions[1] // height, slide.dimensions[0] // width)


def _find_tissue_tiles(slide: Any, grid: _TileGrid) -> Iterator[tuple[int, int]]:
    """Yield the level-0 (x, y) of each tissue tile, by thresholding a coarse level one strip of tiles at a time."""
    _, height, width, row_count, column_count = grid
    level = slide.get_best_level_for_downsample(min(height, width) / _MASK_TILE_SIDE)
    tiles_per_strip = max(1, int(_MAX_STRIP_WIDTH * slide.level_downsamples[level] / width))
    for y in range(0, row_count * height, height):
        for first_column in range(0, column_count, tiles_per_strip):
            tile_count = min(tiles_per_strip, column_count - first_column)
            strip = _read_rgb_region(slide, level, first_column * width, y, tile_count * width, height)
            strip = strip.resize((tile_count * _MASK_TILE_SIDE, _MASK_TILE_SIDE), Image.Resampling.BOX)
            tissue_mask = np.asarray(strip).min(2) < _BACKGROUND_THRESHOLD
            fractions = tissue_mask.reshape(_MASK_TILE_SIDE, tile_count, _MASK_TILE_SIDE).mean((0, 2))
            for column in np.flatnonzero(fractions >= _MIN_TISSUE_FRACTION).tolist():
                yield (first_column + column) * width, y


def _read_dicom_level_width(stream: BinaryIO) -> int | None:
    """Return a DICOM level's width, or None for another format. Skip associated images (PS3.3 C.8.12.4.1.1)."""
    stream.seek(0)
    if stream.read(132)[128:] != b"DICM":
        return None
    import pydicom

    stream.seek(0)
    keywords = ["ImageType", "InConcatenationNumber", "TotalPixelMatrixColumns"]
    header = pydicom.dcmread(stream, stop_before_pixels=True, specific_tags=keywords)
    for image_type in ("LABEL", "OVERVIEW", "THUMBNAIL"):
        if image_type in (header.get("ImageType") or ()):
            raise SkippedFileError(f"the {image_type.lower()} of a whole slide, which is scored from its finest level")
    if (header.get("InConcatenationNumber") or 1) > 1:
        raise SkippedFileError("a later part of a whole slide, which is scored from the first file of its finest level")
    return header.get("TotalPixelMatrixColumns")


def _get_mpp(properties: Any) -> float:
    """Return the microns per pixel at level 0. A software default, such as 72 dpi, counts as missing."""
    magnification = float(properties.get("openslide.objective-power", 0))
    for mpp in (float(properties.get("openslide.mpp-x", 0)), magnification and _MPP_AT_1X / magnification):
        if _MIN_MPP <= mpp <= _MAX_MPP:
            return mpp
    raise DemurError(
        f"the slide has no scale: expected a magnification, or {_MIN_MPP} to {_MAX_MPP} microns per pixel; "
        "save it with its true resolution"
    )


def _read_rgb_region(slide: Any, level: int, x: int, y: int, width: int, height: int) -> Image.Image:
    """Return a region of `level`, given in level-0 pixels. Unscanned areas, which are transparent, become white."""
    size = [math.ceil(side / slide.level_downsamples[level]) for side in (width, height)]
    check_image_size(*size)
    region = slide.read_region((x, y), level, size)
    background = Image.new("RGB", region.size, "white")
    background.paste(region, mask=region)
    return background


class TiffPyramid:
    """The part of the `openslide.OpenSlide` interface that `iter_tiles` uses, over tifffile pages.

    `pages` is one page, or one for each color. `decode_segment` is `decode_tiff_segment` behind a shared cache.
    """

    def __init__(self, pages: list[Any], mpp: float, decode_segment: Callable[..., np.ndarray | None]) -> None:
        self._decode_segment = decode_segment
        self._levels = list(zip(*map(list_pyramid_levels, pages), strict=False))
        self.dimensions = width, height = pages[0].keyframe.imagewidth, pages[0].keyframe.imagelength
        self.level_downsamples = [(width / ifd.imagewidth + height / ifd.imagelength) / 2 for ifd, *_ in self._levels]
        self.properties = {"openslide.mpp-x": mpp}

    def get_best_level_for_downsample(self, downsample: float) -> int:
        return sum(level_downsample <= downsample for level_downsample in self.level_downsamples[1:])

    def read_region(self, location: tuple[int, int], level: int, size: list[int]) -> Image.Image:
        left, top = (round(coordinate / self.level_downsamples[level]) for coordinate in location)
        samples = np.concatenate([self._read_page(page, left, top, *size) for page in self._levels[level]], axis=-1)
        return Image.fromarray(samples[..., :3] if samples.shape[2] >= 3 else samples[..., 0]).convert("RGBA")

    def _read_page(self, page: Any, left: int, top: int, width: int, height: int) -> np.ndarray:
        """Return an (H, W, samples) region, decoding only the segments that overlap it. Unscanned areas are white."""
        row_step = page.tilelength if page.is_tiled else page.rowsperstrip
        column_step = page.tilewidth if page.is_tiled else page.imagewidth
        check_image_size(row_step, column_step)
        row_count, column_count = math.ceil(page.imagelength / row_step), math.ceil(page.imagewidth / column_step)
        bottom, right = min(top + height, page.imagelength), min(left + width, page.imagewidth)
        region = np.full((height, width, page.samplesperpixel), 255, np.uint8)
        rows = range(top // row_step, math.ceil(bottom / row_step))
        columns = range(left // column_step, math.ceil(right / column_step))
        for sample, row, column in product(range(page.shaped[0]), rows, columns):
            segment = self._decode_segment(page, (sample * row_count + row) * column_count + column)
            if segment is not None:
                y, x = row * row_step, column * column_step
                overlap = segment[0, max(top - y, 0) : bottom - y, max(left - x, 0) : right - x]
                y, x = max(y - top, 0), max(x - left, 0)
                region[y : y + overlap.shape[0], x : x + overlap.shape[1], sample : sample + overlap.shape[2]] = overlap
        return region


def list_pyramid_levels(page: Any) -> list[Any]:
    """Return a TIFF page and its downsampled SubIFDs, from the finest to the coarsest."""
    page = page.aspage()
    levels = [level for level in page.pages or () if _is_downsampled_copy(level, page)]
    return [page, *sorted(levels, key=lambda level: -level.imagewidth)]


def _is_downsampled_copy(level: Any, page: Any) -> bool:
    """Return whether `level` is smaller than `page` with the same aspect ratio up to rounding, unlike a label image."""
    if level.imagewidth >= page.imagewidth:
        return False
    expected_height = page.imagelength * level.imagewidth / page.imagewidth
    return abs(level.imagelength - expected_height) <= 1 + page.imagelength / page.imagewidth


def decode_tiff_segment(page: Any, index: int) -> np.ndarray | None:
    """Return one tile or strip of a TIFF page as (1, H, W, samples), or None if the file omits it."""
    if not page.databytecounts[index]:
        return None
    page.parent.filehandle.seek(page.dataoffsets[index])
    content = page.parent.filehandle.read(page.databytecounts[index])
    if len(content) < page.databytecounts[index]:
        raise DemurError("the TIFF file is truncated")
    return page.decode(content, index, jpegtables=page.jpegtables)[0]
