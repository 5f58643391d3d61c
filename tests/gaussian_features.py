"""Images whose pixels are their features, so that guards can be fitted quickly on known Gaussian distributions."""

import numpy as np
import pytest
import torch

import demur
from demur.data.sources import DataSource
from demur.io.records import Item
from demur.models import registry
from demur.models.extractor import ExtractorCapabilities, ExtractorSession, ModelSource

CHANNEL_COUNT = 48
IMAGE_SHAPE = (3, 80)  # holds 5 pooled statistics of 48 channels, and is too thin for the pixel check
CLASS_MEANS = np.random.default_rng(99).normal(size=(20, 5 * CHANNEL_COUNT)) * 0.3
CLASS_NAMES = ["a", "b", "hard", *(f"new{index}" for index in range(17))]
ID_CLASSES = CLASS_NAMES[:3]


class PixelSource(ModelSource):
    kind = "pixels"
    capabilities = ExtractorCapabilities({"pooled_features": (CHANNEL_COUNT,)})

    def __init__(self, preprocessing):
        self.preprocessing = preprocessing

    @classmethod
    def supports(cls, model):
        return model == "pixels"

    @classmethod
    def open(cls, request):
        defaults = {"size": IMAGE_SHAPE, "channels": 1, "mean": (0,), "std": (1,)}
        return cls(request.image_options.build_preprocessing(defaults))

    @classmethod
    def restore(cls, stored, model):
        return cls(stored.preprocessing)

    def create_session(self, required_features, device, precision):
        return PixelSession()


class PixelSession(ExtractorSession):
    def forward(self, batch):
        return {"pooled_features": (batch.to(torch.float32).reshape(-1, 5, CHANNEL_COUNT) - 128) / 20}


@pytest.fixture(scope="module", autouse=True)
def register_pixel_source():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(registry, "SOURCES", [PixelSource, *registry.SOURCES])
        yield


def sample_items(label, patient_count, rng, images_per_patient=1, correlation=0.0):
    """Return items of one class. The class `hard` has the largest variance, and novel classes lie near `a`."""
    mean, items = CLASS_MEANS[CLASS_NAMES.index(label)], []
    if label not in ID_CLASSES:
        mean = 0.6 * CLASS_MEANS[0] + mean
    for _ in range(patient_count):
        patient_id, patient_effect = str(rng.integers(2**62)), rng.normal(size=mean.shape)
        for _ in range(images_per_patient):
            noise = correlation**0.5 * patient_effect + (1 - correlation) ** 0.5 * rng.normal(size=mean.shape)
            features = mean + noise * (1.15 if label == "hard" else 1)
            pixels = (128 + 20 * features).clip(0, 255).round().astype(np.uint8).reshape(IMAGE_SHAPE)
            items.append(Item(f"{label}/{patient_id}", pixels, label=label, groups=(patient_id,)))
    return items


def sample_id_items(patients_per_class, rng, **options):
    return [item for label in ID_CLASSES for item in sample_items(label, patients_per_class, rng, **options)]


def fit_guard(items, **options):
    return demur.fit(DataSource(items), backbone="pixels", precision="fp32", **options)


def compute_deferral_rate(guard, items, **options):
    return (guard.score(DataSource(items), **options)["decision"] == "defer").mean()


def compute_scores(guard, items):
    return guard.score(DataSource(items))["score"]
