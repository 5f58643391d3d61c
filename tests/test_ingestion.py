"""Ingestion by DICOM C-STORE and from a watched directory. All traffic stays on loopback."""

import io
import json
import shutil
import socket
import subprocess
import threading
from types import SimpleNamespace
from unittest.mock import Mock

import httpx
import numpy as np
import pandas as pd
import pytest
from dicom_factory import make_dicom, save_dicom
from PIL import Image
from server_process import execute_sql

import demur
from benchmarks.service_harness import (
    ECHOSCU,
    SLICES_PER_SERIES,
    STORESCU,
    ServiceProcess,
    send_dicom,
    wait_until,
    write_id_series,
    write_series,
)
from demur import DemurError
from demur.cases.repository import CaseRepository
from demur.demo.synthetic import FAR_OOD_CLASS
from demur.guard import get_predictor
from demur.server.ingestion import sources
from demur.server.ingestion.recorder import CaseRecorder
from demur.server.ingestion.sources import Inbox, SenderAllowlist, WatchedDirectory, start_dicom_receiver
from demur.server.ingestion.worker import IngestionWorker

ID_SLICES = ["round"] * SLICES_PER_SERIES
requires_dcmtk = pytest.mark.skipif(not STORESCU, reason="DCMTK is not installed")


@pytest.fixture(scope="module")
def series_guard_file(tiny_backbone_options, tmp_path_factory):
    directory = tmp_path_factory.mktemp("series")
    demur.fit(write_id_series(directory / "train", 60), **tiny_backbone_options).save(directory / "guard")
    return directory / "guard"


@pytest.fixture
def repository(tmp_path):
    return CaseRepository.open_or_create(tmp_path / "store")


def read_cases(repository, include_replaced=False):
    column_names, rows = repository.list_cases(include_replaced)
    return pd.DataFrame(list(rows), columns=column_names)


def create_worker(guard, repository, per="series", series_timeout=0, watch=None):
    predictor, watched = get_predictor(guard), watch and WatchedDirectory(watch, repository.directory)
    job = predictor.create_job(per=per, with_features=True)
    return IngestionWorker(
        CaseRecorder(repository, predictor, 0), job, Inbox(repository), watched, series_timeout, None
    )


def ingest_files(worker, paths=()):
    """Enqueue `paths`, run the worker, and return all cases, replaced ones included."""
    for path in paths:
        worker.inbox.enqueue(path.read_bytes())
    for _ in range(2):  # a series times out only in a poll that brings it no slice
        worker.poll_once(threading.Event())
    return read_cases(worker.recorder.repository, include_replaced=True)


def assert_cases_match_score(cases, guard, inputs, per="series"):
    key = "series" if per == "series" else "score"
    actual, expected = (table.sort_values(key, ignore_index=True) for table in (cases, guard.score(inputs, per=per)))
    columns = ["decision", "label", "reason", "score", "p_value", *(["frames", "series"] if per == "series" else [])]
    pd.testing.assert_frame_equal(actual[columns], expected[columns], check_dtype=False, rtol=1e-3, atol=2e-3)


def test_series_is_decided_when_complete_or_timed_out(series_guard_file, repository, tmp_path):
    guard = demur.load(series_guard_file)
    worker = create_worker(guard, repository, series_timeout=1000)
    with_count = write_series(tmp_path, ID_SLICES, 101)
    without_count = write_series(tmp_path, ID_SLICES, 100, has_slice_count=False)
    assert ingest_files(worker, [*with_count[1:], *without_count]).empty
    assert_cases_match_score(ingest_files(worker, with_count[:1]), guard, with_count)
    worker.series_timeout = 0
    assert_cases_match_score(ingest_files(worker), guard, with_count + without_count)


def test_late_slice_reopens_series_but_duplicate_does_not(series_guard_file, repository, tmp_path):
    guard = demur.load(series_guard_file)
    paths = write_series(tmp_path, [*ID_SLICES, FAR_OOD_CLASS], 102, has_slice_count=False)
    assert ingest_files(create_worker(guard, repository), paths[:-1])["decision"].tolist() == ["accept"]
    restarted_worker = create_worker(guard, repository)
    cases = ingest_files(restarted_worker, paths[-1:])
    assert cases["decision"].tolist() == ["accept", "defer"]
    assert cases["replaced_by"][0] == cases["case"][1]
    assert_cases_match_score(read_cases(repository), guard, paths)
    assert len(ingest_files(restarted_worker, paths)) == 2


def test_missing_slice_or_changed_guard_gives_error(series_guard_file, repository, tmp_path):
    guard, paths = demur.load(series_guard_file), write_series(tmp_path, ID_SLICES, 103)
    assert "incomplete" in ingest_files(create_worker(guard, repository), paths[1:])["reason"][0]
    new_worker = create_worker(guard.calibrate(series_guard_file.parent / "train", false_alarm=0.1), repository)
    assert "another guard" in ingest_files(new_worker, paths[:1])["reason"][1]
    assert ingest_files(new_worker, paths)["decision"].iloc[-1] != "error"


def test_watched_directory_ingests_each_stable_file_once(guard, repository, cell_images, tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "_MAX_LISTING_TIME_FRACTION", 1e9)
    directory = shutil.copytree(cell_images / "foreign", tmp_path / "incoming")
    (directory / "broken.png").write_bytes(b"half")
    worker = create_worker(guard, repository, "image", watch=directory)
    assert ingest_files(worker).empty  # the files may be incomplete
    monkeypatch.setattr(sources, "DEBOUNCE_SECONDS", 0)
    assert_cases_match_score(ingest_files(worker), guard, directory, "image")
    assert len(ingest_files(create_worker(guard, repository, "image", watch=directory))) == 21
    shutil.copy(next((cell_images / "val").glob("*/*")), directory / "broken.png")
    assert ingest_files(worker)["path"].tolist().count("broken.png") == 2
    assert len(list(directory.rglob("*.png"))) == 21
    with pytest.raises(DemurError, match="must not contain one another"):
        WatchedDirectory(directory, directory / "store")


@requires_dcmtk
def test_full_disk_gives_out_of_resources_status(repository, tmp_path, monkeypatch):
    inbox, paths = Inbox(repository), write_series(tmp_path, ID_SLICES[:2], 104)
    with start_dicom_receiver(inbox, 0, "DEMUR", SenderAllowlist([])) as port:
        assert subprocess.run([ECHOSCU, "127.0.0.1", str(port)]).returncode == 0
        assert send_dicom(port, paths[:1])[0] == paths[:1]
        with monkeypatch.context() as patch:
            patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
            assert "OutOfResources" in send_dicom(port, paths[1:])[1]
        monkeypatch.setattr("os.fsync", Mock(side_effect=OSError(28, "No space left on device")))
        assert "OutOfResources" in send_dicom(port, paths[1:])[1]
    assert len(list(inbox.directory.iterdir())) == 1


@requires_dcmtk
def test_allowlist_rejects_other_senders(repository, tmp_path):
    paths = write_series(tmp_path, ID_SLICES[:1], 105)
    with start_dicom_receiver(Inbox(repository), 0, "DEMUR", SenderAllowlist(["PACS@127.0.0.1", "127.0.0.9"])) as port:
        assert "Association Rejected" in send_dicom(port, paths, "-aet", "OTHER")[1]
        assert send_dicom(port, paths, "-aet", "PACS")[0] == paths
    subnet = SenderAllowlist(["192.0.2.0/24"])
    assert (SenderAllowlist([]).bind_address, subnet.bind_address) == ("127.0.0.1", "0.0.0.0")
    assert [subnet.is_allowed("ANY", address) for address in ("192.0.2.7", "127.0.0.1")] == [True, False]


def test_invalid_store_options_are_rejected(run_cli, guard_file, cell_images):
    for options, expected_message in (
        (["--dicom-port", 0], "needs --store"),
        (["--store", cell_images], "new or empty directory"),
        (["--store", cell_images / "new", "--dicom-port", 0, "--allow-sender", "pacs.local"], "IPv4 address"),
    ):
        assert expected_message in run_cli("serve", guard_file, "--port", 0, *options).stderr


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def send_through_orthanc(paths, port, directory):
    config = {
        "HttpPort": find_free_port(),
        "DicomServerEnabled": False,
        "RemoteAccessAllowed": False,
        "StorageDirectory": str(directory / "orthanc"),
        "DicomModalities": {"demur": ["DEMUR", "127.0.0.1", port]},
    }
    (directory / "orthanc.json").write_text(json.dumps(config))
    with subprocess.Popen(["Orthanc", directory / "orthanc.json"], stderr=subprocess.PIPE, text=True) as orthanc:
        try:
            next(line for line in orthanc.stderr if "Orthanc has started" in line)
            client = httpx.Client(base_url=f"http://127.0.0.1:{config['HttpPort']}", timeout=60)
            (study,) = {client.post("/instances", content=path.read_bytes()).json()["ParentStudy"] for path in paths}
            assert client.post("/modalities/demur/echo", json={}).is_success
            assert client.post("/modalities/demur/store", content=study).json()["FailedInstancesCount"] == 0
        finally:
            orthanc.kill()


@requires_dcmtk
@pytest.mark.skipif(not shutil.which("Orthanc"), reason="Orthanc is not installed")
def test_dcmtk_and_orthanc_instances_survive_kill(series_guard_file, run_cli, tmp_path):
    dcmtk_paths = [path for seed in range(200, 220) for path in write_series(tmp_path, ID_SLICES, seed)]
    study_tags = {"StudyInstanceUID": "1.2.3", "PatientID": "forwarded"}
    orthanc_paths = write_series(tmp_path, ID_SLICES, 5, **study_tags)
    orthanc_paths += write_series(tmp_path, [FAR_OOD_CLASS] * SLICES_PER_SERIES, 4, **study_tags)
    options = "--store", tmp_path / "store", "--dicom-port", 0, "--per", "series"
    with ServiceProcess(series_guard_file, *options) as server:
        assert send_dicom(server.dicom_port, dcmtk_paths)[0] == dcmtk_paths
    with ServiceProcess(series_guard_file, *options) as server:
        assert "another run" in run_cli("serve", series_guard_file, "--port", 0, *options).stderr
        send_through_orthanc(orthanc_paths, int(server.dicom_port), tmp_path)
        wait_until(lambda: server.client.get("/cases?status=all").headers["X-Total-Count"] == "22")
        cases = pd.read_csv(io.StringIO(run_cli("cases", tmp_path / "store").stdout)).fillna({"reason": ""})
    assert_cases_match_score(cases, demur.load(series_guard_file), dcmtk_paths + orthanc_paths)
    assert (cases["study"] == "1.2.3").sum() == 2
    assert not list((tmp_path / "store" / "inbox").iterdir())


def test_frame_limit_and_ingestion_after_retention(guard, repository, cell_images, tmp_path, monkeypatch):
    for name, value in {"_MAX_FRAMES_PER_FILE": 5, "_FRAMES_PER_TRANSACTION": 2}.items():
        monkeypatch.setattr(f"demur.server.ingestion.worker.{name}", value)
    pixels = np.stack([Image.open(path) for path in sorted((cell_images / "val").glob("*/*"))[:7]])
    paths = [save_dicom(make_dicom(pixels[:count], "RGB"), tmp_path / f"{count}.dcm") for count in (3, 4, 7)]
    worker = create_worker(guard, repository, "image")
    cases = ingest_files(worker, paths)
    assert (len(cases), cases["reason"].str.contains("over 5 frames").sum()) == (3 + 4 + 6, 1)
    execute_sql(repository, "DELETE FROM cases")
    repository.delete_expired_cases(retention_days=0)
    assert len(ingest_files(worker, paths[:1])) == 3
