"""HTML templates, image encoding, and charts as SVG data URIs, so that a report needs no other file."""

import io
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import jinja2
import numpy as np
from PIL import Image, ImageOps

from demur.io.preprocessing import Preprocessing
from demur.utils.console import format_percent
from demur.utils.outputs import encode_data_uri

_THUMBNAIL_SIZE = (160, 160)
_CHART_COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7f7f7f", "#000000")


def render_page(template: str, package: str = "demur.reports", **variables: Any) -> str:
    """Return the Jinja `template` of `package` as HTML. Every variable is escaped."""
    loader = jinja2.PackageLoader(package)
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    return environment.get_template(template).render(format_percent=format_percent, **variables)


def encode_image(image: Image.Image, image_format: str = "PNG") -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, image_format, quality=88, compress_level=3)
    return buffer.getvalue()


def encode_thumbnail(preprocessing: Preprocessing, pixels: np.ndarray) -> bytes:
    """Return a decoded frame as a JPEG whose longer side is 160 pixels."""
    return encode_image(ImageOps.contain(preprocessing.to_display_image(pixels), _THUMBNAIL_SIZE), "JPEG")


def plot_score_histograms(sets: Sequence[tuple[str, np.ndarray]], label: str, threshold: float | None = None) -> str:
    """Return overlaid histograms of (name, scores) pairs, of which the first is the in-distribution (ID) set.

    The axis has an arcsinh scale: linear across the ID scores, and logarithmic beyond, where far-OOD scores lie.
    """
    id_scores = sets[0][1]
    center, scale = float(np.median(id_scores)), float(np.subtract(*np.quantile(id_scores, [0.95, 0.05]))) or 1.0

    def to_axis(scores: Any) -> Any:
        return np.arcsinh((np.nan_to_num(scores, posinf=id_scores.max()) - center) / scale)

    axes = _create_axes(label, "Fraction of the set")
    edges = np.histogram_bin_edges(to_axis(np.concatenate([scores for _, scores in sets])), 45)
    fractions = [np.histogram(to_axis(scores), edges)[0] / len(scores) for _, scores in sets]
    handles = [axes.stairs(heights, edges, fill=True, alpha=0.55) for heights in fractions]
    names = [name for name, _ in sets]
    if threshold is not None:
        handles.append(axes.axvline(to_axis(threshold), color="black", linestyle="--", linewidth=1))
        names.append("threshold")
    ticks = np.linspace(edges[0], edges[-1], 6)
    axes.set_xticks(ticks, [f"{np.sinh(tick) * scale + center:.3g}" for tick in ticks])
    return _encode_chart(axes, handles, names)


def plot_roc_curves(id_scores: np.ndarray, ood_scores_by_set: Mapping[str, np.ndarray]) -> str:
    """Return a ROC curve for each out-of-distribution (OOD) set, with OOD as the positive class."""
    from sklearn.metrics import roc_curve

    axes = _create_axes("Known images deferred (%)", "Unknown images deferred (%)")
    handles: list[Any] = []
    for set_number, ood_scores in enumerate(ood_scores_by_set.values(), 1):
        scores = np.nan_to_num(np.r_[id_scores, ood_scores])
        fpr, tpr, _ = roc_curve(np.arange(len(scores)) >= len(id_scores), scores)
        handles += axes.plot(100 * fpr, 100 * tpr, color=_CHART_COLORS[set_number % len(_CHART_COLORS)])
    axes.plot([0, 100], [0, 100], color="#bbbbbb", linewidth=0.8)
    return _encode_chart(axes, handles, list(ood_scores_by_set))


def plot_accuracy_curves(curves: Mapping[str, Sequence[Any]], coverage: float, accuracy: float | None) -> str:
    """Return curves of (coverage, accuracy) points, and the guard's operating point unless `accuracy` is None."""
    axes = _create_axes("Known images accepted (%)", "Accuracy on them (%)")
    handles = [axes.plot(*(100 * np.array(points)).T)[0] for points in curves.values()]
    if accuracy is None:
        return _encode_chart(axes, handles, list(curves))
    handles += axes.plot(100 * coverage, 100 * accuracy, "o", color="black")
    return _encode_chart(axes, handles, [*curves, "this guard"])


def _create_axes(x_label: str, y_label: str) -> Any:
    from matplotlib.figure import Figure  # slow to import, and the server draws no charts

    axes = Figure((4.8, 3.3), layout="constrained").subplots()
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.set_prop_cycle(color=_CHART_COLORS)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _encode_chart(axes: Any, handles: Sequence[Any], names: Sequence[str]) -> str:
    legend = axes.legend(handles, [name[:30] for name in names], frameon=False, fontsize=8)
    for text in legend.get_texts():
        text.set_parse_math(False)  # a user's set name may contain `$`
    buffer = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):  # matplotlib warns about glyphs that the font lacks
        axes.figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
    return encode_data_uri(buffer.getvalue(), "svg+xml")
