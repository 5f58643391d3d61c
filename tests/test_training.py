"""The recipes' components against reference implementations, every recipe end to end, and resuming."""

import random
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hardware import requires_bfloat16
from PIL import Image, ImageEnhance, ImageOps
from safetensors.torch import load_file
from scipy import stats

import demur
from demur import DemurError
from demur.demo.synthetic import ID_CLASSES
from demur.models.heads import LogisticHead
from demur.models.torch.modules import ByteDropout
from demur.nn import transforms
from demur.nn.sampling import QUEUE_SIZE, FeatureQueue, sample_gaussian_tails
from demur.training import recipes
from demur.training.recipes import RECIPES, compute_margin_loss
from demur.training.trainer import Trainer

PIXELS = (230 * np.random.default_rng(0).beta(2, 4, size=(40, 48, 3))).astype(np.uint8)
BATCH = torch.from_numpy(PIXELS).permute(2, 0, 1)[None].float()


def test_tail_samples_match_rejection_sampling():
    rng = np.random.default_rng(0)
    factor, mean = rng.normal(size=(6, 6)), rng.normal(size=6)
    gaussian = stats.multivariate_normal(mean, factor @ factor.T + np.eye(6))
    draws = gaussian.rvs((40, 10_000), random_state=rng)
    expected = np.take_along_axis(draws, gaussian.logpdf(draws).argsort(1)[:, :64, None], 1).reshape(-1, 6)
    actual = sample_gaussian_tails(torch.tensor(mean).expand(40, 6), torch.tensor(gaussian.cov)).reshape(-1, 6).numpy()
    for statistic in (gaussian.logpdf, *(lambda rows, axis=axis: rows @ axis for axis in factor)):
        assert stats.ks_2samp(statistic(expected), statistic(actual)).pvalue > 0.005


def test_queue_keeps_latest_features_of_each_class():
    queue, rows, labels = FeatureQueue(2, 3), torch.randn(900, 3), (torch.arange(900) % 9 == 0).long()
    for batch in torch.arange(900).tensor_split([5, 600]):
        queue.add(rows[batch], labels[batch])
    latest = [rows[labels == label][-QUEUE_SIZE:].double().numpy() for label in (0, 1)]
    means, covariance = queue.estimate_gaussians()
    np.testing.assert_allclose(means, [class_rows.mean(0) for class_rows in latest], atol=1e-9)
    residuals = np.concatenate([class_rows - class_rows.mean(0) for class_rows in latest])
    np.testing.assert_allclose(covariance, np.cov(residuals.T, bias=True) + 1e-3 * np.eye(3), atol=1e-9)


def test_queue_samples_when_partly_filled_and_singular():
    queue = FeatureQueue(3, 300)
    queue.add(1e7 * torch.randn(4, 300), torch.tensor([0, 0, 0, 1]))
    assert torch.linalg.cholesky_ex(queue.estimate_gaussians()[1]).info == 0
    assert queue.sample().isfinite().all()


def test_byte_dropout_has_dropout_statistics():
    output = ByteDropout(0.3)(torch.ones(9, 33, 31, 31).contiguous(memory_format=torch.channels_last))
    assert output.mean().item() == pytest.approx(1, abs=0.01)
    assert ((output == 0).float().mean((0, 2, 3)) - 0.3).abs().max() < 0.02
    assert ByteDropout(0.3).eval()(output) is output


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("classes", "class_count"), [([0, 1], 2), ([0, 2], 3), ([0, 1, 3], 4)])
def test_logistic_head_minimizes_penalized_softmax_loss(classes, class_count):
    labels = torch.tensor([classes[0], *classes]).repeat(10)
    rows = torch.randn(len(labels), 4) + 2 * torch.eye(4)[labels]
    rows = (rows - rows.mean(0)) / (rows - rows.mean(0)).square().mean().sqrt()
    weight, bias = (x.requires_grad_() for x in LogisticHead().fit(rows, labels, class_count).get_linear_head())
    class_weights = 1 / labels.bincount(minlength=class_count).clamp(min=1)
    loss = F.cross_entropy(F.linear(rows, weight, bias), labels, class_weights)
    (loss + weight.square().sum() / (2 * len(rows))).backward()
    assert max(weight.grad.abs().max(), bias.grad.abs().max()) < 1e-3


def test_margin_loss_matches_formula():
    loss = compute_margin_loss(torch.tensor([[17.0], [30.0]]), torch.tensor([[9.0], [1.0]]))
    assert loss.item() == pytest.approx(0.1 * 9 / 2 + 0.1 * 4 / 2)


@pytest.mark.parametrize(
    ("operation", "reference"),
    [
        (transforms.apply_autocontrast, ImageOps.autocontrast),
        (transforms.apply_equalize, ImageOps.equalize),
        (transforms.apply_posterize, lambda image: ImageOps.posterize(image, 1)),
        (transforms.apply_solarize, lambda image: ImageOps.solarize(image, 64)),
        (transforms.adjust_saturation, lambda image: ImageEnhance.Color(image).enhance(1.45)),
        (transforms.adjust_contrast, lambda image: ImageEnhance.Contrast(image).enhance(1.45)),
        (transforms.adjust_brightness, lambda image: ImageEnhance.Brightness(image).enhance(1.45)),
        (transforms.adjust_sharpness, lambda image: ImageEnhance.Sharpness(image).enhance(1.45)),
    ],
)
def test_intensity_operation_matches_pillow(operation, reference):
    actual = operation(BATCH, torch.tensor([0.75]))[0].permute(1, 2, 0)
    np.testing.assert_allclose(actual, np.asarray(reference(Image.fromarray(PIXELS))), atol=1.5)


def test_affine_warp_matches_pillow():
    parameters = torch.tensor([[20, 0, 0, 0, 0], [0, 0, 0, 0.25, 0]])
    rotated, shifted = transforms.warp_affine(BATCH.expand(2, -1, -1, -1), parameters)
    expected = np.asarray(Image.fromarray(PIXELS).rotate(20, Image.Resampling.BILINEAR))
    np.testing.assert_allclose(rotated.permute(1, 2, 0)[12:28, 14:34], expected[12:28, 14:34], atol=1.5)
    np.testing.assert_allclose(shifted[..., :36], BATCH[0, ..., 12:], atol=0.01)


@pytest.mark.parametrize("channels", [1, 3])
def test_augmix_differs_between_images(channels):
    mixed = transforms.apply_augmix(BATCH[:, :channels].expand(32, -1, -1, -1), 11)
    assert len(mixed.flatten(1).unique(dim=0)) == 32
    assert -0.01 < mixed.min() < mixed.max() < 255.01


def test_jigsaw_permutes_whole_tiles():
    tiles = torch.arange(16.0).view(4, 4).repeat_interleave(3, 0).repeat_interleave(2, 1)
    shuffled = transforms.apply_jigsaw(F.pad(tiles, (0, 1, 0, 2)).expand(20, 3, -1, -1))[:, :, :12, :8]
    orders = shuffled[:, 0, ::3, ::2].flatten(1)
    expected = orders.view(20, 1, 4, 4).repeat_interleave(3, 2).repeat_interleave(2, 3)
    assert torch.equal(shuffled, expected.expand_as(shuffled))
    assert (orders.sort().values == torch.arange(16)).all()
    assert len(torch.cat([orders, torch.arange(16)[None]]).unique(dim=0)) == 21


@pytest.mark.parametrize("height", [8, 32, 45])
def test_random_convolution_matches_conv2d(height):
    images, (kernels, biases) = torch.randn(40, 3, height, height + 1), transforms.sample_random_kernels(40, 3)
    expected = [
        F.conv2d(image, kernel.flip(2, 3), bias.flatten(), padding=9)
        for image, kernel, bias in zip(images, kernels, biases, strict=True)
    ]
    actual = transforms.apply_convolution(images, kernels, biases)
    torch.testing.assert_close(actual, torch.stack(expected), atol=1e-4, rtol=0)
    assert set((kernels[:, 0, 0, 9] != 0).sum(1).tolist()) == {9, 11, 13, 15, 17, 19}
    assert kernels.square().sum((2, 3, 4)).mean().item() == pytest.approx(2, rel=0.05)


@pytest.mark.parametrize("name", RECIPES)
def test_recipe_learns_every_class_and_round_trips(name, cell_images, tiny_backbone_options, tmp_path, monkeypatch):
    recipe, margin_losses = RECIPES[name], []

    def record_margin_loss(*logits):
        margin_losses.append(compute_margin_loss(*logits))
        return margin_losses[-1]

    options = tiny_backbone_options | {"epochs": 6, "learning_rate": 0.01}
    if recipe.frozen:
        backbone = demur.fit(cell_images / "val", **tiny_backbone_options).state.classifier.extractor.model
        torch.save(backbone.state_dict(), tmp_path / "weights.pt")
        options = tiny_backbone_options | {"weights": tmp_path / "weights.pt"}
    monkeypatch.setattr(recipes, "compute_margin_loss", record_margin_loss)
    outliers = cell_images / "foreign" if recipe.outliers == "user" else None
    guard = demur.train(
        cell_images / "train", recipe=name, outliers=outliers, detectors=recipe.score, output=tmp_path / "g", **options
    )
    recalls = [(guard.score(cell_images / "test" / label)["label"] == label).mean() for label in ID_CLASSES]
    assert min(recalls) > 0.7
    assert demur.load(tmp_path / "g").score(cell_images / "test").equals(guard.score(cell_images / "test"))
    assert not (tmp_path / "g.checkpoint").exists()
    assert len(margin_losses) == (5 * 10 if recipe.has_margins else 0)  # every step from the second epoch on
    if recipe.has_margins:
        assert sum(margin_losses[-10:]) < sum(margin_losses[:10])


@pytest.mark.parametrize(("recipe", "expected"), [("plain", 1), ("nda", 3)])
def test_best_epoch_excludes_epoch_without_margins(recipe, expected, cell_images, tiny_backbone_options, monkeypatch):
    accuracies = iter([0.9, 0.5, 0.7, 0.6])
    monkeypatch.setattr(Trainer, "compute_balanced_accuracy", lambda _: next(accuracies))
    guard = demur.train(cell_images / "val", recipe=recipe, epochs=4, detectors="energy", **tiny_backbone_options)
    assert guard.info()["history"]["best_epoch"] == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"recipe": "duel"}, "choose from"),
        ({"recipe": "outlier-exposure"}, "outliers="),
        ({"recipe": "views"}, "pretrained"),
        ({"epochs": 0}, "epochs="),
        ({"detectors": "g-odin"}, "recipe='g-odin'"),
        ({"output": "/no/such/directory/guard"}, "does not exist"),
    ],
)
def test_invalid_option_is_rejected_before_training(options, message, cell_images, tiny_backbone_options, monkeypatch):
    monkeypatch.setattr(Trainer, "run", None)
    with pytest.raises(DemurError, match=message):
        demur.train(cell_images / "val", **tiny_backbone_options | options)


def test_resume_after_five_kills_gives_identical_weights(cell_images, tmp_path):
    def start_training(name, *extra_options):
        command = [sys.executable, "-m", "demur", "train", cell_images / "train", "-o", tmp_path / name]
        command += ["--backbone", "test_resnet", "--weights", "none", "--size", "32"]
        command += ["--recipe", "dual", "--epochs", "14", "--detectors", "energy"]
        return subprocess.Popen([*command, *extra_options], stderr=subprocess.PIPE, text=True)

    reference = start_training("reference")
    assert reference.wait() == 0, reference.stderr.read()
    rng = random.Random(0)
    for _ in range(5):
        with start_training("resumed", "--resume") as process:
            next(line for line in process.stderr if line.startswith("Epoch"))
            time.sleep(rng.uniform(0, 0.15))
            process.kill()
    assert not (tmp_path / "resumed").exists()
    checkpoint = (tmp_path / "resumed.checkpoint").read_bytes()
    stored = torch.load(tmp_path / "resumed.checkpoint")  # with the keys of commit 3c98cda, which must stay resumable
    assert stored.keys() == {"stamp", "objective", "optimiser", "epoch", "best"}
    assert {"normalise.gain", "queue.features", "class_weights"} <= stored["objective"].keys()
    assert {"starting weights", "backbone", "images"} <= stored["stamp"].keys()
    assert ("bare" in stored["stamp"]["backbone"], stored["stamp"]["preprocessing"]["form"]) == (True, "picture")
    assert "peak" in stored["optimiser"]["param_groups"][0]
    assert "pass --resume to continue it" in start_training("resumed").communicate()[1]
    assert (tmp_path / "resumed.checkpoint").read_bytes() == checkpoint
    assert "other seed" in start_training("resumed", "--resume", "--seed", "1").communicate()[1]
    assert "Resuming after epoch" in start_training("resumed", "--resume").communicate()[1]
    torch.testing.assert_close(load_file(tmp_path / "resumed"), load_file(tmp_path / "reference"), atol=0, rtol=0)


@requires_bfloat16
def test_bfloat16_training_does_not_use_stale_cast_weights(cell_images, tiny_backbone_options):
    options = tiny_backbone_options | {"precision": "auto"}
    guard = demur.train(cell_images / "train", epochs=6, learning_rate=0.01, **options)
    assert demur.evaluate(guard, cell_images / "test")["balanced_accuracy"] > 0.8


def test_augmented_inliers_enter_queue_and_margin_loss(cell_images, tiny_backbone_options, monkeypatch):
    """If the queue lacked them, the latent outliers would raise the energy of unaugmented images only."""
    queued_batches, inlier_counts, add_to_queue = [], [], FeatureQueue.add

    def record_batch(queue, features, labels):
        queued_batches.append((features, labels))
        add_to_queue(queue, features, labels)

    def record_inlier_count(inlier_logits, outlier_logits):
        inlier_counts.append(len(inlier_logits))
        return compute_margin_loss(inlier_logits, outlier_logits)

    monkeypatch.setattr(FeatureQueue, "add", record_batch)
    monkeypatch.setattr(recipes, "compute_margin_loss", record_inlier_count)
    options = tiny_backbone_options | {"epochs": 1, "batch_size": 16, "detectors": "energy"}
    demur.train(cell_images / "train", recipe="vos++", **options)
    assert set(inlier_counts) == {len(features) for features, _ in queued_batches} == {32}
    assert all(torch.equal(labels[:16], labels[16:]) for _, labels in queued_batches)
