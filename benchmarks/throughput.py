"""Scoring and fitting throughput, compared with pytorch-ood and with the bare forward pass.

Images are synthetic and weights are random, so nothing is downloaded. Both sides of a ratio come from one run.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pydicom
import tifffile
import timm
import torch
from PIL import Image
from torch import nn

import demur
from benchmarks.common import (
    DEVICE,
    WORKLOAD_SCALE,
    format_speedup,
    get_work_directory,
    measure_command,
    print_table,
    start_timing,
    time_call,
    to_flags,
    write_jpeg_dataset,
)
from benchmarks.pytorch_ood_pipeline import SHARED_DETECTORS, PytorchOodPipeline
from demur.models.runtime import TorchRuntime
from demur.models.torch.modules import WideResNet
from demur.quantization.synthetic import generate_synthetic_images
from demur.utils.onnx_runtime import PIXEL_VALUES, OnnxRunner

BASELINE_COLUMNS = ("pytorch-ood, as its manual shows", "pytorch-ood, tuned")
TEN_DETECTORS = "gram-star,energy,msp,max-logit,mahalanobis,knn,vim,react,ash,she"
FIVE_ORDERS, NINE_ORDERS = "gram, 5 orders, all blocks", "gram, 9 orders, all layers"
BASELINE_GRAM_ORDERS = {"gram-star": 1, FIVE_ORDERS: 5}
USER_MODEL_OPTIONS = {"classes": "0,1,2", "unseen": True, "precision": "auto"}
STEADY_STATE_IMAGES = 256 * WORKLOAD_SCALE


def _create_model(name: str) -> nn.Module:
    return WideResNet(3) if name == "wrn-40-2" else timm.create_model(name, num_classes=3, zero_init_last=False)


@cache
def _save_random_weights(name: str) -> Path:
    path = get_work_directory() / f"{name}.pt"
    torch.save(_create_model(name).state_dict(), path)
    return path


def _fit_on_user_model(name: str, size: int, detectors: str) -> demur.Guard:
    root, weights = write_jpeg_dataset(48, size).root, _save_random_weights(name)
    return demur.fit(root, model=name, weights=weights, size=size, detectors=detectors, **USER_MODEL_OPTIONS)


def _fit_on_backbone(name: str | None, size: int, detectors: str, **options: Any) -> demur.Guard:
    """Return a guard in int8 if the network supports it. So few images could never show that int8 suits a default."""
    root, weights = write_jpeg_dataset(48, size).root, "none" if name is None else _save_random_weights(name)
    fit_guard = partial(demur.fit, root, backbone=name, weights=weights, size=size, detectors=detectors, **options)
    try:
        return fit_guard(precision="int8")
    except demur.DemurError as error:
        print(f"{detectors} runs in floating point: {error}")
        return fit_guard()


def _select_detector(guard: demur.Guard, name: str) -> demur.Guard:
    """Return the guard as if it had been fitted with this detector only."""
    state, columns = guard.state, [guard.detectors.index(name)]
    tables = {key: replace(table, scores=table.scores[:, columns]) for key, table in state.calibration.items()}
    return demur.Guard.from_state(replace(state, detectors={name: state.detectors[name]}, calibration=tables))


@cache
def _build_batch_forward(extractor: Any) -> Callable[[int], Any]:
    """Return a function that runs the optimized network on at most one batch of decoded images."""
    size, runtime = extractor.preprocessing.size, TorchRuntime(precision="auto")
    precision, batch_size = runtime.resolve_precision(bool(extractor.int8_graph)), runtime.get_image_batch_size(size)
    if precision == "int8":  # a graph needs an output, and channel means are the cheapest
        runner = OnnxRunner(extractor.quantize({"means"}).int8_graph, torch.get_num_threads())
        pixel_values = generate_synthetic_images(batch_size, size, 3).astype(np.float32)
        return lambda count: runner({PIXEL_VALUES: pixel_values[:count]})
    images = torch.randn(batch_size, 3, *size, device=DEVICE).contiguous(memory_format=torch.channels_last)
    session = extractor.create_session({"means"}, DEVICE, precision)
    return lambda count: session.forward_inputs(images[:count])


def _build_forward_pass(guard: demur.Guard, image_count: int) -> Callable[[], None]:
    """Return a function that runs the guard's network alone on `image_count` decoded images."""
    extractor = guard.state.classifier.extractor
    forward_batch = _build_batch_forward(extractor)
    batch_size = TorchRuntime().get_image_batch_size(extractor.preprocessing.size)

    @torch.no_grad()
    def forward() -> None:
        for start in range(0, image_count, batch_size):
            forward_batch(image_count - start)

    return forward


def _list_detector_cases(suite: str, model: str, size: int) -> dict[str, Callable[[], demur.Guard]]:
    """Return a function that builds the guard for each row of the suite."""
    fit_guard = partial(_fit_on_backbone, model, size)
    if suite == "gram-orders":
        five_orders = partial(fit_guard, "gram", layers="layer*.*", gram_orders=5)
        return {FIVE_ORDERS: five_orders, NINE_ORDERS: partial(fit_guard, "gram")}
    if suite == "headline":
        cases = {name: partial(fit_guard, name) for name in ("energy", "mahalanobis", "gram-star")}
    else:
        # An int8 graph computes the features of all its guard's detectors, so Gram features get a separate guard.
        names = ["fusion", "mahalanobis++", "residual", *(name for name in SHARED_DETECTORS if name != "odin")]
        pooled_guard, gram_guard = fit_guard(",".join(names)), fit_guard(TEN_DETECTORS)
        cases = {name: partial(_select_detector, pooled_guard, name) for name in pooled_guard.detectors}
        cases["gram-star"] = partial(_select_detector, gram_guard, "gram-star")
        cases["ten at once"] = lambda: gram_guard
        cases["odin"] = partial(_fit_on_user_model, model, size, "odin")
    return cases | {"fusion on DINOv2-S": partial(_fit_on_backbone, None, size, "fusion")}


def run_detectors(
    suite: Literal["all", "headline", "gram-orders"] = "all",
    model: str = "resnet50",
    size: int = 224,
    image_count: int = 48 * WORKLOAD_SCALE,
) -> None:
    """Time each detector from JPEG files to scores. MODEL is a timm ResNet; the headline suite takes minutes."""
    start_timing()
    cases, paths = _list_detector_cases(suite, model, size), write_jpeg_dataset(image_count, size).paths
    # On a GPU the baseline gets every file, because starting its workers would otherwise dominate its time.
    subset = paths if DEVICE.type == "cuda" else paths[: image_count // 3]
    network = _create_model(model)
    network.load_state_dict(torch.load(_save_random_weights(model)))
    baselines = [PytorchOodPipeline(network, size, is_tuned) for is_tuned in (False, True)]
    rows = [["Detector", "demur", "Fraction of the bare pass", *BASELINE_COLUMNS]]
    for name, build_guard in cases.items():
        guard, timed_paths = build_guard(), subset if name in ("odin", NINE_ORDERS) else paths
        score, forward = partial(guard.score, timed_paths), _build_forward_pass(guard, len(timed_paths))
        guard.score(subset)  # warm-up
        _build_forward_pass(guard, len(subset))()
        # Interleaved, so that transient load on the machine affects both.
        rate, forward_rate = len(timed_paths) / np.min([(time_call(score), time_call(forward)) for _ in range(2)], 0)
        cells, gram_orders = ["", ""], BASELINE_GRAM_ORDERS.get(name)
        for column, baseline in enumerate(baselines if gram_orders or name in SHARED_DETECTORS else []):
            detector = baseline.fit_gram(gram_orders, subset[:6]) if gram_orders else baseline.build_detector(name)
            seconds = time_call(partial(baseline.score, detector, subset), repeats=1 + column)
            cells[column] = format_speedup(rate, len(subset) / seconds)
        rows.append([name, f"{rate:.1f}", f"{rate / forward_rate:.0%}", *cells])
    print_table(f"Images per second, {size} px JPEG files to scores, on {model} unless named (demur's speedup)", rows)


def _compare_interfaces(title: str, cases: list[tuple[str, demur.Guard, list[Path]]]) -> None:
    """Print the rates of the bare pass, both interfaces and pytorch-ood for each (name, guard, paths)."""
    guard_path, output_path = get_work_directory() / "timed.demur", get_work_directory() / "scores.csv"
    rows = [["Input", "Bare pass", "Python", "Command line", *BASELINE_COLUMNS]]
    for name, guard, paths in cases:
        guard.save(guard_path)
        # Scoring a short list first warms the guard up and counts a slide's tiles.
        image_count, repeats = (len(guard.score(paths)), 2) if len(paths) <= 100 else (len(paths), 1)
        python_rate = image_count / time_call(partial(guard.score, paths), repeats)
        forward_count = min(image_count, STEADY_STATE_IMAGES)
        forward_rate = forward_count / time_call(_build_forward_pass(guard, forward_count), repeats)
        inputs = paths if len(paths) == 1 else sorted({path.parent for path in paths})
        command_rate = image_count / measure_command("score", guard_path, *inputs, "-o", output_path).seconds
        rows.append([name, f"{forward_rate:.1f}", f"{python_rate:.1f}", f"{command_rate:.1f}"])
        extractor, subset = guard.state.classifier.extractor, paths[:STEADY_STATE_IMAGES]
        for is_tuned in (False, True):
            baseline = PytorchOodPipeline(extractor.model, extractor.preprocessing.size[0], is_tuned)
            seconds = time_call(partial(baseline.score, baseline.build_detector("energy"), subset), repeats)
            rows[-1].append(format_speedup(python_rate, image_count * len(subset) / len(paths) / seconds))
    print_table(title, rows)


def run_sizes(max_images: int = 10_000) -> None:
    """Time `energy` on a user's model for small and large images, and for few and many of them."""
    start_timing()
    cases = []
    for model, size in (("wrn-40-2", 32), ("resnet18", 224)):
        guard = _fit_on_user_model(model, size, "energy")
        counts = {min(count, max_images) for count in (1, 100, 10_000 if size == 32 or WORKLOAD_SCALE > 4 else 500)}
        cases += [(f"{count:,} × {size} px", guard, write_jpeg_dataset(count, size).paths) for count in sorted(counts)]
    _compare_interfaces("Images per second with energy: WideResNet-40-2 at 32 px, ResNet-18 at 224 px", cases)


def _write_dicom_files(count: int) -> list[Path]:
    directory = get_work_directory() / "dicom"
    directory.mkdir()
    for index, path in enumerate(write_jpeg_dataset(count, 512).paths):
        dataset = pydicom.examples.ct
        dataset.set_pixel_data(np.asarray(Image.open(path).convert("L")).astype(np.int16) * 8, "MONOCHROME2", 16)
        dataset.save_as(directory / f"{index}.dcm")
    return sorted(directory.iterdir())


def _write_slide(tiles_per_side: int) -> Path:
    path, tile = get_work_directory() / "slide.tif", np.asarray(Image.open(write_jpeg_dataset(1, 224).paths[0]))
    tissue = np.tile(tile // 2, (tiles_per_side, tiles_per_side, 1))
    options = {"tile": (256, 256), "compression": "jpeg", "resolution": (2e4, 2e4), "resolutionunit": "CENTIMETER"}
    with tifffile.TiffWriter(path) as writer:
        for level, step in enumerate((1, 4, 16)):
            writer.write(tissue[::step, ::step], subfiletype=level, **options)
    return path


def run_formats(jpeg_count: int = 30, dicom_count: int = 100, tiles_per_side: int = 16) -> None:
    """Time `energy` on large JPEG files, DICOM files and a whole-slide image."""
    start_timing()
    guard = _fit_on_user_model("resnet18", 224, "energy")
    cases = [
        (f"{jpeg_count} JPEG files of 3,500 × 3,500", guard, write_jpeg_dataset(jpeg_count, 3500).paths),
        (f"{dicom_count} DICOM files of 512 × 512", guard, _write_dicom_files(dicom_count)),
        (f"a slide of {tiles_per_side**2} tiles", guard, [_write_slide(tiles_per_side)]),
    ]
    _compare_interfaces("Images per second with energy on ResNet-18 at 224 px", cases)


@torch.no_grad()
def run_watch(model: str = "resnet50", size: int = 224, fit_count: int = 300) -> None:
    """Time what `Guard.watch` adds to the user's own forward pass, with the default detector."""
    start_timing()
    network = _create_model(model).eval()
    guard = demur.fit(write_jpeg_dataset(fit_count, size).root, model=network, classes="0,1,2", unseen=True, size=size)
    network.to(DEVICE)

    def predict(batches: torch.Tensor) -> None:
        for batch in batches:
            network(batch)

    rows = [["Batch size", "Unwatched, ms per image", "Watched", "Overhead"]]
    for batch_size in (1, 16):
        batches, timings = torch.randn(max(2, 16 // batch_size), batch_size, 3, size, size, device=DEVICE), []
        for _ in range(5):  # interleaved
            with guard.watch(network) as session:
                watched_seconds = time_call(partial(predict, batches)) + time_call(session.table)
            timings.append((time_call(partial(predict, batches)), watched_seconds))
        unwatched, watched = 1000 * np.min(timings, 0) / len(batches) / batch_size
        rows.append([str(batch_size), f"{unwatched:.1f}", f"{watched:.1f}", f"{watched / unwatched - 1:+.1%}"])
    print_table(f"Guard.watch on {model} at {size} px", rows)


def run_fitting(model: str = "resnet50", size: int = 224, image_count: int = 120) -> None:
    """Time fitting a first-order Gram detector on a timm ResNet. Only demur also calibrates."""
    start_timing()
    root, paths = write_jpeg_dataset(image_count, size)
    network = _fit_on_user_model(model, size, "energy").state.classifier.extractor.model
    options = USER_MODEL_OPTIONS | {"detectors": "gram-star", "size": size}
    python_rate = image_count / time_call(partial(demur.fit, root, model=network, **options))
    flags = to_flags(options | {"model": model, "weights": _save_random_weights(model)})
    command_rate = image_count / measure_command("fit", root, "-o", get_work_directory() / "gram.demur", *flags).seconds
    cells = [f"{python_rate:.1f}", f"{command_rate:.1f}"]
    for is_tuned in (False, True):
        seconds = time_call(partial(PytorchOodPipeline(network, size, is_tuned).fit_gram, 1, paths))
        cells.append(format_speedup(python_rate, image_count / seconds))
    title = f"Images per second, fitting first-order Gram on {model} to {image_count} files"
    print_table(title, [["Python", "Command line", *BASELINE_COLUMNS], cells])
