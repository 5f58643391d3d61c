"""A multi-label guard's labels in every consumer, and the metrics of each finding."""

import io
import json
from itertools import compress

import numpy as np
import pandas as pd
import pytest
import torch
from model_factory import write_transformers_model
from PIL import Image
from playwright.sync_api import expect
from scipy.stats import binomtest
from server_process import create_client, sign_in, to_form_files
from sklearn.metrics import recall_score, roc_auc_score
from tiny_model import MEAN, STD, TinyCNN
from torch import nn
from torch.utils.data import TensorDataset

import demur
from benchmarks.service_harness import ServiceProcess, write_series
from demur import DemurError
from demur.cases.repository import CaseRepository
from demur.data.classes import Classes
from demur.data.sources import load_labeled_data
from demur.data.tables import TableOptions
from demur.decision.aggregation import pool_probabilities
from demur.decision.labeling import Labeler
from demur.demo import synthetic
from demur.serialization.container import StoredFile
from demur.serialization.schema import GUARD_FILE

FINDINGS = ["granular", "lobed", "marker"]
THRESHOLDS = {"granular": 0.3, "lobed": 0.5, "marker": 0.7}


def join_findings(masks, names=FINDINGS):
    return ["|".join(compress(names, mask)) for mask in masks]


class FindingData:
    """Cells with the finding `granular`, `lobed` or neither, and independently a green `marker`, with their table."""

    def __init__(self, directory, count, seed):
        rng = np.random.default_rng(seed)
        cell_types, has_marker = rng.choice(synthetic.ID_CLASSES, count), rng.random(count) < 0.4
        self.images = np.stack([synthetic.draw_image(name, rng, 32) for name in cell_types])
        self.images[has_marker, :6, :6] = 90, 200, 90
        self.targets = np.column_stack([cell_types == "granular", cell_types == "lobed", has_marker])
        self.tensors = torch.tensor((self.images / 255 - MEAN) / STD).float().permute(0, 3, 1, 2)
        self.paths, self.table = [directory / f"{index:03}.png" for index in range(count)], directory / "labels.csv"
        for image, path in zip(self.images, self.paths, strict=True):
            Image.fromarray(image).save(path)
        pd.DataFrame({"path": self.paths, "label": join_findings(self.targets)}).to_csv(self.table, index=False)

    def predict(self, model):
        return model(self.tensors).sigmoid().detach().numpy().astype(float)


@pytest.fixture(scope="module")
def train_data(tmp_path_factory):
    return FindingData(tmp_path_factory.mktemp("train"), 160, 0)


@pytest.fixture(scope="module")
def test_data(tmp_path_factory):
    return FindingData(tmp_path_factory.mktemp("test"), 90, 1)


@pytest.fixture(scope="module")
def finding_model(train_data):
    torch.manual_seed(0)
    model, targets = TinyCNN(), torch.tensor(train_data.targets).float()
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(50):
        optimizer.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(model(train_data.tensors), targets).backward()
        optimizer.step()
    return model.eval()


@pytest.fixture(scope="module")
def fit_guard(train_data, finding_model):
    defaults = {"model": finding_model, "unseen": True, "size": 32}
    return lambda **options: demur.fit(train_data.table, **defaults | options)


@pytest.fixture(scope="module")
def finding_guard(fit_guard):
    return fit_guard(finding_thresholds="granular=0.3,marker=0.7")


@pytest.fixture(scope="module")
def guard_arguments(finding_guard, tmp_path_factory):
    """The command-line arguments that run `finding_guard`."""
    finding_guard.save(path := tmp_path_factory.mktemp("guard") / "findings.demur")
    (factory := path.with_name("model.py")).write_text(
        f"import runpy\nbuild = runpy.run_path({TinyCNN.forward.__code__.co_filename!r})['TinyCNN']\n"
    )
    return path, "--model", f"{factory}:build"


@pytest.fixture(scope="module")
def expected_labels(test_data, finding_model):
    labels = join_findings(test_data.predict(finding_model) > list(THRESHOLDS.values()))
    assert {"", "marker", "lobed|marker"} <= set(labels)
    return labels


def read_rows(text):
    return pd.read_csv(io.StringIO(text), keep_default_na=False)


def test_default_label_is_findings_above_one_half(fit_guard, test_data, finding_model):
    guard, probabilities = fit_guard(), test_data.predict(finding_model)
    table = guard.score(test_data.paths)
    assert table["label"].tolist() == join_findings(probabilities > 0.5)
    np.testing.assert_allclose(table["confidence"], np.maximum(probabilities, 1 - probabilities).min(1), atol=1e-5)
    assert guard.info()["finding_thresholds"] == dict.fromkeys(FINDINGS, 0.5)
    assert guard.summary()["reported"].keys() == set(FINDINGS)


@pytest.mark.parametrize(
    ("override", "thresholds"),
    [(0.02, [0.02] * 3), ({"LOBED": 0.99}, [0.3, 0.99, 0.7]), ("0.98,marker=0.01", [0.98, 0.98, 0.01])],
)
def test_override_keeps_other_thresholds(override, thresholds, finding_guard, test_data, finding_model):
    probabilities, table = test_data.predict(finding_model), finding_guard.score(test_data.paths)
    overridden = finding_guard.score(test_data.paths, finding_thresholds=override)
    assert overridden["label"].tolist() == join_findings(probabilities > thresholds) != table["label"].tolist()
    confidences = np.where(probabilities > thresholds, probabilities, 1 - probabilities).min(1)
    np.testing.assert_allclose(overridden["confidence"], confidences, atol=1e-5)
    assert overridden["decision"].equals(table["decision"])


def test_invalid_thresholds_are_rejected(finding_guard, guard, test_data):
    for value in (0, 30, "0.2,0.3,0.4", "marker=high", [0.2, 0.3, 0.4], float("nan")):
        with pytest.raises(DemurError, match="expected probabilities between 0 and 1"):
            finding_guard.score(test_data.paths[0], finding_thresholds=value)
    with pytest.raises(DemurError, match="did you mean 'marker'"):
        finding_guard.score(test_data.paths[0], finding_thresholds="markers=0.2")
    with pytest.raises(DemurError, match="is for a multi-label model"):
        guard.score(test_data.paths[0], finding_thresholds=0.2)


def test_every_consumer_gives_the_same_labels(
    finding_guard, guard_arguments, finding_model, test_data, expected_labels, run_cli, tmp_path
):
    assert read_rows(run_cli("score", *guard_arguments, test_data.table).stdout)["label"].tolist() == expected_labels
    finding_guard.score(test_data.table, output=tmp_path / "scores.csv", resume=True)
    assert read_rows((tmp_path / "scores.csv").read_text())["label"].tolist() == expected_labels
    with finding_guard.watch(finding_model) as session:
        finding_model(test_data.tensors)
    assert session.table()["label"].tolist() == expected_labels
    assert demur.explain(finding_guard, test_data.paths[:9], tmp_path / "maps")["label"].tolist() == expected_labels[:9]
    rows = create_client(finding_guard).post("/score", files=to_form_files(test_data.paths)).json()
    assert [row["label"] for row in rows] == expected_labels
    demur.export(finding_guard, tmp_path / "guard.onnx")
    assert demur.load(tmp_path / "guard.onnx").score(test_data.paths)["label"].tolist() == expected_labels


def test_thresholds_are_stored_and_kept(finding_guard, guard_arguments, test_data, run_cli):
    assert "granular 0.3, lobed 0.5, marker 0.7" in run_cli("info", guard_arguments[0]).stdout
    calibrated = finding_guard.calibrate(test_data.table, random_sample=True)
    assert calibrated.info()["calibration"]["image"] == len(test_data.paths)  # those with no finding too
    assert calibrated.learn(unknown=test_data.paths[:1]).info()["finding_thresholds"] == THRESHOLDS
    changed = finding_guard.calibrate(test_data.table, random_sample=True, finding_thresholds="lobed=0.1")
    assert changed.info()["finding_thresholds"] == THRESHOLDS | {"lobed": 0.1}
    assert changed.id != calibrated.id


def test_guard_stored_without_thresholds_uses_one_half(guard_arguments, finding_model, test_data, tmp_path):
    stored = GUARD_FILE.read(guard_arguments[0])
    metadata = {key: stored.metadata[key] for key in stored.metadata.keys() - {"finding_thresholds"}}
    metadata["classes"] = ["granular", "lobed|folded", "marker"]
    (tmp_path / "old.demur").write_bytes(GUARD_FILE.encode(StoredFile(metadata, stored.sections)))
    old_guard = demur.load(tmp_path / "old.demur", finding_model)
    table = old_guard.score(test_data.paths)
    names = ["granular", "lobed/folded", "marker"]
    assert table["label"].tolist() == join_findings(test_data.predict(finding_model) > 0.5, names)
    assert old_guard.info() == metadata
    table[["path", "label"]].to_csv(tmp_path / "labels.csv", index=False)
    assert demur.evaluate(old_guard, tmp_path / "labels.csv")["accuracy"] == 1


def test_finding_on_one_frame_is_kept(finding_guard, test_data, expected_labels, tmp_path):
    def write_stack(indices, name):
        first, *others = (Image.fromarray(test_data.images[index]) for index in indices)
        first.save(tmp_path / name, save_all=True, append_images=others)
        return tmp_path / name

    normal_indices = [index for index, label in enumerate(expected_labels) if not label]
    stack = write_stack([expected_labels.index("lobed"), expected_labels.index("marker"), normal_indices[0]], "a.tif")
    # The guard was calibrated on single images, so the service merges the decisions on the frames.
    assert create_client(finding_guard).post("/verdict", files=to_form_files([stack])).json()["label"] == "lobed|marker"
    stacks = [write_stack(range(start, start + 3), f"{start}.tif") for start in range(0, 90, 3)]
    calibrated = finding_guard.calibrate(stacks, unlabelled=True, random_sample=True)
    frames = calibrated.score(stack, probabilities=True).filter(like="probability_")
    for per in ("file", "series"):
        table = calibrated.score(stack, per=per, probabilities=True)
        assert table["label"].tolist() == ["lobed|marker"]
        assert table.filter(like="probability_").iloc[0].equals(frames.max())


def test_evaluate_merges_true_findings_of_a_series(finding_guard, tmp_path):
    rows = []
    for seed in range(20):
        cell_types = ["round", "lobed", "granular"] if seed % 2 else ["round"] * 3
        paths = write_series(tmp_path / str(seed), cell_types, seed)
        rows += [(path, name.replace("round", "")) for path, name in zip(paths, cell_types, strict=True)]
    pd.DataFrame(rows, columns=["path", "label"]).to_csv(table := tmp_path / "series.csv", index=False)
    calibrated = finding_guard.calibrate(table, random_sample=True)
    findings = demur.evaluate(calibrated, table, per="series")["per_finding"]
    assert [finding["positives"] for finding in findings.values()] == [10, 10, 0]
    assert (findings["marker"]["auroc"], findings["marker"]["sensitivity"]) == (None, None)


def test_no_finding_output_is_not_a_finding():
    classes = Classes(("Edema", "No Finding", "Mass"), multi_label=True)
    probabilities = np.array([[0.1, 0.9, 0.2], [0.6, 0.7, 0.5]])
    assert Labeler(classes).predict_labels(probabilities) == ["", "Edema"]
    assert pool_probabilities(probabilities, classes) == (0.6, 0.7, 0.5)


def test_finding_metrics_match_scikit_learn(
    guard_arguments, finding_guard, finding_model, test_data, run_cli, tmp_path
):
    targets = test_data.targets ^ (np.random.default_rng(0).random(test_data.targets.shape) < 0.15)
    table = pd.DataFrame({"path": test_data.paths, "label": join_findings(targets[:, ::-1], FINDINGS[::-1])})
    table.to_csv(tmp_path / "noisy.csv", index=False)
    outputs = "--json", tmp_path / "metrics.json", "--report", tmp_path / "report.html", "--no-images"
    stdout = run_cli("evaluate", *guard_arguments, tmp_path / "noisy.csv", *outputs).stdout
    metrics, page = json.loads((tmp_path / "metrics.json").read_text()), (tmp_path / "report.html").read_text()
    probabilities = test_data.predict(finding_model)
    predicted = probabilities > list(THRESHOLDS.values())
    is_accepted = (finding_guard.score(test_data.paths)["decision"] == "accept").to_numpy()
    recalls = []
    for name, target, prediction, scores in zip(FINDINGS, targets.T, predicted.T, probabilities.T, strict=True):
        finding = metrics["per_finding"][name]
        assert finding["auroc"] == pytest.approx(roc_auc_score(target, scores), abs=1e-3)
        assert finding["auroc_interval"][0] < finding["auroc"] < finding["auroc_interval"][1]
        for key, side in (("sensitivity", True), ("specificity", False)):
            recalls.append(recall_score(target, prediction, pos_label=side))
            exact = binomtest(int(np.sum(prediction[target == side] == side)), int(np.sum(target == side)))
            assert finding[key] == pytest.approx(recalls[-1])
            assert finding[f"{key}_interval"] == pytest.approx(exact.proportion_ci())
            accepted_recall = recall_score(target[is_accepted], prediction[is_accepted], pos_label=side)
            assert finding[f"{key}_when_accepted"] == pytest.approx(accepted_recall)
            cell = "{:.1f} ({:.1f}–{:.1f})".format(*100 * np.r_[recalls[-1], exact.proportion_ci()])
            assert cell in stdout
            assert cell in page
    assert metrics["balanced_accuracy"] == pytest.approx(np.mean(recalls))
    is_correct = (predicted == targets).all(1)
    assert (~is_correct & (predicted & targets).any(1)).any()  # some images have one finding right, and another wrong
    assert metrics["accuracy"] == pytest.approx(is_correct.mean())
    assert metrics["outcomes"]["known"]["accepted_wrong"]["count"] == np.sum(is_accepted & ~is_correct)
    assert metrics["per_class"]["No Finding"]["images"] == np.sum(~targets.any(1))


@pytest.mark.parametrize("encoding", ["names", "indicators"])
def test_table_without_cooccurring_findings_keeps_normal_rows(encoding, finding_guard, test_data, tmp_path):
    is_kept = test_data.targets.sum(1) < 2
    targets = test_data.targets[is_kept]
    columns = dict(zip(FINDINGS, targets.T.astype(int), strict=True))
    table = pd.DataFrame({"label": join_findings(targets)} if encoding == "names" else columns)
    table.assign(path=np.array(test_data.paths)[is_kept]).to_csv(tmp_path / "labels.csv", index=False)
    metrics = demur.evaluate(finding_guard, tmp_path / "labels.csv")
    assert (metrics["images"], metrics["errors"]) == (len(targets), 0)
    assert metrics["per_finding"]["marker"]["negatives"] == np.sum(~targets[:, 2])


def test_reviewed_scores_are_read_back(finding_guard, test_data, expected_labels, tmp_path):
    table = finding_guard.score(test_data.paths)
    reviews = [label or "No Finding" for label in expected_labels[:60]] + [""] * 30
    table.assign(review=reviews).to_csv(tmp_path / "scores.csv", index=False)
    metrics = demur.evaluate(finding_guard, tmp_path / "scores.csv")
    assert (metrics["images"], metrics["accuracy"]) == (60, 1)  # an empty review is not a review of no finding


def test_separator_in_class_name(fit_guard, test_data, tmp_path):
    with pytest.raises(DemurError, match=r"'a\|b' contains '\|'"):
        fit_guard(model=TinyCNN(4), classes=[*FINDINGS, "a|b"])
    classes = Classes(("a|b", "c"))  # a single-label guard keeps the name, and reads it back as one class
    pd.DataFrame({"path": test_data.paths[:3], "label": ["a|b", "c", ""]}).to_csv(tmp_path / "t.csv", index=False)
    items = classes.interpret_items(load_labeled_data(tmp_path / "t.csv", TableOptions()).items)
    assert classes.encode([item.label for item in items]).tolist() == [0, 1, -1]


def test_wrong_finding_order_is_rejected(fit_guard):
    with pytest.raises(DemurError, match=r"do not appear to be in the order.*'granular,lobed,marker'"):
        fit_guard(classes="marker,lobed,granular")


class FindingHeads(nn.Module):
    """Computes each probability separately, so that no linear layer holds all the logits."""

    def __init__(self, model, activation):
        super().__init__()
        self.stages, self.activation = model.stages, activation
        self.heads = nn.ModuleList(nn.Linear(24, 1) for _ in FINDINGS)
        for index, head in enumerate(self.heads):
            head.load_state_dict({key: value[[index]] for key, value in model.fc.state_dict().items()})

    def forward(self, images):
        features = self.stages(images).mean((2, 3))
        return torch.cat([self.activation(head(features)) for head in self.heads], 1)


def test_sigmoid_is_not_applied_twice(fit_guard, finding_model, test_data):
    table = fit_guard(model=FindingHeads(finding_model, torch.sigmoid)).score(test_data.paths, probabilities=True)
    np.testing.assert_allclose(table.filter(like="probability_"), test_data.predict(finding_model), atol=1e-5)
    with pytest.raises(DemurError, match="all lie between 0 and 1"):
        fit_guard(model=FindingHeads(finding_model, nn.functional.hardsigmoid))


def test_single_logit_is_one_finding(finding_model, test_data, tmp_path):
    model = TinyCNN(1).eval()
    state = finding_model.state_dict()
    model.load_state_dict({key: value[2:] if key.startswith("fc.") else value for key, value in state.items()})
    labels = join_findings(test_data.targets[:, 2:], ["marker"])
    pd.DataFrame({"path": test_data.paths, "label": labels}).to_csv(tmp_path / "marker.csv", index=False)
    guard = demur.fit(tmp_path / "marker.csv", model=model, multi_label=True, unseen=True, size=32)
    table, probabilities = guard.score(test_data.paths, probabilities=True), test_data.predict(model)
    assert table["label"].tolist() == join_findings(probabilities > 0.5, ["marker"])
    np.testing.assert_allclose(table["probability_marker"], probabilities[:, 0], atol=1e-5)
    dataset = TensorDataset(test_data.tensors, torch.tensor(test_data.targets[:, 2]).long())
    from_dataset = demur.fit(dataset, model=model, classes="marker", multi_label=True, unseen=True)
    assert from_dataset.score(dataset)["label"].equals(table["label"])
    assert demur.evaluate(from_dataset, dataset)["per_finding"]["marker"]["positives"] == test_data.targets[:, 2].sum()
    assert demur.fit(dataset, model=model, classes="marker", unseen=True).summary()["accuracy"] > 0.9
    binary = demur.fit(dataset, model=model, classes="clean,marker", multi_label=True, unseen=True)
    assert binary.score(dataset)["label"].tolist() == np.where(probabilities[:, 0] > 0.5, "marker", "clean").tolist()


def test_hugging_face_problem_type(cell_images, test_data, tmp_path):
    def fit_with_problem_type(problem_type, data=cell_images / "val", **options):
        config = json.loads((tmp_path / "config.json").read_text()) | {"problem_type": problem_type}
        (tmp_path / "config.json").write_text(json.dumps(config))
        return demur.fit(data, model=f"hf:{tmp_path}", unseen=True, **options)

    model, processor = write_transformers_model(tmp_path)
    logits = model(**processor(list(test_data.images), return_tensors="pt")).logits.detach()
    guard = fit_with_problem_type("multi_label_classification")
    table = guard.score(test_data.paths, probabilities=True)
    np.testing.assert_allclose(table.filter(like="probability_"), logits.sigmoid(), atol=1e-4)
    assert table["label"].tolist() == join_findings(table.filter(like="probability_").to_numpy() > 0.5, guard.classes)
    table = fit_with_problem_type("single_label_classification").score(test_data.paths, probabilities=True)
    np.testing.assert_allclose(table.filter(like="probability_"), logits.softmax(1), atol=1e-4)
    with pytest.raises(DemurError, match="single_label_classification"):
        fit_with_problem_type("single_label_classification", multi_label=True)
    with pytest.raises(DemurError, match="'regression', so its outputs are not class scores"):
        fit_with_problem_type("regression")
    model.config.problem_type = "regression"
    with pytest.raises(DemurError, match="regression"):
        demur.fit(cell_images / "val", model=model, unseen=True, size=32)


def test_reviews_of_findings_reach_trend_and_learn(finding_guard, test_data, expected_labels, tmp_path):
    repository = CaseRepository.open_or_create(tmp_path / "store")
    client = create_client(finding_guard, repository, sample_rate=1)
    rows = client.post("/score", files=to_form_files(test_data.paths)).json()
    accepted_rows = [row for row in rows if row["decision"] == "accept"]
    normal, double = ([row["case"] for row in accepted_rows if row["label"] == label] for label in ("", "lobed|marker"))
    reviews = [
        (normal[0], {"review": "confirm"}, "No Finding"),
        (normal[1], {"label": "no finding"}, "No Finding"),
        (double[0], {"label": "Marker | lobed"}, "lobed|marker"),
        (double[1], {"label": "lobed"}, "lobed"),
        (normal[2], {"label": "Mass|marker"}, "marker|Mass"),
    ]
    for case, body, expected in reviews:
        assert client.post(f"/cases/{case}/review", json=body).json()["review"] == expected
    assert client.post(f"/cases/{normal[3]}/review", json={"label": "|"}).status_code == 422
    assert client.get("/classes").json() == [*FINDINGS, "Mass"]
    (week,) = client.get("/trend").json()["weeks"]
    assert (week["checked"], week["wrong"]) == (5, 2)
    learned = finding_guard.learn(tmp_path / "store").info()["history"]["learned"]
    assert (learned["reviewed"], learned["examples"]) == (3, 2)


def test_review_page_toggles_findings(guard_arguments, test_data, expected_labels, page, tmp_path):
    with ServiceProcess(*guard_arguments, "--store", tmp_path / "store", "--sample", 1) as server:
        (row,) = server.client.post("/score", files=to_form_files([test_data.paths[expected_labels.index("")]])).json()
        page.goto(f"{server.url}/review")
        sign_in(page, "t")
        expect(page.locator("#confirm")).to_contain_text("guess: No Finding")
        page.fill("#reviewer", "Ann")
        page.press("#reviewer", "Enter")
        page.keyboard.type("31")
        page.click("#classes button >> nth=1")
        page.click("#classes button >> nth=0")
        expect(page.locator("#classes [aria-pressed=true]")).to_have_text(["2lobed", "3marker"])
        page.keyboard.press("Enter")
        expect(page.locator("#case-count")).to_have_text("No case is waiting")
        assert server.client.get(f"/cases/{row['case']}").json()["review"] == "lobed|marker"
