"""Tables in the layouts of CheXpert and ChestX-ray14, and patient ids that appear only in file paths."""

import cProfile
import json
import pstats
import shutil
from pathlib import Path

import pytest
from tiny_model import TinyCNN, build_dataset
from torch.utils.data import DataLoader

import demur
from demur import DemurError
from demur.benchmarking.datasets import DatasetCatalog
from demur.benchmarking.protocol import read_protocol
from demur.data.sources import load_labeled_data
from demur.data.tables import TableOptions

CHEXPERT_HEADER = "Path,Sex,Age,Frontal/Lateral,AP/PA,No Finding,Edema,Fracture\n"
CHESTXRAY14_HEADER = (
    "Image Index,Finding Labels,Follow-up #,Patient ID,Patient Age,Patient Gender,View Position,"
    "OriginalImage[Width,Height],OriginalImagePixelSpacing[x,y],\n"
)


def create_empty_files(root, names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def load_items(data, **options):
    return list(load_labeled_data(data, TableOptions(**options)).items)


def write_chexpert_table(root, findings):
    """Write a row and an empty image for each entry of `findings`, and return the table's path and the images'."""
    names = [f"Set-v1/train/patient{row // 2:05}/study{row % 2}/view1.jpg" for row in range(len(findings))]
    create_empty_files(root, names)
    rows = [f"{name},Female,{row},Frontal,AP,{findings[row]}\n" for row, name in enumerate(names)]
    (root / "Set-v1/train.csv").write_text(CHEXPERT_HEADER + "".join(rows))
    return root / "Set-v1/train.csv", [root / name for name in names]


def test_uncertain_findings_count_as_absent(tmp_path, caplog):
    table, files = write_chexpert_table(tmp_path, ["1.0,,0.0", ",1.0,1.0", ",-1.0,1.0", ",1.0,-1.0", ",-1.0,"])
    items = load_items(table, group_pattern=r"patient\d+")
    assert [item.label for item in items] == [("No Finding",), ("Edema", "Fracture"), ("Fracture",), ("Edema",), ()]
    assert [item.source for item in items] == list(map(str, files))
    assert [item.groups[0][-1] for item in items] == list("00112")
    assert "3 cells are -1" in caplog.text
    assert [item.label for item in load_items(table, label_column="fracture, edema")][:2] == [(), ("Fracture", "Edema")]


@pytest.mark.parametrize("cell", ["n/a", "?", "yes", "2", "0.5", "#REF!"])
def test_invalid_indicator_cell_fails_only_its_row(cell, tmp_path):
    create_empty_files(tmp_path, [f"{row}.png" for row in range(6)])
    rows = [f"{row},{row % 3},{row % 2},{1 - row % 2},{cell if row == 3 else 0}\n" for row in range(5)]
    (tmp_path / "t.csv").write_text("image,visit,A,B,C\n" + "".join(rows) + "5,2,0,0,1\n")
    items = load_items(tmp_path / "t.csv")
    assert [item.label for item in items] == list("BABABC")
    errors = [str(item.source) for item in items if isinstance(item.source, DemurError)]
    assert errors == [f"the column 'C' has {cell!r}; expected 1, 0, -1 or a blank (t.csv, line 5)"]


def test_skip_bad_never_drops_whole_class(cell_images, tiny_backbone_options, guard, tmp_path):
    files = sorted((cell_images / "val").glob("*/*.png"))
    rows = [[str(file), *(str(int(file.parent.name == name)) for name in guard.classes)] for file in files]

    def fit_on_rows(**options):
        (tmp_path / "t.csv").write_text("\n".join(map(",".join, [["image", *guard.classes], *rows])))
        return demur.fit(tmp_path / "t.csv", **tiny_backbone_options | options)

    rows[0][3] = "n/a"
    with pytest.raises(DemurError, match=r"'round' has 'n/a'.*line 2"):
        fit_on_rows()
    assert fit_on_rows(skip_bad=True).classes == guard.classes
    for row in rows[80:]:
        row[0] += ".missing"
    rows[-1][0], rows[-1][3] = str(files[-1]), "x"
    with pytest.raises(DemurError, match="every image of the class 'round'"):
        fit_on_rows(skip_bad=True)


@pytest.mark.parametrize("classes", [["Edema", "Effusion"], ["Edema", "Effusion", "No Finding"]])
def test_pipe_separated_findings(classes, cell_images, tiny_backbone_options, tmp_path):
    labels = ["Edema|Effusion", "No Finding", "Effusion", "Edema"]
    files = sorted((cell_images / "val").glob("*/*.png"))
    rows = [f"{file},{labels[row % 4]},0,{row // 2},58,M,PA,2682,2749,0.143,0.143,\n" for row, file in enumerate(files)]
    (table := tmp_path / "Data_Entry_2017.csv").write_text(CHESTXRAY14_HEADER + "".join(rows))
    first_item = load_items(table)[0]
    assert (first_item.label, first_item.groups) == (("Edema", "Effusion"), ("Patient ID 0",))
    guard = demur.fit(table, model=TinyCNN(len(classes)), unseen=True, size=32)
    assert guard.classes == classes
    assert guard.info()["multi_label"]
    assert demur.evaluate(guard, table)["images"] == len(files)
    with pytest.raises(DemurError, match=r"several labels.*Edema, Effusion"):
        demur.fit(table, **tiny_backbone_options)


@pytest.mark.parametrize("directory_name", ["Set-v1", "renamed"])
def test_path_resolution_is_linear_in_row_count(directory_name, tmp_path):
    def count_calls(row_count):
        table, files = write_chexpert_table(tmp_path / str(row_count), [",1.0,1.0"] * row_count)
        for file in files[::10]:
            file.unlink()
        directory = table.parent.rename(table.parent.with_name(directory_name))
        with cProfile.Profile() as profile:
            items = load_items(directory / table.name)
        expected = [str(directory / file.relative_to(table.parent)) for row, file in enumerate(files) if row % 10]
        assert [item.source for item in items if isinstance(item.source, str)] == expected
        return pstats.Stats(profile).total_calls

    count_calls(10)  # triggers the lazy imports
    baseline = count_calls(100)
    assert count_calls(400) < 4.4 * baseline


def test_ambiguous_file_name_is_an_error(tmp_path):
    create_empty_files(tmp_path, ["x/mel/1.jpg", "x/nv/1.jpg"])
    (tmp_path / "t.csv").write_text("image,label\n1.jpg,a\nmel/1,a\nbcc/1.jpg,a\n")
    ambiguous, unique, missing = (str(item.source) for item in load_items(tmp_path / "t.csv"))
    assert "could be" in ambiguous
    assert unique == str(tmp_path / "x/mel/1.jpg")
    assert "no such image" in missing


@pytest.mark.parametrize("pattern", [r"p\d+", r"^(p\d+)_", r"/(p\d+)_\d", r"p9/data/\w/(\w+)_"])
def test_group_pattern_ignores_match_above_root(pattern, tmp_path):
    create_empty_files(tmp_path / "p9/data", ["a/p1_0.png", "a/p2_0.png", "b/p1_1.png"])
    items = load_items(tmp_path / "p9/data", group_pattern=pattern)
    assert [item.groups for item in items] == [("path p1",), ("path p2",), ("path p1",)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"group_pattern": "p("}, "not a regular expression"),
        ({"group_pattern": r"p\d_"}, r"(?s)no id in 1 of 2 paths.*other\.png"),
        ({"group_pattern": ""}, "no id in 2 of 2"),
        ({"group_pattern": "p", "group_column": "none"}, "not both"),
    ],
)
def test_invalid_group_pattern_is_rejected(options, message, tmp_path):
    create_empty_files(tmp_path, ["a/p1_0.png", "a/other.png"])
    with pytest.raises(DemurError, match=message):
        load_items(tmp_path, **options)


@pytest.fixture
def ten_patient_directory(cell_images, tmp_path):
    for index, file in enumerate(sorted((cell_images / "val").glob("*/*.png"))):
        (tmp_path / "data" / file.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copy(file, tmp_path / "data" / file.parent.name / f"p{index % 10}_{index}.png")
    return tmp_path / "data"


def test_every_command_applies_group_pattern(ten_patient_directory, guard_file, run_cli, tmp_path):
    pattern = "--group-pattern", r"(p\d+)_"
    backbone = "--backbone", "test_resnet", "--weights", "none", "--size", 32
    for command in (("fit", *backbone), ("train", *backbone), ("calibrate", guard_file)):
        result = run_cli(*command, ten_patient_directory, "-o", tmp_path / "g", *pattern)
        assert "found 10" in result.stderr, result.stderr
    for command in ("evaluate", "drift"):
        run_cli(command, guard_file, ten_patient_directory, "--json", tmp_path / f"{command}.json", *pattern)
        assert json.loads((tmp_path / f"{command}.json").read_text())["patients"] == 10


def test_group_pattern_on_data_loader(ten_patient_directory):
    data = build_dataset(ten_patient_directory)
    groups = [item.groups for item in load_items(DataLoader(data, 7), group_pattern=r"(p\d+)_")]
    assert groups == [(f"path {Path(path).name[:2]}",) for path, _ in data.samples]
    with pytest.raises(DemurError, match="shuffled"):
        load_items(DataLoader(data, 7, shuffle=True), group_pattern=r"(p\d+)_")


def test_protocol_splits_by_group_pattern_when_file_names_are_equal(tmp_path):
    write_chexpert_table(tmp_path, ["1.0,,", ",1.0,"] * 100)
    text = "[datasets.x]\npath = 'Set-v1/train.csv'\ngroup_pattern = 'patient\\d+'\n[[tasks]]\nname = 't'\nknown = 'x'"
    (tmp_path / "p.toml").write_text(text)
    splits = [item.split for item in DatasetCatalog(read_protocol(tmp_path / "p.toml"), tmp_path).load_labeled("x")]
    assert splits[::2] == splits[1::2]
    assert 20 <= splits.count("test") <= 60
    (tmp_path / "p.toml").write_text(text.replace("patient", "("))
    with pytest.raises(DemurError, match="not a regular expression"):
        read_protocol(tmp_path / "p.toml")
