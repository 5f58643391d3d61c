"""Downloading and verifying a protocol's datasets, and reading their published layouts."""

import hashlib
import shutil
import urllib.request
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from demur.benchmarking.protocol import OCCLUSION_PREFIX, BenchmarkProtocol, BenchmarkTask, DatasetSpec
from demur.data.patients import group_by_shared_keys
from demur.data.sources import DataSource, load_inputs, load_labeled_data
from demur.data.tables import TableOptions, open_table, read_sheet, read_table
from demur.errors import DemurError, describe_exception, format_list, format_option
from demur.io.preprocessing import Preprocessing
from demur.io.reader import read_frames
from demur.io.records import Item, normalize_name
from demur.utils.console import logger
from demur.utils.outputs import make_directory, write_atomically


class DatasetCatalog:
    """The datasets of one protocol under the directory `root`. Each labeled dataset is listed only once."""

    def __init__(self, protocol: BenchmarkProtocol, root: Path) -> None:
        self.protocol, self.root = protocol, root
        self._labeled_items: dict[str, list[Item]] = {}

    def ensure_available(self, tasks: Iterable[BenchmarkTask], download: bool) -> None:
        """Download the tasks' datasets if allowed, and raise one error that lists all that are missing or corrupt."""
        problems = []
        for name in dict.fromkeys(name for task in tasks for name in (task.known, *list_auxiliary_datasets(task))):
            dataset, download_error = self.protocol.get_dataset(name), ""
            if download and dataset.url and not (self.root / dataset.path).exists():
                try:
                    _download_dataset(dataset, self.root / dataset.path)
                except DemurError as error:
                    download_error, download = f"\n    {error}", False  # offline, each attempt would time out too
            paths = filter(None, [dataset.path, dataset.test, dataset.images, *dataset.metadata])
            if missing := [str(self.root / path) for path in paths if not (self.root / path).exists()]:
                origin = f"\n    get it from: {dataset.source or dataset.url}" if dataset.source or dataset.url else ""
                layout = f"\n    expected: {dataset.expected}" if dataset.expected else ""
                problems.append(f"{name}: no {', '.join(missing)}{origin}{layout}{download_error}")
            elif dataset.md5 and (md5 := _compute_md5(self.root / dataset.path)) != dataset.md5:
                problems.append(f"{name}: {self.root / dataset.path} has the MD5 {md5}, expected {dataset.md5}")
        if problems:
            hint = f"{format_option('data')} sets the directory"
            raise DemurError(f"datasets are missing or corrupt ({hint}):{format_list(problems, 50)}")

    def load_labeled(self, name: str) -> list[Item]:
        """Return a dataset's labeled items, each assigned to the split `train`, `val` or `test`."""
        if name not in self._labeled_items:
            dataset = self.protocol.get_dataset(name)
            path, options = self.root / dataset.path, self._build_table_options(dataset)
            if dataset.layout == "camelyon17":
                items = _read_camelyon17(path, dataset.centres)
            else:
                items = list(load_labeled_data(path, options).items)
            if dataset.test:
                test_items = load_labeled_data(self.root / dataset.test, options).items
                items = [replace(item, split=item.split or "train") for item in items if item.split != "test"]
                items += [replace(item, split="test") for item in test_items]
            for table in dataset.metadata:
                _merge_metadata(items, read_table(open_table(self.root / table, options), options, with_labels=False))
            if not any(item.split == "test" for item in items):
                _assign_test_split(items, dataset.test_share)
            self._labeled_items[name] = items
        return self._labeled_items[name]

    def load_unlabeled(self, name: str) -> list[Item]:
        """Return a dataset's items for use as OOD images: its test split if any, or a whole Camelyon17 hospital."""
        dataset = self.protocol.get_dataset(name)
        if dataset.layout == "camelyon17":
            return [replace(item, split=None) for item in self.load_labeled(name)]
        source = load_inputs(self.root / (dataset.test or dataset.path), self._build_table_options(dataset))
        return list(source.select_split("test").items)

    def load_task_items(self, task: BenchmarkTask) -> list[Item]:
        """Return the items of a task's ID and novel classes."""
        excluded = set(map(normalize_name, task.without))
        return [item for item in self.load_labeled(task.known) if normalize_name(str(item.label)) not in excluded]

    def load_test_sets(self, task: BenchmarkTask, preprocessing: Preprocessing) -> dict[str, list[Item]]:
        """Return a task's non-empty test sets by name: `known`, `novel` and its other OOD sets."""
        sets = {name: self._select_test_items(task, is_novel=name == "novel") for name in ("known", "novel")}
        sets |= {name: source.listed_items for name, source in self.load_ood_sets(task, preprocessing).items()}
        return {name: items for name, items in sets.items() if items}

    def load_ood_sets(self, task: BenchmarkTask, preprocessing: Preprocessing) -> dict[str, DataSource]:
        """Return the OOD sets that a task's `unknown` table names."""
        id_items = self._select_test_items(task, is_novel=False)

        def load_source(source: str) -> list[Item]:
            if not source.startswith(OCCLUSION_PREFIX):
                return self.load_unlabeled(source)
            fraction = float(source.removeprefix(OCCLUSION_PREFIX))
            return [replace(item, source=partial(occlude_center, item, preprocessing, fraction)) for item in id_items]

        return {
            name: DataSource([item for source in sources for item in load_source(source)])
            for name, sources in task.get_ood_sets().items()
        }

    def _select_test_items(self, task: BenchmarkTask, is_novel: bool) -> list[Item]:
        novel_classes = set(map(normalize_name, task.hold_out))
        test_items = (item for item in self.load_task_items(task) if item.split == "test")
        return [item for item in test_items if (normalize_name(str(item.label)) in novel_classes) == is_novel]

    def _build_table_options(self, dataset: DatasetSpec) -> TableOptions:
        directory = dataset.images or (dataset.path if (self.root / dataset.path).is_dir() else None)
        images = directory and self.root / directory
        return TableOptions(images, label_column=dataset.label_column, group_pattern=dataset.group_pattern)


def list_auxiliary_datasets(task: BenchmarkTask) -> list[str]:
    """Return the names of the datasets that a task reads in addition to its ID dataset."""
    ood_datasets = [source for source in task.list_ood_sources() if not source.startswith(OCCLUSION_PREFIX)]
    return [name for name in (*ood_datasets, task.outliers, task.submission) if name]


def occlude_center(item: Item, preprocessing: Preprocessing, fraction: float) -> np.ndarray:
    """Return the item's (H, W, C) pixels with a centered black box over `fraction` of their area."""
    frame = next(read_frames(item, preprocessing))
    if frame.pixels is None:
        raise DemurError(frame.error)
    pixels = frame.pixels.copy()
    top, left = (round(length * (1 - fraction**0.5) / 2) for length in pixels.shape[:2])
    pixels[top : pixels.shape[0] - top, left : pixels.shape[1] - left] = 0
    return pixels


def _download_dataset(dataset: DatasetSpec, path: Path) -> None:
    logger.info("Downloading %s", dataset.url)
    make_directory(path.parent)
    with write_atomically(path) as temporary_path:
        try:
            with urllib.request.urlopen(str(dataset.url), timeout=20) as response, temporary_path.open("wb") as file:
                shutil.copyfileobj(response, file)
        except (OSError, ValueError) as error:
            raise DemurError(f"the download failed: {describe_exception(error)}") from error
        if (md5 := _compute_md5(temporary_path)) != dataset.md5:
            raise DemurError(f"the download was discarded: it has the MD5 {md5}, expected {dataset.md5}")


def _compute_md5(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()


def _merge_metadata(items: list[Item], metadata_items: list[Item]) -> None:
    """Add the patients, lesions and splits of a second table of the same images to `items`, in place."""
    by_name = {item.name: item for item in metadata_items}
    for item in items:
        if metadata := by_name.get(item.name):
            item.groups, item.split = item.groups + metadata.groups, metadata.split or item.split


def _assign_test_split(items: list[Item], fraction: float) -> None:
    """Assign whole patients to the test split by a hash, so that every seed is tested on the same images."""
    members = list(zip(group_by_shared_keys([item.groups for item in items]).tolist(), items, strict=True))
    hash_keys: dict[int, str] = {}
    for patient, item in members:
        key = f"{Path(item.name).name} {item.row}"
        hash_keys[patient] = min(key, hash_keys.get(patient, key))
    key_counts = Counter(hash_keys.values())
    # Patients with identical file names would share one hash, so they are keyed by a group ID instead.
    groups = sorted((group, patient) for patient, item in members for group in item.groups)
    hash_keys |= {patient: group for group, patient in groups if key_counts[hash_keys[patient]] > 1}
    for patient, item in members:
        uniform = int.from_bytes(hashlib.sha256(hash_keys[patient].encode(errors="replace")).digest()[:4]) / 2**32
        item.split = "test" if uniform < fraction else item.split or "train"


def _read_camelyon17(directory: Path, centers: list[int]) -> list[Item]:
    """Return the patches of some hospitals in the WILDS layout, whose ID validation patches become the test split."""
    header, rows = read_sheet(directory / "metadata.csv", ["patient"])
    if missing := {"patient", "node", "x_coord", "y_coord", "tumor", "center", "split"} - set(header):
        raise DemurError(f"{directory / 'metadata.csv'} lacks the columns {', '.join(sorted(missing))}")
    items = []
    for row in (dict(zip(header, cells, strict=True)) for _, cells in rows):
        if int(row["center"]) in centers:
            node = f"patient_{row['patient'].zfill(3)}_node_{row['node']}"
            path = str(directory / "patches" / node / f"patch_{node}_x_{row['x_coord']}_y_{row['y_coord']}.png")
            label, split = "tumour" if row["tumor"] == "1" else "normal", "train" if row["split"] == "0" else "test"
            items.append(Item(path, path, label=label, groups=(f"patient {row['patient']}",), split=split))
    return items
