"""The container of guard and memory files: safetensors with JSON metadata and a CRC-32. It holds no pickle."""

import json
import os
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from demur.errors import DemurError, check_format_version, describe_exception, format_option
from demur.options import FilePath


class StoredFile(NamedTuple):
    """A file's JSON metadata, and its tensors by section and key. They are read as arrays; torch's can be written."""

    metadata: dict[str, Any]
    sections: dict[str, dict[str, Any]]

    def flatten_tensors(self) -> dict[str, Any]:
        """Return all tensors under their keys in the file, `SECTION/KEY`."""
        return {f"{name}/{key}": tensor for name, section in self.sections.items() for key, tensor in section.items()}


class ContainerFormat(NamedTuple):
    """A type of file: its name in messages, the header key of its JSON, and the latest version that can be read.

    From `header_checksum_version` on, the checksum also covers each tensor's name, dtype and shape.
    """

    name: str
    metadata_key: str
    latest_version: int
    header_checksum_version: int

    def encode(self, stored: StoredFile) -> bytes:
        tensors = {key: np.asarray(tensor, order="C") for key, tensor in stored.flatten_tensors().items()}
        text = json.dumps(stored.metadata)
        checksum = self._compute_checksum(stored.metadata["format"], text, tensors)
        return save(tensors, {self.metadata_key: text, "crc32": checksum})

    def read(self, path: FilePath) -> StoredFile:
        """Return a verified copy of the file's contents, so the file may be replaced while they are in use."""
        if not Path(path).is_file():
            raise DemurError(f"the {self.name} {path} {'is not a file' if Path(path).exists() else 'does not exist'}")
        try:
            with safe_open(os.fspath(path), "numpy") as file:
                header = file.metadata() or {}
                metadata = self._parse_header(path, header)
                tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        except (SafetensorError, OSError, json.JSONDecodeError, KeyError, TypeError) as error:
            cause = describe_exception(error)
            raise DemurError(f"{path} is not a demur {self.name}, or it is truncated: {cause}") from error
        if header.get("crc32") != self._compute_checksum(metadata["format"], header[self.metadata_key], tensors):
            raise DemurError(f"{path} is damaged: its checksum does not match")
        sections: dict[str, dict[str, Any]] = {}
        for flat_key, tensor in tensors.items():
            section, _, key = flat_key.partition("/")
            sections.setdefault(section, {})[key] = tensor
        return StoredFile(metadata, sections)

    def _parse_header(self, path: FilePath, header: Mapping[str, str]) -> dict[str, Any]:
        if self.metadata_key not in header:
            raise DemurError(
                f"{path} holds tensors but is not a demur {self.name}; pass weights as {format_option('weights')}"
            )
        metadata: dict[str, Any] = json.loads(header[self.metadata_key])
        check_format_version(path, metadata["format"], self.latest_version)
        return metadata

    def _compute_checksum(self, version: int, text: str, tensors: Mapping[str, np.ndarray]) -> str:
        checksum = zlib.crc32(text.encode())
        for key, tensor in sorted(tensors.items()):
            if version >= self.header_checksum_version:
                checksum = zlib.crc32(json.dumps([key, tensor.dtype.name, tensor.shape]).encode(), checksum)
            checksum = zlib.crc32(get_raw_bytes(tensor), checksum)
        return f"{checksum:08x}"


def get_raw_bytes(tensor: Any) -> memoryview:
    """Return the bytes of an array or a tensor in C order, without a copy if it is contiguous."""
    return np.ascontiguousarray(tensor).reshape(-1).view(np.uint8).data


def get_memory_path(guard_path: FilePath) -> Path:
    return Path(guard_path).with_name(Path(guard_path).name + ".memory")
