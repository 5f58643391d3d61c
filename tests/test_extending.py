"""The extension points in docs/architecture.md: each takes one class or module, and one entry in a registry."""

import json
import sys
import types

import numpy as np
import onnxruntime
import pytest
import torch
from fastapi.testclient import TestClient
from PIL import Image

import demur
from demur import DemurError
from demur.decision import policy
from demur.decision.criteria import Criterion
from demur.detectors.base import Detector
from demur.detectors.registry import DETECTORS
from demur.guard import get_predictor
from demur.io import registry as format_registry
from demur.models import registry as model_registry
from demur.models.extractor import ExtractorCapabilities, ExtractorSession, ModelSource
from demur.models.features import POOLING_NAMES, HookPoint, compute_pooled_features
from demur.server.app import create_app
from demur.stats.accumulators import Moments


def test_custom_file_format(guard, cell_images, tmp_path, monkeypatch):
    module = types.ModuleType("raw_format")
    module.read = lambda file: iter([np.frombuffer(file.stream.read()[4:], np.uint8).reshape(32, 32, 3)])
    monkeypatch.setitem(sys.modules, "raw_format", module)
    raw_format = format_registry.FileFormat("raw_format", (".raw",), b"RAW!")
    monkeypatch.setattr(format_registry, "FORMATS", [raw_format, *format_registry.FORMATS])
    png_path = next((cell_images / "test" / "round").iterdir())
    for name in ("a.raw", "no suffix"):
        (tmp_path / name).write_bytes(b"RAW!" + Image.open(png_path).tobytes())
    assert guard.score(tmp_path)["score"].tolist() == pytest.approx([guard.score(png_path)["score"][0]] * 2, abs=1e-2)


class ColorHistogramSource(ModelSource):
    """A feature extractor without a network: a 27-bin color histogram for each cell of a 4×4 grid."""

    kind = "color-histogram"
    capabilities = ExtractorCapabilities({"pooled_features": (27,)})

    def __init__(self, preprocessing):
        self.preprocessing = preprocessing

    @classmethod
    def supports(cls, model):
        return model == "color-histogram"

    @classmethod
    def open(cls, request):
        return cls(request.image_options.build_preprocessing({"size": (32, 32)}))

    @classmethod
    def restore(cls, stored, model):
        return cls(stored.preprocessing)

    def create_session(self, required_features, device, precision):
        return ColorHistogramSession()


class ColorHistogramSession(ExtractorSession):
    def forward(self, batch):
        histograms = np.eye(27)[batch.numpy() // 86 @ [9, 3, 1]].reshape(-1, 4, 8, 4, 8, 27).mean((2, 4))
        hook_point = HookPoint("", 0, "tokens", 27, (4, 4))
        return {"pooled_features": compute_pooled_features(torch.tensor(histograms).flatten(1, 2), hook_point)}


def test_custom_feature_source(run_cli, cell_images, tmp_path, monkeypatch):
    monkeypatch.setattr(model_registry, "SOURCES", [ColorHistogramSource, *model_registry.SOURCES])
    fitted = demur.fit(cell_images / "train", backbone="color-histogram", detectors="all", device="cpu")
    assert {"fusion", "energy", "knn", "vim"} <= set(fitted.detectors)
    assert not {"odin", "gram"} & set(fitted.detectors)
    fitted.save(tmp_path / "guard")
    guard = demur.load(tmp_path / "guard")
    result = demur.evaluate(guard, cell_images / "test", {"far_ood": cell_images / "foreign"}, device="cpu")
    assert result["balanced_accuracy"] > 0.9
    assert result["unknown"]["far_ood"]["detectors"]["fusion"]["deferred"] == 1
    assert demur.drift(guard, cell_images / "foreign", device="cpu")["drifted"]
    assert "color-histogram" in run_cli("info", tmp_path / "guard").stdout
    result.save_report(tmp_path / "report.html")
    with pytest.raises(DemurError, match="saliency maps need gradients"):
        demur.explain(guard, cell_images / "foreign", tmp_path / "maps", device="cpu")


def get_channel_means(features):
    return features["pooled_features"][:, POOLING_NAMES.index("mean")]


class ChebyshevDetector(Detector):
    required_features = fitting_features = ("pooled_features",)

    def compute_statistics(self, batch):
        return {"moments": Moments.from_rows(get_channel_means(batch.features), diagonal=True)}

    def fit(self, statistics, head):
        self.register_buffers(mean=statistics["moments"].mean)

    def forward(self, features):
        return (get_channel_means(features) - self.mean).abs().amax(1)


def test_custom_detector(cell_images, tiny_backbone_options, tmp_path, monkeypatch):
    monkeypatch.setitem(DETECTORS, "chebyshev", ChebyshevDetector)
    demur.fit(cell_images / "train", detectors="chebyshev", **tiny_backbone_options).save(tmp_path / "guard")
    assert set(demur.load(tmp_path / "guard").score(cell_images / "foreign")["decision"]) == {"defer"}


class DeferFirstClassCriterion(Criterion):
    @classmethod
    def from_context(cls, context):
        return cls()

    def compute_pass_mask(self, batch):
        return batch.probabilities[:, 0] < 0.5

    def format_reason(self, prediction):
        return "needs confirmation"


def test_custom_criterion_applies_in_every_interface(run_cli, guard, guard_file, cell_images, tmp_path, monkeypatch):
    directory = cell_images / "test" / guard.classes[0]
    paths = sorted(directory.iterdir())
    assert (guard.score(directory)["decision"] == "accept").mean() > 0.7
    monkeypatch.setattr(policy, "CRITERIA", [*policy.CRITERIA, DeferFirstClassCriterion])
    guard = demur.load(guard_file)  # the fixture's guard has cached its policy
    table = guard.score(directory)
    assert table["reason"].mode()[0] == "needs confirmation"
    deferral_rate = (table["decision"] == "defer").mean()
    assert run_cli("score", guard_file, directory).stdout.count(",defer,") == len(paths) * deferral_rate

    json_path = tmp_path / "evaluation.json"
    run_cli("evaluate", guard_file, cell_images / "test", "--unknown", f"same={directory}", "--json", json_path)
    metrics = json.loads(json_path.read_text())
    assert metrics["per_class"][guard.classes[0]]["deferred"] == deferral_rate
    assert metrics["unknown"]["same"]["detectors"]["fusion"]["deferred"] == deferral_rate
    assert demur.drift(guard, directory)["deferred_share"] == deferral_rate

    client = TestClient(create_app(get_predictor(guard)), base_url="http://127.0.0.1")
    rows = client.post("/score", files=[("files", (path.name, path.read_bytes())) for path in paths]).json()
    assert [row["reason"] for row in rows] == table["reason"].tolist()

    demur.export(guard, tmp_path / "guard.onnx")
    images = np.stack([Image.open(path) for path in paths])
    (is_deferred,) = onnxruntime.InferenceSession(tmp_path / "guard.onnx").run(["defer"], {"images": images})
    assert is_deferred.tolist() == (table["decision"] == "defer").tolist()
