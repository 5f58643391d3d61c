"""Grouping of statistically dependent images: by patient, by series, by identical pixels, or by an id in the path."""

import hashlib
import os
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence

import numpy as np

from demur.errors import DemurError, describe_exception, format_list, format_option
from demur.io.records import GroupKeys, normalize_name

_PLACEHOLDER = re.compile(r"anon(ymous|ymi[sz]ed)?|unknown|none|null|n/?a|removed|redacted|de-?identified|x+|\W+", re.I)
_MIN_STUDIES_FOR_SHARED_ID = 10  # a sole PatientID that spans this many studies is treated as a placeholder


def encode_ids(ids: Iterable[Hashable]) -> np.ndarray:
    """Return (N,) integer codes in order of first appearance, which reveal nothing about the ids."""
    codes: dict[Hashable, int] = {}
    return np.array([codes.setdefault(key, len(codes)) for key in ids], dtype=np.int64)


def label_connected_components(node_count: int, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return each node's component in the undirected graph with the edges (first[i], second[i])."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    graph = coo_array((np.ones(len(first), bool), (first, second)), shape=(node_count, node_count))
    return connected_components(graph, directed=False)[1]


def group_by_shared_keys(keys: Sequence[Sequence[Hashable]]) -> np.ndarray:
    """Return a group index for each entry. Entries that share a key, directly or transitively, are in one group."""
    entry_nodes = np.repeat(np.arange(len(keys)), [len(entry_keys) for entry_keys in keys])
    key_nodes = len(keys) + encode_ids(key for entry_keys in keys for key in entry_keys)
    components = label_connected_components(len(keys) + len(key_nodes), entry_nodes, key_nodes)
    return encode_ids(components[: len(keys)].tolist())


def group_exact_duplicates(frames: Sequence[GroupKeys]) -> np.ndarray:
    """Return a group index for each frame. A group is one series or file, with its exact duplicates.

    Volumes are duplicates only if all their frames are equal, since different patients share blank slices.
    """
    frame_digests: dict[str, list[bytes]] = defaultdict(list)
    for frame in frames:
        frame_digests[frame.series].append(frame.digest)
    series_digests = {key: hashlib.sha256(b"".join(sorted(digests))).digest() for key, digests in frame_digests.items()}
    return encode_ids(series_digests[frame.series] for frame in frames)


def group_by_patient(frames: Sequence[GroupKeys], duplicate_groups: np.ndarray | None = None) -> np.ndarray:
    """Return a patient index for each frame, shared within a patient, series, file or group of duplicates.

    Where anonymization has left a placeholder PatientID, each study counts as one patient.
    """
    placeholder_ids = _find_placeholder_ids(frames)

    def get_keys(frame: GroupKeys) -> list[Hashable]:
        if frame.patient_id not in placeholder_ids:
            return [*frame.groups, ("patient", frame.patient_id)]
        return [*frame.groups, *([("study", frame.study_uid)] if frame.study_uid else [])]

    groups = (group_exact_duplicates(frames) if duplicate_groups is None else duplicate_groups).tolist()
    return group_by_shared_keys([[group, *get_keys(frame)] for group, frame in zip(groups, frames, strict=True)])


def _find_placeholder_ids(frames: Sequence[GroupKeys]) -> set[str]:
    """Return the PatientIDs that are blank, a known placeholder, or the only id across many studies."""
    ids = {frame.patient_id for frame in frames} - {""}
    placeholders = {"", *filter(_PLACEHOLDER.fullmatch, ids)}
    studies = {frame.study_uid or frame.series for frame in frames if frame.patient_id}
    return placeholders | ids if len(ids) == 1 and len(studies) >= _MIN_STUDIES_FOR_SHARED_ID else placeholders


def count_patients(patients: np.ndarray) -> int:
    return len(np.unique(patients))


def sample_one_per_patient(scores: np.ndarray, patients: np.ndarray) -> np.ndarray:
    """Return one random score per patient. Unlike a mean's, its distribution does not depend on the image count."""
    by_score = np.argsort(scores, kind="stable")  # makes the result independent of the input order
    shuffled = np.random.default_rng(0).permutation(by_score)
    return scores[shuffled[np.unique(patients[shuffled], return_index=True)[1]]]


def compile_group_pattern(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except (re.error, TypeError) as error:
        raise DemurError(
            f"{format_option('group_pattern', pattern)} is not a regular expression, such as patient[0-9]+: "
            + describe_exception(error)
        ) from error


def extract_path_groups(paths: Sequence[str], pattern: str, root: str | os.PathLike[str]) -> list[str]:
    """Return each path's group key: the capture groups of `pattern`, or its whole match if it has none.

    The path relative to `root` is searched first, since the name of `root` could match by chance. If no relative path
    matches, the file names are searched, and then the whole paths.
    """
    expression, prefix = compile_group_pattern(pattern), os.fspath(root).rstrip(os.sep) + os.sep
    for get_text in (lambda path: path.removeprefix(prefix), os.path.basename, str):
        ids = [_extract_id(get_text(path).replace(os.sep, "/"), expression) for path in paths]
        if any(ids):
            break
    if unmatched := [path for path, group_id in zip(paths, ids, strict=True) if not group_id]:
        raise DemurError(
            f"{format_option('group_pattern', pattern)} matches no id in {len(unmatched)} of {len(paths)} paths:"
            + format_list(unmatched, 5)
        )
    return [f"path {group_id}" for group_id in ids]


def _extract_id(path: str, expression: re.Pattern[str]) -> str:
    match = expression.search(path)
    return normalize_name("/".join(filter(None, match.groups() or [match[0]]))) if match else ""


def make_missing_paths_error(subject: str) -> DemurError:
    return DemurError(f"{format_option('group_pattern')} needs each image's path, which {subject} does not provide")
