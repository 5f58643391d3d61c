"""demur's own tables as input: refused as labels until a person has reviewed rows, and then read exactly."""

import shutil

import numpy as np
import pandas as pd
import pytest
import tifffile
from embedding_population import EmbeddingPopulation
from PIL import Image

import demur
from demur import DemurError
from demur.data.decoding import decode_frames
from demur.data.sources import load_inputs, load_labeled_data, load_ood_inputs
from demur.data.tables import TableOptions
from demur.io.preprocessing import Preprocessing
from demur.io.records import OOD_LABEL

FOUND = """path,frame,score,p_value,found,group,label,decision,reason
in/a.png,0,9.5,0.001,true,1,round,defer,unlike the known classes
in/b.png,0,0.5,0.6,false,,round,accept,
in/c.png,0,7.5,0.002,true,2,lobed,accept,
in/d.png,0,8.5,0.002,true,3,lobed,defer,unlike the known classes
"""
FINDINGS = """path,frame,finding,strength,other,suggestion,other_frame,label,split,reason
in/a.png,0,duplicate,0.97,in/b.png,lobed,0,round,,a copy under another label
in/c.png,0,outlier,0.9,,,,round,,it is blank
in/a.png,0,label,0.6,,granular,,round,,it looks like the class granular
in/d.png,0,label,0.55,,round,,lobed,,it looks like the class round
in/b.png,0,label,0.04,,granular,,lobed,,it looks like the class granular
"""
SCORES = """path,frame,decision,label,confidence,score,p_value,reason,score_fusion
in/a.png,0,defer,round,0.6,9.5,0.001,unlike the known classes,9.5
in/b.png,0,accept,round,0.9,0.5,0.6,,0.5
"""


@pytest.fixture
def tables(tmp_path, monkeypatch):
    """The three tables by file name, also written to the working directory, beside their images."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in").mkdir()
    for name in "abcd":
        Image.new("RGB", (8, 8)).save(f"in/{name}.png")
    texts = {"found.csv": FOUND, "findings.csv": FINDINGS, "scores.csv": SCORES}
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
    return {name: pd.read_csv(name) for name in texts}


def load_labels(data, **options):
    """Return the label of each image, by the stem of its name."""
    items = load_labeled_data(data, TableOptions(**options)).listed_items
    assert all(isinstance(item.source, str) for item in items), items
    return {item.name[-5]: item.label for item in items}


def save_table(table, form):
    if form == "DataFrame":
        return table
    if form == "xlsx":
        table.to_excel("saved.xlsx", index=False, startrow=2)
        return "saved.xlsx"
    if form == "semicolons":
        table.rename(columns=str.upper).to_csv("saved.csv", sep=";", decimal=",", encoding="utf-8-sig", index=False)
    elif form == "reversed":
        table.iloc[::-1, ::-1].to_csv("saved.csv")
    else:
        table.drop(columns=["frame", "score", "p_value", "reason", "other"], errors="ignore").to_csv("saved.csv")
    return "saved.csv"


@pytest.mark.parametrize("form", ["DataFrame", "xlsx", "semicolons", "reversed", "fewer columns"])
def test_only_reviewed_rows_count_however_the_table_is_saved(form, tables):
    for name, advice in (("found", "group="), ("findings", "accept_suggestions="), ("scores", "label_column=")):
        table = tables[f"{name}.csv"]
        for unreviewed in (table, table.assign(review=None)):
            for load in (load_labeled_data, load_ood_inputs):
                with pytest.raises(DemurError, match=f"column 'review'.*{advice}"):
                    load(save_table(unreviewed, form), TableOptions())
        assert len(load_inputs(save_table(table, form), TableOptions()).items) == table["path"].nunique()
    found = tables["found.csv"]
    assert load_labels(save_table(found, form), group={1: "blast", 2: "Unknown"}) == {"a": "blast", "c": OOD_LABEL}
    assert load_labels(save_table(tables["findings.csv"], form), accept_suggestions=True) == {
        "a": "lobed",
        "d": "round",
    }
    reviewed = save_table(found.assign(review=["round", " UNKNOWN", "?", None]), form)
    assert load_labels(reviewed) == {"a": "round", "b": OOD_LABEL}
    assert load_labels(reviewed, group=["1=blast", "3=blast"]) == {"a": "round", "b": OOD_LABEL, "d": "blast"}
    assert [item.name for item in load_ood_inputs(reviewed, TableOptions()).items] == ["in/b.png"]


def test_label_column_must_be_a_persons(tables):
    table = tables["scores.csv"].assign(truth=["lobed", "round"])
    assert load_labels(table, label_column="truth") == {"a": "lobed", "b": "round"}
    with pytest.raises(DemurError, match="demur wrote the column 'label'"):
        load_labels(table, label_column="label")


def test_users_tables_with_similar_columns_keep_their_labels(tables):
    table = tables["scores.csv"][["path", "label", "confidence", "score"]]
    table = table.assign(decision=["accept", "reject"], group=[1, 2], review=["blurred", None])
    assert load_labels(table) == {"a": "round", "b": "round"}


def test_trimmed_table_with_reviews_is_not_read_by_its_predictions(tables):
    table = tables["scores.csv"][["path", "label"]].assign(review=["unknown", None])
    with pytest.raises(DemurError, match="'label' and 'review' could each be the label"):
        load_labels(table)
    assert load_labels(table, label_column="review") == load_labels(table[["path", "review"]]) == {"a": OOD_LABEL}


def test_invalid_reviews_and_options_are_rejected(tables, guard):
    found, findings = tables["found.csv"], tables["findings.csv"]
    for data, options, message in (
        (found, {"group": {4: "blast"}}, "no group 4; its groups: 1, 2, 3"),
        (found, {"group": "blast"}, "expected one N=CLASS"),
        (found, {"group": ["1=a", "1=b"]}, "both 'a' and 'b'"),
        (found, {"accept_suggestions": True}, "needs a table from demur.audit"),
        (findings, {"group": {1: "blast"}}, "needs a table from demur.discover"),
        (findings.tail(1), {"accept_suggestions": True}, "no suggestion with a strength of 0.5"),
        ("in", {"group": {1: "blast"}}, "no table"),
        (found.assign(review=["ok", None, None, None]), {}, "line 1: the review is 'ok'"),
        (findings.assign(review=["round", None, "lobed", None, None]), {}, "lines 1 and 3: in/a.png has two different"),
        (found.assign(path="<memory>"), {"group": {1: "blast"}}, "scored in memory"),
    ):
        with pytest.raises(DemurError, match=message):
            guard.learn(data, **options)


def test_every_command_refuses_predictions_as_labels(tables, run_cli, guard_file, cell_images, tmp_path):
    for arguments in (
        ("learn", guard_file, "found.csv", "-o", "new"),
        ("learn", guard_file, "--unknown", "found.csv", "-o", "new"),
        ("learn", guard_file, "findings.csv", "-o", "new"),
        ("fit", "scores.csv", "-o", "new"),
        ("train", "scores.csv", "-o", "new"),
        ("calibrate", guard_file, "scores.csv", "-o", "new"),
        ("evaluate", guard_file, "scores.csv"),
        ("evaluate", guard_file, cell_images / "test", "--unknown", "new=found.csv"),
        ("audit", "findings.csv", "-o", "new"),
    ):
        result = run_cli(*arguments)
        assert (result.returncode, "no person's review" in result.stderr) == (2, True), arguments
    assert not (tmp_path / "new").exists()


def test_paths_resolve_from_any_directory(tables, tmp_path, monkeypatch):
    def find_image(table_path, **options):
        (item,) = load_labeled_data(table_path, TableOptions(group={1: "blast"}, **options)).items
        return item.source

    for directory in ("out", "elsewhere/in"):
        (tmp_path / directory).mkdir(parents=True)
    shutil.move("found.csv", "out")
    assert find_image("out/found.csv") == "in/a.png"
    monkeypatch.chdir("out")
    assert (tmp_path / "in/a.png").samefile(find_image("found.csv"))
    monkeypatch.chdir("../elsewhere")
    shutil.copy("../in/a.png", "in")
    shutil.copy("../out/found.csv", "..")
    assert "ambiguous" in str(find_image("../found.csv"))
    assert (tmp_path / "in/a.png").samefile(find_image("../found.csv", images="../in"))


def decode_values(table, size=8, **options):
    """Return the label and the first pixel value, or the error, of each reviewed frame."""
    items = load_labeled_data(table, TableOptions()).items
    frames = decode_frames(enumerate(items), Preprocessing((size, size), **options), 0)
    return [(frame.item.label, frame.error or int(frame.pixels[0, 0, 0])) for frame in frames]


def test_review_applies_to_its_frame(guard, tmp_path):
    pixels = np.broadcast_to(np.uint8([10, 20, 30, 40, 50])[:, None, None], (5, 32, 32))
    tifffile.imwrite(tmp_path / "stack.tif", pixels)
    np.savez(tmp_path / "rows.npz", train_images=pixels)
    for name in ("stack.tif", "rows.npz"):
        table = guard.score(tmp_path / name)
        assert guard.score(table).equals(table)
        reviewed = table.assign(review=[None, "a", "b", "a", None])
        assert sorted(decode_values(reviewed)) == [("a", 20), ("a", 40), ("b", 30)]
    table = guard.score(tmp_path / "stack.tif", per="file").assign(frame=3)
    assert decode_values(table.assign(review="unknown")) == [(OOD_LABEL, 40)]
    assert len(decode_values(table.assign(review="a"))) == 5
    assert decode_values(table.assign(review="unknown", frame=9)) == [(OOD_LABEL, "the file has no frame 9")]


def test_review_applies_to_its_tile(guard, tmp_path):
    pixels = np.full((512, 512, 3), (190, 90, 160), np.uint8)
    pixels[:, 256:, 0] = 120
    pixels[:, :, 0] += (np.arange(512) // 128).astype(np.uint8)[:, None]
    resolution = {"resolution": (20_000, 20_000), "resolutionunit": "CENTIMETER"}
    with tifffile.TiffWriter(tmp_path / "slide.tif") as writer:
        for level, step in enumerate((1, 4)):
            writer.write(pixels[::step, ::step], tile=(128, 128), subfiletype=level, **resolution)
    table = guard.score(tmp_path / "slide.tif")
    reviewed = table.assign(review=np.where((table["x"] == 288) & (table["y"] == 128), "a", ""))
    assert decode_values(reviewed, 32) == [("a", 121)]
    assert "another tile size" in decode_values(reviewed.assign(frame=1), 64)[0][1]


@pytest.mark.parametrize("form", ["array", "npy", "table"])
def test_groups_of_embeddings_survive_sorting(form, tmp_path):
    population = EmbeddingPopulation(3, 32, 6, seed=0)
    guard = demur.fit(population.sample_known(300))
    vectors = np.r_[population.sample_known(60)[0], population.sample_novel(0, 20)]
    np.save(tmp_path / "vectors.npy", vectors)
    inputs, options = {
        "array": (vectors, {}),
        "npy": (tmp_path / "vectors.npy", {}),
        "table": (pd.DataFrame({"image": [f"cell{index}" for index in range(80)]}), {"embeddings": vectors}),
    }[form]
    table = demur.discover(guard, inputs, **options)
    expected = vectors[table["group"].fillna(0) == 1]
    assert len(expected) >= 15
    table = table.sort_values("score").tail(50)
    learned = guard.learn(table, group={1: "blast"}, embeddings=None if form == "npy" else vectors)
    assert sorted(learned.embed(expected).tolist()) == sorted(
        learned.memory.reviewed.pooled_features.flatten(1).tolist()
    )


def test_commands_chain_from_discover_and_audit(run_cli, guard, guard_file, cell_images, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(cell_images / "test", "incoming")
    (tmp_path / "out").mkdir()
    result = run_cli("discover", guard_file, "incoming", "-o", "out/found.csv", "--report", "found.html")
    assert "--group 1=CLASS" in result.stdout
    assert "--group 1=CLASS" in (tmp_path / "found.html").read_text()
    assert run_cli("learn", guard_file, "out/found.csv", "--group", "1=unknown", "-o", "new").returncode == 0
    assert (
        demur.load("new").id == guard.learn(unknown=list(pd.read_csv("out/found.csv").query("group == 1")["path"])).id
    )

    shutil.copytree(cell_images / "train", "train")
    shutil.copy(min((cell_images / "test" / "round").iterdir()), "train/round/unseen.png")
    shutil.copy("train/round/unseen.png", "train/lobed/mislabeled.png")
    backbone = ("--backbone", "test_resnet", "--weights", "none", "--size", 32, "--precision", "fp32")
    result = run_cli("audit", "train", "-o", "out/findings.csv", "--report", "audit.html", *backbone)
    assert "demur learn GUARD out/findings.csv --accept-suggestions" in result.stdout
    assert "--accept-suggestions" in (tmp_path / "audit.html").read_text()
    assert run_cli("learn", guard_file, "out/findings.csv", "--accept-suggestions", "-o", "new").returncode == 0
    assert demur.load("new").memory.reviewed.labels.tolist() == [guard.classes.index("round")]


def test_fit_makes_no_class_of_unknown_rows():
    vectors, labels = EmbeddingPopulation(3, 16, 6, seed=0).sample_known(150)
    table = demur.fit((vectors, labels)).score(vectors).assign(review=["unknown"] * 10 + ["a", "b"] * 70)
    guard = demur.fit(table, embeddings=vectors)
    assert (guard.classes, guard.memory.fitting.size) == (["a", "b"], 140)
