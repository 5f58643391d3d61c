"""Decoder isolation: a crash, a hang or a special file produces an error row and never ends the run."""

import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from fastapi.testclient import TestClient
from faulty_format import MAGIC
from PIL import Image
from pydicom import uid
from reader_helpers import disable_workers
from sample_files import write_dicom, write_sample_files

from demur.data.decoding import decode_frames
from demur.errors import use_cli_syntax
from demur.guard import get_predictor
from demur.io import isolation, reader, registry
from demur.io.preprocessing import Preprocessing
from demur.io.records import Item
from demur.server.app import create_app

TESTS_DIRECTORY = Path(__file__).parent
PREPROCESSING = Preprocessing((8, 8))
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


@pytest.fixture(autouse=True)
def registered_faulty_format(monkeypatch):
    monkeypatch.setattr(registry, "FORMATS", [registry.FileFormat("faulty_format", (), MAGIC), *registry.FORMATS])


def read_actions(actions):
    """Return the frames of a `faulty_format` file that lists `actions`."""
    return reader.read_frames(Item("faulty", MAGIC + actions.encode()), PREPROCESSING)


def get_outcomes(frames):
    """Return the error of each frame, or else its pixel value, which is the index of its action."""
    return [frame.error or int(frame.pixels[0, 0, 0]) for frame in frames]


def get_worker_pid():
    (frame,) = read_actions("frame")
    return frame.tags["pid"]


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().split()[2] != "Z"
    except OSError:
        return False


def wait_until(condition):
    for _ in range(1000):
        if condition():
            return True
        time.sleep(0.02)
    return False


@pytest.mark.parametrize(
    ("fault", "expected_error"),
    [
        ("crash", "crashed (Segmentation fault"),
        ("exit", "crashed (exit status 1)"),
        ("hang", "stopped after 2 seconds"),
        pytest.param("allocate", "too much memory", marks=linux_only),
    ],
)
def test_decoder_fault_produces_one_error_frame(fault, expected_error, monkeypatch):
    get_worker_pid()
    monkeypatch.setattr(reader, "BASE_TIMEOUT_SECONDS", 2 if fault == "hang" else 30)
    *earlier_outcomes, error = get_outcomes(read_actions(f"frame frame {fault} frame"))
    assert earlier_outcomes == [0, 1]
    assert expected_error in error
    assert get_outcomes(read_actions("frame")) == [0]


def test_slow_consumer_does_not_time_out(monkeypatch):
    get_worker_pid()
    monkeypatch.setattr(reader, "BASE_TIMEOUT_SECONDS", 0.5)
    frames = read_actions("frame frame")
    first = next(frames)
    time.sleep(0.8)
    assert [frame.tags["pid"] for frame in frames] == [first.tags["pid"]]


def test_crashed_file_keeps_series_uid():
    (frame,) = read_actions("crash")
    assert frame.tags == {"SeriesInstanceUID": "1.2.3"}


def test_crash_of_reused_worker_is_retried():
    assert get_outcomes(read_actions("corrupt frame")) == [1]
    assert get_outcomes(read_actions("frame abort_if_corrupted frame")) == [0, 2]
    os.kill(get_worker_pid(), signal.SIGKILL)
    assert get_outcomes(read_actions("frame")) == [0]


def test_workers_are_silent_torch_free_and_reused(capfd):
    isolation.stop_workers()
    (frame,) = read_actions("print frame")
    assert capfd.readouterr() == ("", "")
    assert not frame.tags["torch"]
    os.kill(frame.tags["pid"], signal.SIGINT)
    assert get_worker_pid() == frame.tags["pid"] != os.getpid()


def test_closed_generator_cancels_task_and_releases_worker(tmp_path):
    pid = next(read_actions(f"frame touch:{tmp_path}/marker crash")).tags["pid"]
    assert get_worker_pid() == pid
    assert not (tmp_path / "marker").exists()


def test_concurrent_generators():
    generators = [read_actions("frame " * 3) for _ in range(4)]
    assert [get_outcomes(step) for step in zip(*generators, strict=True)] == [[0] * 4, [1] * 4, [2] * 4]
    with ThreadPoolExecutor(4) as pool:
        outcomes = pool.map(lambda count: get_outcomes(read_actions("frame " * count)), range(1, 40))
        assert list(outcomes) == [list(range(count)) for count in range(1, 40)]


def test_workers_follow_cli_syntax_and_working_directory(tmp_path, monkeypatch):
    assert get_outcomes(read_actions("raise_option")) == ["crop_from=3"]
    with use_cli_syntax():
        assert get_outcomes(read_actions("raise_option")) == ["--crop-from 3"]
    monkeypatch.chdir(tmp_path)
    Path("input").write_bytes(MAGIC + b"frame")
    assert get_outcomes(reader.read_frames(Item("input", "input"), PREPROCESSING)) == [0]
    with Path("input").open() as file:
        assert get_outcomes(reader.read_frames(Item("input", f"/dev/fd/{file.fileno()}"), PREPROCESSING)) == [0]


def test_patched_read_function_is_used(monkeypatch):
    monkeypatch.setattr("faulty_format.read", lambda context: [np.full((8, 8), 99, np.uint8)])
    assert get_outcomes(read_actions("frame")) == [99]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_daemon_starts_separate_workers():
    open_generator = read_actions("frame frame")
    busy_pid, idle_pid = next(open_generator).tags["pid"], get_worker_pid()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(get_worker_pid).get(60) not in (busy_pid, idle_pid)
    assert (get_worker_pid(), next(open_generator).tags["pid"]) == (idle_pid, busy_pid)


@linux_only
@pytest.mark.parametrize("stop_signal", [signal.SIGKILL, signal.SIGINT])
def test_hung_worker_exits_with_script_without_main_guard(stop_signal, tmp_path):
    (tmp_path / "script.py").write_text(f"""
import sys
sys.path.append({str(TESTS_DIRECTORY)!r})
from demur.io import reader, registry
reader.BASE_TIMEOUT_SECONDS = 100
registry.FORMATS.insert(0, registry.FileFormat("faulty_format", (), {MAGIC}))
for frame in reader.read_frames(reader.Item("", {MAGIC} + b"frame touch:hung hang"), reader.Preprocessing()):
    print(frame.tags["pid"], flush=True)
""")
    with subprocess.Popen(
        [sys.executable, "script.py"],
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as script:
        pid = int(script.stdout.readline())
        assert wait_until((tmp_path / "hung").exists)
        script.send_signal(stop_signal)
    assert wait_until(lambda: not is_running(pid))


def test_untrusted_formats_use_workers_with_identical_pixels(tmp_path, monkeypatch):
    def read_pixels(path):
        return [frame.pixels.tolist() for frame in reader.read_frames(Item(str(path), path), PREPROCESSING)]

    paths = [path for path in write_sample_files(tmp_path) if path.suffix != ".npz"]
    in_process_names = {path.name for path in paths if reader._identify_file("", path).timeout is None}
    assert {"ExplicitVRLittleEndian.dcm", "ImplicitVRLittleEndian.dcm", "progressive.jpg"} <= in_process_names
    isolated_prefixes = ("JPEG", "Deflated", "RLE", "16-bit", "slide", "lossless")
    assert not [name for name in in_process_names if name.startswith(isolated_prefixes)]
    expected = list(map(read_pixels, paths))
    disable_workers(monkeypatch)
    assert list(map(read_pixels, paths)) == expected


def test_corrupt_lossless_jpeg_is_an_error_row_in_every_interface(run_cli, guard, guard_file, tmp_path):
    pixels = np.random.default_rng(0).integers(4096, size=(1, 32, 32), dtype=np.uint16)
    content = write_dicom(tmp_path / "b.dcm", pixels, uid.JPEGLosslessSV1).read_bytes()
    precision_offset = content.index(b"\xff\xc3") + 4  # GDCM does not check for a precision above its 16-bit limit.
    (tmp_path / "a.dcm").write_bytes(content[:precision_offset] + b"\x7f" + content[precision_offset + 1 :])
    assert (guard.score(tmp_path)["decision"] == "error").tolist() == [True, False]
    first, second = run_cli("score", guard_file, tmp_path).stdout.splitlines()[1:]
    assert "a.dcm,0,error" in first and ",error," not in second
    uploads = [("files", (path.name, path.read_bytes())) for path in sorted(tmp_path.iterdir())]
    client = TestClient(create_app(get_predictor(guard)), base_url="http://127.0.0.1")
    rows = client.post("/score", files=uploads).json()
    assert [row["decision"] == "error" for row in rows] == [True, False]


def test_server_skips_ancillary_files(guard):
    client = TestClient(create_app(get_predictor(guard)), base_url="http://127.0.0.1")
    localizer, image = ("files", ("scout", MAGIC + b"skip")), ("files", ("slice", MAGIC + b"frame"))
    assert [row["path"] for row in client.post("/score", files=[localizer, image]).json()] == ["slice"]
    assert [row["reason"] for row in client.post("/score", files=[localizer]).json()] == ["a localiser"]


def test_special_files_become_error_rows(guard, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in/locked").mkdir(parents=True)
    Image.new("RGB", (8, 8)).save("in/valid.png")
    expected = {"in/valid.png": "", "in/locked": "Permission denied", "in/socket": "a socket", "in/null": "a device"}
    for suffix in ("", ".png", ".tif", ".dcm", ".svs", ".npz"):
        os.mkfifo(f"in/pipe{suffix}")
        Path(f"in/loop{suffix}").symlink_to(f"loop{suffix}")
        expected |= {f"in/pipe{suffix}": "a named pipe", f"in/loop{suffix}": "symbolic links"}
    Path("in/null").symlink_to(os.devnull)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("in/socket")

    def scandir(path, original_scandir=os.scandir):  # File permissions do not apply to root.
        if str(path).endswith("locked"):
            raise PermissionError(13, "Permission denied")
        return original_scandir(path)

    monkeypatch.setattr(os, "scandir", scandir)
    listed_paths = ["in/valid.png", "in/pipe", "in/pipe.tif", "in/pipe.npz", "in/loop.png"]
    Path("table.csv").write_text("\n".join(["path", "in/valid.png", "in/socket", "in/pipe.tif", "in/loop.png"]))
    for source, count in (("in", len(expected)), (listed_paths, 5), ("table.csv", 4)):
        table = guard.score(source)
        assert (len(table), (table["decision"] != "error").sum()) == (count, 1)
        for path, reason in zip(table["path"], table["reason"], strict=True):
            assert expected[os.path.normpath(path)] in reason


def test_threaded_decoding_preserves_order_after_crashes():
    actions = ["crash" if index % 9 == 4 else "frame" for index in range(20)]
    items = enumerate(Item("", MAGIC + action.encode()) for action in actions)
    assert ["crash" if frame.error else "frame" for frame in decode_frames(items, PREPROCESSING, 2)] == actions
