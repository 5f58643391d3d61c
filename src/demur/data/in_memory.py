"""Conversion of PIL images, arrays, tensors, embeddings and their labels into items, without importing torch."""

import os
import sys
from collections.abc import Sequence, Sized
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from demur.errors import DemurError
from demur.io.pixels import rescale_to_uint8
from demur.io.preprocessing import InputForm
from demur.io.reader import NPY_SUFFIX, read_embeddings, validate_embeddings
from demur.io.records import MASK_LABEL, EmbeddingRow, Item, Label, PreprocessedInput

MEMORY_NAME = "<memory>"
"""The `path` of an input that is no file."""


def get_loaded_torch() -> Any:
    """Return torch if it has been imported, or else None, in which case no input can be a tensor or a Dataset."""
    return sys.modules.get("torch")


def is_tensor(value: object) -> bool:
    return (torch := get_loaded_torch()) is not None and torch.is_tensor(value)


def is_dataset(value: object) -> bool:
    """Return whether `value` is a PyTorch Dataset or DataLoader."""
    torch = get_loaded_torch()
    return torch is not None and isinstance(value, torch.utils.data.Dataset | torch.utils.data.DataLoader)


def is_data_frame(value: object) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, pandas.DataFrame)


def is_array(value: object) -> bool:
    return isinstance(value, np.ndarray) or is_tensor(value)


def to_plain_tensor(value: Any) -> Any:
    """Strip a Tensor subclass, such as MONAI's, which may override indexing and iteration. Return others unchanged."""
    return value.as_subclass(get_loaded_torch().Tensor) if is_tensor(value) else value


def to_array(value: Any) -> np.ndarray:
    if not is_tensor(value):
        return np.asarray(value)
    tensor = to_plain_tensor(value).detach().cpu()
    return np.asarray((tensor.float() if tensor.is_floating_point() else tensor).numpy())


def split_into_images(value: Any, form: InputForm = "image") -> list[Any]:
    """Return an `Item.source` for each image in `value`. Tensors are channels-first, and image arrays channels-last."""
    if isinstance(value, Image.Image):
        return [value]
    if not is_array(value):
        raise DemurError(f"expected a path, a PIL image, an array or a tensor, not {type(value).__name__}")
    if value.ndim == 1 or (form == "vector" and value.ndim == 2):
        rows = validate_embeddings(to_array(value), "the array")
        return [EmbeddingRow(rows, index)() for index in range(len(rows))]
    if (value.ndim == 5 and is_tensor(value)) or (form == "volume" and value.ndim in (3, 4, 5)):
        volumes = to_array(value).astype(np.float32, copy=False)[(None,) * (5 - value.ndim)]
        return [PreprocessedInput(volume) for volume in np.moveaxis(volumes, 1, -1)]
    return _split_tensor(value.detach().cpu()) if is_tensor(value) else _split_array(value)


def _split_tensor(tensor: Any) -> list[Any]:
    if tensor.ndim not in (2, 3, 4):
        raise DemurError(f"a tensor of shape {tuple(tensor.shape)} is not H×W, C×H×W or N×C×H×W")
    batch = tensor[(None,) * (4 - tensor.ndim)].permute(0, 2, 3, 1)
    if batch.is_floating_point():
        return [PreprocessedInput(image) for image in batch.float().numpy()]
    return list(batch.numpy())


def _split_array(array: np.ndarray) -> list[np.ndarray]:
    if array.ndim not in (2, 3, 4):
        raise DemurError(f"an array of shape {array.shape} is not H×W, H×W×C, N×H×W or N×H×W×C")
    is_single = array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (1, 3, 4))
    if not is_single and array.shape[-3] == 3 and array.shape[-1] > 4:
        raise DemurError(
            f"an array of shape {array.shape} may be RGB with its channels first, or grayscale images: "
            "move the channels last, or pass a list"
        )
    return [_rescale_unit_range(image) for image in ([array] if is_single else array)]


def _rescale_unit_range(image: np.ndarray) -> np.ndarray:
    """Return a float image whose values are all in [0, 1] as uint8, and any other image unchanged."""
    return rescale_to_uint8(image, 0, 1) if image.dtype.kind == "f" and ((image >= 0) & (image <= 1)).all() else image


def decode_label(label: Any, class_names: list[str] | None) -> Label:
    """Return the label for a name, an index into `class_names`, a multi-hot vector or a segmentation mask."""
    if label is None or isinstance(label, str):
        return label
    if sum(length > 1 for length in np.shape(label)) > 1:
        return MASK_LABEL
    values = to_array(label).ravel()
    indices = np.flatnonzero(values > 0.5).tolist() if values.size > 1 else [int(values[0])]
    names = tuple(class_names[i] if class_names and 0 <= i < len(class_names) else str(i) for i in indices)
    return names[0] if len(names) == 1 else names


def is_matrix(value: Any) -> bool:
    return is_array(value) and value.ndim == 2


def is_embeddings_file(value: object) -> bool:
    return isinstance(value, str | os.PathLike) and os.fspath(value).lower().endswith(NPY_SUFFIX)


def is_labeled_embeddings(data: object) -> bool:
    """Return whether `data` is (embeddings, labels) or (embeddings, labels, patients), and not a list of images."""
    if not (isinstance(data, tuple | list) and len(data) in (2, 3) and is_matrix(data[0])):
        return False
    embeddings, labels = data[:2]
    # Labels can be (N, 1) or multi-hot (N, C), but two matrices of equal width are two grayscale images.
    is_image_pair = is_matrix(labels) and labels.shape[1] == embeddings.shape[1]
    return labels is None or (isinstance(labels, Sized) and not isinstance(labels, str) and not is_image_pair)


def make_embedding_items(embeddings: Any) -> list[Item]:
    """Return an item for each row of an (N, D) array, tensor or `.npy` file."""
    if isinstance(embeddings, str | os.PathLike):
        name, rows = os.fspath(embeddings), read_embeddings(Path(embeddings))
    else:
        name, rows = MEMORY_NAME, validate_embeddings(to_array(embeddings), "the array")
    return [Item(name, EmbeddingRow(rows, index), index) for index in range(len(rows))]


def make_labeled_embedding_items(data: Sequence[Any], class_names: list[str] | None) -> list[Item]:
    """Return the items of (embeddings, labels[, patients]). Integer labels index `class_names`."""
    items = make_embedding_items(data[0])
    labels, patients = (_to_column(column, len(items)) for column in (*data[1:], None)[:2])
    for item, label, patient in zip(items, labels, patients, strict=True):
        item.label = decode_label(label, class_names)
        item.groups = () if patient is None else (f"patient {patient}",)
    return items


def _to_column(values: Any, row_count: int) -> list[Any]:
    """Return `row_count` values as a list, with None for each value that pandas treats as missing."""
    import pandas as pd

    if values is None:
        return [None] * row_count
    if len(values) != row_count:
        raise DemurError(f"there are {row_count} vectors, but {len(values)} labels or patients")
    column = values.cpu().numpy() if is_tensor(values) else np.asarray(values, object)
    return [None if np.ndim(value) == 0 and pd.isna(value) else value for value in column]
