"""Image grids that show the inputs after preprocessing, and the inliers and outliers of each training recipe."""

import math
import textwrap
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw

from demur.data.sources import DataSource
from demur.errors import DemurError, format_option
from demur.io.preprocessing import Preprocessing
from demur.io.reader import read_frames
from demur.io.records import Frame
from demur.models.extractor import Normalizer
from demur.options import FilePath
from demur.reports.rendering import encode_image
from demur.training.recipes import RECIPES, synthesize_images
from demur.utils.outputs import write_bytes

_IMAGE_SIZE, _CAPTION_HEIGHT = 128, 16
_CELL_WIDTH, _CELL_HEIGHT = _IMAGE_SIZE + 4, _IMAGE_SIZE + _CAPTION_HEIGHT + 4
_EXAMPLES_PER_ROLE = 4

type _CellContent = np.ndarray | str  # (H, W, C) uint8 pixels, or a note to show instead


def write_input_preview(source: DataSource, preprocessing: Preprocessing, path: FilePath) -> None:
    """Write a PNG grid of up to 120 inputs, after decoding and resizing."""
    cells = [
        (Path(frame.item.name).name[:20], frame.error if frame.pixels is None else frame.pixels)
        for frame in _sample_frames(source, preprocessing, 120)
    ]
    _write_grid(cells, path, column_count=10)


def write_recipe_preview(
    source: DataSource, outliers: DataSource | None, preprocessing: Preprocessing, path: FilePath
) -> None:
    """Write a PNG grid with a row for each recipe that has a margin loss: its inliers, then its outliers."""
    images = _sample_pixels(source, preprocessing).permute(0, 3, 1, 2).float()
    user_outliers = _sample_pixels(outliers, preprocessing) if outliers else None
    notes = {"latent": "sampled in feature space: no image", "user": f"give some with {format_option('outliers')}"}
    cells: list[tuple[str, _CellContent]] = []
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        for name, recipe in RECIPES.items():
            synthetic = synthesize_images(recipe, images, Normalizer(preprocessing), user_outliers)
            origins = {"inliers": recipe.inliers, "outliers": recipe.outliers} if recipe.has_margins else {}
            for role, origin in origins.items():
                row: list[_CellContent] = [notes.get(str(origin), ""), *[""] * (_EXAMPLES_PER_ROLE - 1)]
                if role in synthetic or origin == "images":
                    row = list(synthetic.get(role, images).round().byte().permute(0, 2, 3, 1).numpy())
                cells += [("" if index else f"{name}: {role}", content) for index, content in enumerate(row)]
    _write_grid(cells, path, column_count=2 * _EXAMPLES_PER_ROLE)


def _sample_frames(source: DataSource, preprocessing: Preprocessing, count: int) -> list[Frame]:
    """Return the first frame of up to `count` evenly spaced items."""
    items = list(source.items)
    return [next(read_frames(item, preprocessing)) for item in items[:: math.ceil(len(items) / count)]]


def _sample_pixels(source: DataSource, preprocessing: Preprocessing) -> torch.Tensor:
    """Return (4, H, W, C) pixels, repeating frames if fewer can be decoded."""
    frames = _sample_frames(source, preprocessing, _EXAMPLES_PER_ROLE)
    pixels = [frame.pixels for frame in frames if frame.pixels is not None]
    if not pixels:
        raise DemurError(f"{frames[0].item.name}: {frames[0].error}")
    return torch.from_numpy(np.stack((pixels * _EXAMPLES_PER_ROLE)[:_EXAMPLES_PER_ROLE]))


def _write_grid(cells: Sequence[tuple[str, _CellContent]], path: FilePath, column_count: int) -> None:
    grid = Image.new("RGB", (column_count * _CELL_WIDTH, math.ceil(len(cells) / column_count) * _CELL_HEIGHT), "white")
    canvas = ImageDraw.Draw(grid)
    for index, (caption, content) in enumerate(cells):
        left, top = index % column_count * _CELL_WIDTH + 2, index // column_count * _CELL_HEIGHT
        canvas.text((left, top + 3), caption, "black")
        if isinstance(content, str):
            canvas.multiline_text((left, top + _CAPTION_HEIGHT + 4), textwrap.fill(content, 22, max_lines=8), "gray")
        else:
            image = Image.fromarray(content if content.shape[2] == 3 else content[..., 0])
            scale = _IMAGE_SIZE / max(image.size)
            size = [max(1, round(length * scale)) for length in image.size]
            grid.paste(image.resize(size), (left, top + _CAPTION_HEIGHT))
    write_bytes(path, encode_image(grid))
