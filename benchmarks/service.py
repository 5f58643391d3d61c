"""The service under concurrent load, under repeated crashes, and with a large case store. All traffic is loopback."""

import random
import sqlite3
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import cache, partial
from itertools import count
from pathlib import Path

import numpy as np

import demur
from benchmarks.common import TINY_BACKBONE, DataDirectory, get_work_directory, print_table, start_timing, time_call
from benchmarks.service_harness import (
    SLICES_PER_SERIES,
    ServiceProcess,
    send_dicom,
    wait_until,
    write_id_series,
    write_series,
)
from benchmarks.skin_guard import GuardPath, list_id_images
from demur.cases.repository import CaseRepository
from demur.demo import synthetic

# Inserts `?` copies of each case, as other patients' cases, spread over two years and ten devices.
_REPLICATE_CASES = """
WITH RECURSIVE copies(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM copies WHERE n < ?)
INSERT INTO cases
SELECT NULL, received - n * 250000, unit || n, guard, settings, digest, study, series, device || n % 10,
    patient || n || number, decision, label, score, p_value, unfamiliar, sampled, worst, row
FROM cases, copies
"""


def _post_until(
    service: ServiceProcess, paths: list[Path], first_index: int, deadline: float
) -> tuple[list[int], list[tuple[int, float]]]:
    """Post one image at a time, and return each response's status and each scored image's (index, p-value).

    Three requests in ten are invalid: a truncated file, an empty file and a wrong field name.
    """
    statuses, p_values = [], []
    with service.create_client() as client:
        for step in count():
            if time.monotonic() > deadline:
                break
            index = (first_index + step) % len(paths)
            content = paths[index].read_bytes()
            invalid_requests = {3: ("files", content[:900]), 6: ("files", b""), 9: ("wrong", content)}
            field, content = invalid_requests.get(step % 10, ("files", content))
            response = client.post("/score", files={field: ("a.jpg", content)})
            statuses.append(response.status_code)
            if response.is_success and (p_value := response.json()[0]["p_value"]):
                p_values.append((index, p_value))
    return statuses, p_values


def run_load(guard_path: GuardPath, data: DataDirectory, seconds: float = 60, client_count: int = 8) -> None:
    """Measure the throughput, memory and p-values of the service under concurrent clients. Needs Linux."""
    guard = demur.load(guard_path)
    paths = list_id_images(guard, data)
    expected = guard.score(paths)["p_value"]
    library_rate = len(paths) / time_call(partial(guard.score, paths))
    with ServiceProcess(guard_path) as service, ThreadPoolExecutor(client_count) as pool:
        start, megabytes = time.monotonic(), []
        futures = [pool.submit(_post_until, service, paths, 13 * n, start + seconds) for n in range(client_count)]
        for _ in range(4):
            time.sleep(seconds / 4)
            resident_pages = int(Path(f"/proc/{service.process.pid}/statm").read_text().split()[1])
            megabytes.append(resident_pages // 256)
        results = [future.result() for future in futures]
        elapsed = time.monotonic() - start
    differences = [abs(p_value - expected[index]) for _, p_values in results for index, p_value in p_values]
    rate = len(differences) / elapsed
    print(f"{rate:.1f} images/s, {rate / library_rate:.0%} of Guard.score")
    print(f"HTTP statuses: {dict(Counter(status for statuses, _ in results for status in statuses))}")
    print(f"Resident MB every {seconds / 4:g} s: {megabytes}")
    print(f"p-values are within {max(differences):.4f} of Guard.score")


@cache
def _fit_series_guard() -> Path:
    """Fit a tiny guard on synthetic DICOM series, and return its path."""
    path = get_work_directory() / "series.demur"
    demur.fit(write_id_series(get_work_directory() / "id-series", 90), **TINY_BACKBONE).save(path)
    return path


def _write_test_series(series_count: int) -> list[Path]:
    """Return the files of new series, of which a tenth contain an OOD slice and half state no slice count."""
    id_slices, paths = ["round"] * SLICES_PER_SERIES, []
    for index in range(series_count):
        cell_types = id_slices if index % 10 else [*id_slices[:-1], synthetic.FAR_OOD_CLASS]
        paths += write_series(get_work_directory() / "sent", cell_types, 1000 + index, has_slice_count=index % 4 < 2)
    return paths


def _is_idle(service: ServiceProcess) -> bool:
    metrics = service.client.get("/metrics").text
    return all(f"\n{name} 0.0" in metrics for name in ("demur_inbox_files", "demur_frames_pending"))


def _send_during_crashes(paths: list[Path], store: str, sender_count: int, kill_count: int) -> int:
    """Send `paths` while the service is killed and restarted, and return how many files were acknowledged.

    Each series is spread over all senders, and a sender retries every file that was not acknowledged.
    """
    rng, acknowledged = random.Random(0), set()
    options = "--store", store, "--dicom-port", 0, "--per", "series", "--quiet-for", 0
    with ThreadPoolExecutor(sender_count) as pool:
        for attempt in range(kill_count + 1):
            queues = [
                [path for path in paths[n::sender_count] if path not in acknowledged] for n in range(sender_count)
            ]
            if attempt < kill_count:
                # Senders advance unequally, so that series are decided and then reopened.
                queues = [queue[: rng.randint(5, 50)] for queue in queues]
            with ServiceProcess(_fit_series_guard(), *options) as service:
                futures = [pool.submit(send_dicom, service.dicom_port, queue) for queue in queues if queue]
                if attempt < kill_count:
                    time.sleep(rng.uniform(0.1, 4))
                else:
                    wait_until(lambda: all(future.done() for future in futures) and _is_idle(service), 600)  # noqa: B023
            acknowledged.update(path for future in futures for path in future.result()[0])
            print(f"Start {attempt + 1}: {len(acknowledged)} acknowledged")
    return len(acknowledged)


def run_crashes(series_count: int = 500, sender_count: int = 4, kill_count: int = 10) -> None:
    """Check that no acknowledged DICOM instance is lost when the service is killed. Needs DCMTK's storescu."""
    start_timing()
    paths, store = _write_test_series(series_count), tempfile.mkdtemp(dir=get_work_directory())
    acknowledged_count = _send_during_crashes(paths, store, sender_count, kill_count)
    all_cases = list(CaseRepository(Path(store)).list_cases(include_replaced=True)[1])
    cases = [case for case in all_cases if case["replaced_by"] is None]
    expected = demur.load(_fit_series_guard()).score(paths, per="series").set_index("series")
    match_count = sum(
        all(case[name] == expected.loc[case["series"], name] for name in ("decision", "label", "frames"))
        and np.isclose(case["score"], expected.loc[case["series"], "score"], 1e-3, 1e-3)
        for case in cases
    )
    series, frame_count = {case["series"] for case in cases}, sum(case["frames"] for case in cases)
    print(f"{acknowledged_count} of {len(paths)} acknowledged; {len(all_cases) - len(cases)} cases were replaced")
    print(f"{len(cases)} current cases of {len(series)} series hold {frame_count} frames")
    print(f"{match_count} match Guard.score; decisions: {dict(Counter(case['decision'] for case in cases))}")


def run_queries(case_count: int = 100_000, series_count: int = 100) -> None:
    """Time the review page's requests on a large store, made by replicating the cases of SERIES_COUNT series."""
    start_timing()
    store = tempfile.mkdtemp(dir=get_work_directory())
    uploads = [("files", path.read_bytes()) for path in _write_test_series(series_count)]
    with ServiceProcess(_fit_series_guard(), "--store", store) as service:
        service.client.post("/score", files=uploads).raise_for_status()
        with closing(sqlite3.connect(CaseRepository(Path(store)).database_path)) as database, database:
            database.execute(_REPLICATE_CASES, [case_count // len(uploads) - 1])
        total, waiting = (
            service.client.get(f"/cases?status={status}").headers["X-Total-Count"] for status in ("all", "waiting")
        )

        def fetch(route: str) -> None:
            service.client.get(route).raise_for_status()

        routes = ["/cases", "/cases?thumbnails=true", f"/cases/{len(uploads)}", "/trend", "/metrics"]
        rows = [[route, f"{max(time_call(partial(fetch, route)) for _ in range(3)):.2f}"] for route in routes]
    title = f"The slowest of three responses, with {total} cases of which {waiting} await review"
    print_table(title, [["Request", "Seconds"], *rows])
