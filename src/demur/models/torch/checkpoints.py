"""Reading checkpoints without executing their code, and selecting, comparing and loading state dicts."""

import os
import pickle
import re
import warnings
from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from demur.errors import DemurError, describe_exception, format_list, format_option
from demur.utils.console import logger

type StateDict = Mapping[str, Tensor]
type KeyPath = tuple[str, ...]
"""The keys that lead to a nested dictionary in a checkpoint, followed by the components of a tensor name prefix."""
type StateDictsByPath = Mapping[KeyPath, StateDict]

_OPTIMIZER_KEYS = {"optimizer", "optimizer_states", "optimizer_state_dict"}
_CONVENTIONAL_KEYS = {"state_dict", "model_state_dict", "model", "net", "module", "_orig_mod"}
_WRAPPER_PREFIXES = ("module.", "_orig_mod.", "model.")
_AVERAGED_KEY = re.compile(r"(?<![a-z])(ema|swa|avg|averaged?|shadow)(?![a-z])", re.I)
_TRAINING_ONLY_KEY = re.compile(rf"criteri|loss|metric|(pos|class)_?weight|{_AVERAGED_KEY.pattern}", re.I)


def read_checkpoint(path: str | os.PathLike[str]) -> StateDictsByPath:
    """Return every dictionary of tensors in a safetensors or `torch.save` file, at any nesting depth."""
    if not Path(path).is_file():
        raise DemurError(f"{format_option('weights', str(path))} is not a file")
    try:
        checkpoint = dict(_iter_state_dicts(_deserialize_file(path), (), set()))
    except Exception as error:  # each loader raises its own exception types for a corrupt file
        raise DemurError(
            f"cannot read weights from {path}; expected a complete safetensors or torch.save file "
            f"({describe_exception(error)})"
        ) from error
    if not checkpoint:
        raise DemurError(
            f"{path} contains no state dict, and demur never unpickles objects such as a whole model; "
            "save the weights with torch.save(model.state_dict(), FILE)"
        )
    return checkpoint


def _deserialize_file(path: str | os.PathLike[str]) -> object:
    with Path(path).open("rb") as stream:
        if stream.read(9)[8:] == b"{":  # safetensors: an 8-byte length, then a JSON header
            return load_file(path)
    try:
        with warnings.catch_warnings(action="ignore"):  # torch warns of pickle protocols that the fallback reads
            return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        # TorchScript and tar files, for which torch would bypass `pickle_module`, have raised another error above.
        pickle_module = SimpleNamespace(__name__=__name__, Unpickler=_TensorUnpickler)
        pickle_module.load = lambda stream, **options: _TensorUnpickler(stream, **options).load()
        return torch.load(path, map_location="cpu", weights_only=False, pickle_module=pickle_module)


def _iter_state_dicts(value: object, path: KeyPath, visited_ids: set[int]) -> Iterator[tuple[KeyPath, StateDict]]:
    if not isinstance(value, dict | list | tuple) or id(value) in visited_ids:
        return
    visited_ids.add(id(value))
    entries = list(dict.items(value) if isinstance(value, dict) else enumerate(value))
    if tensors := {key: child for key, child in entries if isinstance(key, str) and torch.is_tensor(child)}:
        yield path, tensors
    for key, child in entries:
        if key not in _OPTIMIZER_KEYS:
            yield from _iter_state_dicts(child, (*path, str(key)), visited_ids)


class _Placeholder(dict[Any, Any]):
    """A substitute for any class, function or object that a pickle references. It retains only dictionary items."""

    __hash__ = object.__hash__  # type: ignore[assignment]

    def _discard_arguments(self, *args: object, **kwargs: object) -> None:
        pass

    __init__ = __setstate__ = append = extend = add = _discard_arguments

    def __call__(self, *args: object) -> "_Placeholder":
        return _Placeholder()


class _TensorUnpickler(pickle.Unpickler):
    """An unpickler that imports nothing. It returns new lambdas, because a pickle can set a function's attributes."""

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2":
                return lambda *args: torch._utils._rebuild_tensor(*args[:4])  # storage, offset, size and stride
            case "torch._utils", "_rebuild_parameter" | "_rebuild_parameter_with_state":
                return lambda tensor, *_: tensor
            case "torch._tensor", "_rebuild_from_type_v2":  # a subclass of Tensor
                return lambda rebuild, _, args, __: rebuild(*args)
            case "builtins" | "__builtin__", "getattr":  # a reference to a nested class
                return lambda *_: _Placeholder
        return _Placeholder

    def load(self) -> Any:
        """Unpickle, resolving only the persistent ids of storages: legacy files also embed the source of classes."""
        resolve = getattr(self, "persistent_load", lambda _: None)
        self.persistent_load = lambda key: resolve(key) if key[0] == "storage" else _Placeholder  # type: ignore[method-assign]
        return super().load()


def select_state_dict(checkpoint: StateDictsByPath, models: Sequence[nn.Module], filename: str) -> StateDict:
    """Return the state dict, under any key and prefix, whose keys best match those of one of `models`.

    If none has half of a model's keys, return the largest dictionary, whose keys timm may be able to remap.
    """
    model_keys = [model.state_dict().keys() for model in models]
    by_prefix = dict(_split_by_prefix(checkpoint))
    coverage = {
        path: max(sum(key in keys for key in state) / max(1, len(keys)) for keys in model_keys)
        for path, state in by_prefix.items()
    }
    if (max_coverage := max(coverage.values())) < 0.5:
        max_size = max(map(len, checkpoint.values()))
        states = {path: strip_wrapper_prefixes(state) for path, state in checkpoint.items() if len(state) == max_size}
    else:
        child_names = {key.partition(".")[0] for keys in model_keys for key in keys}
        best_paths = [path for path in coverage if coverage[path] == max_coverage]
        states = {path: _drop_training_tensors(by_prefix[path], child_names) for path in best_paths}
    mismatches = {path: min(len(list_key_mismatches(model, states[path])) for model in models) for path in states}
    best_states = {path: states[path] for path in states if mismatches[path] == min(mismatches.values())}
    return _resolve_tie(best_states, filename)


def _split_by_prefix(checkpoint: StateDictsByPath) -> Iterator[tuple[KeyPath, StateDict]]:
    """Yield, for every dotted key prefix in every state dict, the tensors under it with the prefix removed."""
    for path, state in checkpoint.items():
        subtrees: dict[KeyPath, dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in state.items():
            components = key.split(".")
            for length in range(len(components)):
                subtrees[(*path, *components[:length])][".".join(components[length:])] = tensor
        yield from subtrees.items()


def _drop_training_tensors(state: StateDict, child_names: set[str]) -> StateDict:
    """Drop the tensors of losses, metrics and weight averages. Other unexpected keys indicate another architecture."""
    unexpected_names = {key.partition(".")[0] for key in state} - child_names
    dropped_names = set(filter(_TRAINING_ONLY_KEY.search, unexpected_names))
    return {key: tensor for key, tensor in state.items() if key.partition(".")[0] not in dropped_names}


def _resolve_tie(states: dict[KeyPath, StateDict], filename: str) -> StateDict:
    """Return one of several equally matching state dicts, preferring non-averaged weights, then conventional keys."""
    paths = [path for path in states if not _AVERAGED_KEY.search(".".join(path))] or list(states)
    paths = [path for path in paths if set(path) <= _CONVENTIONAL_KEYS] or paths
    selected = states[paths[0]]
    if not all(_is_same_state(selected, states[path]) for path in paths[1:]):
        raise DemurError(
            f"{filename} contains several state dicts that match the model equally; save the one to use in a separate "
            f"file with torch.save(model.state_dict(), FILE):{format_list(map(_format_path, paths), 8)}"
        )
    if ignored := [path for path in states if path not in paths]:
        logger.warning("%s: using the weights %s, not those %s", filename, *map(_format_path, (paths[0], ignored[0])))
    return selected


def _is_same_state(left: StateDict, right: StateDict) -> bool:
    return left.keys() == right.keys() and all(torch.equal(left[key], right[key]) for key in left)


def _format_path(path: KeyPath) -> str:
    return f"under {'.'.join(path)!r}" if path else "at the top level"


def strip_wrapper_prefixes(state: StateDict, expected: StateDict | None = None) -> StateDict:
    """Remove the key prefixes of DataParallel, `torch.compile` and Lightning until a key occurs in `expected`."""
    for prefix in _WRAPPER_PREFIXES * 2:
        if not (expected and expected.keys() & state.keys()) and all(key.startswith(prefix) for key in state):
            state = {key.removeprefix(prefix): tensor for key, tensor in state.items()}
    return state


def list_key_mismatches(model: nn.Module, state: StateDict) -> list[str]:
    """Return one message for each key of `state` that is missing, unexpected or of the wrong shape for `model`."""
    expected = model.state_dict()
    return [
        *(f"{key}: missing" for key in expected if key not in state and not key.endswith("num_batches_tracked")),
        *(f"{key}: not in the model" for key in state if key not in expected),
        *(
            f"{key}: shape {tuple(tensor.shape)}, expected {tuple(expected[key].shape)}"
            for key, tensor in state.items()
            if key in expected and tensor.shape != expected[key].shape
        ),
    ]


def list_weight_differences(model: nn.Module, state: StateDict) -> list[str]:
    """Return the key mismatches or, if there are none, one message for each tensor whose values differ."""
    actual = model.state_dict()
    state = strip_wrapper_prefixes(state, actual)
    return list_key_mismatches(model, state) or [
        f"{key}: different values" for key, tensor in state.items() if not torch.equal(actual[key].to(tensor), tensor)
    ]


def load_weights(model: nn.Module, state: StateDict, filename: str) -> None:
    """Load `state` into `model`, or raise a DemurError that lists the mismatched keys."""
    state = strip_wrapper_prefixes(state, model.state_dict())
    if mismatches := list_key_mismatches(model, state):
        raise DemurError(f"the weights in {filename} do not match the model:{format_list(mismatches, 8)}")
    model.load_state_dict(state, strict=False)


def load_checkpoint(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Load the best-matching state dict of the checkpoint at `path` into `model`."""
    load_weights(model, select_state_dict(read_checkpoint(path), [model], str(path)), str(path))
