"""Guard and memory files: old formats, ids, corruption and atomic writes."""

import copy
import json
import resource
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from dicom_factory import make_dicom, save_dicom
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from tiny_model import TinyCNN

import demur
from demur import DemurError, stored_keys
from demur.models.heads import ShrinkageLDA
from demur.serialization.container import StoredFile
from demur.serialization.schema import GUARD_FILE
from demur.stats.accumulators import BottomKSample
from demur.utils.outputs import write_atomically

FIXTURES = Path(__file__).with_name("fixtures")


def load_fixture_guard(name):
    model = None
    if name.endswith("own"):
        model, tensors = TinyCNN(), load_file(FIXTURES / f"{name}.demur")
        model.load_state_dict({key[6:]: value for key, value in tensors.items() if key.startswith("model/")})
    return demur.load(FIXTURES / f"{name}.demur", model), model


@pytest.mark.parametrize("model_type", ["own", "probe"])
@pytest.mark.parametrize("version", [1, 2])
def test_every_format_loads_and_reproduces_its_scores(version, model_type, tmp_path):
    expected = json.loads((FIXTURES / f"format-{version}.json").read_text())
    images = np.array(expected["images"], np.uint8).repeat(8, 1).repeat(8, 2)
    guard, model = load_fixture_guard(f"format-{version}-{model_type}")
    table = guard.score(images, precision="fp32")
    for column, values in expected["guards"][model_type].items():
        if isinstance(values[0], str):
            assert table[column].tolist() == values
        else:
            np.testing.assert_allclose(table[column], values, rtol=0.002, atol=1e-3, err_msg=column)
    assert (guard.memory is not None) == (version == 2 and model_type == "own")
    guard.save(tmp_path / "again")
    reloaded = demur.load(tmp_path / "again", model)
    assert reloaded.score(images, precision="fp32").equals(table)
    assert reloaded.info() == guard.info()


def test_format_1_guard_can_be_recalibrated(run_cli, cell_images):
    guard, _ = load_fixture_guard("format-1-probe")
    assert json.loads(run_cli("info", FIXTURES / "format-1-probe.demur", "--json").stdout) == guard.info() | {
        "format": 1
    }
    assert guard.state.calibration["fp32"].labels is None
    recalibrated = guard.calibrate(cell_images / "val", unlabelled=True, random_sample=True)
    assert len(recalibrated.state.calibration["fp32"].probabilities) == 120


def test_id_changes_with_anything_that_affects_decisions(guard, guard_file, cell_images, tiny_backbone_options):
    options = tiny_backbone_options | {"detectors": guard.detectors}
    assert demur.load(guard_file).id == demur.fit(cell_images / "train", **options).id == guard.id
    changes = [{"false_alarm": 0.1}, {"seed": 1}, {"resize": "pad"}, {"detectors": guard.detectors[::-1]}]
    variants = [demur.fit(cell_images / "train", **options | change) for change in changes] + [
        guard.calibrate(cell_images / "val")
    ]
    assert len({guard.id, *(variant.id for variant in variants)}) == 6


def test_calibration_table_holds_labels_and_probabilities(guard, cell_images):
    table = guard.calibrate(cell_images / "val").state.calibration["fp32"]
    rows = guard.score(cell_images / "val").sort_values("score")
    order = np.argsort(table.scores[:, 0])
    assert [guard.classes[label] for label in table.labels[order]] == [Path(path).parent.name for path in rows["path"]]
    np.testing.assert_allclose(table.probabilities.max(1)[order], rows["confidence"], atol=1e-4)


def test_memory_reproduces_the_lda(guard, guard_file, cell_images):
    loaded = demur.load(guard_file).calibrate(cell_images / "val")
    memory, state = loaded.memory, loaded.state
    sample_shape = memory.fitting.pooled_features.shape
    assert sample_shape in {tensor.shape for tensor in load_file(f"{guard_file}.memory").values()}
    assert sample_shape not in {tensor.shape for tensor in load_file(guard_file).values()}
    features = state.classifier.heads({"pooled_features": memory.calibration.pooled_features})
    scores = state.calibration["fp32"].scores[:, 0]
    np.testing.assert_allclose(state.detectors["fusion"](features), scores, rtol=1e-3, atol=1e-2)
    positions = torch.arange(len(memory.fitting.labels))
    sample = BottomKSample.from_rows(len(positions), positions, memory.fitting.pooled_features, memory.fitting.labels)
    refitted = ShrinkageLDA().fit({"moments": memory.moments, "sample": sample})
    torch.testing.assert_close(refitted.state_dict(), state.classifier.heads.lda.state_dict())


def test_scoring_does_not_need_the_memory(guard, guard_file, cell_images, tmp_path, caplog):
    expected, path, memory = guard.score(cell_images / "foreign"), tmp_path / "guard", tmp_path / "guard.memory"
    guard.calibrate(cell_images / "val").save(path)
    other_memory, valid_memory = memory.read_bytes(), guard_file.with_name("cells.demur.memory").read_bytes()
    shutil.copy(guard_file, path)
    for content, message in ((other_memory, "belongs to the guard"), (valid_memory[:5000], "truncated"), (None, None)):
        memory.write_bytes(content) if content else memory.unlink()
        caplog.clear()
        loaded = demur.load(path)
        assert loaded.memory is None
        assert message in caplog.text if message else not caplog.records
        assert loaded.score(cell_images / "foreign").equals(expected)


def rewrite_metadata(source, target, **changes):
    stored = GUARD_FILE.read(source)
    target.write_bytes(GUARD_FILE.encode(StoredFile(stored.metadata | changes, stored.sections)))
    return target


@pytest.mark.parametrize("change", [{"a_later_setting": 1}, {"extractor": "later"}, {"detectors": ["later"]}])
def test_unknown_keys_are_rejected(change, guard_file, tmp_path):
    with pytest.raises(DemurError, match=r"later.*upgrade demur"):
        demur.load(rewrite_metadata(guard_file, tmp_path / "guard", **change))


def test_corrupt_files_are_rejected(guard_file, tmp_path):
    content, path = guard_file.read_bytes(), tmp_path / "guard"
    flipped = content[:-99] + bytes([content[-99] ^ 1]) + content[-98:]
    for changed, message in (
        (content[: len(content) // 2], "truncated"),
        (b"", "not a demur guard"),
        (b"path,label\n" * 9, "not a demur guard"),
        (flipped, "damaged"),
        (content.replace(b'\\"format\\": 3', b'\\"format\\": 7'), "upgrade demur"),
    ):
        path.write_bytes(changed)
        with pytest.raises(DemurError, match=message):
            demur.load(path)
    save_file({"weight": torch.zeros(1)}, path)
    with pytest.raises(DemurError, match="weights="):
        demur.load(path)


@pytest.mark.parametrize("is_released_format", [False, True])
def test_any_changed_tensor_name_is_rejected(is_released_format, tmp_path, caplog):
    original, path = FIXTURES / "3c98cda" / "embeddings.demur", tmp_path / "guard"
    if not is_released_format:
        demur.load(original).save(original := tmp_path / "original")

    def iter_damaged(file):
        content = file.read_bytes()
        for name in (f'"{key}"'.encode() for key in load_file(file)):
            yield content.replace(name, name[:-2] + b'Z"')
            yield content.replace(name, b'"Z' + name[2:])

    for content in iter_damaged(original):
        path.write_bytes(content)
        with pytest.raises(DemurError, match="damaged"):
            demur.load(path)
    shutil.copy(original, path)
    for content in iter_damaged(Path(f"{original}.memory")):
        Path(f"{path}.memory").write_bytes(content)
        caplog.clear()
        assert demur.load(path).memory is None
        assert "damaged" in caplog.text


def test_changed_dtype_or_shape_is_rejected(tmp_path):
    content = GUARD_FILE.encode(StoredFile({"format": 3}, {"probe": {"weight": np.zeros((2, 3), np.float32)}}))
    for old, new in ((b"F32", b"I32"), (b"[2,3]", b"[3,2]")):
        (tmp_path / "guard").write_bytes(content.replace(old, new))
        with pytest.raises(DemurError, match="damaged"):
            GUARD_FILE.read(tmp_path / "guard")


def test_guard_file_cannot_name_code_or_a_download(guard, guard_file, tmp_path):
    for name in ("hf-hub:someone/model", "os.py:system"):
        rewrite_metadata(guard_file, tmp_path / "guard", architecture=guard.info()["architecture"] | {"name": name})
        with pytest.raises(DemurError, match="no model called"):
            demur.load(tmp_path / "guard")


def test_user_model_must_have_the_stored_weights(fit_user_model_guard, model, tmp_path):
    fit_user_model_guard().save(tmp_path / "guard")
    with pytest.raises(DemurError, match="model="):
        demur.load(tmp_path / "guard")
    changed = copy.deepcopy(model)
    changed.fc.bias.data[0] += 1e-3
    with pytest.raises(DemurError, match=r"(?s)weights differ.*fc\.bias"):
        demur.load(tmp_path / "guard", changed)


def test_guard_file_holds_no_file_name_or_dicom_tag(tiny_backbone_options, tmp_path):
    for index, pixels in enumerate(np.random.default_rng(0).integers(256, size=(40, 8, 8), dtype=np.uint8)):
        data = make_dicom(pixels, PatientID=f"SECRET{index}", SeriesInstanceUID=f"1.2.777888.{index}")
        save_dicom(data, tmp_path / "SECRET" / "ab"[index % 2] / f"SECRET{index}.dcm")
    demur.fit(tmp_path / "SECRET", **tiny_backbone_options).save(tmp_path / "guard")
    written = (tmp_path / "guard").read_bytes() + (tmp_path / "guard.memory").read_bytes()
    assert not any(word in written for word in (b"SECRET", b"777888", tmp_path.name.encode()))
    with safe_open(tmp_path / "guard", "pt") as file:
        assert json.loads(file.metadata()["demur"])["format"] == 3


def test_full_disk_or_interrupt_keeps_the_previous_file(guard, tmp_path):
    path, limits = tmp_path / "guard", resource.getrlimit(resource.RLIMIT_FSIZE)
    path.write_bytes(b"earlier")
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(DemurError, match="cannot write"):
            guard.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    with pytest.raises(KeyboardInterrupt), write_atomically(path) as temporary_path:
        temporary_path.write_bytes(b"half")
        raise KeyboardInterrupt
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"earlier"]


def test_buffer_without_a_stored_key_cannot_be_saved(guard):
    state = copy.deepcopy(guard.state)
    state.detectors["fusion"].register_buffer("renamed", torch.zeros(1))
    with pytest.raises(KeyError, match="renamed"):
        state.to_stored()


def test_stored_key_maps_are_invertible():
    for keys in (*stored_keys.BUFFERS.values(), stored_keys.GRAPH_VALUES, stored_keys.FEATURE_SAMPLE):
        values = {name.replace("*", "12"): index for index, name in enumerate(keys)}
        assert stored_keys.decode_keys(stored_keys.encode_keys(values, keys), keys) == values
