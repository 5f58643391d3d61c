"""Properties that every registered detector must have, and each detector against an independent implementation."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from pytorch_ood import detector as pytorch_ood
from scipy.stats import mannwhitneyu, spearmanr
from sklearn.cluster import AgglomerativeClustering
from sklearn.preprocessing import normalize
from tiny_model import STD, TinyCNN, load_tensors
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import demur
from demur import DemurError
from demur.data.splits import SplitMode
from demur.demo import synthetic
from demur.detectors.registry import DETECTORS
from demur.fitting.options import FitOptions
from demur.fitting.prepare import load_training_data, prepare_data
from demur.guard import get_predictor
from demur.stats.clustering import compute_prototypes

# No paper promises that noise raises a score that compares the classes with one another: a trained network is often
# more confident on noise than on its own images. These detectors must detect a blend of two classes instead.
CLASS_RELATIVE_DETECTORS = {
    *("energy", "msp", "max-logit", "entropy", "odin", "g-odin"),
    *("react", "ash", "scale", "she", "relative-mahalanobis"),
}


@pytest.fixture(scope="module")
def outlier_directory(tmp_path_factory):
    return synthetic.write_images(tmp_path_factory.mktemp("outliers"), (synthetic.FAR_OOD_CLASS,), 12, 9, 32)


@pytest.fixture(scope="module")
def guards(fit_user_model_guard, cell_images, tiny_backbone_options, outlier_directory):
    g_odin_options = {"recipe": "g-odin", "epochs": 8, "learning_rate": 0.01, "detectors": "g-odin,energy"}
    all_tuned = {"detectors": "all", "tune_on": outlier_directory}
    return {
        "user_model_tuned": fit_user_model_guard(**all_tuned),
        "user_model": fit_user_model_guard(detectors="all"),
        "backbone": demur.fit(cell_images / "train", **all_tuned, **tiny_backbone_options),
        "g_odin": demur.train(cell_images / "train", **g_odin_options, **tiny_backbone_options),
    }


@pytest.fixture(scope="module")
def score_tables(guards, cell_images, model, tmp_path_factory):
    """The tables that each guard returns, by guard name and by scenario."""
    paths, tables = sorted((cell_images / "test").glob("*/*.png"))[::4], {}
    rng = np.random.default_rng(0)
    noise = rng.integers(256, size=(30, 32, 32, 3), dtype=np.uint8)
    id_images = np.stack([synthetic.draw_image(name, rng, 32) for name in synthetic.ID_CLASSES * 50])
    blends = id_images // 2 + np.roll(id_images, 1, 0) // 2  # consecutive images are of different classes
    for guard_name, guard in guards.items():
        guard.save(guard_path := tmp_path_factory.mktemp("saved") / "guard")
        tables[guard_name] = {
            "batch": guard.score(paths),
            "single": guard.score(paths[:4], batch_size=1),
            "reversed": guard.score(paths[::-1], batch_size=7)[::-1],
            "loaded": demur.load(guard_path, model if guard_name.startswith("user_model") else None).score(paths),
            "id": guard.score(id_images),
            "noise": guard.score(noise),
            "blend": guard.score(blends),
            "blank": guard.score([np.zeros((9, 9), np.uint8), np.full((9, 9), 255, np.uint8)]),
        }
    return tables


def assert_separated(id_scores, ood_scores, min_auroc):
    """Assert an AUROC above `min_auroc`, on enough images that random scores would pass under once in 1,000 runs."""
    assert demur.metrics.auroc(id_scores, ood_scores) > min_auroc
    assert mannwhitneyu(ood_scores, id_scores, alternative="greater").pvalue < 0.001


@pytest.mark.parametrize("name", DETECTORS)
class TestEveryDetector:
    @pytest.fixture
    def scores_by_guard(self, score_tables, name):
        column = f"score_{name}"
        scores = {
            guard_name: {scenario: table[column].to_numpy() for scenario, table in tables.items()}
            for guard_name, tables in score_tables.items()
            if column in tables["batch"]
        }
        assert scores
        return scores

    def test_scores_are_independent_of_batch_size_and_order(self, scores_by_guard):
        for scores in scores_by_guard.values():
            tolerances = {"rtol": 2e-3, "atol": 2e-3 * scores["batch"].std()}
            np.testing.assert_allclose(scores["single"], scores["batch"][:4], **tolerances)
            np.testing.assert_allclose(scores["reversed"], scores["batch"], **tolerances)

    def test_save_and_load_preserve_scores(self, scores_by_guard):
        for scores in scores_by_guard.values():
            np.testing.assert_array_equal(scores["loaded"], scores["batch"])

    def test_scores_are_finite_and_not_constant(self, scores_by_guard):
        for scores in scores_by_guard.values():
            assert all(np.isfinite(values).all() for values in scores.values())
            assert scores["batch"].std() > 0

    def test_ood_images_score_higher(self, scores_by_guard, name):
        if name not in CLASS_RELATIVE_DETECTORS:
            for scores in scores_by_guard.values():
                assert_separated(scores["id"], scores["noise"], 0.75)
            return
        scores = scores_by_guard["g_odin" if name == "g-odin" else "user_model"]
        assert_separated(scores["id"], scores["blend"], {"g-odin": 0.6, "ash": 0.65}.get(name, 0.75))
        if name in ("energy", "max-logit"):  # a cosine classifier's logits shrink on noise
            assert_separated(scores_by_guard["backbone"]["id"], scores_by_guard["backbone"]["noise"], 0.75)


def test_scores_are_finite_with_duplicate_images_and_dead_channels(outlier_directory):
    model = nn.Sequential(
        nn.Conv2d(3, 8, 8, 8),
        nn.ReLU(),
        nn.Conv2d(8, 300, 1),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(300, 3),
    )
    model[2].bias.data[:150] = model[6].bias.data[2] = -1e3  # dead channels, and a class that is never predicted
    images = torch.randint(256, (50, 3, 32, 32), dtype=torch.uint8)
    images[:20] = images[0]
    dataset = TensorDataset(images, torch.arange(50) % 3)
    guard = demur.fit(dataset, model=model, unseen=True, size=32, detectors="all", layers="1")
    assert np.isfinite(guard.score([images, outlier_directory]).filter(like="score")).all(axis=None)


@pytest.mark.parametrize(
    ("name", "message"), [("g-odin", "recipe='g-odin'"), ("mahalanobis-layers", "tune_on="), ("gramm", "choose from")]
)
def test_unusable_detector_is_rejected(name, message, fit_user_model_guard):
    with pytest.raises(DemurError, match=message):
        fit_user_model_guard(detectors=name)


class ReferenceData(NamedTuple):
    """A guard with all detectors, the normalized images of each split, and its scores for the test images."""

    guard: demur.Guard
    fit_images: torch.Tensor
    fit_labels: np.ndarray
    tune_images: torch.Tensor
    tune_labels: np.ndarray
    test_images: torch.Tensor
    table: pd.DataFrame


def get_pipeline(guard):
    return get_predictor(guard).create_job().backend.pipeline


@pytest.fixture(scope="module")
def reference(fit_user_model_guard, cell_images):
    guard = fit_user_model_guard(detectors="all")
    options = FitOptions.from_keywords({"calibrate_on": cell_images / "val"})
    source, preprocessing = (
        load_training_data(cell_images / "train", options),
        guard.state.classifier.extractor.preprocessing,
    )
    data = prepare_data(source, preprocessing, options, None, SplitMode.ALREADY_TRAINED)

    def load_split(indices):
        pixels = torch.from_numpy(data.images.read_pixels(indices))
        return get_pipeline(guard).extractor_session.prepare_inputs(pixels).contiguous(), data.labels[indices]

    images = torch.cat([load_tensors(cell_images / name)[0] for name in ("test", "foreign")])
    return ReferenceData(
        guard, *load_split(data.splits.fit), *load_split(data.splits.tune), images, guard.score(images)
    )


def split_model(model):
    """Return the backbone and the head of `model`, joined by (N, D, 1, 1) feature maps as pytorch-ood expects."""
    return lambda images: model.forward_features(images)[..., None, None], lambda maps: model.fc(maps.flatten(1))


PYTORCH_OOD_FACTORIES = {
    "energy": pytorch_ood.EnergyBased,
    "msp": lambda model: pytorch_ood.MaxSoftmax(lambda images: model(images).double()),
    "max-logit": pytorch_ood.MaxLogit,
    "entropy": lambda model: pytorch_ood.Entropy(lambda images: model(images).double()),
    "odin": lambda model: pytorch_ood.ODIN(model, eps=0.0014, temperature=1000, norm_std=list(STD)),
    "mahalanobis": lambda model: pytorch_ood.Mahalanobis(model.forward_features),
    "mahalanobis++": lambda model: pytorch_ood.Mahalanobis(lambda images: F.normalize(model.forward_features(images))),
    "relative-mahalanobis": lambda model: pytorch_ood.RMD(model.forward_features),
    "knn": lambda model: pytorch_ood.KNN(model.forward_features, k=50),
    "vim": lambda model: pytorch_ood.ViM(model.forward_features, 12, model.fc.weight, model.fc.bias),
    "react": lambda model: pytorch_ood.ReAct(*split_model(model)),
    "ash": lambda model: pytorch_ood.ASH(*split_model(model)),
    "scale": lambda model: pytorch_ood.SCALE(*split_model(model)),
    "she": lambda model: pytorch_ood.SHE(model.forward_features, model.fc),
}


@pytest.mark.parametrize("name", PYTORCH_OOD_FACTORIES)
def test_detector_matches_pytorch_ood(name, reference, model):
    detector = PYTORCH_OOD_FACTORIES[name](model)
    if detector.requires_fit:
        detector.fit(DataLoader(TensorDataset(reference.fit_images, torch.from_numpy(reference.fit_labels)), 64))
    assert spearmanr(detector(reference.test_images).detach(), reference.table[f"score_{name}"]).statistic >= 0.99


@torch.no_grad()
def test_gram_matches_pytorch_ood(reference, fit_user_model_guard, model, monkeypatch):
    """Both use the same layers, bounds by predicted class from the same images, and the same layer normalization."""
    guard = fit_user_model_guard(detectors="gram", layers="stages.*")
    monkeypatch.setattr(pytorch_ood.Gram, "validation_fraction", 0)
    detector = pytorch_ood.Gram(lambda maps: model.fc(maps.mean((2, 3))), list(model.stages), 3, list(range(1, 10)))
    detector.fit(DataLoader(TensorDataset(reference.fit_images, model(reference.fit_images).argmax(1)), 64))
    detector.layer_norm = guard.state.detectors["gram"].mean_deviations
    assert spearmanr(detector(reference.test_images), guard.score(reference.test_images)["score"]).statistic >= 0.99


@torch.no_grad()
def compute_feature_maps(model, images):
    """Return an (N, channels, positions) array for each stage of `model`."""
    return [model.stages[:depth](images).flatten(2).double().numpy() for depth in (1, 2, 3)]


def test_gram_star_matches_numpy(reference, model):
    def compute_row_sums(images):
        layers = [(maps @ maps.transpose(0, 2, 1)).sum(2) for maps in compute_feature_maps(model, images)]
        return [(sums - sums.min(1, keepdims=True)) / np.ptp(sums, 1, keepdims=True) for sums in layers]

    def compute_deviations(images):
        fit_classes, classes = (model(batch).argmax(1).numpy() for batch in (reference.fit_images, images))
        deviations = []
        for fit_sums, sums in zip(compute_row_sums(reference.fit_images), compute_row_sums(images), strict=True):
            low = np.stack([fit_sums[fit_classes == label].min(0) for label in range(3)])[classes]
            high = np.stack([fit_sums[fit_classes == label].max(0) for label in range(3)])[classes]
            deviations.append(((low - sums).clip(0) / (low + 1e-6) + (sums - high).clip(0) / (high + 1e-6)).sum(1))
        return np.stack(deviations, 1)

    expected = (compute_deviations(reference.test_images) / compute_deviations(reference.tune_images).mean(0)).sum(1)
    np.testing.assert_allclose(reference.table["score_gram-star"], expected, rtol=5e-3, atol=5e-3)


def test_residual_matches_numpy(reference, model):
    weight, bias = (parameter.detach().double().numpy() for parameter in (model.fc.weight, model.fc.bias))
    fit_features = model.forward_features(reference.fit_images).detach().double().numpy()
    test_features = model.forward_features(reference.test_images).detach().double().numpy()
    origin = -np.linalg.pinv(weight) @ bias
    residual_basis = np.linalg.svd(fit_features - origin).Vh[12:]
    expected = np.linalg.norm((test_features - origin) @ residual_basis.T, axis=1)
    np.testing.assert_allclose(reference.table["score_residual"], expected, rtol=5e-3)


def perturb_images(images, score, step_size, std):
    """Return the normalized `images` after one signed-gradient step down `score`."""
    images = images.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(score(images).sum(), images)
    return images.detach() - step_size * gradient.sign() / torch.tensor(std)[:, None, None]


def test_layer_mahalanobis_matches_autograd(reference, fit_user_model_guard, model, outlier_directory):
    guard = fit_user_model_guard(detectors="mahalanobis-layers", tune_on=outlier_directory)
    detector, labels, layer_scores = guard.state.detectors["mahalanobis-layers"], reference.fit_labels, []
    detector.step_size.fill_(0.002)
    for depth, maps in enumerate(compute_feature_maps(model, reference.fit_images), 1):
        class_means = np.stack([maps.mean(2)[labels == label].mean(0) for label in range(3)])
        precision = torch.tensor(np.linalg.inv(np.cov((maps.mean(2) - class_means[labels]).T, bias=True)))

        def score_layer(images, depth=depth, class_means=class_means, precision=precision):
            offsets = model.stages[:depth](images).mean((2, 3))[:, None] - torch.tensor(class_means)
            return (offsets @ precision * offsets).sum(2).amin(1)

        layer_scores.append(score_layer(perturb_images(reference.test_images, score_layer, 0.002, STD)).detach())
    expected = torch.stack(layer_scores, 1).float() @ detector.weights + detector.bias
    np.testing.assert_allclose(guard.score(reference.test_images)["score"], expected, rtol=2e-2, atol=2e-2)


def test_g_odin_matches_autograd(guards, cell_images):
    guard = guards["g_odin"]
    extractor, step_size = guard.state.classifier.extractor, guard.state.detectors["g-odin"].step_size

    def score_images(images):
        features = extractor.model.forward_head(extractor.model.forward_features(images), pre_logits=True)
        return -torch.cosine_similarity(features[:, None], extractor.model.fc.weight[None], 2).amax(1)

    images = load_tensors(cell_images / "test")[0]
    expected = score_images(perturb_images(images, score_images, step_size, extractor.preprocessing.std)).detach()
    np.testing.assert_allclose(guard.score(images)["score"], expected, atol=2e-3)


def compute_whitening_matrix(rows, shrinkage):
    """Return the matrix that whitens onto the principal axes of `rows`, in descending order of variance."""
    variances, eigenvectors = np.linalg.eigh(np.cov(rows.T, bias=True))
    return (eigenvectors / np.sqrt((1 - shrinkage) * variances + shrinkage * variances.mean()))[:, ::-1]


def test_fusion_matches_numpy(reference):
    fit_features, tune_features, test_features = (
        get_pipeline(reference.guard).forward_inputs(images)["pooled_features"].double().numpy()
        for images in (reference.fit_images, reference.tune_images, reference.test_images)
    )
    labels, fit_rows = reference.fit_labels, fit_features.reshape(len(fit_features), -1)
    class_means = np.stack([fit_rows[labels == label].mean(0) for label in range(3)])
    residuals = fit_rows - class_means[labels]
    scale = np.maximum(residuals.std(0), 0.25 * fit_rows.std(0))
    whitening_matrix = compute_whitening_matrix(residuals / scale, 0.5)

    def whiten(features):
        return (features.reshape(len(features), -1) - class_means.mean(0)) / scale @ whitening_matrix

    def compute_directions(features):
        return normalize(whiten(features)[:, :192])

    prototypes = []
    for directions in (compute_directions(fit_features)[labels == label] for label in range(3)):
        cluster_ids = AgglomerativeClustering(len(directions) // 3).fit_predict(directions)
        clusters = [directions[cluster_ids == cluster_id] for cluster_id in set(cluster_ids)]
        prototypes += [cluster.mean(0) for cluster in clusters if len(cluster) > 1]

    def compute_acquisition_scores(features):
        rows, id_rows = (values[:, :2, :12].reshape(len(values), -1) for values in (features, fit_features))
        whitened = (rows - id_rows.mean(0)) / id_rows.std(0) @ compute_whitening_matrix(id_rows / id_rows.std(0), 0.005)
        return np.log(np.square(whitened).sum(1))

    def measure_classes(features):
        """Return the (N, 3) class distance terms, the (N,) log whitened norms and the (N,) predicted classes."""
        rows, centers = whiten(features), whiten(class_means)
        projections = rows @ np.linalg.pinv(centers, 1e-8) @ centers
        distances = np.linalg.norm(projections[:, None] - centers, axis=2).min(1)
        cosines = normalize(rows) @ normalize(centers).T
        second, best = np.sort(cosines, 1)[:, -2:].T
        return np.c_[-best, second - best, distances], np.log(np.linalg.norm(rows, axis=1)), cosines.argmax(1)

    tune_terms, tune_norms, tune_predicted = measure_classes(tune_features)
    mean_norms = [np.r_[tune_norms[tune_predicted == label], [tune_norms.mean()] * 10].mean() for label in range(3)]

    def compute_components(features):
        terms, log_norms, predicted = measure_classes(features)
        return np.c_[
            ((terms - tune_terms.mean(0)) / tune_terms.std(0)).sum(1),
            -(compute_directions(features) @ normalize(prototypes).T).max(1),
            log_norms - np.take(mean_norms, predicted),
            compute_acquisition_scores(features),
        ]

    tune_components, test_components = compute_components(tune_features), compute_components(test_features)
    mean, std = tune_components.mean(0), tune_components.std(0)
    tune_z_scores, test_z_scores = (tune_components - mean) / std, (test_components - mean) / std
    weights = [1, 0.5, np.clip(2 * np.mean(tune_predicted != reference.tune_labels) ** 0.5, 0.25, 0.8), 0]
    onset = max(2.576, np.quantile(tune_z_scores[:, 3], 0.995, method="lower"))
    acquisition_term = np.quantile(tune_z_scores @ weights, 0.95) + 3 * (test_z_scores[:, 3] - onset)
    expected = np.logaddexp(test_z_scores @ weights, acquisition_term)
    np.testing.assert_allclose(reference.table["score_fusion"], expected, rtol=0.03, atol=0.15)


def test_no_prototype_equals_a_single_image():
    vectors = F.normalize(torch.randn(40, 30))
    prototypes = compute_prototypes(vectors, torch.tensor([0] * 37 + [1, 1, 2]))
    assert len(prototypes) >= 10
    assert (vectors @ prototypes.T).max() < 0.95


def test_odin_scores_are_unchanged_when_it_reuses_the_first_pass(reference, fit_user_model_guard):
    scores = fit_user_model_guard(detectors="odin").score(reference.test_images)["score"]
    np.testing.assert_allclose(scores, reference.table["score_odin"], atol=1e-6)


def test_knn_bank_size_is_bounded(fit_user_model_guard, monkeypatch):
    monkeypatch.setattr("demur.detectors.features.KNN_BANK_SIZE", 33)
    detector = fit_user_model_guard(detectors="knn", batch_size=10).state.detectors["knn"]
    assert detector.feature_bank.shape == (33, TinyCNN().fc.in_features)


def test_whitened_norm_weight_rises_with_class_overlap(cell_images, tiny_backbone_options):
    images, labels = load_tensors(cell_images / "train")
    for shuffled_count, min_weight, max_weight in ((0, 0.25, 0.5), (len(labels), 0.8, 0.8)):
        noisy_labels = torch.cat([labels[torch.randperm(shuffled_count)], labels[shuffled_count:]])
        guard = demur.fit(TensorDataset(images, noisy_labels), **tiny_backbone_options)
        assert min_weight <= round(float(guard.state.detectors["fusion"].whitened_norm_weight), 6) <= max_weight
