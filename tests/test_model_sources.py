"""The contract of every model source: the false alarm rate, serialization, batching, predictions and analyses."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import model_factory
import numpy as np
import pytest
import torch
from model_factory import build_unet, make_embeddings, make_volumes, write_onnx
from PIL import Image
from tiny_model import load_tensors
from torch.utils.data import DataLoader

import demur
from demur import DemurError
from demur.demo import synthetic

ID_TEST_SIZE = 300
SOURCE_NAMES = ["backbone", "torch", "onnx", "transformers", "transformers backbone", "timm hub", "embeddings"]
SOURCE_NAMES += ["3-D classifier", "2-D segmentation", "3-D segmentation", "3-D segmentation in onnx"]


@dataclass
class Scenario:
    """A fitted guard, with held-out in-distribution data and 20 far-OOD inputs."""

    guard: demur.Guard
    id_data: Any
    ood_data: Any
    model: Any = None  # the module that `demur.load` requires, if any
    predict_probabilities: Callable[[], torch.Tensor] | None = None  # the user's own predictions for `id_data`


@pytest.fixture(scope="module")
def scenario_builders(cell_images, model, tmp_path_factory):
    directory = tmp_path_factory.mktemp("models")
    id_directory = synthetic.write_images(directory / "test", synthetic.ID_CLASSES, ID_TEST_SIZE // 3, 21, size=32)
    fit_directory = synthetic.write_images(directory / "fit", synthetic.ID_CLASSES, 70, 22, size=32)
    id_images = [Image.open(path) for path in sorted(id_directory.glob("*/*"))]

    def fit_on_images(module=None, predict=None, **options):
        guard = demur.fit(fit_directory, device="cpu", **options)
        return Scenario(guard, id_directory, cell_images / "foreign", module, predict)

    def fit_on_volumes(source, module, data, predict=None):
        guard = demur.fit(data, model=source, unseen=True, device="cpu")
        return Scenario(guard, make_volumes(ID_TEST_SIZE, 1), make_volumes(20, 2, noise=0.6), module, predict)

    def predict_with_torch():
        return model(load_tensors(id_directory)[0]).softmax(1)

    def fit_onnx():
        return fit_on_images(None, predict_with_torch, model=write_onnx(model, directory / "tiny.onnx"), unseen=True)

    def fit_transformers():
        classifier, processor = model_factory.write_transformers_model(directory / "vit")
        inputs = processor(id_images, return_tensors="pt")
        name = f"hf:{directory / 'vit'}"
        return fit_on_images(model=name, unseen=True, predict=lambda: classifier(**inputs).logits.softmax(1))

    def fit_transformers_backbone():
        model_factory.write_transformers_model(directory / "resnet", kind="ResNet")
        return fit_on_images(backbone=f"hf:{directory / 'resnet'}")

    def fit_timm_hub():
        classifier, transform = model_factory.write_timm_model(directory / "timm")
        inputs = torch.stack(list(map(transform, id_images)))
        name = f"hf-hub:{directory / 'timm'}"
        return fit_on_images(model=name, unseen=True, predict=lambda: classifier(inputs).softmax(1))

    def fit_embeddings():
        guard = demur.fit(make_embeddings(210, 0))
        return Scenario(guard, make_embeddings(ID_TEST_SIZE, 1), make_embeddings(20, 2, [4])[0])

    def fit_3d_classifier():
        classifier, entries = model_factory.build_3d_classifier(), make_volumes(150, 0).entries
        data = model_factory.ListDataset([(entry["image"], index % 2) for index, entry in enumerate(entries)])
        volumes = [entry["image"][None] for entry in make_volumes(ID_TEST_SIZE, 1).entries]
        return fit_on_volumes(classifier, classifier, data, lambda: torch.cat([*map(classifier, volumes)]).softmax(1))

    def fit_onnx_segmentation():
        path = write_onnx(build_unet(3), directory / "unet.onnx", (1, 12, 12, 12), dynamic_axes=(0, 2, 3, 4))
        return fit_on_volumes(path, None, make_volumes(150, 0))

    unet_2d, unet_3d = build_unet(2, 3), build_unet(3)
    return {
        "backbone": lambda: fit_on_images(backbone="test_resnet", weights="none", size=32),
        "torch": lambda: fit_on_images(model, predict_with_torch, model=model, unseen=True, size=32),
        "onnx": fit_onnx,
        "transformers": fit_transformers,
        "transformers backbone": fit_transformers_backbone,
        "timm hub": fit_timm_hub,
        "embeddings": fit_embeddings,
        "3-D classifier": fit_3d_classifier,
        "2-D segmentation": lambda: fit_on_images(unet_2d, model=unet_2d, unseen=True, size=32),
        "3-D segmentation": lambda: fit_on_volumes(unet_3d, unet_3d, DataLoader(make_volumes(150, 0))),
        "3-D segmentation in onnx": fit_onnx_segmentation,
    }


@pytest.mark.parametrize("source_name", SOURCE_NAMES)
def test_model_source_contract(source_name, scenario_builders, tmp_path):
    """This is a single test so that each guard is fitted in only one xdist worker."""
    assert list(scenario_builders) == SOURCE_NAMES
    scenario = scenario_builders[source_name]()
    guard, id_data, ood_data = scenario.guard, scenario.id_data, scenario.ood_data
    id_table, ood_table = guard.score(id_data, probabilities=True), guard.score(ood_data)
    assert len(id_table) == ID_TEST_SIZE
    assert "error" not in set(id_table["decision"])
    # With 150 to 210 calibration images and 300 test images, a 5% rate has a standard deviation of 2 points.
    assert 0.005 < (id_table["decision"] == "defer").mean() < 0.11
    assert 0.42 < id_table["p_value"].mean() < 0.6
    assert (ood_table["decision"] == "defer").mean() >= 0.95

    np.testing.assert_allclose(guard.score(id_data, batch_size=7)["score"], id_table["score"], rtol=1e-3, atol=2e-3)

    guard.save(tmp_path / "guard")
    loaded = demur.load(tmp_path / "guard", scenario.model)
    assert loaded.info() == guard.info()
    assert loaded.score(ood_data).equals(ood_table)
    assert str(tmp_path.parent).encode() not in (tmp_path / "guard").read_bytes()

    if scenario.predict_probabilities:
        with torch.no_grad():
            expected = scenario.predict_probabilities()
        np.testing.assert_allclose(id_table.filter(like="probability_"), expected, atol=2e-3)

    assert demur.drift(loaded, ood_data)["drifted"]
    assert demur.discover(loaded, ood_data, report=tmp_path / "discoveries.html")["found"].mean() > 0.8
    assert guard.embed(ood_data).shape[0] == 20

    # These inputs were already deferred, so the exemplar groups and the scores must show that `learn` took effect.
    updated = loaded.learn(unknown=ood_data)
    assert not loaded.info()["watched"]
    assert updated.info()["watched"]
    updated_table = updated.score(ood_data)
    assert (updated_table["decision"] == "defer").all()
    assert (updated_table["score"] >= ood_table["score"] - 1e-3).all()
    assert not np.allclose(updated.score(id_data)["score"], id_table["score"], rtol=1e-3, atol=2e-3)


@pytest.mark.parametrize("source_name", ["onnx", "embeddings", "3-D segmentation"])
def test_sources_without_gradients_evaluate_but_do_not_explain_or_export(
    source_name, scenario_builders, run_cli, tmp_path
):
    scenario = scenario_builders[source_name]()
    guard = scenario.guard
    result = demur.evaluate(guard, scenario.id_data, {"far-ood": scenario.ood_data})
    assert result["balanced_accuracy"] > 0.8
    assert result["unknown"]["far-ood"]["detectors"]["fusion"]["auroc"] > 0.97
    result.save_report(tmp_path / "report.html")
    assert guard.calibrate(scenario.id_data).info()["calibration"]["image"] > 0.97 * ID_TEST_SIZE
    with pytest.raises(DemurError, match="gradients"):
        demur.explain(guard, scenario.ood_data, tmp_path / "maps")
    with pytest.raises(DemurError, match="can be exported"):
        demur.export(guard, tmp_path / "guard.onnx")
    guard.save(tmp_path / "guard")
    assert "Input" in run_cli("info", tmp_path / "guard").stdout
