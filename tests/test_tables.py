"""Label tables, split directories and MedMNIST archives, in the forms in which users save them."""

import shutil
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import demur
from demur import DemurError
from demur.data.sources import load_labeled_data
from demur.data.tables import TableOptions

HEADER = ["image_id", "dx", "patient_id"]
ROWS = [["0012", "NA", "p1"], ["0013", "None", "p1"], ["é, b", "mélanome", "p2"]]
EXPECTED = [("0012.png", "NA"), ("0013.JPG", "None"), ("é, b.png", "mélanome")]


@pytest.fixture(scope="module")
def csv_path(tmp_path_factory):
    """The path for a table, in a directory that has empty image files for `ROWS`."""
    root = tmp_path_factory.mktemp("table")
    (root / "sub").mkdir()
    for name, _ in EXPECTED:
        (root / "sub" / name).touch()
    return root / "t.csv"


def load_items(path):
    return load_labeled_data(path, TableOptions()).listed_items


def load_names_and_labels(path):
    return [(Path(item.name).name, item.label) for item in load_items(path)]


def format_csv(rows, delimiter=",", newline="\n"):
    return "".join(delimiter.join(f'"{cell}"' if delimiter in cell else cell for cell in row) + newline for row in rows)


@given(
    delimiter=st.sampled_from(",;\t"),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"]),
    title_rows=st.sampled_from([[], [["Export of lesions, 2024"], []], [["Image", "", ""]], [["sep=;"]]]),
    format_name=st.sampled_from([str, str.upper, lambda name: f" {name.replace('_', ' ').title()} "]),
    blank_rows=st.sampled_from([[], [[]], [["", "", ""]]]),
)
def test_csv_dialects_give_same_items(csv_path, delimiter, newline, encoding, title_rows, format_name, blank_rows):
    rows = [*title_rows, list(map(format_name, HEADER)), ROWS[0], *blank_rows, *ROWS[1:], *blank_rows]
    csv_path.write_bytes(format_csv(rows, delimiter, newline).encode(encoding))
    assert load_names_and_labels(csv_path) == EXPECTED


def test_workbook_with_cover_sheet(csv_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes"])
    sheet = workbook.create_sheet()
    for row in [["Title"], [], HEADER, *ROWS]:
        sheet.append(row)
    workbook.save(csv_path.with_suffix(".xlsx"))
    assert load_names_and_labels(csv_path.with_suffix(".xlsx")) == EXPECTED


@pytest.mark.parametrize("cell", ["sub\\0012.png", "./sub/0012", "C:\\data\\SUB\\0012.PNG", "0012.png"])
def test_path_spellings_resolve_to_same_file(csv_path, cell):
    csv_path.write_text(f"path,label\n{cell},a\n")
    assert load_names_and_labels(csv_path) == [("0012.png", "a")]


@pytest.mark.parametrize("positive", ["1", "1.0", "1,0", "TRUE"])
def test_one_hot_labels_with_unused_column(csv_path, positive):
    csv_path.write_text(f"image;MEL;NV;UNK\n0012;{positive};0;0\n0013;0;{positive};0\n")
    assert load_names_and_labels(csv_path) == [("0012.png", "MEL"), ("0013.JPG", "NV")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        ("image,label\n", "no rows"),
        ("a,b\n0012,x\n", "image_column="),
        ("image,b\n0012,x\n", "label_column="),
        ("image,dx,target\n0012,x,1\n", "could each be the label"),
        ("image,label,Label\n0012,x,y\n", "two columns"),
        ("image,label\n0012,x,y\n", "line 2"),
        ("image,label,split\n0012,x,train\n0013,x,tset\n", "line 3"),
        ('image,label\n0012,"x\n0013,y\n', "quote"),
    ],
)
def test_invalid_table_error_names_cause(csv_path, content, message):
    csv_path.write_text(content)
    with pytest.raises(DemurError, match=message):
        load_items(csv_path)


def test_totals_row_does_not_affect_one_hot_detection(csv_path):
    csv_path.write_text("image,MEL,NV\n0012,1,0\n0013,0,1\nTotal,7,1\n")
    assert load_names_and_labels(csv_path)[:2] == [("0012.png", "MEL"), ("0013.JPG", "NV")]


def test_short_utf_8_table_is_not_decoded_as_windows_1252(csv_path):
    csv_path.write_text("image,A,B\n0012,\N{MINUS SIGN}1.0,1.0\n", encoding="utf-8")
    (item,) = load_items(csv_path)
    assert (item.label, item.columns["A"]) == ("B", "\N{MINUS SIGN}1.0")


def test_windows_1252_character_late_in_large_table(csv_path):
    csv_path.write_text("image,label,note\n" + f"0012,a,{'x' * 1000}\n" * 300 + "0013,é,\n", encoding="cp1252")
    assert load_items(csv_path)[-1].label == "é"


@pytest.mark.parametrize("content", ["image,label\n0012,黒色腫\n".encode("shift_jis"), bytes(range(256))])
def test_unsupported_encoding_is_rejected(csv_path, content):
    csv_path.write_bytes(content)
    with pytest.raises(DemurError, match="save it as UTF-8"):
        load_items(csv_path)


def test_float_and_integer_patient_ids_are_equal(csv_path):
    csv_path.write_text("image,label,patient\n0012,a,12.0\n0013,a,12\n")
    assert {item.groups for item in load_items(csv_path)} == {("patient 12",)}


def test_oversized_table_is_rejected(csv_path, monkeypatch):
    monkeypatch.setattr("demur.data.tables.MAX_TABLE_BYTES", 10)
    csv_path.write_text(format_csv([HEADER, *ROWS]))
    with pytest.raises(DemurError, match="past the limit"):
        load_items(csv_path)


@pytest.fixture
def training_table(cell_images):
    files = sorted((cell_images / "train").glob("*/*.png"))
    return pd.DataFrame({"image": map(str, files), "label": [file.parent.name for file in files]})


@pytest.fixture
def fit_on_table(tiny_backbone_options, tmp_path):
    def fit(table, **options):
        table.to_csv(tmp_path / "t.csv", index=False)
        return demur.fit(tmp_path / "t.csv", **tiny_backbone_options | options)

    return fit


def test_shuffled_table_with_mixed_case_matches_directory_fit(training_table, fit_on_table, guard, cell_images, caplog):
    training_table.loc[[0, 1], "label"] = "Granular "
    table_guard = fit_on_table(training_table.sample(frac=1, random_state=0))
    assert "'Granular'" in caplog.text
    assert table_guard.classes == guard.classes
    expected = guard.score(cell_images / "test")["score"]
    np.testing.assert_allclose(table_guard.score(cell_images / "test")["score"], expected, atol=1e-4)


def test_invalid_rows_raise_unless_skipped(training_table, fit_on_table, tmp_path):
    (tmp_path / "broken.png").write_bytes(b"x")
    training_table.loc[0, "label"] = ""
    training_table.loc[[1, 2], "image"] = ["missing.png", "broken.png"]
    with pytest.raises(DemurError, match=r"(?s)3 of the images.*no label.*missing\.png.*line 3.*broken\.png"):
        fit_on_table(training_table)
    assert fit_on_table(training_table, skip_bad=True).info()["history"]["images"]["fit"] == len(training_table) - 3


def test_split_directories_are_detected(cell_images, tiny_backbone_options, tmp_path):
    for split, alias in (("train", "Train"), ("val", "valid"), ("test", "test")):
        shutil.copytree(cell_images / split, tmp_path / alias)
    guard = demur.fit(tmp_path, **tiny_backbone_options)
    assert guard.classes == ["granular", "lobed", "round"]
    assert guard.info()["history"]["images"] == {"fit": 210, "tune": 0, "calibrate": 120}
    assert demur.evaluate(guard, tmp_path)["images"] == 60


def test_small_classes_and_too_few_images(training_table, fit_on_table, cell_images):
    assert fit_on_table(training_table[:72]).classes == ["granular", "lobed"]
    single_class_guard = fit_on_table(training_table[:70], detectors="all")
    assert set(single_class_guard.score(cell_images / "foreign")["decision"]) == {"defer"}
    with pytest.raises(DemurError, match="at least 19 indep"):
        fit_on_table(training_table[::12])
    with pytest.raises(DemurError, match="at least 999 indep"):
        fit_on_table(training_table, false_alarm=0.001)
    with pytest.raises(DemurError, match="not a class"):
        fit_on_table(training_table, hold_out="lobde")


@pytest.mark.parametrize(
    ("size", "channel_shape", "label_shape", "order"),
    [(28, (), (5, 1), "C"), (64, (3,), (5,), "F"), (128, (), (5,), "F"), (224, (3,), (5, 1), "C")],
)
def test_medmnist_layouts(size, channel_shape, label_shape, order, tmp_path):
    images = np.random.default_rng(0).integers(256, size=(5, size, size, *channel_shape), dtype=np.uint8)
    labels = np.array([0, 1, 2, 1, 0], np.uint8).reshape(label_shape)
    arrays = {"train_labels": labels, "test_images": images[:1], "test_labels": labels[:1]}
    np.savez_compressed(tmp_path / "a.npz", train_images=np.asarray(images, order=order), **arrays)
    items = load_items(tmp_path / "a.npz")
    assert [(item.label, item.split) for item in items] == [*((label, "train") for label in "01210"), ("0", "test")]
    np.testing.assert_array_equal([item.source() for item in items[:5]], images)


def test_pickled_arrays_are_rejected(tmp_path):
    np.savez(tmp_path / "a.npz", train_images=np.zeros((1, 4, 4), np.uint8), train_labels=np.array([{}], object))
    with pytest.raises(DemurError, match="plain arrays"):
        load_items(tmp_path / "a.npz")
