"""Loading of the DATA and INPUT arguments, in any supported form, as a `DataSource` of items."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any, Protocol, cast

from PIL import Image

from demur.data import in_memory, output_tables
from demur.data.classes import Classes
from demur.data.files import is_ignored_name, list_images, read_medmnist
from demur.data.patients import extract_path_groups, make_missing_paths_error
from demur.data.tables import TABLE_SUFFIXES, MissingLabelsError, Table, TableOptions, open_table, read_table
from demur.data.torch_datasets import get_dataset_classes, get_entry_paths, iter_dataset_items
from demur.errors import DemurError, check_choice, format_option
from demur.io.records import MASK_LABEL, OOD_LABEL, SPLIT_ALIASES, UNLABELED, EmbeddingRow, Item, normalize_name
from demur.utils.console import logger


class MapStyleDataset(Protocol):
    """The interface of a map-style PyTorch Dataset."""

    def __getitem__(self, index: int, /) -> Any: ...


type LabeledData = str | os.PathLike[str] | MapStyleDataset | Iterable[Any] | DataSource
"""A directory per class, a table or DataFrame, a MedMNIST file, or a Dataset or DataLoader of (image, label)."""
type Inputs = LabeledData | bytes | Image.Image
"""Any `LabeledData`, files and directories, PIL images, arrays and tensors, or a sequence of these."""
type _TableReader = Callable[[Table, TableOptions], list[Item]]


@dataclass
class DataSource:
    """Items in input order: a list, or an iterator if they stream from a PyTorch dataset.

    `table_paths` are the files that are read in addition to the images. `missing_labels_error` says why optional labels
    are absent.
    """

    items: Iterable[Item]
    skipped_count: int = 0
    class_names: list[str] | None = None
    table_paths: list[Path] = field(default_factory=list)
    name: str = "images in memory"
    dataset: Any = None
    missing_labels_error: MissingLabelsError | None = None

    @property
    def listed_items(self) -> list[Item]:
        """The items if they can be inspected in advance, or an empty list for a stream."""
        return self.items if isinstance(self.items, list) else []

    @property
    def is_streaming(self) -> bool:
        return not isinstance(self.items, list)

    @property
    def item_count(self) -> int | None:
        return None if self.is_streaming else len(self.listed_items)

    @property
    def input_paths(self) -> Iterator[object]:
        """Every file that is read, and that no output may overwrite."""
        yield from self.table_paths
        yield from dict.fromkeys(item.name for item in self.listed_items)  # the rows of an archive share a name

    def select_split(self, split: str | None) -> "DataSource":
        """Return the items of `split`, or all items if it is None or the data has no splits."""
        if split is None:
            return self
        check_choice(format_option("split"), split, ("train", "val", "test"))
        if not any(item.split for item in self.listed_items):
            return self
        items = [item for item in self.items if item.split in (split, None)]
        if not items:
            raise DemurError(f"the data has splits, but no {split} split; choose one with {format_option('split')}")
        return replace(self, items=items)


def get_first_item(source: DataSource) -> Item:
    """Return the first item without consuming it."""
    items = iter(source.items)
    first = next(items, None)
    if first is None:
        raise DemurError("the data has no images")
    if source.is_streaming:
        source.items = chain([first], items)
    return first


def get_example_input(source: DataSource) -> Any:
    """Return the first readable embedding, or else the first item's source."""
    embedding_items = (item for item in source.listed_items if isinstance(item.source, EmbeddingRow))
    first = next(embedding_items, None) or get_first_item(source)
    return first.source() if isinstance(first.source, EmbeddingRow) else first.source


def is_unlabeled(source: DataSource) -> bool:
    return all(item.label in (None, MASK_LABEL) for item in source.listed_items or [get_first_item(source)])


def assign_single_class(source: DataSource) -> DataSource:
    """Return `source` with the class `UNLABELED` for each item whose label is missing or is a segmentation mask."""
    items = (replace(item, label=UNLABELED) if item.label in (None, MASK_LABEL) else item for item in source.items)
    return replace(source, items=items if source.is_streaming else list(items))


def load_inputs(inputs: Inputs, options: TableOptions) -> DataSource:
    """Return the items of `inputs`, which need no labels."""
    return _load_inputs(inputs, options, _read_input_table)


def load_ood_inputs(inputs: Inputs, options: TableOptions) -> DataSource:
    """Return the out-of-distribution items: all `inputs`, or the rows of a review table that are `unknown`."""
    return _load_inputs(inputs, options, _read_ood_table)


def drop_ood_items(source: DataSource) -> DataSource:
    """Return `source` without the images that were reviewed as out-of-distribution, which are no class."""
    items = [item for item in source.listed_items if item.label != OOD_LABEL]
    if not (ood_count := len(source.listed_items) - len(items)):
        return source
    if not items:
        raise DemurError(f"every reviewed image of {source.name} is 'unknown'; expected images with a class")
    logger.info("Left out %d images that were reviewed as unknown", ood_count)
    return replace(source, items=items)


def _load_inputs(inputs: Inputs, options: TableOptions, read_items: _TableReader) -> DataSource:
    if isinstance(inputs, DataSource):
        return inputs
    _check_embeddings_option(inputs, options)
    is_labeled_tuple = isinstance(inputs, tuple) and in_memory.is_labeled_embeddings(inputs)
    if options.form == "vector" and (is_labeled_tuple or in_memory.is_matrix(inputs)):
        return load_labeled_data(inputs, options)
    if in_memory.is_dataset(inputs):
        return DataSource(_load_dataset_items(inputs, options, None, with_labels=False))
    is_single = isinstance(inputs, str | os.PathLike | bytes | Image.Image) or in_memory.is_array(inputs)
    is_single |= in_memory.is_data_frame(inputs)
    items: list[Item] = []
    source = DataSource(items)
    for value in [inputs] if is_single or not isinstance(inputs, Iterable) else inputs:
        if is_table(value):
            table_source = _load_table(value, options, read_items)
            items += table_source.items
            source.table_paths += table_source.table_paths
        elif isinstance(value, str | os.PathLike):
            items += _load_input_path(value, options, source)
        elif options.group_pattern is not None:
            raise make_missing_paths_error("an image in memory")
        else:
            for image in [value] if isinstance(value, bytes) else in_memory.split_into_images(value, options.form):
                items.append(Item(in_memory.MEMORY_NAME, image, len(items)))
    if not items:
        skipped = f" ({source.skipped_count} other files)" if source.skipped_count else ""
        raise DemurError(f"found no images in the input{skipped}")
    # A missing file among others gets an error row, but if all are missing, the path itself is wrong.
    if not source.table_paths and all(isinstance(i.source, str) and not os.path.lexists(i.source) for i in items):
        _require_existing_path(items[0].source)
    return source


def load_labeled_data(
    data: Inputs, options: TableOptions, class_names: list[str] | None = None, allow_unlabeled: bool = False
) -> DataSource:
    """Return the labeled items of `data`. Integer labels index `class_names`, unless a Dataset declares its own.

    Labels are optional with `allow_unlabeled`, for embeddings, and for a guard that was fitted without any.
    """
    is_single_class = UNLABELED in (class_names or ())
    try:
        source = _load_with_labels(data, options, class_names)
    except MissingLabelsError as error:
        if not (allow_unlabeled or is_single_class or options.embeddings is not None) or options.label_column:
            raise
        source = replace(load_inputs(data, options), missing_labels_error=error)
    return assign_single_class(source) if is_single_class else source


def load_calibration_data(
    data: Inputs,
    options: TableOptions,
    classes: Classes,
    ignore_labels: bool = False,
    class_names: list[str] | None = None,
) -> DataSource:
    """Return the in-distribution items of `data`: those labeled with one of the `classes`, or all if it has no labels.

    `class_names` gives the meaning of a Dataset's integer labels, where that differs from `classes`.
    """
    if ignore_labels or _is_unlabeled_input(data):
        return load_inputs(data, options).select_split("val")
    source = load_labeled_data(data, options, class_names or classes.dataset_class_names).select_split("val")
    source = replace(source, items=classes.interpret_items(source.items))
    # If some images have labels, an unlabeled one is not known to be in-distribution.
    has_labels = any(item.label is not None for item in source.listed_items or [get_first_item(source)])
    candidates = (item for item in source.items if item.label is not None or not has_labels)
    id_items = (item for item in candidates if classes.contains_label(item.label))
    if source.is_streaming:
        return replace(source, items=id_items)
    if not (items := list(id_items)):
        raise DemurError(
            f"no calibration image is labelled with a known class ({classes}); "
            f"if all are in-distribution and their labels mean something else, pass {format_option('unlabelled', True)}"
        )
    if excluded_count := len(source.listed_items) - len(items):
        logger.warning("Excluded %d calibration images of other classes or with no label", excluded_count)
    return replace(source, items=items)


def _is_unlabeled_input(data: Inputs) -> bool:
    """Return whether `data` is an array, a tensor, an embeddings file, or a directory without subdirectories."""
    if isinstance(data, str | os.PathLike) and Path(data).is_dir():
        return not any(entry.is_dir() and not is_ignored_name(entry.name) for entry in Path(data).iterdir())
    return in_memory.is_array(data) or in_memory.is_embeddings_file(data)


def _check_embeddings_option(data: object, options: TableOptions) -> None:
    single = data[0] if isinstance(data, list | tuple) and len(data) == 1 else data
    if options.embeddings is not None and not is_table(single):
        raise DemurError(f"{format_option('embeddings')} goes with one table, which has a row for each embedding")


def is_table(value: object) -> bool:
    """Return whether `value` is a DataFrame or the path of a table."""
    if isinstance(value, str | os.PathLike):
        return Path(value).suffix.lower() in TABLE_SUFFIXES and not Path(value).is_dir()
    return in_memory.is_data_frame(value)


def _require_existing_path(path: str | os.PathLike[str]) -> Path:
    if not os.fspath(path) or not os.path.lexists(path):
        raise DemurError(f"{os.fspath(path) or 'an empty path'} does not exist")
    return Path(path)


def _load_with_labels(data: Inputs, options: TableOptions, class_names: list[str] | None) -> DataSource:
    if isinstance(data, DataSource):
        return data
    _check_embeddings_option(data, options)
    if in_memory.is_labeled_embeddings(data):
        return DataSource(in_memory.make_labeled_embedding_items(cast(Sequence[Any], data), class_names))
    if in_memory.is_matrix(data) or in_memory.is_embeddings_file(data):
        return DataSource(in_memory.make_embedding_items(data))
    if is_table(data):
        return _load_table(data, options, _read_labeled_table)
    if isinstance(data, str | os.PathLike):
        return replace(_load_labeled_path(_require_existing_path(data), options), name=os.fspath(data))
    if not in_memory.is_dataset(data) and not isinstance(data, list | tuple):
        raise DemurError(f"expected a directory, a table, a .npz file or a Dataset, not {type(data).__name__}")
    class_names = get_dataset_classes(data) or class_names
    items = _load_dataset_items(data, options, class_names, with_labels=True)
    return DataSource(items, class_names=class_names, dataset=data)


def _load_labeled_path(path: Path, options: TableOptions) -> DataSource:
    if path.is_dir():
        return _load_class_directories(path, options)
    if path.suffix.lower() == ".npz":
        return DataSource(_add_path_groups(read_medmnist(path), options, path.parent))
    raise DemurError(f"{path} has no labels; expected a subdirectory per class, a table or a MedMNIST .npz")


def _load_input_path(value: str | os.PathLike[str], options: TableOptions, source: DataSource) -> list[Item]:
    """Return the items of one path, and record its skipped files in `source`."""
    path = Path(value)
    if path.suffix.lower() in ("", ".npz", ".npy"):
        _require_existing_path(value)
    if path.is_dir():
        listing = list_images(path)
        source.skipped_count += listing.skipped_count
        return _add_path_groups(list(chain.from_iterable(map(_load_file_items, listing.files))), options, path)
    if in_memory.is_embeddings_file(path):
        try:
            return in_memory.make_embedding_items(value)
        except DemurError as error:
            return [Item(os.fspath(value), error)]
    return _add_path_groups(_load_file_items(os.fspath(value)), options, path.parent)


def _load_table(data: Any, options: TableOptions, read_items: _TableReader) -> DataSource:
    """Return the items of a table file or a DataFrame."""
    table = open_table(data if in_memory.is_data_frame(data) else _require_existing_path(data), options)
    path = table.header.path
    items = _add_path_groups(read_items(table, options), options, options.get_image_directory(path))
    embeddings_paths = [Path(options.embeddings)] if isinstance(options.embeddings, str | os.PathLike) else []
    return DataSource(items, table_paths=[path, *embeddings_paths], name=str(path))


def _read_input_table(table: Table, options: TableOptions) -> list[Item]:
    if output_tables.detect_producer(table):
        return output_tables.read_listed_items(table, options)
    return read_table(table, options, with_labels=False)


def _read_labeled_table(table: Table, options: TableOptions) -> list[Item]:
    if output_tables.is_review_table(table, options):
        return output_tables.read_reviewed_items(table, options)
    return read_table(table, options, with_labels=True)


def _read_ood_table(table: Table, options: TableOptions) -> list[Item]:
    if not output_tables.is_review_table(table, options):
        return read_table(table, options, with_labels=False)
    reviewed_items, path = output_tables.read_reviewed_items(table, options), table.header.path
    if not (items := [item for item in reviewed_items if item.label == OOD_LABEL]):
        raise DemurError(f"no row of {path} is reviewed as 'unknown'; to use its classes, pass it as the labelled data")
    if class_count := len(reviewed_items) - len(items):
        logger.warning("%s: left out %d images whose review is a class, and not 'unknown'", path.name, class_count)
    return items


def _load_file_items(file: str) -> list[Item]:
    if not file.lower().endswith(".npz"):
        return [Item(file, file)]
    try:
        return read_medmnist(Path(file))
    except DemurError as error:
        return [Item(file, error)]


def _load_class_directories(root: Path, options: TableOptions) -> DataSource:
    """Return the items of a `CLASS/...` or `SPLIT/CLASS/...` directory tree."""
    listing = list_images(root)
    if not listing.files:
        raise DemurError(f"found no images under {root}")
    relative_parts = [Path(file).relative_to(root).parts for file in listing.files]
    top_level = {normalize_name(parts[0]): parts[0] for parts in relative_parts if len(parts) > 1}
    others = [name for key, name in top_level.items() if key not in SPLIT_ALIASES]
    has_splits = any(SPLIT_ALIASES.get(key) == "train" for key in top_level) or (bool(top_level) and not others)
    if has_splits and others:
        raise DemurError(f"{root} has splits and also {', '.join(others)}; pass the train directory, or move them")
    items = []
    for file, parts in zip(listing.files, relative_parts, strict=True):
        split = SPLIT_ALIASES.get(normalize_name(parts[0])) if has_splits else None
        class_parts = parts[1:] if split else parts
        items.append(Item(file, file, label=class_parts[0] if len(class_parts) > 1 else None, split=split))
    if not any(item.label for item in items):
        raise MissingLabelsError(f"{root} has no subdirectory per class; sort the images by class, or give a table")
    return DataSource(_add_path_groups(items, options, root), listing.skipped_count)


def _load_dataset_items(
    data: Any, options: TableOptions, class_names: list[str] | None, with_labels: bool
) -> Iterator[Item]:
    entry_paths = get_entry_paths(data) if in_memory.is_dataset(data) else None
    items = iter_dataset_items(data, class_names, with_labels, entry_paths, options.form)
    if options.group_pattern is None:
        return items
    if not entry_paths:
        raise make_missing_paths_error("a shuffled loader, or a Dataset other than an ImageFolder,")
    paths = list(chain.from_iterable(entry_paths))
    absolute_paths = [str(Path(path).absolute()) for path in paths]
    keys = extract_path_groups(absolute_paths, options.group_pattern, os.path.commonpath(absolute_paths))
    groups = dict(zip(paths, keys, strict=True))
    return (replace(item, groups=(groups[item.name],)) if item.name in groups else item for item in items)


def _add_path_groups(items: list[Item], options: TableOptions, root: Path) -> list[Item]:
    """Add the group that `group_pattern` matches in each item's path, in place, and return `items`."""
    if options.group_pattern is not None:
        usable = [item for item in items if not isinstance(item.source, DemurError)]
        groups = extract_path_groups([item.name for item in usable], options.group_pattern, root)
        for item, group in zip(usable, groups, strict=True):
            item.groups += (group,)
    return items
