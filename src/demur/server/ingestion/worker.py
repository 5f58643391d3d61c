"""The background thread that scores incoming files, decides complete units and applies retention, and its options."""

import hashlib
import math
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any, cast

from demur.cases.repository import CaseRepository
from demur.data.decoding import iter_batches
from demur.errors import DemurError, describe_exception, format_command, format_option
from demur.inference.job import ScoringJob
from demur.inference.predictor import Predictor
from demur.io.limits import open_regular_file
from demur.io.reader import read_frames
from demur.io.records import Frame, Item
from demur.server.ingestion import sources
from demur.server.ingestion.recorder import REQUIRED_TAGS, CaseRecorder, FrameEntry, get_scorer_key
from demur.utils.console import logger
from demur.utils.outputs import lock_output

_MAX_FRAMES_PER_FILE = 10_000
_FILES_PER_BATCH, _FRAMES_PER_TRANSACTION = 32, 256
_POLL_SECONDS, _RETRY_SECONDS, _RETENTION_INTERVAL_SECONDS = 0.2, 5, 3600


@dataclass(frozen=True)
class CaseStoreOptions:
    """The options of `demur serve` that configure the case store and ingestion."""

    store: str | None = None
    dicom_port: int | None = None
    ae_title: str = "DEMUR"
    allow_sender: Sequence[str] = ()
    watch: str | None = None
    quiet_for: float = 30
    sample: float = 0.02
    retention: float | None = None

    def __post_init__(self) -> None:
        for name in ("dicom_port", "watch", "retention"):
            if getattr(self, name) is not None and not self.store:
                raise DemurError(f"{format_option(name)} needs {format_option('store')}, the directory for the cases")
        if self.allow_sender and self.dicom_port is None:
            raise DemurError(f"{format_option('allow_sender')} needs {format_option('dicom_port')}")
        sources.SenderAllowlist(self.allow_sender)  # validates the entries


@contextmanager
def start_ingestion(options: CaseStoreOptions, predictor: Predictor, job: ScoringJob) -> Iterator[CaseRecorder | None]:
    """Lock the store, run the worker and the DICOM receiver, and yield the recorder; or None if there is no store."""
    if not options.store:
        yield None
        return
    watched = sources.WatchedDirectory(Path(options.watch), Path(options.store)) if options.watch else None
    repository = CaseRepository.open_or_create(options.store)
    with lock_output(repository.database_path), ExitStack() as stack:
        recorder, inbox = CaseRecorder(repository, predictor, options.sample), sources.Inbox(repository)
        worker = IngestionWorker(recorder, job, inbox, watched, options.quiet_for, options.retention)
        stack.enter_context(worker.run_in_background())
        if options.dicom_port is not None:
            allowlist, ae_title = sources.SenderAllowlist(options.allow_sender), options.ae_title
            port = stack.enter_context(sources.start_dicom_receiver(inbox, options.dicom_port, ae_title, allowlist))
            logger.info("Receiving DICOM as %s on %s, port %d", ae_title, allowlist.bind_address, port)
        yield recorder


@dataclass
class IngestionWorker:
    """Ingests each file exactly once, also across a crash: a file leaves the inbox only after its transaction.

    An incomplete series is decided after `series_timeout` seconds without a new slice.
    """

    recorder: CaseRecorder
    job: ScoringJob
    inbox: sources.Inbox
    watched_directory: sources.WatchedDirectory | None
    series_timeout: float
    retention_days: float | None
    _start_time: float = field(default_factory=time.time)
    _last_retention_time: float = -math.inf

    @contextmanager
    def run_in_background(self) -> Iterator[None]:
        stop_event = threading.Event()
        thread = threading.Thread(target=self._run_loop, args=[stop_event], name="demur-ingestion", daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop_event.set()
            thread.join()

    def _run_loop(self, stop_event: threading.Event) -> None:
        delay = 0.0
        while not stop_event.wait(delay):
            try:
                self.poll_once(stop_event)
                delay = _POLL_SECONDS
            except Exception as error:  # the files stay queued, and the server must keep running
                logger.warning("Ingestion failed, and will be retried: %s", describe_exception(error))
                delay = _RETRY_SECONDS

    def poll_once(self, stop_event: threading.Event) -> None:
        """Ingest all available files, decide the units that are complete or timed out, and apply retention."""
        poll_time = time.time()
        for files in iter_batches(chain(self.inbox.iter_files(), self._iter_watched_files()), _FILES_PER_BATCH):
            if stop_event.is_set():
                return
            self._ingest_files(files)
            self._decide_units(timeout_cutoff=0)
        # Time that slices spend queued or being debounced does not count toward the timeout, nor does downtime.
        cutoff = poll_time - self.series_timeout - (sources.DEBOUNCE_SECONDS if self.watched_directory else 0)
        self._decide_units(cutoff if cutoff >= self._start_time else 0)
        is_retention_due = time.monotonic() - self._last_retention_time >= _RETENTION_INTERVAL_SECONDS
        if self.retention_days is not None and is_retention_due:
            self.recorder.repository.delete_expired_cases(self.retention_days)
            self._last_retention_time = time.monotonic()

    def _iter_watched_files(self) -> Iterator[sources.IncomingFile]:
        try:
            yield from self.watched_directory.iter_files() if self.watched_directory else ()
        except DemurError as error:  # an unavailable network share must not block the inbox
            logger.warning("%s", error)
            time.sleep(_RETRY_SECONDS)

    def _ingest_files(self, files: Sequence[sources.IncomingFile]) -> None:
        job, repository = self.job, self.recorder.repository
        new_files = [file for file in files if not repository.is_ingested(file.key, get_scorer_key(job))]
        digests, keys = list(map(_compute_digest, new_files)), [file.key for file in new_files]
        frames = chain.from_iterable(self._read_frames(file, position) for position, file in enumerate(new_files))
        entries, committed_count = list[FrameEntry](), 0
        for batch in iter_batches(frames, job.batch_size):
            for frame, scored in zip(batch, job.score_batch(batch), strict=True):
                position = frame.position
                if len(entries) >= _FRAMES_PER_TRANSACTION and frame.index == 0:  # never split a file's frames
                    repository.add_frames(entries, keys[committed_count:position])
                    entries, committed_count = [], position
                entries.append(self.recorder.create_entry(job, frame, scored, digests[position], keys[position]))
        repository.add_frames(entries, keys[committed_count:])
        for file in files:
            file.acknowledge()

    def _read_frames(self, file: sources.IncomingFile, position: int) -> Iterator[Frame]:
        for frame in read_frames(Item(file.name, file.path), self.job.backend.preprocessing, position, REQUIRED_TAGS):
            if frame.index == _MAX_FRAMES_PER_FILE:
                reason = f"it has over {_MAX_FRAMES_PER_FILE:,} frames; use {format_command('score')}"
                yield replace(frame, pixels=None, error=reason)
                return
            if not frame.is_skipped:
                yield frame

    def _decide_units(self, timeout_cutoff: float) -> None:
        for unit, last_frame_time in self.recorder.repository.get_pending_units().items():
            if last_frame_time <= timeout_cutoff or self.recorder.is_complete(unit):
                self.recorder.decide_unit(self.job, unit)


def _compute_digest(file: sources.IncomingFile) -> str:
    try:
        with open_regular_file(file.path) as stream:
            return hashlib.file_digest(cast(Any, stream), "sha256").hexdigest()
    except (OSError, DemurError):  # its case will be an error
        return file.key
