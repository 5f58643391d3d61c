"""Saliency maps on a color scale that the calibration scores fix, and `explain`, which writes them to files.

The server imports this module, so it must not import torch or pandas at the top level.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

import numpy as np
from PIL import Image

from demur.data.sources import DataSource, Inputs, load_inputs
from demur.decision.policy import Policy
from demur.decision.records import FrameOrigin, FramePrediction, ScoredFrame
from demur.errors import DemurError
from demur.inference.backend import SALIENCY_UNSUPPORTED
from demur.inference.columns import BASE_COLUMNS
from demur.inference.job import ScoringJob, track_frames
from demur.options import FilePath, Names, ScoringKeywords, check_keywords
from demur.reports.rendering import encode_image
from demur.utils.outputs import make_directory, write_bytes, write_csv

if TYPE_CHECKING:
    import pandas as pd

    from demur.guard import Guard

LEGEND_LABELS = ("like known images", "deferred from here", "far beyond")  # at intensities 0, 0.5 and 1
_STOP_INTENSITIES = np.array([0, 0.25, 0.5, 0.75, 1])
_STOP_COLORS = np.array([(255, 245, 140), (255, 230, 60), (255, 160, 0), (240, 70, 0), (190, 0, 0)])
_STOP_OPACITIES = np.array([0, 0.25, 0.55, 0.7, 0.8])


def compute_saliency_intensity(policy: Policy, prediction: FramePrediction) -> float:
    """Return the score on a linear scale, clipped to [0, 1], with 0 at the ID median and 0.5 at the threshold."""
    median, threshold = np.quantile(policy.id_scores, [0.5, 1 - policy.settings.false_alarm])
    return float(np.clip((prediction.get_effective_score() - median) / (2 * (threshold - median) + 1e-30), 0, 1))


def render_saliency_map(
    job: ScoringJob, pixels: np.ndarray, prediction: FramePrediction, long_side: int = 448
) -> Image.Image:
    """Return one (H, W, C) frame with its saliency map overlaid. The map's peak has the color of the frame's score."""
    image = job.backend.preprocessing.to_display_image(pixels)
    peak_intensity = np.float32(compute_saliency_intensity(job.policy, prediction))
    saliency = Image.fromarray(job.backend.compute_saliency(pixels[None])[0] * peak_intensity)
    width, height = (max(1, round(length * long_side / max(image.size))) for length in image.size)
    intensities = np.asarray(saliency.resize((width, height), Image.Resampling.BILINEAR))
    rgba_stops = (*_STOP_COLORS.T, 255 * _STOP_OPACITIES)
    overlay = np.stack([np.interp(intensities, _STOP_INTENSITIES, channel) for channel in rgba_stops], 2)
    background = image.resize((width, height), Image.Resampling.BICUBIC).convert("RGBA")
    return Image.alpha_composite(background, Image.fromarray(overlay.astype(np.uint8))).convert("RGB")


def format_legend_gradient() -> str:
    """Return the color scale as a CSS `linear-gradient`."""
    stops = zip(*_STOP_COLORS.T, _STOP_OPACITIES, _STOP_INTENSITIES, strict=True)
    colors = (f"rgba({red}, {green}, {blue}, {alpha}) {offset:.0%}" for red, green, blue, alpha, offset in stops)
    return f"linear-gradient(to right, {', '.join(colors)})"


@check_keywords
def explain(
    guard: "Guard",
    inputs: Inputs,
    output: FilePath,
    *,
    per: str = "image",
    keep: Names = None,
    split: str | None = None,
    **keywords: Unpack[ScoringKeywords],
) -> "pd.DataFrame":
    """Write a saliency map of each readable image, and return the rows of `score` with the column `heat_map`.

    Args:
        guard: The guard whose primary detector is explained.
        inputs: As for `Guard.score`.
        output: The directory for the PNG files, and for the rows as heat_maps.csv.
        per: The aggregation unit: image, file or series. A row names the map of its highest-scoring frame.
    """
    import pandas as pd

    from demur.guard import get_predictor

    predictor = get_predictor(guard)
    source = load_inputs(inputs, predictor.build_table_options(keywords)).select_split(split)
    job = predictor.create_job(source, keywords, per, keep)
    if not job.backend.supports_saliency:
        raise DemurError(SALIENCY_UNSUPPORTED)
    directory = Path(output).resolve()
    if any(path.is_file() and path.resolve().parent == directory for path in map(Path, map(str, source.input_paths))):
        raise DemurError(f"{output} contains input files; write the saliency maps to a directory of their own")
    make_directory(directory)
    scored_frames = track_frames(_score_and_write_maps(job, source, directory), source.item_count, "Explaining")
    rows = []
    for decision in job.decide(scored_frames):
        file_name = _format_file_name(decision.origin) if decision.scored_frame.prediction else None
        rows.append(job.columns.to_row(decision) | {"heat_map": file_name})
    columns = [*BASE_COLUMNS, *(["series"] if job.columns.with_series else []), *job.columns.kept, "heat_map"]
    write_csv(directory / "heat_maps.csv", columns, rows)
    return pd.DataFrame(rows, columns=columns)


def _format_file_name(origin: FrameOrigin) -> str:
    stem = re.sub(r"[^\w-]+", "_", Path(origin.path).stem)[:50]
    return f"{origin.position:05d}_{stem}_{origin.frame_index}.png"


def _score_and_write_maps(job: ScoringJob, source: DataSource, directory: Path) -> Iterator[ScoredFrame]:
    for batch in job.iter_batches(enumerate(source.items)):
        for frame, scored_frame in zip(batch, job.score_batch(batch), strict=True):
            if frame.pixels is not None and scored_frame.prediction is not None:
                saliency_map = render_saliency_map(job, frame.pixels, scored_frame.prediction)
                write_bytes(directory / _format_file_name(scored_frame.origin), encode_image(saliency_map))
            yield scored_frame
