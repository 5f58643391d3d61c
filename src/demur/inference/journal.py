"""Writing a job's decisions as CSV. For a file, frames stream into a journal, from which an interrupted job resumes."""

import hashlib
import io
import json
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from demur.data.sources import DataSource
from demur.decision.records import Decision, FrameOrigin, FramePrediction, ScoredFrame
from demur.errors import DemurError, format_option
from demur.inference.job import ScoringJob, track_frames
from demur.io.records import GroupKeys, SlicePosition
from demur.utils import distributed
from demur.utils.console import logger
from demur.utils.outputs import check_output_path, lock_output, write_csv, write_csv_rows


def write_decisions(
    job: ScoringJob, source: DataSource, output: Path | None, resume: bool, on_decision: Callable[[Decision], object]
) -> None:
    """Score `source` and write its rows to `output`, or to standard output, passing each decision to `on_decision`.

    An interrupted job leaves its journal, and any earlier file unchanged. Under `torchrun`, only the main process
    writes rows and receives decisions.
    """

    def iter_rows(frames: Iterable[ScoredFrame]) -> Iterator[dict[str, Any]]:
        for decision in job.decide(frames):
            on_decision(decision)
            yield job.columns.to_row(decision)

    if output is not None:
        journal_path = check_output_path(output.with_name(output.name + ".partial"), source.input_paths)
        with lock_output(output):
            _score_to_journal(job, source, journal_path, resume)
            if distributed.is_main_process():
                write_csv(output, job.columns.names, iter_rows(_read_journal(journal_path)))
                journal_path.unlink()
        return
    if resume:
        raise DemurError(f"{format_option('resume', True)} needs {format_option('output')}, which names the journal")
    frames = job.score_items(source.items)
    if not distributed.is_main_process():
        deque(frames, maxlen=0)
        return
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    if not sys.stdout.isatty():
        frames = track_frames(frames, source.item_count, "Scoring")
    write_csv_rows(sys.stdout, job.columns.names, iter_rows(frames))


def encode_frame(frame: ScoredFrame, with_series: bool) -> bytes:
    """Return a journal line, which the store of cases holds too. It has no patient id, and a series id on request."""
    origin, prediction = frame.origin, frame.prediction
    series, slice_position = (origin.group_keys.series, origin.slice_position) if with_series else ("", None)
    digest = origin.group_keys.digest.hex()
    location = [origin.path, origin.frame_index, origin.position, series, digest, origin.tile_corner, slice_position]
    values = None
    if prediction is not None:
        values = [prediction.scores, prediction.probabilities, prediction.ood_reason, prediction.is_pixel_outlier]
    return json.dumps([location, origin.kept_values, values, frame.error]).encode() + b"\n"


def decode_frame(line: bytes) -> ScoredFrame:
    """Return the frame that `encode_frame` wrote. Raises ValueError for a truncated line."""
    location, kept_values, values, error = json.loads(line)
    path, frame_index, position, series, digest, tile_corner, slice_fields = location
    slice_position = slice_fields and SlicePosition._make(
        tuple(value) if isinstance(value, list) else value for value in slice_fields
    )
    group_keys = GroupKeys(series, (), bytes.fromhex(digest))
    origin = FrameOrigin(path, frame_index, position, group_keys, tile_corner, tuple(kept_values), slice_position)
    if values is None:
        return ScoredFrame(origin, None, error)
    scores, probabilities, ood_reason, is_pixel_outlier = values
    return ScoredFrame(origin, FramePrediction(tuple(scores), tuple(probabilities), ood_reason, is_pixel_outlier))


def _score_to_journal(job: ScoringJob, source: DataSource, path: Path, resume: bool) -> None:
    """Append the frames that the journal lacks. Only the main process writes."""
    is_main_process = distributed.is_main_process()
    header = _build_header(job, source) if is_main_process else b""
    start = distributed.gather_objects(_truncate_journal(path, header) if is_main_process and resume else 0)[0]
    remaining_count = source.item_count and source.item_count - start
    frames = track_frames(job.score_items(source.items, start), remaining_count, "Scoring")
    if not is_main_process:
        deque(frames, maxlen=0)
        return
    try:
        with path.open("ab" if start else "wb") as stream:
            stream.write(b"" if start else header)
            for frame_count, frame in enumerate(frames, 1):
                stream.write(encode_frame(frame, job.columns.with_series))
                if frame_count % job.batch_size == 0:
                    stream.flush()
    except OSError as error:
        raise DemurError(
            f"cannot write {path}: {error.strerror}; free some space, then pass {format_option('resume', True)}"
        ) from error


def _read_journal(path: Path) -> Iterator[ScoredFrame]:
    with path.open("rb") as stream:
        next(stream)
        yield from map(decode_frame, stream)


def _build_header(job: ScoringJob, source: DataSource) -> bytes:
    """Return a fingerprint of all that affects a line: the guard, the precision, the kept columns and each input."""
    columns = job.columns.kept, job.columns.with_series
    digest = hashlib.sha256(repr((job.guard_id, job.backend.precision_key, columns, source.item_count)).encode())
    for path in map(str, source.input_paths):
        digest.update(ascii((path, *_get_size_and_mtime(Path(path)))).encode())
    return f"demur journal {digest.hexdigest()}\n".encode()


def _get_size_and_mtime(path: Path) -> tuple[int, ...]:
    try:
        status = path.stat()
    except (OSError, ValueError):
        return ()
    return status.st_size, status.st_mtime_ns


def _truncate_journal(path: Path, header: bytes) -> int:
    """Remove the journal's last item, which may be incomplete, and return that item's position in the input."""
    if not path.is_file() or path.stat().st_size < len(header):
        logger.info("Nothing to resume: starting from the first image")
        return 0
    with path.open("rb+") as stream:
        if stream.readline() != header:
            raise DemurError(
                f"{path} is from a run with another guard, other options or other files; "
                f"leave out {format_option('resume', True)}"
            )
        last_position, item_offset, line_offset = 0, len(header), len(header)
        for line in stream:
            try:
                position = decode_frame(line).origin.position
            except ValueError:  # truncated by the interruption
                break
            if position != last_position:
                last_position, item_offset = position, line_offset
            line_offset += len(line)
        stream.truncate(item_offset)
    logger.info("Resuming after %d inputs", last_position)
    return last_position
