"""Tests on the real images under DEMUR_DATA. The default backbone is downloaded once."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import demur
from demur.guard import get_predictor


def test_fit_evaluate_discover_and_learn_on_skin(real_data_directory):
    guard = demur.fit(real_data_directory / "skin" / "train.csv")
    assert "int8" in guard.state.calibration
    ood_sets = {name: real_data_directory / "other" / name for name in ("skin_phone", "chest_xray")}
    result = demur.evaluate(guard, real_data_directory / "skin" / "test.csv", ood_sets)
    aurocs = {name: metrics["detectors"]["fusion"]["auroc"] for name, metrics in result["unknown"].items()}
    assert aurocs["novel"] > 0.77
    assert aurocs["skin_phone"] > 0.97
    assert aurocs["chest_xray"] > 0.999
    assert result["balanced_accuracy"] > 0.68
    assert 0.02 < result["false_alarms"] < 0.08
    assert (
        guard.score(real_data_directory / "full_size")["decision"].tolist()[4:] == ["defer"] * 2
    )  # the two tissue tiles

    rows = pd.read_csv(real_data_directory / "skin" / "test.csv").drop_duplicates("lesion_id")
    paths = real_data_directory / "skin" / "images" / (rows["image_id"] + ".jpg")
    id_paths, novel = paths[rows["dx"].isin(guard.classes)][::4].tolist(), paths[rows["dx"] == "vasc"].tolist()
    table = demur.discover(guard, id_paths + novel[:20])
    assert demur.metrics.auroc(table["score"][:-20], table["score"][-20:]) > 0.95
    assert table["found"][-20:].sum() > 3 * table["found"][:-20].sum()
    before, after = (
        version.score(novel[20:])["decision"] == "defer" for version in (guard, guard.learn(unknown=novel[:20]))
    )
    assert after.mean() > before.mean() + 0.1  # with a tenth of the false-alarm rate


def test_inverted_x_rays_are_deferred(real_data_directory):
    with np.load(real_data_directory / "medmnist" / "pneumoniamnist.npz") as file:
        images, labels = file["train_images"][:200], file["train_labels"][:150, 0]
    guard = demur.fit(list(zip(images, map(str, labels), strict=False)))
    assert (guard.score(list(255 - images[150:]))["decision"] == "defer").mean() >= 0.95


@pytest.mark.parametrize("name", ["train.csv", "isic2019_ground_truth.csv"])
def test_spreadsheet_variants_give_the_same_guard(name, real_data_directory, tiny_backbone_options, tmp_path):
    table = pd.read_csv(real_data_directory / "skin" / name)
    table.to_excel(tmp_path / "excel.xlsx", index=False, startrow=2)
    table.to_csv(tmp_path / "unicode.txt", sep="\t", index=False, encoding="utf-16")
    semicolon_csv = table.to_csv(sep=";", decimal=",", index=False, lineterminator="\r\n")
    (tmp_path / "european.csv").write_bytes(f"Läsionen;;\r\n;;\r\n{semicolon_csv};;\r\n".encode("utf-8-sig"))
    guards = set()
    for path in (real_data_directory / "skin" / name, *sorted(tmp_path.iterdir())):
        guard = demur.fit(
            path, images=real_data_directory / "skin" / "images", detectors="energy", **tiny_backbone_options
        )
        guards.add((tuple(guard.classes), guard.id))
    assert len(guards) == 1
    assert "UNK" not in guard.classes


@pytest.mark.parametrize(("name", "image_count"), [("pneumoniamnist", 624), ("breastmnist", 156)])
def test_medmnist_files_fit(name, image_count, real_data_directory, tiny_backbone_options):
    path = real_data_directory / "medmnist" / f"{name}.npz"
    result = demur.evaluate(demur.fit(path, **tiny_backbone_options), path)
    assert result["images"] == image_count
    assert result["balanced_accuracy"] > 0.6


def test_small_cells_get_saliency_maps(real_data_directory):
    names = ("basophil", "monocyte", "neutrophil")
    files = [
        (path, name)
        for name in names
        for path in sorted((real_data_directory / "blood" / "train" / name).iterdir())[:20]
    ]
    guard = demur.fit([(Image.open(path), name) for path, name in files], precision="fp32")
    small_cells = [
        np.asarray(Image.open(path))
        for path in sorted((real_data_directory / "blood" / "test" / "erythroblast").iterdir())[:8]
    ]
    maps = get_predictor(guard).create_job().backend.compute_saliency(np.stack(small_cells))
    assert (maps.max((1, 2)) == 1).all()
