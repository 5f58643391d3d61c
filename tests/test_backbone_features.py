"""On a frozen backbone, the feature detectors use the backbone's penultimate features, as in their papers."""

import numpy as np
import pytest
import timm
import torch
from model_factory import write_onnx, write_transformers_model
from PIL import Image
from pytorch_ood import detector as pytorch_ood
from scipy.stats import spearmanr
from sklearn.linear_model import LogisticRegression
from tiny_model import MEAN, STD, load_tensors
from torch.utils.data import DataLoader, TensorDataset

import demur
from demur import DemurError
from demur.models.heads import LogisticHead
from demur.models.torch.extractor import TorchExtractor

PYTORCH_OOD_FACTORIES = {
    "mahalanobis": lambda backbone, head: pytorch_ood.Mahalanobis(backbone),
    "relative-mahalanobis": lambda backbone, head: pytorch_ood.RMD(backbone),
    "knn": lambda backbone, head: pytorch_ood.KNN(backbone, k=50),
    "vim": lambda backbone, head: pytorch_ood.ViM(backbone, 48, head.weight, head.bias),
    "she": lambda backbone, head: pytorch_ood.SHE(backbone, head),
}


@pytest.fixture(scope="module")
def backbone():
    torch.manual_seed(0)
    return timm.create_model("test_resnet", num_classes=0, zero_init_last=False).eval()


@pytest.fixture(scope="module")
def fit_backbone_guard(cell_images, backbone, tmp_path_factory):
    """A function that fits a guard on `backbone`. It has a calibration set, so it fits on all of `train`."""
    torch.save(backbone.state_dict(), weights := tmp_path_factory.mktemp("backbone") / "weights.pt")
    defaults = {"backbone": "test_resnet", "weights": weights, "precision": "fp32", "calibrate_on": cell_images / "val"}
    defaults |= {"size": 32, "mean": MEAN, "std": STD}
    return lambda **options: demur.fit(cell_images / "train", **defaults | options)


@pytest.fixture(scope="module")
def feature_guard(fit_backbone_guard):
    return fit_backbone_guard(detectors=["fusion", *PYTORCH_OOD_FACTORIES, "react"])


@pytest.mark.parametrize("name", PYTORCH_OOD_FACTORIES)
def test_detector_matches_pytorch_ood_on_backbone(name, feature_guard, backbone, cell_images):
    detector = PYTORCH_OOD_FACTORIES[name](backbone, feature_guard.state.classifier.heads.logistic_head)
    detector.fit(DataLoader(TensorDataset(*load_tensors(cell_images / "train")), 64))
    images = load_tensors(cell_images / "test")[0]
    assert spearmanr(detector(images).detach(), feature_guard.score(images)[f"score_{name}"]).statistic >= 0.99


def test_logistic_head_matches_balanced_logistic_regression():
    rng = np.random.default_rng(0)
    labels = rng.choice(3, 400, p=[0.7, 0.2, 0.1])
    features = 5 + 3 * (rng.normal(size=(400, 6)) + np.eye(6)[labels])
    standardized = (features - features.mean(0)) / (features - features.mean(0)).std()
    regression = LogisticRegression(class_weight="balanced", tol=1e-8).fit(standardized, labels)
    with torch.inference_mode():
        inputs = torch.tensor(features).float()
        probabilities = LogisticHead().fit(inputs, torch.tensor(labels), 3)(inputs).softmax(1)
    np.testing.assert_allclose(probabilities, regression.predict_proba(standardized), atol=2e-3)


def test_feature_detectors_do_not_change_labels_or_fusion_scores(feature_guard, fit_backbone_guard, cell_images):
    table, expected = (guard.score(cell_images / "test") for guard in (feature_guard, fit_backbone_guard()))
    assert table["label"].equals(expected["label"])
    np.testing.assert_allclose(table["score"], expected["score"], atol=1e-3)


def test_cli_scores_feature_detectors_in_int8(fit_backbone_guard, cell_images, run_cli, tmp_path):
    guard = fit_backbone_guard(detectors="mahalanobis,vim", precision="int8", device="cpu")
    guard.save(tmp_path / "guard")
    run_cli("score", tmp_path / "guard", cell_images / "test", "-o", tmp_path / "out.csv")
    cli_scores = np.genfromtxt(tmp_path / "out.csv", delimiter=",", names=True)["score_vim"]
    np.testing.assert_allclose(cli_scores, guard.score(cell_images / "test")["score_vim"], rtol=1e-3, atol=1e-2)
    assert spearmanr(cli_scores, guard.score(cell_images / "test", precision="fp32")["score_vim"]).statistic > 0.9


def prepare_extraction(guard, images):
    """Return a float32 session of the guard's extractor, and the resized pixels of the PIL `images`."""
    extractor = guard.state.classifier.extractor
    pixels = torch.from_numpy(np.stack([extractor.preprocessing.transform_image(image) for image in images]))
    return extractor.create_session({"features", "pooled_features"}, torch.device("cpu"), "fp32"), pixels


@pytest.mark.parametrize("model_type", ["ViT", "ResNet", "onnx"])
def test_features_equal_input_of_original_classifier(model_type, cell_images, model, tmp_path):
    images, head_inputs = [Image.open(path) for path in sorted((cell_images / "test").glob("*/*"))], []
    if model_type == "onnx":
        source = write_onnx(model, tmp_path / "tiny.onnx")
        head_inputs.append(model.forward_features(load_tensors(cell_images / "test")[0]))
    else:
        classifier, processor = write_transformers_model(tmp_path / "hf", kind=model_type)
        classifier.classifier.register_forward_pre_hook(lambda _, inputs: head_inputs.append(inputs[0].flatten(1)))
        classifier(**processor(images, return_tensors="pt"))
        source = f"hf:{tmp_path / 'hf'}"
    guard = demur.fit(cell_images / "train", backbone=source, detectors="knn", precision="fp32", device="cpu")
    session, pixels = prepare_extraction(guard, images)
    with torch.no_grad():
        torch.testing.assert_close(session(pixels)["features"], head_inputs[0], atol=2e-2, rtol=2e-2)


def test_default_backbone_features_are_final_class_token(cell_images):
    guard = demur.fit(cell_images / "val", weights="none", size=28, detectors="knn", precision="fp32", device="cpu")
    extractor = guard.state.classifier.extractor
    assert isinstance(extractor, TorchExtractor)
    session, pixels = prepare_extraction(guard, [Image.open(next((cell_images / "test").glob("*/*")))])
    with torch.no_grad():
        expected = extractor.model(session.prepare_inputs(pixels))
        torch.testing.assert_close(session(pixels)["features"], expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["vim", "she"])
def test_scores_are_distinct_with_one_class(name):
    rng = np.random.default_rng(0)
    guard = demur.fit((1 + rng.normal(size=(200, 8)), np.zeros(200, int)), detectors=name)
    assert guard.score(1 + rng.normal(size=(50, 8)))["score"].nunique() == 50


@pytest.mark.parametrize("name", ["mahalanobis", "relative-mahalanobis", "vim", "knn"])
@pytest.mark.parametrize("image_count", [104, 150])
def test_false_alarm_rate_holds_with_image_count_near_feature_count(name, image_count):
    """A fit that lacks a fold would have a singular covariance, although the fit on all images does not."""
    rng, rates = np.random.default_rng(image_count), []

    def sample_embeddings(count):
        labels = np.arange(count) % 2
        return rng.normal(size=(count, 100)) + labels[:, None], labels

    for _ in range(12):
        guard = demur.fit(sample_embeddings(image_count), detectors=name, false_alarm=0.2)
        rates.append((guard.score(sample_embeddings(200)[0])["decision"] == "defer").mean())
    assert 0.11 < np.mean(rates) < 0.26


def test_too_few_patients_for_held_out_calibration_are_rejected():
    with pytest.raises(DemurError, match=r"at least 38 .* for this detector, 19 of them set aside"):
        demur.fit((np.random.default_rng(0).normal(size=(30, 8)), np.arange(30) % 2), detectors="mahalanobis")


def test_learn_keeps_feature_detectors_for_exemplars_and_drops_them_for_labels(feature_guard, cell_images):
    updated = feature_guard.learn(unknown=cell_images / "foreign")
    assert updated.score(cell_images / "val")["score_vim"].equals(feature_guard.score(cell_images / "val")["score_vim"])
    assert list(feature_guard.learn(cell_images / "test").detectors) == ["fusion", "react"]


def test_activation_shaping_ignores_logistic_head(feature_guard, fit_backbone_guard, cell_images):
    react_guard = fit_backbone_guard(detectors="react")
    assert react_guard.state.classifier.heads.logistic_head is None
    expected = react_guard.score(cell_images / "test")["score"]
    np.testing.assert_allclose(feature_guard.score(cell_images / "test")["score_react"], expected, 1e-4)
