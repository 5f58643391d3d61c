"""The case store: recording, reviews, retention, the trend, the drift alarm, and `learn` from a store."""

import hashlib
import io
import json
import shutil
import sqlite3
import stat
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families
from server_process import create_client, execute_sql, to_form_files

import demur
from benchmarks.service_harness import write_series
from demur.cases.monitoring import ALPHA, compute_alarm_states, compute_rate_bound
from demur.cases.repository import CASE_COLUMNS, CaseRepository
from demur.demo import synthetic

FIXTURES = Path(__file__).with_name("fixtures")


@pytest.fixture
def repository(tmp_path):
    return CaseRepository.open_or_create(tmp_path / "store")


@pytest.fixture
def client(guard, repository):
    return create_client(guard, repository)


@pytest.fixture
def id_paths(cell_images):
    return sorted((cell_images / "val").glob("*/*"))[::4]


@pytest.fixture
def ood_paths(cell_images):
    return sorted((cell_images / "foreign").glob("*/*"))


def upload_files(client, paths):
    return client.post("/score", files=to_form_files(paths)).json()


def submit_review(client, case_id, **body):
    return client.post(f"/cases/{case_id}/review", json=body).json()


def count_rows(repository, table):
    return execute_sql(repository, f"SELECT count(*) FROM {table}")[0][0]


def test_each_decision_is_recorded_as_case(client, repository, guard, id_paths, ood_paths, run_cli):
    paths, directory = id_paths + ood_paths[:5], repository.directory
    rows, expected = upload_files(client, paths), guard.score(paths)
    cases = pd.read_csv(io.StringIO(run_cli("cases", directory).stdout))
    assert list(cases.columns) == [*expected.columns, *CASE_COLUMNS]
    assert cases["case"].tolist() == [row["case"] for row in rows] == list(range(1, 36))
    assert cases["decision"].equals(expected["decision"])
    assert set(cases["guard"]) == {guard.id}
    assert abs(pd.Timestamp(cases["received"][0]).timestamp() - time.time()) < 300
    last_case = client.get("/cases/35").json()
    assert last_case["digest"] == hashlib.sha256(paths[-1].read_bytes()).hexdigest()
    assert last_case["settings"]["false_alarm"] == 0.05
    assert count_rows(repository, "pictures") == (expected["decision"] == "defer").sum()
    assert {stat.S_IMODE(path.stat().st_mode) & 0o077 for path in [directory, *directory.iterdir()]} == {0}
    with pytest.raises(sqlite3.IntegrityError, match="never changes"):
        execute_sql(repository, "UPDATE cases SET decision = 'accept'")
    assert "also an input" in run_cli("cases", directory, "-o", repository.database_path).stderr


def test_server_without_store_has_no_case_endpoints(guard, ood_paths):
    client = create_client(guard)
    assert "case" not in upload_files(client, ood_paths[:1])[0]
    assert {client.get(path).status_code for path in ("/cases", "/metrics", "/review")} == {404}


def test_database_error_gives_status_507_and_rolls_back(client, repository, ood_paths):
    execute_sql(repository, "CREATE TRIGGER fail BEFORE INSERT ON pictures BEGIN SELECT RAISE(ABORT, 'disk full'); END")
    response = client.post("/score", files=to_form_files(ood_paths[:1]))
    assert (response.status_code, count_rows(repository, "frames")) == (507, 0)
    assert "disk full" in response.json()["detail"]


def test_all_data_endpoints_require_authentication(guard, repository):
    client = create_client(guard, repository, token="t")
    schemas = client.get("/openapi.json").json()["paths"]
    routes = [(method, path) for path, operations in schemas.items() for method in operations]
    statuses = {path: client.request(method, path.format(case=1, frame=0)).status_code for method, path in routes}
    assert statuses.pop("/health") == 200
    assert {"/cases", "/metrics", "/trend"} <= statuses.keys()
    assert set(statuses.values()) == {401}
    cross_origin = create_client(guard, repository).post("/score", headers={"Origin": "https://example.org"})
    assert cross_origin.json()["detail"].endswith("localhost")


def test_queue_is_sorted_by_severity_and_clustered(guard, repository, id_paths, ood_paths, tmp_path):
    client = create_client(guard, repository, sample_rate=1)
    noise_paths = [tmp_path / f"{index}.png" for index in range(20)]
    for path, noise in zip(noise_paths, np.random.default_rng(0).integers(60, size=(20, 32, 32, 3)), strict=True):
        Image.fromarray((noise + np.array([0, 190, 0])).astype(np.uint8)).save(path)
    (tmp_path / "truncated.png").write_bytes(b"half")
    interleaved = [path for pair in zip(ood_paths, noise_paths, strict=True) for path in pair]
    uploaded = upload_files(client, [*interleaved, *id_paths, tmp_path / "truncated.png"])
    rows = client.get("/cases").json()
    assert len(rows) == 71
    decisions = [row["decision"] for row in rows]
    assert decisions == sorted(decisions, key=["error", "defer", "accept"].index)
    ood_case_ids = {row["case"] for row in uploaded[:40:2]}
    assert ood_case_ids in [{row["case"] for row in cluster} for cluster in (rows[1:21], rows[21:41])]
    assert rows[1]["score"] == max(row["score"] for row in rows[1:])
    assert {row["group"] for row in rows[1:21]}.isdisjoint(row["group"] for row in rows[21:41])
    assert [row["decision"] for row in client.get("/cases?limit=20").json()].count("accept") == 2


def test_reviews_are_append_only_and_undoable(client, repository, ood_paths):
    (row,) = upload_files(client, ood_paths[:1])
    assert submit_review(client, 1, review="confirm", reviewer="Ann")["review"] == row["label"]
    assert client.get("/cases").json() == []
    assert submit_review(client, 1, label=" ROUND ", reviewer="Ann")["review"] == "round"
    assert submit_review(client, 1, review="junk", reviewer="Ann")["review"] == "junk"
    assert "no review" in submit_review(client, 1, review="undo", reviewer="Bo")["detail"]
    after_undo = [submit_review(client, 1, review="undo", reviewer="Ann")["review"] for _ in range(3)]
    assert after_undo == ["round", row["label"], None]
    assert (count_rows(repository, "reviews"), len(client.get("/cases").json())) == (6, 1)
    for case_id, body, status in ((2, {"label": "x"}, 404), (1, {}, 422), (1, {"lable": "x"}, 422), (2**70, {}, 422)):
        assert client.post(f"/cases/{case_id}/review", json=body).status_code == status


def test_concurrent_reviews_are_all_recorded(client, repository, ood_paths):
    upload_files(client, ood_paths)
    reviews = [
        {"case_id": case_id, "reviewer": name, "label": "round" if case_id % 2 else name}
        for case_id in range(1, 21)
        for name in ("Ann", "Bo")
    ]
    with ThreadPoolExecutor(8) as executor:
        list(executor.map(lambda review: submit_review(client, **review), reviews))
    assert count_rows(repository, "reviews") == 40
    assert sorted(row["case"] for row in client.get("/cases").json()) == list(range(2, 21, 2))
    assert sorted(client.get("/cases/1").json()["reviewer"].split(", ")) == ["Ann", "Bo"]
    assert len(repository.get_reviewed_items()) == 10
    seen = client.get("/cases/2").json()["reviews"][-1]["number"]
    assert submit_review(client, 2, reviewer="Cy", label="lobed", seen=seen)["review"] == "lobed"


def test_learn_reads_reviews_from_store(
    client, repository, run_cli, guard, guard_file, cell_images, ood_paths, tmp_path
):
    command = "learn", guard_file, repository.directory, "-o", tmp_path / "updated"
    assert "has had a review" in run_cli(*command).stderr
    novel_paths = sorted((cell_images / "test" / synthetic.NOVEL_CLASS).iterdir())
    for row in upload_files(client, novel_paths[:10]):
        submit_review(client, row["case"], label="=spiky")
    for row in upload_files(client, ood_paths[:5]):
        submit_review(client, row["case"], review="junk")
    assert ",'=spiky," in run_cli("cases", repository.directory).stdout
    assert run_cli(*command).returncode == 0
    updated = demur.load(tmp_path / "updated")
    assert updated.classes == [*guard.classes, "=spiky"]
    assert (updated.score(novel_paths[10:])["label"] == "=spiky").mean() >= 0.8
    assert updated.info()["history"]["learned"]["examples"] == 5
    assert guard.learn(repository.directory).id == updated.id


def test_case_named_as_another_modality_is_an_exemplar(client, repository, guard, ood_paths):
    rows = upload_files(client, ood_paths[:3])
    for row, label in zip(rows, ["X-ray", "Unknown", "xray"], strict=True):
        submit_review(client, row["case"], label=label)
    updated = guard.learn(repository.directory)
    assert (updated.classes, updated.memory.exemplars.size) == (guard.classes, 3)
    assert set(updated.memory.exemplar_labels) == {"X-ray", "", "xray"}


def test_export_is_refused_until_it_has_a_review(client, repository, guard, ood_paths, run_cli, tmp_path):
    rows = client.post("/score", files=[("files", (path.name, path.read_bytes())) for path in ood_paths[:3]]).json()
    run_cli("cases", repository.directory, "-o", tmp_path / "cases.csv")
    with pytest.raises(demur.DemurError, match="store's directory"):
        guard.learn(tmp_path / "cases.csv", images=ood_paths[0].parent)
    submit_review(client, rows[1]["case"], review="junk")
    run_cli("cases", repository.directory, "-o", tmp_path / "cases.csv")
    assert guard.learn(tmp_path / "cases.csv", images=ood_paths[0].parent).id == guard.learn(unknown=ood_paths[1]).id


def test_retention_keeps_waiting_cases(client, repository, id_paths, ood_paths):
    rows = upload_files(client, ood_paths[:3] + id_paths)
    submit_review(client, 1, review="junk")
    journal_prefix = rows[0]["path"].encode() + b'", 0, 0'
    repository.delete_expired_cases(retention_days=1)
    assert count_rows(repository, "cases") == len(rows)
    assert journal_prefix in repository.database_path.read_bytes()
    repository.delete_expired_cases(retention_days=0)
    waiting_ids = [row["case"] for row in rows[1:] if row["decision"] == "defer"]
    assert [row["case"] for row in client.get("/cases?status=all").json()] == waiting_ids
    row_counts = [count_rows(repository, table) for table in ("frames", "pictures", "reviews")]
    assert row_counts == [len(waiting_ids), len(waiting_ids), 0]
    assert journal_prefix not in repository.database_path.read_bytes()


def test_trend_drift_alarm_and_metrics(guard, repository, tmp_path):
    client = create_client(guard, repository, sample_rate=1)
    rows = upload_files(
        client, [write_series(tmp_path, ["round"], seed, PatientName="Doe^Jo")[0] for seed in range(30)]
    )
    accepted_ids = [row["case"] for row in rows if row["decision"] == "accept"]
    for case_id, body in zip(
        accepted_ids, [{"review": "confirm"}, {"label": "lobed"}, {"review": "junk"}], strict=False
    ):
        submit_review(client, case_id, **body)
    assert client.get("/trend").json()["drift_since"] is None
    drifted = [write_series(tmp_path, [synthetic.FAR_OOD_CLASS], seed, Manufacturer="New")[0] for seed in range(30, 50)]
    upload_files(client, drifted)
    trend = client.get("/trend").json()
    old_device, new_device = trend["devices"]
    counts = {"cases": 30, "deferred": 30 - len(accepted_ids), "errors": 0, "checked": 3, "wrong": 2}
    assert old_device == {"device": "Acme", **counts, "drift_since": None}
    assert (new_device["deferred"], bool(new_device["drift_since"]), bool(trend["drift_since"])) == (20, True, True)
    assert sum(week["cases"] for week in trend["weeks"]) == 50
    assert pd.Timestamp(trend["weeks"][0]["week"]).day_name() == "Monday"
    text = client.get("/metrics").text
    metrics = {
        (sample.name, *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }
    assert metrics["demur_cases", "accept"] == len(accepted_ids)
    assert (metrics["demur_cases_waiting",], metrics["demur_drift_alarm", guard.id]) == (47, 1)
    assert not any(value in text for value in ("Doe", "Acme", ".dcm"))


@pytest.mark.parametrize("patient_count", [19, 100, 2000])
def test_drift_alarm_is_anytime_valid(patient_count):
    """Each trial draws its threshold from `patient_count` calibration patients, and tests after every case."""
    rng, case_ids, rate_bound = np.random.default_rng(0), np.arange(1, 3001), compute_rate_bound(0.05, patient_count)
    true_rates = np.sort(rng.random((400, patient_count)))[:, int(0.05 * (patient_count + 1)) - 1]
    false_alarms = [compute_alarm_states(case_ids, rng.random(3000) < rate, rate_bound, 0).any() for rate in true_rates]
    assert np.mean(false_alarms) <= ALPHA
    is_ood = rng.random(3000) < np.where(case_ids > 2500, 0.6, 0.05)
    assert 2500 < compute_alarm_states(case_ids, is_ood, rate_bound, 0).argmax() < 2700


def test_format_1_store_loads(run_cli, guard, tmp_path):
    directory = shutil.copytree(FIXTURES / "cases-1", tmp_path / "store")
    expected_lines = (FIXTURES / "cases-1.csv").read_text().splitlines()
    assert run_cli("cases", directory, "--replaced").stdout.splitlines() == expected_lines
    repository = CaseRepository.open_or_create(directory)
    assert [item.label for item in repository.get_reviewed_items()] == ["lobed", None]
    client = create_client(guard, repository)
    (row,) = client.get("/cases?thumbnails=true").json()
    case = client.get(f"/cases/{row['case']}").json()
    assert (case["frame_count"], case["worst"], case["patient"]) == (2, 1, "Drawn Cell, P3")
    assert json.dumps([row["thumbnail"], case["heat_map"]]).count("data:image/jpeg") == 2
    execute_sql(repository, "PRAGMA user_version=2")
    assert "upgrade demur" in run_cli("cases", directory).stderr
