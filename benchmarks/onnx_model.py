"""Detection on one trained classifier, guarded as a torch module and as an ONNX file."""

import warnings

import torch

import demur
from benchmarks.common import DataDirectory, TinyModel, get_work_directory, print_table
from demur.utils.console import format_percent

NOVEL_CLASSES = ["erythroblast", "ig"]
DETECTORS = ["fusion", "energy", "gram-star", "mahalanobis", "vim", "knn"]


def run_onnx_model(data: DataDirectory, epochs: int = 2, size: int = 64, tiny_model: TinyModel = False) -> None:
    """Train a ResNet-18 on blood cells, and compare the detectors' AUROC between its torch and ONNX forms."""
    train_directory, onnx_path = data / "blood" / "train", get_work_directory() / "model.onnx"
    options = {"hold_out": NOVEL_CLASSES, "size": size, "precision": "fp32"}
    network = {"backbone": "test_resnet", "weights": "none"} if tiny_model else {"backbone": "resnet18.a1_in1k"}
    module = demur.train(train_directory, epochs=epochs, **network, **options).state.classifier.extractor.model
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, (torch.zeros(1, 3, size, size),), onnx_path, verbose=False)
    rows = [["Guarded as", *(f"`{detector}`" for detector in DETECTORS)]]
    for name, model in {"torch": module, "ONNX": onnx_path}.items():
        # The AUROC does not depend on the threshold, so calibrating on the model's training images is harmless.
        guard = demur.fit(
            train_directory, model=model, unseen=True, interpolation="bicubic", detectors=DETECTORS, **options
        )
        evaluation = demur.evaluate(guard, data / "blood" / "test", {"device": data / "other" / "blood_other_lab"})
        results = [ood_set["detectors"] for ood_set in evaluation["unknown"].values()]
        cells = (" / ".join(format_percent(result[key]["auroc"]) for result in results) for key in DETECTORS)
        rows.append([name, *cells])
    print_table("AUROC for novel classes / another device, ResNet-18 on blood", rows)
