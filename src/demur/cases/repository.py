"""The repository of cases, reviews and scored frames. It holds all SQL queries; `schema.sql` defines the tables."""

import io
import json
import os
import sqlite3
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from demur.data.classes import NO_FINDING
from demur.errors import DemurError, check_format_version, describe_exception, format_command, format_option
from demur.io.preprocessing import DatasetImage
from demur.io.records import Item, PreprocessedInput, normalize_name
from demur.options import FilePath

FORMAT_VERSION = 1
DATABASE_FILE_NAME = "cases.sqlite"
CASE_COLUMNS = ("case", "received", "guard", "study", "series", "review", "reviewer", "reviewed")
SERIES_UNIT_PREFIX = "series "
WATCHED_KEY_PREFIX = "watched "  # such keys never expire, or the file, which stays in place, would be ingested again
_BUSY_TIMEOUT_SECONDS = 60
_SECONDS_PER_DAY = 86_400
_SECONDS_PER_WEEK, _FIRST_MONDAY = 7 * _SECONDS_PER_DAY, 4 * _SECONDS_PER_DAY

type ReviewKind = Literal["class", "junk", "undo"]
type CaseRow = dict[str, Any]  # the columns of `score`, then CASE_COLUMNS and `replaced_by`


class CaseStoreError(DemurError):
    """The store cannot be read or written, for example because the disk is full."""


class CaseNotFoundError(DemurError):
    """The requested case or frame does not exist."""


class Review(NamedTuple):
    """`seen` is the number of the last review shown to the reviewer or, for an undo, of the review that it undoes."""

    number: int
    reviewed: float
    reviewer: str
    kind: ReviewKind
    label: str | None
    seen: int


class StoredImage(NamedTuple):
    """A frame's model input as a `.npy` file, with the sketch of its embedding and a JPEG saliency map."""

    patient_name: str
    sketch: bytes | None
    npy: bytes
    heat_map: bytes | None = None

    @classmethod
    def from_pixels(cls, patient_name: str, sketch: bytes | None, pixels: np.ndarray) -> Self:
        np.save(buffer := io.BytesIO(), pixels)
        return cls(patient_name, sketch, buffer.getvalue())

    def load_pixels(self) -> np.ndarray:
        return np.asarray(np.load(io.BytesIO(self.npy)))


class StoredFrame(NamedTuple):
    """A scored frame. `unit` identifies its aggregation unit, and `scored_by` the guard and precision."""

    unit: str
    scored_by: str
    input_digest: str
    metadata_json: str
    journal_line: bytes
    is_pending: bool = True


class CaseDetails(NamedTuple):
    """A case with its reviews, the image of its worst frame, and the journal line of each frame by frame id."""

    row: CaseRow
    digest: str
    settings: dict[str, Any]
    device: str
    worst_frame_id: int
    worst_image: StoredImage | None
    journal_lines: dict[int, bytes]
    reviews: list[Review]


def is_case_store(path: object) -> bool:
    return isinstance(path, str | os.PathLike) and (Path(path) / DATABASE_FILE_NAME).is_file()


def make_private_directory(path: Path) -> Path:
    path.mkdir(0o700, parents=True, exist_ok=True)
    path.chmod(0o700)
    return path


def format_timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds")


def get_active_reviews(reviews: Sequence[Review]) -> list[Review]:
    """Return the reviews that are neither undone nor superseded, by their author or by a reviewer who saw them."""
    remaining = _drop_undone_reviews(reviews)

    def is_superseded(review: Review, later: Review) -> bool:
        return later.number > review.number and (later.reviewer == review.reviewer or later.seen >= review.number)

    return [review for review in remaining if not any(is_superseded(review, later) for later in remaining)]


def _drop_undone_reviews(reviews: Sequence[Review]) -> list[Review]:
    undone = {review.seen for review in reviews if review.kind == "undo"}
    return [review for review in reviews if review.kind != "undo" and review.number not in undone]


class CaseRepository:
    """A directory with one SQLite database that only its owner can read.

    Each public method is one transaction on a new connection, so any thread or process may call it.
    """

    def __init__(self, directory: FilePath) -> None:
        self.directory, self.database_path = Path(directory), Path(directory) / DATABASE_FILE_NAME
        if not is_case_store(directory):
            advice = f"{format_command('serve')} creates one with {format_option('store')}"
            raise DemurError(f"{directory} is not a store of cases: it has no {DATABASE_FILE_NAME}; {advice}")
        with self._connect() as connection:
            check_format_version(directory, _query_value(connection, "PRAGMA user_version"), FORMAT_VERSION)

    @classmethod
    def open_or_create(cls, directory: FilePath) -> Self:
        """Return the repository in `directory`, creating it if the directory is missing or empty."""
        path = Path(directory)
        if not is_case_store(path) and path.exists() and (not path.is_dir() or any(path.iterdir())):
            raise DemurError(f"{format_option('store', str(path))} must be a store, or a new or empty directory")
        (make_private_directory(path) / DATABASE_FILE_NAME).touch(0o600)
        repository = cls(path)
        with repository._connect() as connection:
            if not _query_value(connection, "PRAGMA user_version"):
                schema = Path(__file__).with_name("schema.sql").read_text(encoding="utf-8")
                connection.executescript(
                    f"PRAGMA journal_mode=WAL; BEGIN; {schema} PRAGMA user_version={FORMAT_VERSION}; COMMIT;"
                )
        return repository

    def add_frames(self, frames: Iterable[tuple[StoredFrame, StoredImage | None]], file_keys: Iterable[str]) -> None:
        """Insert pending frames with their images, and mark the files in `file_keys` as ingested."""
        with self._open_transaction(write=True) as connection:
            now = time.time()
            arrivals = [(key, now) for key in file_keys]
            connection.executemany("INSERT OR IGNORE INTO arrivals (key, arrived) VALUES (?, ?)", arrivals)
            for frame, image in frames:
                frame_id = connection.execute(
                    """INSERT INTO frames (arrived, unit, scored_by, input, facts, line, is_pending)
                    VALUES (?, ?, ?, ?, ?, ?, ?)""",
                    [now, *frame],
                ).lastrowid
                if image:
                    query = "INSERT INTO pictures (frame, patient, look, pixels, heat_map) VALUES (?, ?, ?, ?, ?)"
                    connection.execute(query, [frame_id, *image])

    def is_ingested(self, file_key: str, scored_by: str) -> bool:
        """Return whether a file was ingested. A series slice that only another guard scored may be ingested again."""
        query = """SELECT EXISTS (SELECT 1 FROM arrivals WHERE key = ?) AND NOT EXISTS (
            SELECT 1 FROM frames WHERE input = ? AND unit LIKE ? GROUP BY input HAVING NOT max(scored_by = ?))"""
        with self._open_transaction() as connection:
            return bool(_query_value(connection, query, file_key, file_key, f"{SERIES_UNIT_PREFIX}%", scored_by))

    def get_pending_units(self) -> dict[str, float]:
        """Return the time of the last pending frame of each aggregation unit that has one, oldest first."""
        query = "SELECT unit, max(arrived) FROM frames WHERE is_pending GROUP BY unit ORDER BY 2"
        return dict(map(tuple, self._iter_rows(query)))

    def get_unit(self, unit: str) -> tuple[dict[int, StoredFrame], int | None]:
        """Return an aggregation unit's frames by ascending id, and the id of its current case if it has one."""
        query = (
            "SELECT number, unit, scored_by, input, facts, line, is_pending FROM frames WHERE unit = ? ORDER BY number"
        )
        with self._open_transaction() as connection:
            frames = {frame_id: StoredFrame(*values) for frame_id, *values in connection.execute(query, [unit])}
            return frames, _query_value(connection, "SELECT max(number) FROM cases WHERE unit = ?", unit)

    def get_image(self, frame_id: int) -> StoredImage | None:
        with self._open_transaction() as connection:
            return self._select_image(connection, frame_id)

    def add_case(
        self, columns: Mapping[str, Any], last_frame_id: int, replaced_case_id: int | None, heat_map: bytes | None
    ) -> int:
        """Insert a case from its `columns`, mark its unit's frames up to `last_frame_id` as decided, and return its id.

        The unit's images are deleted unless the case waits for a review or the unit has had one.
        """
        unit, placeholders = columns["unit"], ", ".join(f":{name}" for name in columns)
        with self._open_transaction(write=True) as connection:
            cursor = connection.execute(f"INSERT INTO cases ({', '.join(columns)}) VALUES ({placeholders})", columns)
            case_id = cursor.lastrowid or 0
            if replaced_case_id:
                query = "INSERT INTO replacements (earlier, later) VALUES (?, ?)"
                connection.execute(query, [replaced_case_id, case_id])
            connection.execute("UPDATE pictures SET heat_map = ? WHERE frame = ?", [heat_map, columns["worst"]])
            connection.execute("UPDATE frames SET is_pending = 0 WHERE unit = ? AND number <= ?", [unit, last_frame_id])
            connection.execute(
                """DELETE FROM pictures WHERE frame IN (SELECT number FROM frames WHERE unit = :unit)
                AND NOT EXISTS (SELECT 1 FROM waiting_cases WHERE unit = :unit)
                AND NOT EXISTS (SELECT 1 FROM cases JOIN reviews ON of_case = cases.number WHERE unit = :unit)""",
                {"unit": unit},
            )
        return case_id

    def get_case(self, case_id: int) -> CaseDetails:
        """Return a case's details. Its worst frame comes last in `journal_lines`."""
        query = "SELECT number, line FROM frames WHERE unit = ? AND NOT is_pending ORDER BY number = ?"
        with self._open_transaction() as connection:
            case = self._select_case(connection, case_id)
            return CaseDetails(
                _to_case_row(case),
                case["digest"],
                json.loads(case["settings"]),
                case["device"],
                case["worst"],
                self._select_image(connection, case["worst"]),
                dict(map(tuple, connection.execute(query, [case["unit"], case["worst"]]))),
                self._select_reviews(connection, case_id),
            )

    def list_cases(self, include_replaced: bool) -> tuple[list[str], Iterator[CaseRow]]:
        """Return the column names, which cover the detectors of every guard, and a lazy row per case, oldest first."""
        view = "cases" if include_replaced else "current_cases"

        def iter_header_and_rows() -> Iterator[Any]:  # one generator, so that both come from one snapshot
            with self._open_transaction() as connection:
                samples = connection.execute(f"SELECT row, min(number) FROM {view} GROUP BY guard, settings ORDER BY 2")
                names = dict.fromkeys(
                    name for row, _ in samples for name in json.loads(row) if name not in CASE_COLUMNS
                )
                yield [*names, *CASE_COLUMNS, *(["replaced_by"] if include_replaced else [])]
                yield from map(_to_case_row, self._select_cases(connection, view, "ORDER BY number"))

        rows = iter_header_and_rows()
        return next(rows), rows

    def list_current_cases(self, after_case_id: int, limit: int) -> tuple[int, list[CaseRow]]:
        """Return the number of current cases, and one page of them, oldest first."""
        with self._open_transaction() as connection:
            clauses = "WHERE number > ? ORDER BY number LIMIT ?"
            cases = self._select_cases(connection, "current_cases", clauses, after_case_id, limit)
            return _query_value(connection, "SELECT count(*) FROM current_cases"), list(map(_to_case_row, cases))

    def list_waiting_cases(
        self, limit: int, reserved_count: int
    ) -> tuple[int, list[tuple[CaseRow, StoredImage | None]]]:
        """Return the number of waiting cases, and up to `limit` of them with the images of their worst frames.

        Errors come first, then deferred cases by p-value. Sampled accepted cases follow, with `reserved_count` slots.
        """
        with self._open_transaction() as connection:
            clauses = "WHERE decision != 'accept' ORDER BY p_value, score DESC, number LIMIT ?"
            flagged = self._select_cases(connection, "waiting_cases", clauses, limit).fetchall()
            clauses, sample_limit = "WHERE decision = 'accept' ORDER BY number LIMIT ?", limit - len(flagged)
            sampled = list(self._select_cases(connection, "waiting_cases", clauses, max(reserved_count, sample_limit)))
            cases = flagged[: limit - len(sampled)] + sampled
            rows = [(_to_case_row(case), self._select_image(connection, case["worst"])) for case in cases]
            return _query_value(connection, "SELECT count(*) FROM waiting_cases"), rows

    def add_review(self, case_id: int, reviewer: str, kind: ReviewKind, label: str | None, seen: int) -> None:
        """Append a review; none is ever updated. A `class` review without `label` confirms the guard's label."""
        with self._open_transaction(write=True) as connection:
            case, reviews = self._select_case(connection, case_id), self._select_reviews(connection, case_id)
            seen = min(seen, reviews[-1].number if reviews else 0)
            predicted_label = NO_FINDING if case["label"] == "" else case["label"]
            label = (label or predicted_label) if kind == "class" else None
            if kind == "class" and label is None:
                raise DemurError(f"case {case_id} has no predicted class to confirm; give a label")
            if kind == "undo":
                if not (
                    undoable := [review for review in _drop_undone_reviews(reviews) if review.reviewer == reviewer]
                ):
                    raise DemurError(f"reviewer {reviewer!r} has no review of case {case_id} to undo")
                seen = undoable[-1].number
            connection.execute(
                "INSERT INTO reviews (of_case, reviewed, reviewer, kind, label, seen) VALUES (?, ?, ?, ?, ?, ?)",
                [case_id, time.time(), reviewer, kind, label, seen],
            )
            # A case has an answer only while its active reviews agree. Otherwise it goes on waiting.
            active = get_active_reviews(self._select_reviews(connection, case_id))
            connection.execute("DELETE FROM answers WHERE of_case = ?", [case_id])
            if len({(review.kind, normalize_name(review.label or "")) for review in active}) == 1:
                last, reviewers = active[-1], ", ".join(review.reviewer for review in active if review.reviewer)
                connection.execute(
                    "INSERT INTO answers (of_case, kind, label, reviewer, reviewed) VALUES (?, ?, ?, ?, ?)",
                    [case_id, last.kind, last.label, reviewers, last.reviewed],
                )

    def get_reviewed_labels(self) -> list[str]:
        """Return the labels that reviewers have agreed on, in order of first use."""
        query = "SELECT label FROM answers WHERE label NOT NULL GROUP BY label ORDER BY min(reviewed)"
        return [label for (label,) in self._iter_rows(query)]

    def get_reviewed_items(self) -> list[Item]:
        """Return the worst frame of each case whose reviewers agree; junk has no label.

        The latest review counts for a series that was reopened, and for an image that was sent twice.
        """
        rows = self._iter_rows(
            """SELECT number, cases.patient, answers.label, pixels, max(reviewed) AS latest
            FROM cases JOIN answers ON of_case = number LEFT JOIN pictures ON frame = worst
            GROUP BY unit HAVING pixels NOT NULL ORDER BY latest"""
        )
        items = []
        for case_id, patient_hash, label, npy, _ in {row["pixels"]: row for row in rows}.values():
            pixels = np.load(io.BytesIO(npy))
            source = DatasetImage(pixels, is_cropped=True) if pixels.dtype.kind == "u" else PreprocessedInput(pixels)
            items.append(Item(f"case {case_id}", source, label=label, groups=(patient_hash,)))
        return items

    def count_cases_by_week_and_device(self) -> list[dict[str, Any]]:
        """Return the counts of current cases per `device` and `week`, which is the Unix time of its Monday.

        `checked` counts the sampled accepted cases that were reviewed, and `wrong` those that the review corrected.
        """
        query = f"""SELECT {_FIRST_MONDAY} + {_SECONDS_PER_WEEK}
                * CAST((received - {_FIRST_MONDAY}) / {_SECONDS_PER_WEEK} AS INTEGER) AS week,
            device, count(*) AS cases, sum(decision = 'defer') AS deferred, sum(decision = 'error') AS errors,
            sum(sampled AND kind NOT NULL) AS checked,
            sum(sampled AND kind NOT NULL
                AND answers.label IS NOT coalesce(nullif(cases.label, ''), '{NO_FINDING}')) AS wrong
            FROM current_cases AS cases LEFT JOIN answers ON of_case = number GROUP BY week, device"""
        return list(map(dict, self._iter_rows(query)))

    def iter_first_cases(self, guard_id: str) -> Iterator[Any]:
        """Yield (case id, is OOD, time, device) for each patient's first case that `guard_id` scored, in any order."""
        query = """SELECT min(number), unfamiliar, received, device FROM cases
            WHERE guard = ? AND decision != 'error' GROUP BY patient"""
        return self._iter_rows(query, guard_id)

    def get_statistics(self) -> tuple[dict[str, int], dict[str, float]]:
        """Return the number of current cases per decision, and the store's other totals by name."""
        query = """SELECT (SELECT count(*) FROM waiting_cases) AS cases_waiting,
            (SELECT count(*) FROM answers) AS cases_reviewed,
            (SELECT count(*) FROM frames WHERE is_pending) AS frames_pending,
            coalesce((SELECT max(received) FROM cases), 0) AS last_case_timestamp_seconds"""
        with self._open_transaction() as connection:
            counts = dict(map(tuple, connection.execute("SELECT decision, count(*) FROM current_cases GROUP BY 1")))
            return counts, dict(connection.execute(query).fetchone())

    def delete_expired_cases(self, retention_days: float) -> None:
        """Delete older cases with their frames and reviews. A deferred case or an error stays until it is reviewed."""
        cutoff = time.time() - retention_days * _SECONDS_PER_DAY
        with self._open_transaction(write=True) as connection:
            connection.execute(
                """DELETE FROM cases WHERE unit IN (
                    SELECT unit FROM current_cases WHERE received < :cutoff
                    EXCEPT SELECT unit FROM waiting_cases WHERE decision != 'accept'
                    EXCEPT SELECT unit FROM cases JOIN reviews ON of_case = cases.number WHERE reviewed >= :cutoff
                    EXCEPT SELECT unit FROM frames WHERE is_pending)""",
                {"cutoff": cutoff},
            )
            connection.execute("DELETE FROM frames WHERE NOT is_pending AND unit NOT IN (SELECT unit FROM cases)")
            connection.execute(
                "DELETE FROM arrivals WHERE arrived < ? AND key NOT LIKE ? AND key NOT IN (SELECT input FROM frames)",
                [cutoff, f"{WATCHED_KEY_PREFIX}%"],
            )

    @contextmanager
    def _connect(self) -> Iterator[sqlite3.Connection]:
        try:
            connection = sqlite3.connect(self.database_path, timeout=_BUSY_TIMEOUT_SECONDS, isolation_level=None)
            with closing(connection):
                connection.row_factory = sqlite3.Row
                connection.executescript("PRAGMA foreign_keys=ON; PRAGMA synchronous=FULL; PRAGMA secure_delete=ON;")
                yield connection
        except sqlite3.DatabaseError as error:
            raise CaseStoreError(f"cannot use the store {self.directory}: {describe_exception(error)}") from error

    @contextmanager
    def _open_transaction(self, write: bool = False) -> Iterator[sqlite3.Connection]:
        """Yield a connection that reads one snapshot. Writes are atomic, and durable once the block has ended."""
        with self._connect() as connection:
            connection.execute("BEGIN IMMEDIATE" if write else "BEGIN")
            yield connection
            connection.execute("COMMIT")

    def _iter_rows(self, query: str, *parameters: object) -> Iterator[sqlite3.Row]:
        with self._connect() as connection:
            yield from connection.execute(query, parameters)

    @staticmethod
    def _select_cases(connection: sqlite3.Connection, view: str, clauses: str, *parameters: object) -> sqlite3.Cursor:
        query = f"""SELECT cases.*, kind, answers.label AS answer, reviewer, reviewed, later FROM {view} AS cases
            LEFT JOIN answers ON of_case = number LEFT JOIN replacements ON earlier = number {clauses}"""
        return connection.execute(query, parameters)

    def _select_case(self, connection: sqlite3.Connection, case_id: int) -> Any:
        if (case := self._select_cases(connection, "cases", "WHERE number = ?", case_id).fetchone()) is None:
            raise CaseNotFoundError(f"there is no case {case_id}")
        return case

    @staticmethod
    def _select_reviews(connection: sqlite3.Connection, case_id: int) -> list[Review]:
        query = "SELECT number, reviewed, reviewer, kind, label, seen FROM reviews WHERE of_case = ? ORDER BY number"
        return [Review(*row) for row in connection.execute(query, [case_id])]

    @staticmethod
    def _select_image(connection: sqlite3.Connection, frame_id: int) -> StoredImage | None:
        query = "SELECT patient, look, pixels, heat_map FROM pictures WHERE frame = ?"
        row = connection.execute(query, [frame_id]).fetchone()
        return StoredImage(*row) if row else None


def _query_value(connection: sqlite3.Connection, query: str, *parameters: object) -> Any:
    return connection.execute(query, parameters).fetchone()[0]


def _to_case_row(case: sqlite3.Row) -> CaseRow:
    review = "junk" if case["kind"] == "junk" else case["answer"]
    values = [case["number"], format_timestamp(case["received"]), case["guard"], case["study"], case["series"], review]
    values += [case["reviewer"], case["reviewed"] and format_timestamp(case["reviewed"])]
    return {**json.loads(case["row"]), **dict(zip(CASE_COLUMNS, values, strict=True)), "replaced_by": case["later"]}
