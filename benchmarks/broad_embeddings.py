"""The broad tasks on the backbone's final class token in float32: pytorch-ood's detectors, and a demur guard."""

from collections.abc import Callable

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor, nn

import demur
from benchmarks.broad_task import BroadTask
from benchmarks.common import Metrics
from demur.benchmarking.protocol import build_fit_options
from demur.data.decoding import decode_frames, iter_batches
from demur.data.patients import group_by_shared_keys
from demur.io.records import Item
from demur.metrics import auroc
from demur.models.extractor import ModelRequest, Normalizer
from demur.models.torch.architectures import load_pretrained_backbone
from demur.models.torch.extractor import TorchExtractor


@torch.no_grad()
def _load_embeddings(task: BroadTask) -> Callable[[list[Item]], Tensor]:
    """Return a function from the task's items to their (N, D) embeddings by the unmodified backbone.

    Embeddings are cached by file name in the output directory.
    """
    cache_path, experiment = task.runner.directory / "embeddings.pt", task.experiment
    embeddings = torch.load(cache_path) if cache_path.exists() else {}
    items = [*task.select_items("train", is_novel=False), *task.select_items("test", is_novel=False)]
    items += [item for ood_items in _list_ood_sets(task).values() for item in ood_items]
    if new_items := [item for item in items if item.name not in embeddings]:
        weights, image_options = experiment.options.get("weights"), build_fit_options(experiment, {}).image_options
        request = ModelRequest(experiment.backbone, is_backbone=True, weights=weights, image_options=image_options)
        architecture, preprocessing = TorchExtractor.resolve_backbone(request)
        model, normalizer = load_pretrained_backbone(architecture, weights).eval(), Normalizer(preprocessing)
        for frames in iter_batches(decode_frames(enumerate(new_items), preprocessing, 1), 16):
            images = normalizer(torch.from_numpy(np.stack([frame.pixels for frame in frames])))
            embeddings.update(zip((frame.item.name for frame in frames), model(images), strict=True))
        torch.save(embeddings, cache_path)
    return lambda selected: torch.stack([embeddings[item.name] for item in selected])


def _list_ood_sets(task: BroadTask) -> dict[str, list[Item]]:
    return {"novel": task.select_items("test", is_novel=True), **task.shifted_items}


def _fit_pytorch_ood(embeddings: Tensor, labels: Tensor) -> dict[str, Callable[[Tensor], Tensor]]:
    """Return pytorch-ood's detectors as functions of embeddings, with a logistic regression as the classifier."""
    from pytorch_ood import detector as ood

    regression = LogisticRegression(alpha=10, max_iter=2000).fit(embeddings, labels)
    weight, bias = (torch.tensor(values).float() for values in (regression.coef_, regression.intercept_))
    head, identity = nn.Linear(embeddings.shape[1], len(weight)).requires_grad_(False), nn.Identity()
    head.load_state_dict({"weight": weight, "bias": bias})
    detectors = {cls.__name__: cls(head) for cls in (ood.MaxSoftmax, ood.MaxLogit, ood.EnergyBased, ood.Entropy)}
    for detector in (
        ood.Mahalanobis(identity),
        ood.RMD(identity),
        ood.KNN(identity),
        ood.ViM(identity, embeddings.shape[1] // 2, weight, bias),
        ood.SHE(identity, head),
    ):
        detectors[type(detector).__name__] = detector.fit_features(embeddings, labels).predict_features
    return detectors


@torch.no_grad()
def measure_pytorch_ood(task: BroadTask) -> Metrics:
    """Return the metrics of pytorch-ood's detectors. They are deterministic, so only seed 0 is measured.

    The threshold defers exactly 5% of the ID test images, which favors pytorch-ood.
    """
    if task.experiment.seed:
        return {}
    embed, training_items, metrics = _load_embeddings(task), task.select_items("train", is_novel=False), {}
    labels = torch.from_numpy(np.unique([item.label for item in training_items], return_inverse=True)[1])
    for detector_name, detector in _fit_pytorch_ood(embed(training_items), labels).items():
        id_scores = detector(embed(task.select_items("test", is_novel=False))).numpy()
        for set_name, items in _list_ood_sets(task).items():
            scores = detector(embed(items)).numpy()
            metrics[f"{detector_name}: {set_name} AUROC"] = auroc(id_scores, scores)
            metrics[f"{detector_name}: {set_name} deferred"] = float(np.mean(scores > np.quantile(id_scores, 0.95)))
    return metrics


def measure_embedding_guard(task: BroadTask) -> Metrics:
    """Return the metrics of a guard that is fitted on the embeddings that pytorch-ood gets."""
    embed, training_items = _load_embeddings(task), task.select_items("train", is_novel=False)
    labels = [item.label for item in training_items]
    patients = group_by_shared_keys([item.groups for item in training_items])
    guard = demur.fit((embed(training_items), labels, patients), seed=task.experiment.seed)
    id_table = guard.score(embed(task.select_items("test", is_novel=False)))
    metrics = {"false alarms": float(np.mean(id_table["decision"] == "defer"))}
    for name, items in _list_ood_sets(task).items():
        table = guard.score(embed(items))
        metrics[f"{name} AUROC"] = auroc(id_table["score"], table["score"])
        metrics[f"{name} deferred"] = float(np.mean(table["decision"] == "defer"))
    return metrics
