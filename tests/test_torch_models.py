"""Layer features, layout inference, the inference copy, and guards around a user's torch model."""

import copy

import numpy as np
import pytest
import timm
import torch
import torchvision
from hardware import requires_bfloat16
from safetensors.torch import save_file
from tiny_model import TinyCNN, build_dataset, load_tensors
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import demur
from demur import DemurError
from demur.guard import get_predictor
from demur.models.features import HookPoint, compute_gram_row_sums, compute_pooled_features, compute_power_gram_row_sums
from demur.models.heads import SHRINKAGE, ShrinkageLDA
from demur.models.torch.layout import infer_layout
from demur.models.torch.modules import WideResNet
from demur.models.torch.session import build_inference_model
from demur.stats.accumulators import Moments
from demur.stats.modules import LowRankMahalanobisDistance

CLASS_ORDER = "granular,lobed,round"


@pytest.mark.parametrize("scale", [1e-3, 1, 1e6])
def test_row_sums_match_full_gram_matrix(scale):
    maps = (np.random.default_rng(0).normal(0.5, 1, size=(2, 7, 30)) * scale).clip(min=0)
    values = torch.tensor(maps.transpose(0, 2, 1), dtype=torch.float32)
    expected = [np.einsum("ncp,ndp->ncd", maps**order, maps**order).sum(2) ** (1 / order) for order in range(1, 10)]
    np.testing.assert_allclose(compute_gram_row_sums(values), expected[0], rtol=1e-5)
    power_row_sums = compute_power_gram_row_sums(values, HookPoint("", 0, "maps", 7, (5, 6)))
    np.testing.assert_allclose(power_row_sums, np.stack(expected, 1), rtol=1e-4)


def test_row_sums_of_bfloat16_maps_exceed_bfloat16_precision():
    values, point = torch.rand(2, 14 * 14, 64).bfloat16(), HookPoint("", 0, "maps", 64, (14, 14))
    expected = (values.double().mT @ values.double()).sum(2)
    assert (compute_gram_row_sums(values, point) / expected - 1).abs().mean() < 2**-10
    expected = compute_power_gram_row_sums(values.float(), point)
    assert (compute_power_gram_row_sums(values, point) / expected - 1).abs().mean() < 2**-10


def test_low_rank_distance_keeps_leading_eigenvectors(monkeypatch):
    monkeypatch.setattr("demur.stats.modules.MAX_RANK", 5)
    features, queries = torch.randn(200, 12) @ torch.randn(12, 12), torch.randn(4, 12)
    distance = LowRankMahalanobisDistance()
    distance.fit(Moments.from_rows(features))
    eigenvalues, eigenvectors = np.linalg.eigh(0.95 * np.corrcoef(features.T) + 0.05 * np.eye(12))
    eigenvalues[:7] = eigenvalues[:7].mean()
    standardized = ((queries - features.mean(0)) / features.std(0, correction=0)).numpy()
    np.testing.assert_allclose(distance(queries), ((standardized @ eigenvectors) ** 2 / eigenvalues).sum(1), rtol=1e-3)


def test_low_rank_distance_matches_explicit_inverse_with_few_samples():
    features, queries = torch.randn(30, 300), torch.randn(4, 300)
    distance = LowRankMahalanobisDistance()
    distance.fit(Moments.from_rows(features))
    standardized = ((queries - features.mean(0)) / features.std(0, correction=0)).numpy()
    precision = np.linalg.inv(0.95 * np.corrcoef(features.T) + 0.05 * np.eye(300))
    np.testing.assert_allclose(distance(queries), (standardized @ precision * standardized).sum(1), rtol=1e-3)


def test_pooled_features_match_numpy_reference():
    tokens = np.random.default_rng(0).normal(3, 1, size=(17, 5))
    class_token, patches = tokens[0], tokens[1:]
    coordinates = np.array([(y, x) for y in (-0.75, -0.25, 0.25, 0.75) for x in (-0.75, -0.25, 0.25, 0.75)])
    border_mean = patches[np.abs(coordinates).max(1) > 0.5].mean(0)
    weights = ((patches - border_mean) ** 2).sum(1) * np.exp(-2.25 * (coordinates**2).sum(1))
    foreground_mean = np.average(patches, 0, weights)
    foreground_std = np.average((patches - foreground_mean) ** 2, 0, weights) ** 0.5
    log_std, foreground_log_std = (np.log(std + 0.1 * std.mean()) for std in (patches.std(0), foreground_std))
    actual = compute_pooled_features(torch.tensor(tokens[None]).float(), HookPoint("", 0, "tokens", 5, (4, 4), 1))[0]
    expected = [patches.mean(0), log_std, class_token, foreground_mean, foreground_log_std]
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("sample_count", [30, 200])
def test_lda_matches_explicit_inverse(sample_count):
    labels = torch.arange(sample_count) % 3
    features = torch.randn(sample_count, 60) @ torch.randn(60, 60) + 4 * labels[:, None]
    lda = ShrinkageLDA().fit(ShrinkageLDA.compute_statistics(features, labels, torch.arange(sample_count), 3))
    features, labels = features.double().numpy(), labels.numpy()
    queries = 5 * np.random.default_rng(0).normal(size=(9, 60))
    class_means = np.stack([features[labels == label].mean(0) for label in range(3)])
    residuals = features - class_means[labels]
    scale = np.maximum(residuals.std(0), 0.25 * features.std(0))
    covariance = np.cov((residuals / scale).T, bias=True)
    precision = np.linalg.inv((1 - SHRINKAGE) * covariance + SHRINKAGE * covariance.trace() / 60 * np.eye(60))
    scaled_queries, scaled_means = ((values - class_means.mean(0)) / scale for values in (queries, class_means))
    span_coordinates, _, norm = lda(torch.tensor(queries).float())
    expected_norm = np.einsum("nd,de,ne->n", scaled_queries, precision, scaled_queries) ** 0.5
    np.testing.assert_allclose(norm, expected_norm, rtol=1e-3)
    np.testing.assert_allclose(span_coordinates @ lda.centers.T, scaled_queries @ precision @ scaled_means.T, atol=2e-3)


def make_torchvision_builder(name, **model_args):
    return lambda: torchvision.models.get_model(name, num_classes=3, **model_args)


def make_timm_builder(name, **model_args):
    return lambda: timm.create_model(name, num_classes=3, **model_args)


def build_small_vgg():
    layers = torchvision.models.vgg.make_layers([8, "M", 8, 8, "M", 16], batch_norm=True)
    model = torchvision.models.vgg.VGG(layers, init_weights=False)
    model.classifier = nn.Sequential(nn.Linear(16 * 49, 32), nn.ReLU(True), nn.Dropout(), nn.Linear(32, 3))
    return model


def build_small_vit():
    model = torchvision.models.VisionTransformer(32, 8, 4, 2, 32, 64, num_classes=3)
    nn.init.normal_(model.heads.head.weight)
    return model


@pytest.mark.parametrize(
    ("build_model", "size", "activation_count", "tensor_format", "head_name"),
    [
        (make_torchvision_builder("resnet50"), 64, 16, "maps", "fc"),
        (make_timm_builder("resnet50"), 64, 16, "maps", "fc"),
        (make_torchvision_builder("densenet121"), 64, 120, "maps", "classifier"),
        (make_torchvision_builder("mobilenet_v2"), 64, 35, "maps", "classifier.1"),
        (make_timm_builder("mobilenetv2_100"), 64, 35, "maps", "classifier"),
        (make_torchvision_builder("vgg16_bn", init_weights=False), 32, 13, "maps", "classifier.6"),
        (lambda: WideResNet(3), 32, 37, "maps", "fc"),
        (make_timm_builder("convnext_atto"), 64, 12, "maps", "head.fc"),
        (make_timm_builder("vit_tiny_patch16_224", img_size=64), 64, 12, "tokens", "head"),
        (make_torchvision_builder("swin_t"), 64, 12, "maps-last", "head"),
        (build_small_vit, 32, 4, "tokens", "heads.head"),
    ],
)
def test_layout_is_inferred_and_inference_model_matches(build_model, size, activation_count, tensor_format, head_name):
    model, images = build_model(), torch.randn(4, 3, size, size)
    with torch.no_grad():
        model.train()(images)  # gives the batch norms non-trivial running statistics
        layout = infer_layout(model.eval(), (3, size, size))
        inference_model = build_inference_model(model, layout.conv_bn_pairs, torch.device("cpu"), "fp32")
        torch.testing.assert_close(inference_model(images), model(images), atol=1e-4, rtol=1e-3)
    assert len(layout.hook_points["activations"]) == activation_count
    assert (layout.head_name, layout.has_linear_head) == (head_name, True)
    assert {point.tensor_format for point in layout.hook_points["stages"]} == {tensor_format}


@pytest.mark.parametrize(
    "build_model",
    [
        make_torchvision_builder("resnet18"),
        lambda: torchvision.models.DenseNet(8, (2, 2, 2), 16, num_classes=3),
        make_torchvision_builder("mobilenet_v2", width_mult=0.25),
        build_small_vgg,
        build_small_vit,
        make_torchvision_builder("squeezenet1_1"),
    ],
)
def test_fit_preserves_user_model_and_predictions(build_model, cell_images):
    model, (images, _) = build_model().train(), load_tensors(cell_images / "test")
    for module in model.modules():
        module.momentum = None
    with torch.no_grad():
        model(images)
    original_state = copy.deepcopy(model.state_dict())
    options = {"unseen": True, "size": 32, "classes": CLASS_ORDER, "detectors": "fusion,gram-star"}
    table = demur.fit(cell_images / "val", model=model, **options).score(cell_images / "test")
    assert all(module.training for module in model.modules())
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
    assert all(weight.requires_grad and weight.is_contiguous() for weight in model.parameters())
    torch.testing.assert_close(model.state_dict(), original_state, atol=0, rtol=0)
    np.testing.assert_allclose(table["confidence"], model.eval()(images).softmax(1).amax(1).detach(), atol=1e-4)
    assert np.isfinite(table[["score_fusion", "score_gram-star"]]).all(axis=None)


class SharedReluModel(nn.Module):
    """Calls one in-place ReLU twice, overwrites its first output, and has a skip connection around a batch norm."""

    def __init__(self):
        super().__init__()
        self.conv1, self.norm, self.conv2 = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Conv2d(4, 6, 3)
        self.relu, self.fc = nn.ReLU(inplace=True), nn.Linear(6, 3)

    def forward(self, images, activations=None):
        conv_output = self.conv1(images)
        first = self.relu(self.norm(conv_output))
        first_copy = first.clone()
        second = self.relu(self.conv2(first.add_(conv_output)))
        if activations is not None:
            activations += [first_copy, second]
        return {"logits": self.fc(second.mean((2, 3)))}


def test_module_called_twice_gives_two_hook_points(cell_images):
    model, activations, (images, _) = SharedReluModel().eval(), [], load_tensors(cell_images / "foreign")
    model.norm.running_mean += 1
    guard = demur.fit(cell_images / "val", model=model, unseen=True, size=32, detectors="gram-star")
    with torch.no_grad():
        model(images, activations)
    actual = get_predictor(guard).create_job().backend.pipeline.forward_inputs(images)["row_sums"]
    expected = torch.cat([(maps.flatten(2) @ maps.flatten(2).mT).sum(2) for maps in activations], 1)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-3)


def test_trained_model_requires_held_out_calibration_data(cell_images, model):
    with pytest.raises(DemurError, match="calibrate_on="):
        demur.fit(cell_images / "train", model=model, size=32)
    with pytest.raises(DemurError, match="not trained on"):
        demur.fit(cell_images / "train", model=model, size=32, calibrate_on=cell_images / "train")


def test_permuted_logit_order_is_detected(fit_user_model_guard, model, cell_images):
    permuted = copy.deepcopy(model)
    permuted.fc.weight.data, permuted.fc.bias.data = model.fc.weight.data[[2, 0, 1]], model.fc.bias.data[[2, 0, 1]]
    with pytest.raises(DemurError, match="classes='round,granular,lobed'"):
        fit_user_model_guard(model=permuted)
    guard = fit_user_model_guard(model=permuted, classes="round,granular,lobed")
    assert guard.score(cell_images / "test" / "lobed")["label"].mode()[0] == "lobed"
    with pytest.raises(DemurError, match="classes="):
        fit_user_model_guard(model=TinyCNN(5))


def test_final_softmax_does_not_change_scores(fit_user_model_guard, model, cell_images):
    actual, expected = (
        fit_user_model_guard(model=variant, detectors="energy").score(cell_images / "test")["score"]
        for variant in (nn.Sequential(model, nn.Softmax(1)), model)
    )
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_single_logit_is_binary_classifier(fit_user_model_guard, cell_images):
    model, (images, _) = TinyCNN(1).eval(), load_tensors(cell_images / "test")
    table = fit_user_model_guard(model=model, hold_out="round", detectors="all").score(images)
    probabilities = model(images).sigmoid()[:, 0].detach().numpy()
    assert table["label"].tolist() == np.where(probabilities > 0.5, "lobed", "granular").tolist()
    np.testing.assert_allclose(table["confidence"], np.maximum(probabilities, 1 - probabilities), atol=1e-5)


def test_multi_label_model_uses_sigmoid(model, cell_images):
    images, _ = load_tensors(cell_images / "train")
    dataset = TensorDataset(images, torch.rand(len(images), 3).round())
    guard = demur.fit(dataset, model=model, unseen=True, detectors="all")
    assert {"fusion", "energy", "knn"} <= set(guard.detectors)
    assert not {"msp", "entropy", "odin"} & set(guard.detectors)
    probabilities = guard.score(images, probabilities=True).filter(like="probability_")
    np.testing.assert_allclose(probabilities, model(images).sigmoid().detach(), atol=1e-5)


def test_fit_on_loaders_matches_fit_on_files(fit_user_model_guard, model, cell_images):
    train, val = (DataLoader(build_dataset(cell_images / split), 32, shuffle=True) for split in ("train", "val"))
    from_loader = demur.fit(train, model=model, calibrate_on=val, detectors="energy").score(cell_images / "test")
    from_files = fit_user_model_guard(detectors="energy").score(cell_images / "test")
    assert from_loader["label"].tolist() == from_files["label"].tolist()
    np.testing.assert_allclose(from_loader["score"], from_files["score"], atol=1e-4)


def test_score_accepts_loader_of_dictionaries(guard, cell_images):
    images, labels = load_tensors(cell_images / "test")
    loader = DataLoader([{"image": image, "label": label} for image, label in zip(images, labels, strict=True)], 16)
    assert guard.score(loader)["label"].equals(guard.score(images)["label"])


class Float32OnlyModel(TinyCNN):
    def forward_features(self, images):
        return self.stages(images).mean((2, 3)).view(torch.float32).view(-1, 24)


@requires_bfloat16
def test_bfloat16_failure_falls_back_to_float32(fit_user_model_guard, cell_images):
    guard = fit_user_model_guard(model=Float32OnlyModel(), classes=CLASS_ORDER, detectors="energy")
    assert guard.info()["calibration"]["arithmetic"] == ["fp32"]
    assert guard.score(cell_images / "test", precision="auto").equals(guard.score(cell_images / "test"))


def test_unknown_normalization_accepts_only_tensors(model, cell_images):
    images, labels = load_tensors(cell_images / "train")
    guard = demur.fit(TensorDataset(images * 1.013, labels), model=model, unseen=True)
    assert guard.score(images[:2])["score"].notna().all()
    assert "mean=" in guard.score(cell_images / "foreign")["reason"][0]


def test_layers_and_head_options(fit_user_model_guard):
    layout = fit_user_model_guard(layers="stages.*", head="fc").state.classifier.extractor.layout
    assert [point.module for point in layout.hook_points["activations"]] == ["stages.0", "stages.1", "stages.2"]
    for name, value in (("layers", "missing"), ("head", "missing"), ("channels", 1)):
        with pytest.raises(DemurError, match=f"{name}="):
            fit_user_model_guard(**{name: value})


def test_weights_option_reads_torch_and_safetensors_files(fit_user_model_guard, model, cell_images, tmp_path):
    expected = fit_user_model_guard(detectors="energy").score(cell_images / "test")["score"]
    data_parallel_state = {f"module.{key}": tensor for key, tensor in model.state_dict().items()}
    torch.save({"epoch": 3, "state_dict": data_parallel_state}, tmp_path / "checkpoint.pt")
    save_file(model.state_dict(), tmp_path / "safetensors.bin")
    for filename in ("checkpoint.pt", "safetensors.bin"):
        guard = fit_user_model_guard(model=TinyCNN(), weights=tmp_path / filename, detectors="energy")
        assert guard.score(cell_images / "test")["score"].equals(expected)
    with pytest.raises(DemurError, match=r"fc\.weight"):
        fit_user_model_guard(model=TinyCNN(4), weights=tmp_path / "checkpoint.pt")
    torch.save(model, tmp_path / "pickled_model.pt")
    with pytest.raises(DemurError, match="never unpickles"):
        fit_user_model_guard(weights=tmp_path / "pickled_model.pt")


@pytest.mark.parametrize(
    ("library", "make_builder"), [("timm", make_timm_builder), ("torchvision", make_torchvision_builder)]
)
def test_ambiguous_model_name_is_resolved_by_weights(library, make_builder, cell_images, tmp_path):
    name, weights = "efficientnet_b0", tmp_path / "weights.pt"
    torch.save(make_builder(name)().state_dict(), weights)
    guard = demur.fit(cell_images / "val", model=name, weights=weights, unseen=True, size=32, detectors="energy")
    guard.save(tmp_path / "guard")
    assert demur.load(tmp_path / "guard").info()["architecture"]["library"] == library


def test_backbone_loads_local_weights_at_another_input_size(cell_images, tmp_path):
    original, weights = timm.create_model("test_vit"), tmp_path / "weights.safetensors"
    save_file(original.state_dict(), weights)
    loaded = demur.fit(cell_images / "val", backbone="test_vit", weights=weights, size=64).state.classifier.extractor
    assert torch.equal(loaded.model.blocks[0].mlp.fc1.weight, original.blocks[0].mlp.fc1.weight)
    with pytest.raises(DemurError, match="do not match"):
        demur.fit(cell_images / "val", backbone="test_resnet", weights=weights)
