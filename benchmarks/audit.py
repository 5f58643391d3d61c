"""How well `audit` finds injected faults, compared with cleanlab's Datalab, and how its cost scales."""

import io
import resource
import tempfile
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.random import Generator
from PIL import Image, ImageDraw, ImageFilter, ImageOps
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score
from sklearn.model_selection import cross_val_predict
from sklearn.preprocessing import StandardScaler

from benchmarks.common import (
    TINY_BACKBONE,
    DataDirectory,
    TinyModel,
    get_work_directory,
    measure_command,
    open_cached_backbone,
    print_table,
    to_flags,
)
from demur.auditing.audit import AuditResult, run_audit
from demur.data.sources import DataSource, load_labeled_data
from demur.data.tables import TableOptions
from demur.detectors.fitting import map_features
from demur.fitting.options import FitOptions
from demur.io.records import Item
from demur.models.features import POOLING_NAMES
from demur.utils.console import format_percent

DATASETS = {"blood": "blood/train", "colon": "colon/train.csv", "skin": "skin/train.csv"}
FAULT_RATES = {"label": 0.05, "outlier": 0.02, "duplicate": 0.03}
# Colorectal tiles are omitted, because they are not outliers among colon tiles.
FAR_OOD_DATASETS = ("chest_xray", "knee_xray", "retina_oct", "lymph_node", "skin_phone", "blood_other_lab")


def _recompress(image: Image.Image, rng: Generator) -> Image.Image:
    image.save(buffer := io.BytesIO(), "JPEG", quality=int(rng.integers(30, 80)))
    return Image.open(buffer)


def _crop(image: Image.Image, rng: Generator) -> Image.Image:
    size = np.array(image.size) * rng.uniform(0.7, 0.95)
    corner = rng.uniform(0, image.size - size)
    return image.crop((*corner.round(), *(corner + size).round()))


DUPLICATE_TRANSFORMS: dict[str, Callable[[Image.Image, Generator], Image.Image]] = {
    "exact": lambda image, _: image,
    "recompressed": _recompress,
    "resized": lambda image, rng: ImageOps.scale(image, rng.uniform(0.4, 0.8)),
    "cropped": _crop,
    "mirrored": lambda image, rng: _recompress((ImageOps.mirror, ImageOps.flip)[rng.integers(2)](image), rng),
}


def _make_outlier(index: int, image: Image.Image, far_ood_paths: list[Path], rng: Generator) -> Image.Image:
    """Return, cycling with `index`: a blank, noise, text, `image` heavily blurred, and four far-OOD images."""
    match index % 8:
        case 0:
            return Image.new("RGB", image.size, (int(rng.integers(256)),) * 3)
        case 1:
            return Image.fromarray(rng.integers(256, size=(image.height, image.width, 3), dtype=np.uint8))
        case 2:
            page = Image.new("RGB", image.size, "white")
            lines = ("".join(rng.choice(list("abcdefgh   0123"), 30)) for _ in range(12))
            ImageDraw.Draw(page).multiline_text((8, 8), "\n".join(lines), "black")
            return page
        case 3:
            return image.filter(ImageFilter.GaussianBlur(image.width / 20))
    return Image.open(far_ood_paths.pop()).convert("RGB")


def _inject_faults(items: list[Item], data: Path, directory: Path, seed: int) -> tuple[list[Item], dict[str, set[str]]]:
    """Return the items with faults added, and the paths with each fault. A duplicate's original counts too."""
    rng, items = np.random.default_rng(seed), list(items)
    classes = sorted({item.label for item in items})
    far_ood_paths = sorted(path for name in FAR_OOD_DATASETS for path in (data / "other" / name).iterdir())
    rng.shuffle(far_ood_paths)
    counts = [round(rate * len(items)) for rate in FAULT_RATES.values()]
    label_indices, outlier_indices, duplicate_indices, _ = np.split(rng.permutation(len(items)), np.cumsum(counts))
    faulty_paths: dict[str, set[str]] = {fault: set() for fault in FAULT_RATES}

    def add_image(image: Image.Image, name: str, label: object) -> str:
        image.save(path := str(directory / f"{name}.png"))
        items.append(Item(path, path, label=label))
        return path

    for index in label_indices:
        wrong_labels = [label for label in classes if label != items[index].label]
        items[index] = replace(items[index], label=str(rng.choice(wrong_labels)))
        faulty_paths["label"].add(items[index].name)
    for number, index in enumerate(outlier_indices):
        image = _make_outlier(number, Image.open(items[index].name), far_ood_paths, rng)
        faulty_paths["outlier"].add(add_image(image, f"outlier {number}", items[index].label))
    for number, index in enumerate(duplicate_indices):
        name, transform = list(DUPLICATE_TRANSFORMS.items())[number % len(DUPLICATE_TRANSFORMS)]
        path = add_image(transform(Image.open(items[index].name), rng), f"{name} {number}", items[index].label)
        faulty_paths["duplicate"] |= {items[index].name, path}
    return items, faulty_paths


def _get_demur_scores(result: AuditResult, paths: list[str]) -> list[pd.Series]:
    """Return each image's score for each fault. Images that `audit` does not list tie at 0."""
    findings = result.to_data_frame()
    findings = pd.concat([findings, findings.assign(path=findings["other"])])
    return [
        findings[findings["finding"] == fault].groupby("path")["strength"].max().reindex(paths).fillna(0)
        for fault in FAULT_RATES
    ]


def _compute_datalab_scores(result: AuditResult, is_tuned: bool) -> list[pd.Series]:
    """Return Datalab's score of every image for each fault, from the backbone's last class token.

    `is_tuned` standardizes the features and regularizes more strongly than Datalab's manual does.
    """
    from cleanlab import Datalab

    store, width = result.context.feature_store, result.context.model_spec.layer_channels["pooled_features"][-1]
    token_index = POOLING_NAMES.index("max_pool")  # a vision transformer has its class token in this slot
    tokens = map_features(
        store,
        store.order,
        ["pooled_features"],
        lambda batch: {"token": batch["pooled_features"][:, token_index, -width:]},
    )
    embeddings = tokens["token"].numpy()[np.argsort(store.order)]
    if is_tuned:
        embeddings = StandardScaler().fit_transform(embeddings)
    model = LogisticRegression(alpha=100 if is_tuned else 1, max_iter=1000)
    probabilities = cross_val_predict(model, embeddings, store.labels, cv=5, method="predict_proba")
    lab = Datalab({"label": store.labels}, label_name="label", verbosity=0)
    issue_types = {"label": {}, "outlier": {}, "near_duplicate": {}}
    with redirect_stdout(io.StringIO()):
        lab.find_issues(features=embeddings, pred_probs=probabilities, issue_types=issue_types)
    return [-lab.get_issues(issue)[f"{issue}_score"] for issue in ("label", "outlier", "near_duplicate")]


def run_audit_comparison(data: DataDirectory, seed: int = 1, tiny_model: TinyModel = False) -> None:
    """Compare the average precision of `audit` and Datalab on injected faults. Needs the extra `benchmarks`.

    The constants of `audit` were tuned on seed 0 and on the clean datasets, so the default seed is 1.
    """
    backbone, options = open_cached_backbone(tiny_model), FitOptions.from_keywords({})
    rows, precisions = [["Dataset", "Tool", "Wrong labels", "Outliers", "Duplicates"]], {"demur": [], "Datalab": []}
    for name, relative_path in DATASETS.items():
        with tempfile.TemporaryDirectory() as directory:
            clean_items = load_labeled_data(data / relative_path, TableOptions()).listed_items
            items, faulty_paths = _inject_faults(clean_items, data, Path(directory), seed)
            result, paths = run_audit(backbone, DataSource(items), options), [item.name for item in items]
        targets = [np.isin(paths, list(faulty_paths[fault])) for fault in FAULT_RATES]
        # For each fault, Datalab is credited with the better of its two configurations.
        configurations = {
            "demur": [_get_demur_scores(result, paths)],
            "Datalab": [_compute_datalab_scores(result, is_tuned) for is_tuned in (False, True)],
        }
        for tool, score_sets in configurations.items():
            best = np.max([list(map(average_precision_score, targets, scores)) for scores in score_sets], 0)
            precisions[tool].append(best)
            rows.append([name, tool, *map(format_percent, best)])
    print_table("Average precision in percent", rows)
    shortfalls = (f"{tool} {format_percent(1 - np.mean(values))}" for tool, values in precisions.items())
    print("\n100 minus the mean average precision:", ", ".join(shortfalls))
    clean_source = load_labeled_data(data / DATASETS["blood"], TableOptions())
    findings = run_audit(backbone, clean_source, options).to_data_frame()
    flagged_fraction = pd.concat([findings["path"], findings["other"]]).nunique() / clean_source.item_count
    print(f"Clean blood: {flagged_fraction:.1%} flagged,", findings["finding"].value_counts().to_dict())


def _write_noise_archive(path: Path, count: int) -> None:
    """Write 32-pixel images of smooth noise, tinted by class. The last 1% are mirrored duplicates of the first 1%."""
    rng, images = np.random.default_rng(0), np.empty((count, 32, 32, 3), np.uint8)
    labels = rng.integers(3, size=count)
    for index, label in enumerate(labels):
        coarse_noise = rng.integers(180, size=(12, 12, 3)) + 60 * np.eye(3, dtype=int)[label]
        images[index] = Image.fromarray(coarse_noise.astype(np.uint8)).resize((32, 32))
    duplicate_count = count // 100
    images[-duplicate_count:], labels[-duplicate_count:] = images[:duplicate_count, :, ::-1], labels[:duplicate_count]
    np.savez(path, train_images=images, train_labels=labels)


def _get_child_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def run_audit_scaling(image_counts: tuple[int, int] = (10_000, 100_000)) -> None:
    """Measure the CPU time and peak memory of `demur audit` with a tiny backbone, on 100 images or more."""
    archive_path, output_path = get_work_directory() / "noise.npz", get_work_directory() / "findings.csv"
    rows = [["Images", "CPU seconds", "Peak memory, MB", "Mirrored duplicates found", "Other findings"]]
    for count in image_counts:
        _write_noise_archive(archive_path, count)
        start = _get_child_cpu_seconds()
        cost = measure_command("audit", archive_path, "-o", output_path, *to_flags(TINY_BACKBONE | {"workers": 0}))
        cpu_seconds, findings = _get_child_cpu_seconds() - start, pd.read_csv(output_path)
        found_count = ((findings["frame"] - findings["other_frame"]).abs() == count - count // 100).sum()
        costs = f"{cpu_seconds:.0f}", f"{cost.peak_megabytes:.0f}"
        rows.append([f"{count:,}", *costs, f"{found_count} of {count // 100}", str(len(findings) - found_count)])
    print_table("The cost of `demur audit`, start-up included", rows)
