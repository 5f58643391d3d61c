"""Guards that take precomputed embeddings instead of images."""

import io

import numpy as np
import pandas as pd
import pytest
import torch
from fastapi.testclient import TestClient
from model_factory import CLASSES, make_embeddings
from torch.utils.data import DataLoader, TensorDataset

import demur
from demur import DemurError
from demur.guard import get_predictor
from demur.server.app import create_app

EMBEDDINGS, LABELS = make_embeddings(150, 0)


@pytest.fixture(scope="module")
def embedding_guard():
    return demur.fit((EMBEDDINGS, LABELS))


@pytest.fixture
def data_directory(tmp_path, monkeypatch):
    """The working directory, with a .npy file and a table for each of train and test. A quarter of test is OOD."""
    monkeypatch.chdir(tmp_path)
    splits = {"train": (EMBEDDINGS, LABELS), "test": make_embeddings(80, 1, (0, 1, 2, 3))}
    for split, (embeddings, labels) in splits.items():
        np.save(f"{split}.npy", embeddings)
        pd.DataFrame({"Diagnosis": labels, "Patient": np.arange(len(labels)) // 2}).to_csv(f"{split}.csv", index=False)
    return tmp_path


def test_all_input_types_give_same_scores(embedding_guard):
    label_indices = torch.tensor([CLASSES.index(label) for label in LABELS])
    dataset = TensorDataset(torch.from_numpy(EMBEDDINGS), label_indices)
    expected = embedding_guard.score(EMBEDDINGS[:30])
    assert expected["frame"].tolist() == list(range(30))
    for data in ((EMBEDDINGS.astype(float), pd.Series(LABELS)), dataset.tensors, dataset, DataLoader(dataset, 32)):
        np.testing.assert_allclose(demur.fit(data).score(EMBEDDINGS[:30])["score"], expected["score"], atol=1e-3)
    for inputs in (torch.from_numpy(EMBEDDINGS[:30]), list(EMBEDDINGS[:30])):
        assert embedding_guard.score(inputs)["score"].equals(expected["score"])
    assert len(embedding_guard.score(EMBEDDINGS[0])) == 1


def test_unit_range_embeddings_are_not_treated_as_pixels():
    scaled = (EMBEDDINGS - EMBEDDINGS.min()) / np.ptp(EMBEDDINGS)
    guard = demur.fit((scaled, LABELS))
    assert guard.score(scaled)["label"].tolist() == LABELS


def test_patient_ids_and_labels_are_optional():
    assert demur.fit((EMBEDDINGS, LABELS, np.arange(150) // 3)).info()["calibration"]["patient"] == 50
    guard = demur.fit(EMBEDDINGS)
    assert guard.classes == ["unlabelled"]
    assert (guard.score(make_embeddings(20, 2, [4])[0])["decision"] == "defer").all()
    with pytest.raises(DemurError, match="no label"):
        demur.fit((EMBEDDINGS, [None, *LABELS[1:]]))


def test_cli_commands_accept_embeddings(run_cli, data_directory):
    assert run_cli("fit", "train.csv", "--embeddings", "train.npy", "-o", "guard").returncode == 0
    assert demur.load("guard").info()["calibration"]["patient"] == 75
    scores = pd.read_csv(io.StringIO(run_cli("score", "guard", "test.npy").stdout))
    assert (scores["decision"][3::4] == "defer").all()
    assert (scores["label"] == pd.read_csv("test.csv")["Diagnosis"]).mean() == 0.75
    table_args = "test.csv", "--embeddings", "test.npy"
    table_output = run_cli("score", "guard", *table_args, "--keep", "patient").stdout
    assert pd.read_csv(io.StringIO(table_output))["score"].equals(scores["score"])
    assert "novel" in run_cli("evaluate", "guard", *table_args).stdout
    assert "DRIFT" in run_cli("drift", "guard", *table_args).stdout
    assert "look new" in run_cli("discover", "guard", *table_args, "-o", "discoveries.csv").stdout
    assert run_cli("calibrate", "guard", *table_args, "-o", "recalibrated").returncode == 0
    assert run_cli("learn", "guard", *table_args, "-o", "updated").returncode == 0
    assert demur.load("updated").classes == [*CLASSES, "new"]


@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
def test_title_and_blank_rows_do_not_shift_embeddings(delimiter, embedding_guard, data_directory):
    rows = [delimiter.join([f"slide{index}.png", label]) for index, label in enumerate(LABELS)]
    lines = ["Our cohort", "", delimiter.join(["File", "LABEL"]), *rows[:9], delimiter, *rows[9:], ""]
    (data_directory / "cohort.csv").write_text("\n".join(lines))
    guard = demur.fit("cohort.csv", embeddings="train.npy")
    table = guard.score("cohort.csv", embeddings=EMBEDDINGS)
    assert table["score"].equals(embedding_guard.score(EMBEDDINGS)["score"])
    assert table["path"][12] == "slide12.png"


def test_embeddings_option_does_not_apply_to_calibration_data(data_directory):
    np.save("val.npy", make_embeddings(60, 5)[0])
    guard = demur.fit("train.csv", embeddings="train.npy", calibrate_on="val.npy")
    assert guard.info()["calibration"]["image"] == 60


def test_invalid_embedding_files_are_rejected(run_cli, data_directory, cell_images):
    def run_fit(data, embeddings, output="guard"):
        return run_cli("fit", data, "--embeddings", embeddings, "-o", output).stderr

    np.save("objects.npy", np.array([{"a": 1}]), allow_pickle=True)
    np.save("3d.npy", np.zeros((4, 5, 6)))
    (data_directory / "truncated.npy").write_bytes((data_directory / "train.npy").read_bytes()[:900])
    assert "150 rows" in run_fit("train.csv", "test.npy")
    assert "can be read" in run_fit("train.csv", "objects.npy")
    assert "N×D" in run_fit("train.csv", "3d.npy")
    assert "can be read" in run_fit("train.csv", "truncated.npy")
    assert "also an input" in run_fit("train.csv", "train.npy", output="train.npy")
    assert "goes with one table" in run_fit(cell_images / "train", "train.npy")


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        (LABELS, {"size": 32}, r"^size=.*vectors"),
        (LABELS, {"backbone": "test_resnet", "weights": "none"}, r"needs images.*data.*embeddings"),
        (LABELS, {"detectors": "gram"}, "cannot be used"),
        (LABELS[1:], {}, "150 vectors"),
    ],
)
def test_invalid_fit_arguments_are_rejected(labels, options, message):
    with pytest.raises(DemurError, match=message):
        demur.fit((EMBEDDINGS, labels), **options)


def test_invalid_inputs_give_error_rows(embedding_guard, guard, data_directory, cell_images):
    with_nan = EMBEDDINGS[:3].copy()
    with_nan[1, 4] = np.nan
    assert embedding_guard.score(with_nan)["decision"].tolist()[1] == "error"
    assert "39 numbers" in embedding_guard.score(EMBEDDINGS[:2, 1:])["reason"][0]
    assert "takes embeddings" in embedding_guard.score(cell_images / "foreign")["reason"][0]
    assert "takes images" in guard.score("train.npy")["reason"][0]


def test_server_scores_npy_upload(embedding_guard, data_directory):
    client = TestClient(create_app(get_predictor(embedding_guard)), base_url="http://127.0.0.1")
    rows = client.post("/score", files={"files": (data_directory / "test.npy").read_bytes()}).json()
    assert [row["decision"] for row in rows] == embedding_guard.score("test.npy")["decision"].tolist()


def test_embed_output_fits_another_guard(guard, cell_images):
    paths = sorted((cell_images / "train").glob("*/*"))
    embeddings = guard.embed(paths)
    stored_features = guard.memory.fitting.pooled_features.flatten(1)
    np.testing.assert_allclose(np.sort(embeddings, 0), np.sort(stored_features, 0), atol=1e-4)
    second_guard = demur.fit((embeddings, [path.parent.name for path in paths]))
    assert (second_guard.score(guard.embed(cell_images / "foreign"))["decision"] == "defer").all()
    with pytest.raises(DemurError, match="missing"):
        guard.embed([paths[0], "missing.png"])
