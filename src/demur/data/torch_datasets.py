"""Introspection of PyTorch Datasets and DataLoaders: their entries, file paths, original images and transforms.

torchvision and timm transforms are recognized by class name, so that neither library is imported.
"""

import copy
import os
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from demur.data.in_memory import decode_label, get_loaded_torch, split_into_images, to_plain_tensor
from demur.errors import DemurError
from demur.io.preprocessing import DatasetImage, InputForm
from demur.io.records import Item, PreprocessedInput

_TRANSFORM_ATTRIBUTES = ("transform", "transforms")
_TRANSFORM_LIBRARIES = ("torchvision.", "timm.", "torch.")
_RESCALING_STEPS = ("ToTensor", "MaybeToTensor", "ConvertImageDtype", "ToDtype")
_IDENTITY_STEPS = ("ToImage", "PILToTensor", "MaybePILToTensor", "ToPILImage", "ToPureTensor", "RGB", "Identity")
_INTERPOLATIONS = {"nearest-exact": "nearest", 0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}


def get_dataset_classes(data: Any) -> list[str] | None:
    """Return the class names, in logit order, that a dataset or one that it wraps declares."""
    while not hasattr(data, "classes") and hasattr(data, "dataset"):
        data = data.dataset
    return [str(name) for name in data.classes] if hasattr(data, "classes") else None


def iter_dataset_items(
    data: Any, class_names: list[str] | None, with_labels: bool, paths: Iterable[list[str]] | None, form: InputForm
) -> Iterator[Item]:
    """Yield an item for each image of a Dataset or DataLoader. Integer labels index `class_names`.

    An entry is an image, (image, label), a dictionary with those two keys, or a list of such dictionaries.
    `paths` lists the files of each entry, if they are known.
    """
    is_batched = getattr(data, "batch_sampler", None) is not None
    entries = data if isinstance(data, Iterable) else (data[index] for index in range(len(data)))
    row, is_cropped, entry_paths = 0, has_crop_transform(data), iter(paths or ())
    for entry in entries:
        images, files = _unpack_entry(entry, is_batched, is_cropped, with_labels, form), next(entry_paths, [])
        for index, (source, raw_label) in enumerate(images):
            label = decode_label(raw_label, class_names)
            if len(files) == len(images):
                yield Item(files[index], source, 0, label)
            elif len(files) == 1:  # several crops of one file
                yield Item(files[0], source, index, label)
            else:
                yield Item("<data set>", source, row, label)
            row += 1


def get_dataset_image(data: Any, index: int) -> Any:
    """Return the `Item.source` that `iter_dataset_items` yields for one index of a Dataset or of a loader's Dataset."""
    if is_batched := getattr(data, "batch_sampler", None) is not None:
        entry = data.collate_fn([data.dataset[index]])
    else:
        entry = (data.dataset if hasattr(data, "batch_sampler") else data)[index]
    return _unpack_entry(entry, is_batched, has_crop_transform(data), False, "image")[0][0]


def _unpack_entry(
    entry: Any, is_batched: bool, is_cropped: bool, with_labels: bool, form: InputForm
) -> list[tuple[Any, Any]]:
    """Return a (source, raw label) pair for each image in the entry."""
    if _is_mapping_list(entry):
        # PyTorch collates lists into a list of batches; a loader that does not collate yields single images.
        pairs = (_unpack_entry(p, is_batched and _is_batch(p, form), is_cropped, with_labels, form) for p in entry)
        return list(chain.from_iterable(pairs))
    if isinstance(entry, Mapping):
        entry = _get_entry_image(entry), entry.get("label")
    parts: Any = (*entry, None) if isinstance(entry, tuple | list) else (entry, None)
    values, labels = map(to_plain_tensor, parts[:2])
    batch_ndim = getattr(values, "ndim", 0) if is_batched else 0
    lacks_channel_axis = batch_ndim == (4 if form == "volume" else 3)
    images = split_into_images(values[:, None] if lacks_channel_axis else values, "vector" if batch_ndim == 2 else form)
    sources = [image if isinstance(image, PreprocessedInput) else DatasetImage(image, is_cropped) for image in images]
    if not (is_batched and with_labels) or labels is None:
        labels = [labels if with_labels else None] * len(sources)
    if len(labels) != len(sources):
        raise DemurError(f"a batch has {len(sources)} images but {len(labels)} labels; give each label as a tensor")
    return list(zip(sources, labels, strict=True))


def _is_mapping_list(entry: Any) -> bool:
    is_list = isinstance(entry, list | tuple) and len(entry) > 0
    return is_list and all(isinstance(part, Mapping) or _is_mapping_list(part) for part in entry)


def _get_entry_image(entry: Mapping[str, Any]) -> Any:
    for key in ("image", "img"):
        if key in entry:
            return entry[key]
    keys = ", ".join(map(repr, entry))
    raise DemurError(f"the dataset yields dictionaries with the keys {keys}; expected 'image' and 'label'")


def _is_batch(entry: Any, form: InputForm) -> bool:
    return isinstance(entry, Mapping) and getattr(_get_entry_image(entry), "ndim", 0) > (4 if form == "volume" else 3)


def get_entry_paths(data: Any) -> list[list[str]] | None:
    """Return the files of each entry of an `ImageFolder`, or of each batch of a loader over one.

    Returns None unless the order is certain, since a wrong path is worse than none.
    """
    torch_data = get_loaded_torch().utils.data
    if not isinstance(data, torch_data.DataLoader):
        paths = _list_sample_paths(data)
        return None if paths is None else [[path] for path in paths]
    batches, collate = data.batch_sampler, data.collate_fn
    # A custom collate function may sort a batch, or drop some of it.
    keeps_order = collate is torch_data.default_collate or str(getattr(collate, "__module__", "")).startswith("monai.")
    if batches is not None and not (type(batches) is torch_data.BatchSampler and keeps_order):
        return None
    sampler = data.sampler if batches is None else batches.sampler
    is_sequential = type(sampler) in (torch_data.SequentialSampler, range) and data.in_order
    if not is_sequential or not (paths := _list_sample_paths(data.dataset)):
        return None
    indices: Any = ([index] for index in sampler) if batches is None else batches
    return [[paths[index] for index in batch] for batch in indices]


def _list_sample_paths(data: Any) -> list[str] | None:
    torch_data = get_loaded_torch().utils.data
    if isinstance(data, torch_data.Subset):
        paths = _list_sample_paths(data.dataset)
        return None if paths is None else [paths[int(index)] for index in data.indices]
    if isinstance(data, torch_data.ConcatDataset):
        parts = [_list_sample_paths(part) for part in data.datasets]
        return None if None in parts else [path for part in parts for path in part or ()]
    has_samples = any(base.__name__ == "DatasetFolder" for base in type(data).__mro__)
    return [os.fspath(path) for path, _ in data.samples] if has_samples and len(data.samples) == len(data) else None


class _TransformIntercepted(Exception):
    """Carries the arguments of a transform out of a Dataset's `__getitem__`."""


def find_original_images(data: Any, index: int) -> list[Any]:
    """Return candidates for the untransformed image at `index`: its files, or else the input of its transform.

    There can be several, since a dataset may list masks beside its images.
    """
    levels = list(_iter_nested_datasets(data, index))[::-1]
    files = [file for level in levels for file in _find_listed_files(*level)]
    transformed = [level for level in levels if _get_transform(level[0]) is not None]
    return files or (_capture_transform_input(*transformed[0]) if transformed else [])


def _get_wrapped_datasets(data: Any) -> list[Any]:
    """Return the datasets directly inside a DataLoader, a Subset, a ConcatDataset or a custom wrapper."""
    children = [getattr(data, name, None) for name in ("dataset", "subset")] + [*getattr(data, "datasets", ())]
    return [child for child in children if hasattr(child, "__getitem__") and not isinstance(child, str)]


def _iter_nested_datasets(data: Any, index: int) -> Iterator[tuple[Any, int]]:
    """Yield each dataset that an image passes through, outermost first, with the image's index in it."""
    yield data, index
    if not (children := _get_wrapped_datasets(data)):
        return
    child_index = 0
    if hasattr(data, "cumulative_sizes"):
        child_index = bisect_right(data.cumulative_sizes, index)
        index -= [0, *data.cumulative_sizes][child_index]
    elif hasattr(data, "indices"):
        index = int(data.indices[index])
    yield from _iter_nested_datasets(children[child_index], index)


def _find_listed_files(data: Any, index: int) -> list[str]:
    """Return the files at `index` in the dataset's lists and DataFrames, also relative to its directory attributes."""
    attributes = getattr(data, "__dict__", {}).values()
    # lexists comes first because it does not raise for a string that is too long for a path.
    roots = ["", *(path for path in _filter_paths(list(attributes)) if os.path.lexists(path) and Path(path).is_dir())]
    names = []
    for value in attributes:
        is_list = isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim > 0)
        if (is_list or hasattr(value, "iloc")) and len(value) == len(data):
            names += _filter_paths(value[index] if is_list else np.ravel(value.iloc[index]).tolist())
    paths = (os.fspath(Path(root, name)) for name in names for root in roots)
    return list(dict.fromkeys(filter(os.path.isfile, paths)))


def _filter_paths(entry: Any) -> list[Any]:
    parts = entry.values() if isinstance(entry, dict) else entry if isinstance(entry, tuple | list) else [entry]
    return [part for part in parts if isinstance(part, str | os.PathLike)]


def _capture_transform_input(data: Any, index: int) -> list[Any]:
    def raise_arguments(*arguments: Any, **keywords: Any) -> None:
        raise _TransformIntercepted(*arguments, *keywords.values())

    patched = copy.copy(data)
    vars(patched).update(dict.fromkeys(vars(data).keys() & _TRANSFORM_ATTRIBUTES, raise_arguments))
    try:
        patched[index]
    except _TransformIntercepted as call:
        return [image for image in split_into_images(call.args[0])[:1] if not isinstance(image, PreprocessedInput)]
    return []


class ParsedTransform(NamedTuple):
    """The `ImageOptions` fields that are equivalent to a transform, and the names of its unsupported steps."""

    options: dict[str, Any]
    unsupported_steps: list[str]


def _get_transform(data: Any) -> Any:
    return next(filter(callable, map(getattr(data, "__dict__", {}).get, _TRANSFORM_ATTRIBUTES)), None)


def list_transform_steps(data: Any) -> list[Any]:
    """Return the transforms that are applied to the first image, in order, including those of wrapped datasets."""
    children = _get_wrapped_datasets(data)
    return [*(list_transform_steps(children[0]) if children else ()), *_flatten_transform(_get_transform(data))]


def _flatten_transform(transform: Any) -> Iterator[Any]:
    if _get_step_name(transform) in ("Compose", "Sequential"):
        for step in getattr(transform, "transforms", transform):
            yield from _flatten_transform(step)
    elif _get_step_name(transform) == "StandardTransform":
        yield from _flatten_transform(transform.transform)
    elif transform is not None:
        yield transform


def _get_step_name(step: Any) -> str | None:
    """Return the class name of a torch, torchvision or timm transform, or None for any other."""
    return type(step).__name__ if type(step).__module__.startswith(_TRANSFORM_LIBRARIES) else None


def has_crop_transform(data: Any) -> bool:
    steps = list_transform_steps(data)
    return any("Crop" in type(step).__name__ or _get_step_name(step) == "ImageClassification" for step in steps)


def parse_transform(data: Any) -> ParsedTransform:
    """Return the options that a dataset's transform implies. They must be verified against the dataset's images."""
    options: dict[str, Any] = {}
    unsupported_steps = []
    max_value = 255.0  # the value of white at the input of Normalize
    for step in list_transform_steps(data):
        name = _get_step_name(step)
        if name == "ImageClassification":  # returned by the `transforms()` of torchvision's weights
            options |= _parse_resize(step.resize_size, step.interpolation)
            options |= _parse_crop(step.crop_size, options) | _parse_normalization(step, 1.0)
        elif name == "Resize" and step.size and not step.max_size and "resize" not in options:
            options |= _parse_resize(step.size, step.interpolation)
        elif name == "CenterCrop" and "crop_from" not in options:
            options |= _parse_crop(step.size, options)
        elif name == "Grayscale":
            options |= {"channels": step.num_output_channels, "grayscale": step.num_output_channels == 3}
        elif name in _RESCALING_STEPS:
            if getattr(step, "scale", True) and "uint8" not in str(getattr(step, "dtype", "")):
                max_value = 1.0
        elif name == "Normalize" and "mean" not in options:
            options |= _parse_normalization(step, max_value)
        elif name not in _IDENTITY_STEPS:
            unsupported_steps.append(getattr(step, "__name__", type(step).__name__))
    if max_value == 1 and not unsupported_steps:
        options = {"mean": 0.0, "std": 1.0} | options
    return ParsedTransform(options, unsupported_steps)


def _parse_size(size: Any) -> int | tuple[int, ...]:
    lengths = tuple(map(int, np.ravel(size)))
    return lengths[0] if len(lengths) == 1 else lengths


def _parse_resize(size: Any, interpolation: Any) -> dict[str, Any]:
    """Return the options of a resize. Unless a crop follows, it is a stretch, since a batch has one shape."""
    method = getattr(interpolation, "value", interpolation)
    return {"size": _parse_size(size), "resize": "stretch", "interpolation": _INTERPOLATIONS.get(method, method)}


def _parse_crop(size: Any, previous_options: dict[str, Any]) -> dict[str, Any]:
    return {"size": _parse_size(size), "resize": "crop", "crop_from": previous_options.get("size", 0)}


def _parse_normalization(step: Any, max_value: float) -> dict[str, Any]:
    return {name: np.ravel(np.asarray(getattr(step, name), float) / max_value).tolist() for name in ("mean", "std")}
