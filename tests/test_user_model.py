"""Running a user's model as it was trained: its outputs, `transform_input` and preprocessing."""

from collections import namedtuple

import numpy as np
import pytest
import timm
import torch
import torchvision
from PIL import Image
from tiny_model import MEAN, STD, load_tensors, train_on_tensors
from torch import nn
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder

import demur
from demur import DemurError
from demur.calibration.feature_store import ExtractorRunner
from demur.data.classes import Classes
from demur.data.image_options import ImageOptions
from demur.data.sources import load_labeled_data
from demur.data.tables import TableOptions
from demur.demo.synthetic import ID_CLASSES
from demur.fitting.user_model.checks import check_preprocessing
from demur.models.extractor import ModelRequest
from demur.models.registry import open_extractor
from demur.models.runtime import TorchRuntime
from demur.models.torch.layout import infer_layout
from demur.models.torch.session import TorchSession

FIT_OPTIONS = {"unseen": True, "size": 32, "detectors": "energy"}


@pytest.mark.parametrize(
    ("size", "patch_size", "model_args", "prefix_tokens"),
    [
        ((192, 256), 14, {}, 1),
        ((256, 192), 14, {"reg_tokens": 4}, 5),
        ((32, 32), 16, {"reg_tokens": 8}, 9),
        ((30, 200), 14, {"class_token": False, "global_pool": "avg"}, 0),
        ((64, 64), (8, 16), {}, 1),
    ],
)
def test_token_grid_matches_patch_embedding(size, patch_size, model_args, prefix_tokens):
    model = timm.models.VisionTransformer(size, patch_size, embed_dim=16, depth=3, num_heads=2, **model_args).eval()
    stages = infer_layout(model, (3, *size)).hook_points["stages"]
    assert {(point.grid, point.prefix_tokens) for point in stages} == {(model.patch_embed.grid_size, prefix_tokens)}


NamedOutputs = namedtuple("NamedOutputs", "embedding scores")


class MultiOutputModel(nn.Module):
    """Returns `pack_outputs(features, logits, projection)`, where the projection comes from a second linear head."""

    def __init__(self, model, pack_outputs, projection_size=8):
        super().__init__()
        self.inner, self.pack_outputs, self.projection = model, pack_outputs, nn.Linear(24, projection_size)

    def forward(self, images):
        features = self.inner.forward_features(images)
        return self.pack_outputs(features, self.inner.fc(features), self.projection(features))


@pytest.mark.parametrize(
    "pack_outputs",
    [
        lambda features, logits, _: (features, logits),
        lambda features, logits, _: (logits, features),
        lambda features, logits, _: {"embedding": features, "out": logits},
        lambda features, logits, _: NamedOutputs(nn.functional.normalize(features), logits),
        lambda features, logits, projection: ([projection, features], logits * 1.0),
        lambda features, logits, _: (logits.argmax(1), logits.softmax(1), logits),
        lambda features, logits, _: (features[:, :3], logits),
    ],
)
def test_logits_are_identified_among_outputs(pack_outputs, model, cell_images, tmp_path):
    wrapper = MultiOutputModel(model, pack_outputs)
    demur.fit(cell_images / "val", model=wrapper, **FIT_OPTIONS).save(tmp_path / "guard")
    images, _ = load_tensors(cell_images / "test")
    table = demur.load(tmp_path / "guard", wrapper).score(images)
    assert table["label"].tolist() == [ID_CLASSES[index] for index in model(images).argmax(1)]
    np.testing.assert_allclose(table["confidence"], model(images).softmax(1).amax(1).detach(), atol=1e-5)


def test_ambiguous_heads_require_head_option(fit_user_model_guard, model, cell_images):
    wrapper = MultiOutputModel(model, lambda _, logits, projection: (projection, logits), projection_size=3)
    with pytest.raises(DemurError, match=r"(?s)head=.*projection.*inner\.fc"):
        fit_user_model_guard(model=wrapper)
    guard = fit_user_model_guard(model=wrapper, head="inner.fc", detectors="energy")
    assert guard.score(cell_images / "test" / "lobed")["label"].mode()[0] == "lobed"


def build_fitted_googlenet(directory, transform_input):
    """Return a GoogLeNet with the batch-norm statistics of the images in `directory`, and a least-squares head."""
    model = torchvision.models.googlenet(num_classes=3, transform_input=transform_input, init_weights=False)
    images, labels = load_tensors(directory)
    for module in model.modules():
        module.momentum = None
    features = []
    with torch.no_grad():
        model(images)
        with model.fc.register_forward_pre_hook(lambda _, args: features.append(args[0])):
            model.eval()(images)
        model.fc.weight.copy_((features[0].double().pinverse() @ nn.functional.one_hot(labels).double()).T)
        model.fc.bias.zero_()
    model.aux1.fc2, model.aux2 = nn.Linear(1024, 1000), None
    return model


@pytest.mark.parametrize(
    ("transform_input", "criterion"), [(True, "batch norm"), (False, "batch norm"), (True, "accuracy")]
)
def test_transform_input_is_inferred_and_stored(transform_input, criterion, cell_images, tmp_path):
    model = build_fitted_googlenet(cell_images / "val", transform_input)
    if criterion == "accuracy":  # an equivalent model whose running statistics do not match the images
        model.conv1.bn.running_var *= 9
        model.conv1.bn.weight.data *= 3
    torch.save(model.state_dict(), weights := tmp_path / "weights.pt")
    guard = demur.fit(cell_images / "val", model="torchvision:googlenet", weights=weights, **FIT_OPTIONS)
    guard.save(tmp_path / "guard")
    images = load_tensors(cell_images / "val")[0][::8]
    for model_argument in (None, model):
        confidence = demur.load(tmp_path / "guard", model_argument).score(images)["confidence"]
        np.testing.assert_allclose(confidence, model(images).softmax(1).amax(1).detach(), atol=5e-3)
    model.transform_input = not transform_input
    with pytest.raises(DemurError, match="transform_input="):
        demur.load(tmp_path / "guard", model)


def test_transform_input_is_required_when_undetermined(cell_images, fit_user_model_guard, tmp_path):
    torch.save(torchvision.models.googlenet(num_classes=3, init_weights=False).state_dict(), tmp_path / "weights.pt")
    options = {"model": "googlenet", "weights": tmp_path / "weights.pt", **FIT_OPTIONS}
    with pytest.raises(DemurError, match="transform_input='yes'"):
        demur.fit(cell_images / "val", **options)
    assert demur.fit(cell_images / "val", transform_input="yes", **options).info()["architecture"]["transform_input"]
    with pytest.raises(DemurError, match="applies only to torchvision"):
        fit_user_model_guard(transform_input=True)


def test_inception_keeps_input_size_and_transform_input(tmp_path):
    model = torchvision.models.inception_v3(transform_input=True, init_weights=False).eval()
    model.fc = nn.Linear(2048, 3)  # the auxiliary head keeps its 1,000 outputs
    torch.save(model.state_dict(), tmp_path / "weights.pt")
    extractor = open_extractor(ModelRequest("inception_v3", False, tmp_path / "weights.pt")).with_transform_input(True)
    assert extractor.preprocessing.size == (299, 299)
    images = torch.randn(1, 3, 80, 80)
    torch.testing.assert_close(extractor.model(images), model(images), atol=0, rtol=0)


def train_with_transform(directory, steps, *resize_steps):
    transform = transforms.Compose([*resize_steps, transforms.ToTensor(), transforms.Normalize(MEAN, STD)])
    dataset = ImageFolder(directory, transform)
    return train_on_tensors(*next(iter(DataLoader(dataset, len(dataset)))), steps)


def run_preprocessing_check(model, directory, **image_options):
    extractor = open_extractor(ModelRequest(model, False, image_options=ImageOptions(**image_options)))
    runner = ExtractorRunner(extractor, ["logits"], TorchRuntime(precision="fp32"))
    items = load_labeled_data(directory, TableOptions()).listed_items
    check_preprocessing(runner, items, Classes(ID_CLASSES), is_size_explicit="size" in image_options)


@pytest.fixture
def forwarded_images(monkeypatch):
    """The bytes of every image that passes through a float32 torch session."""
    images, forward = [], TorchSession.forward

    def record_forward(session, batch):
        if session.precision == "fp32" and batch.dtype == torch.uint8:  # not the noise behind the reference outputs
            images.extend(image.tobytes() for image in batch.cpu().numpy())
        return forward(session, batch)

    monkeypatch.setattr(TorchSession, "forward", record_forward)
    return images


def test_preprocessing_check_suggests_normalization_and_size(fit_user_model_guard):
    with pytest.raises(DemurError, match=r"and \d+ with mean='0.485,0.456,0.406'"):
        fit_user_model_guard(mean=0, std=1)
    with pytest.raises(DemurError, match=r"and \d+ with size='(28x28|32x32)'"):
        fit_user_model_guard(size=None)


def test_preprocessing_check_suggests_crop_for_scale_dependent_classes(tmp_path):
    """The classes are disks whose radii differ by a factor of 4/3."""
    rng = np.random.default_rng(0)
    for class_name, radius in zip(ID_CLASSES, (9, 12, 16), strict=True):
        (tmp_path / class_name).mkdir()
        for index in range(40):
            y, x = np.mgrid[-32:32, -32:32] + rng.normal(0, 1, (2, 1, 1))
            disk = 60 + 120 * (np.hypot(x, y) < radius)[..., None] + rng.normal(0, 5, (64, 64, 3))
            Image.fromarray(disk.astype(np.uint8)).save(tmp_path / class_name / f"{index}.png")
    model = train_with_transform(tmp_path, 80, transforms.Resize(43), transforms.CenterCrop(32))
    with pytest.raises(DemurError, match="crop_from=43"):
        run_preprocessing_check(model, tmp_path, size=32, resize="crop")
    run_preprocessing_check(model, tmp_path, size=32, crop_from=43)


def test_preprocessing_check_stops_after_screening_accurate_model(model, cell_images, forwarded_images):
    run_preprocessing_check(model, cell_images / "train", size=32)
    assert 0 < len(forwarded_images) <= 64


def test_preprocessing_check_rarely_rejects_weak_models(cell_images):
    rejection_count = 0
    for seed in range(12):
        torch.manual_seed(seed)
        weak_model = train_with_transform(cell_images / "val", 3 * seed)
        try:
            run_preprocessing_check(weak_model, cell_images / "train", size=32)
        except DemurError:
            rejection_count += 1
    assert rejection_count <= 1


def test_fit_reuses_features_from_checks(fit_user_model_guard, forwarded_images, monkeypatch):
    cached_guard = fit_user_model_guard(detectors="fusion,gram-star")
    assert len(forwarded_images) == len(set(forwarded_images)) >= 330
    monkeypatch.setattr("demur.calibration.feature_store._MAX_CACHED_BYTES", 0)
    uncached_guard = fit_user_model_guard(detectors="fusion,gram-star")
    cached_scores, uncached_scores = (
        guard.state.calibration["fp32"].scores for guard in (cached_guard, uncached_guard)
    )
    np.testing.assert_allclose(cached_scores, uncached_scores, atol=0.01, rtol=0.01)
