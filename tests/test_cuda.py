"""CUDA compared with the CPU. Skipped without a GPU."""

import copy

import numpy as np
import pytest
import torch

import demur
from demur.demo import synthetic
from demur.guard import get_predictor
from demur.training.recipes import RECIPES

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


@pytest.mark.parametrize("fitted_on", ["cpu", "cuda"])
def test_decisions_match_the_cpu(fitted_on, fit_user_model_guard, cell_images):
    guard = fit_user_model_guard(device=fitted_on, detectors="all", tune_on=cell_images / "foreign")
    cpu, gpu = (guard.score(cell_images / "test", device=device) for device in ("cpu", "cuda"))
    assert cpu["decision"].equals(gpu["decision"])
    assert np.abs(cpu["p_value"] - gpu["p_value"]).max() <= 0.02
    bfloat16 = guard.score(cell_images / "test", device="cuda", precision="auto")
    assert abs(bfloat16["p_value"].mean() - cpu["p_value"].mean()) <= 0.02


@pytest.mark.parametrize("precision", ["tf32", "ieee"])
def test_scores_do_not_depend_on_fp32_precision(precision, guard, cell_images, monkeypatch):
    expected = guard.score(cell_images / "test", device="cpu")["score"]
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    default = guard.score(cell_images / "test", device="cuda")["score"]
    with torch.backends.flags(fp32_precision=precision):
        actual = guard.score(cell_images / "test", device="cuda")["score"]
        assert torch.backends.cuda.matmul.fp32_precision == precision
    assert torch.backends.cudnn.deterministic
    np.testing.assert_array_equal(actual, default)
    np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=0.01)


def test_user_model_stays_on_its_device(fit_user_model_guard, model):
    cuda_model = copy.deepcopy(model).cuda()
    fit_user_model_guard(model=cuda_model, device="cpu")
    assert all(weight.is_cuda for weight in cuda_model.parameters())


@pytest.mark.parametrize(
    "name", [name for name, recipe in RECIPES.items() if not recipe.frozen and recipe.outliers != "user"]
)
def test_recipes_train(name, cell_images, tiny_backbone_options):
    guard = demur.train(
        cell_images / "train",
        recipe=name,
        epochs=6,
        learning_rate=0.01,
        **tiny_backbone_options | {"device": "cuda", "precision": "auto"},
    )
    assert demur.evaluate(guard, cell_images / "test", device="cpu")["balanced_accuracy"] > 0.55


def test_false_alarm_rate_holds_in_every_precision(cell_images, tiny_backbone_options, tmp_path):
    demur.fit(cell_images / "train", **tiny_backbone_options | {"precision": "int8"}).save(tmp_path / "guard")
    guard = demur.load(tmp_path / "guard")
    assert list(guard.state.calibration) == ["bf16-cuda", "fp32", "int8"]
    rng = np.random.default_rng(5)
    images = np.stack([synthetic.draw_image(name, rng, 32) for name in synthetic.ID_CLASSES * 300])
    tables = [guard.score(images, **options) for options in ({}, {"precision": "fp32"}, {"device": "cpu"})]
    assert np.ptp([table["p_value"].mean() for table in tables]) <= 0.03
    for table in tables:  # with 210 calibration images, one guard's rate has a standard deviation of 1.7 points
        assert 0.01 <= (table["decision"] == "defer").mean() <= 0.09


def test_fit_on_a_gpu_drops_an_int8_graph_that_disagrees(cell_images, tiny_backbone_options, monkeypatch):
    monkeypatch.setattr("demur.calibration.agreement.MAX_CHANGE_RATE", 0)
    guard = demur.fit(cell_images / "train", **tiny_backbone_options | {"precision": None})
    assert list(guard.state.calibration)[:2] == ["bf16-cuda", "fp32"]
    assert "int8" not in guard.state.calibration
    assert guard.state.classifier.extractor.int8_graph is None


def test_discover_learn_and_saliency(int8_guard, cell_images):
    discoveries = demur.discover(int8_guard, [cell_images / "val", cell_images / "foreign"], device="cuda")
    assert discoveries["found"].tail(20).all()
    novel_images = sorted((cell_images / "test" / synthetic.NOVEL_CLASS).iterdir())
    learned = int8_guard.learn(cell_images / "test", cell_images / "foreign", device="cuda")
    assert (learned.score(novel_images, device="cuda")["label"] == synthetic.NOVEL_CLASS).mean() > 0.9
    reasons = int8_guard.learn(unknown=novel_images[:10], device="cuda").score(novel_images[10:], device="cuda")[
        "reason"
    ]
    assert "like reviewed examples" in set(reasons)
    pixels = np.random.default_rng(0).integers(256, size=(2, 32, 32, 3), dtype=np.uint8)
    cpu, gpu = (
        get_predictor(int8_guard).create_job(keywords={"device": device}).backend.compute_saliency(pixels)
        for device in ("cpu", "cuda")
    )
    np.testing.assert_allclose(gpu, cpu, atol=0.02)
