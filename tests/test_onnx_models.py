"""Guards around a model that is given as an ONNX file."""

import numpy as np
import onnx
import pytest
import timm
import torch
from model_factory import write_onnx
from tiny_model import MEAN, STD, load_tensors
from torch import nn

import demur
from demur import DemurError
from demur.data.image_options import ImageOptions
from demur.models.extractor import ModelRequest
from demur.models.registry import open_extractor
from demur.quantization.synthetic import generate_synthetic_images


class WrappedModel(nn.Module):
    def __init__(self, model, preprocess=lambda images: images, postprocess=lambda logits: logits):
        super().__init__()
        self.model, self.preprocess, self.postprocess = model, preprocess, postprocess

    def forward(self, images):
        return self.postprocess(self.model(self.preprocess(images)))


def normalize_uint8_nhwc(images):
    return ((images.float() / 255 - torch.tensor(MEAN)) / torch.tensor(STD)).permute(0, 3, 1, 2)


@pytest.mark.parametrize("name", ["resnet18", "test_vit"])
def test_features_and_head_match_torch_model(name, tmp_path):
    model_args = {"img_size": 64} if "vit" in name else {"zero_init_last": False}
    model = timm.create_model(name, num_classes=4, **model_args).eval()
    image_options = ImageOptions(size=64, mean=0.5, std=0.3)
    path = write_onnx(model, tmp_path / "model.onnx", (3, 64, 64))
    extractors = [open_extractor(ModelRequest(source, False, image_options=image_options)) for source in (model, path)]
    pixels = torch.from_numpy(generate_synthetic_images(3, (64, 64), 3))
    with torch.no_grad():
        torch_features, onnx_features = (
            extractor.create_session({"pooled_features", "logits"}, torch.device("cpu"), "fp32")(pixels)
            for extractor in extractors
        )
    torch.testing.assert_close(onnx_features, torch_features, rtol=1e-3, atol=1e-3)
    torch.testing.assert_close(*(extractor.get_linear_head() for extractor in extractors))


@pytest.mark.parametrize(
    ("wrapper_args", "export_args"),
    [
        ({"postprocess": lambda logits: logits.softmax(1)}, {}),
        ({"postprocess": lambda logits: (logits.softmax(1), logits.argmax(1), logits)}, {}),
        ({"preprocess": normalize_uint8_nhwc}, {"shape": (32, 32, 3), "dtype": torch.uint8}),
        ({}, {"batch_size": 1}),
    ],
    ids=["softmax", "several outputs", "uint8 channels last", "static batch size"],
)
def test_input_and_output_formats_preserve_predictions(
    wrapper_args, export_args, fit_user_model_guard, model, cell_images, tmp_path
):
    path = write_onnx(WrappedModel(model, **wrapper_args), tmp_path / "model.onnx", **export_args)
    guard = fit_user_model_guard(model=path, size=None, detectors="all")
    assert {"vim", "gram", "react"} <= set(guard.detectors)
    expected = model(load_tensors(cell_images / "test")[0]).softmax(1).detach()
    table = guard.score(cell_images / "test", probabilities=True)
    np.testing.assert_allclose(table.filter(like="probability_"), expected, atol=1e-4)


def test_guard_embeds_model_and_external_data(run_cli, model, cell_images, tmp_path):
    path = write_onnx(model, tmp_path / "model.onnx")
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="model.data", size_threshold=0)
    assert run_cli("fit", cell_images / "val", "--model", path, "--unseen", "-o", tmp_path / "guard").returncode == 0
    for filename in ("model.onnx", "model.data"):
        (tmp_path / filename).unlink()
    assert run_cli("score", tmp_path / "guard", cell_images / "foreign").stdout.count(",defer,") == 20


def test_onnx_model_as_backbone(model, cell_images, tmp_path):
    guard = demur.fit(cell_images / "val", backbone=write_onnx(model.stages, tmp_path / "model.onnx"))
    assert demur.evaluate(guard, cell_images / "test")["balanced_accuracy"] > 0.9


def test_invalid_models_and_options_are_rejected(fit_user_model_guard, model, tmp_path):
    (tmp_path / "text.onnx").write_text("no model")
    two_output_model = WrappedModel(model, postprocess=lambda logits: (logits, logits * 2))
    valid_path = write_onnx(model, tmp_path / "model.onnx")
    for options, message in (
        ({"model": tmp_path / "missing.onnx"}, "no file"),
        ({"model": tmp_path / "text.onnx"}, "not a valid ONNX model"),
        ({"model": write_onnx(model, tmp_path / "batch.onnx", batch_size=4)}, "batch size that is dynamic or 1"),
        ({"model": write_onnx(two_output_model, tmp_path / "outputs.onnx")}, "several outputs"),
        ({"model": valid_path, "size": 48}, "fails on an input"),
        ({"model": valid_path, "detectors": "odin"}, "gradients"),
        ({"model": valid_path, "layers": "nothing"}, "matches no value"),
    ):
        with pytest.raises(DemurError, match=message):
            fit_user_model_guard(**options)
