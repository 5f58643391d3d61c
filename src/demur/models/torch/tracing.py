"""Tracing a forward pass to record module calls, and identifying the logits and the classifier head."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, is_dataclass
from typing import Any

import torch
from torch import Tensor, nn

from demur.errors import DemurError, describe_exception, format_list, format_option
from demur.models.features import HookPoint
from demur.models.torch.modules import GodinHead

_HEAD_TYPES = (nn.Linear, nn.Conv2d, GodinHead)


@dataclass
class ModuleCall:
    """One call of a module, with its input, its output and their autograd nodes."""

    name: str
    module: nn.Module
    call_index: int  # the number of earlier calls of the same module
    start_index: int  # the calls nested in this one are calls[start_index:index]
    index: int
    input: Tensor | None
    input_node: Any
    output: Tensor
    output_node: Any


@dataclass(frozen=True)
class LogitsCandidate:
    """A tensor that the model returns, with one row per image."""

    index: int  # among all tensors that the model returns
    name: str
    values: Tensor
    head: ModuleCall | None
    activation: str | None  # the function that maps the output of `head` to `values`; None if none does

    @property
    def width(self) -> int:
        return self.values[0].numel()


def get_main_tensor(result: Any) -> Tensor | None:
    """Return a module's output tensor, unwrapping a tuple, a dictionary or an object with a `logits` attribute."""
    if isinstance(result, dict):
        result = result.get("logits", next(iter(result.values()), None))
    result = getattr(result, "logits", result)
    if isinstance(result, tuple | list):
        result = result[0] if result else None
    return result if isinstance(result, Tensor) else None


def trace_module_calls(model: nn.Module, images: Tensor) -> tuple[list[ModuleCall], Any]:
    """Run `model` on (N, C, ...) `images`, and return its submodule calls in completion order, and its result."""
    calls: list[ModuleCall] = []
    call_stack: list[tuple[int, Tensor | None, Any]] = []
    call_counts: Counter[str] = Counter()
    names = {module: name for name, module in model.named_modules() if name}

    def push_call(module: nn.Module, args: tuple[Any, ...]) -> None:
        inputs = args[0] if args and isinstance(args[0], Tensor) else None
        call_stack.append((len(calls), inputs, None if inputs is None else inputs.grad_fn))

    def pop_call(module: nn.Module, args: tuple[Any, ...], result: Any) -> None:
        start_index, inputs, input_node = call_stack.pop()
        name = names[module]
        if (output := get_main_tensor(result)) is not None:
            indices = call_counts[name], start_index, len(calls)
            calls.append(ModuleCall(name, module, *indices, inputs, input_node, output, output.grad_fn))
        call_counts[name] += 1

    handles = [module.register_forward_pre_hook(push_call) for module in names]
    handles += [module.register_forward_hook(pop_call) for module in names]
    try:
        with torch.enable_grad():
            return calls, model(images.requires_grad_())
    except (RuntimeError, AssertionError, ValueError, TypeError) as error:
        channels, *size = images.shape[1:]
        advice = f"; check {format_option('size')} and {format_option('channels')}" if len(size) == 2 else ""
        raise DemurError(
            f"the model fails on {'×'.join(map(str, size))} images with {channels} channels{advice}: "
            + describe_exception(error)
        ) from error
    finally:
        for handle in handles:
            handle.remove()


def count_node_consumers(tensor: Tensor) -> Counter[Any]:
    """Return the number of operations that consume each node in the autograd graph of `tensor`."""
    counts: Counter[Any] = Counter()
    stack = [tensor.grad_fn] if tensor.grad_fn else []
    while stack:
        for node, _ in stack.pop().next_functions:
            counts[node] += 1
            if node is not None and counts[node] == 1:
                stack.append(node)
    return counts


def get_logits(result: Any, logits_index: int | None) -> Tensor:
    """Return the logits in a model's `result`. See `ModelLayout.logits_index`."""
    logits = get_main_tensor(result) if logits_index is None else list(_iter_tensors(result))[logits_index][1]
    assert logits is not None
    return logits


def get_backbone_features(result: Any, logits_index: int | None, last_stage: HookPoint) -> Tensor:
    """Return a backbone's (N, D) output. A class token is preferred, because the pooler may be untrained."""
    tokens = get_main_tensor(result)
    if tokens is not None and tokens.ndim == 3 and last_stage.prefix_tokens:
        return tokens[:, 0].float()
    return get_logits(result, logits_index).float().flatten(1)


def find_logits(
    calls: list[ModuleCall], result: Any, batch_size: int, head_name: str | None, class_count: int | None
) -> LogitsCandidate | None:
    """Return the logits among the tensors in `result`, or None if the model outputs only segmentation maps."""
    candidates = [
        LogitsCandidate(index, name, values, *_find_head(calls, values.detach().reshape(batch_size, -1), head_name))
        for index, (name, values) in enumerate(_iter_tensors(result))
        if values.is_floating_point() and values.shape[:1] == (batch_size,) and values.shape[2:].numel() == 1
    ]
    if not candidates:
        if any(values.shape[:1] == (batch_size,) and values.ndim > 2 for _, values in _iter_tensors(result)):
            return None
        raise DemurError("the model must return one row of logits, or a segmentation map, for each image")
    heuristics: list[Callable[[LogitsCandidate], bool]] = [  # in order of decreasing reliability
        lambda output: head_name is not None and output.activation is not None,
        lambda output: output.name == "logits",
        lambda output: not _is_layer_input(output.values, calls),
        lambda output: class_count is not None and max(2, output.width) == max(2, class_count),
        lambda output: output.activation is not None,
    ]
    for heuristic in heuristics:
        if len(candidates) > 1:
            candidates = list(filter(heuristic, candidates)) or candidates
    # The logits and the probabilities of the same head are equivalent.
    if all(output.activation and output.head is candidates[0].head for output in candidates[1:]):
        return next((output for output in candidates if output.activation == "logits"), candidates[0])
    descriptions = (
        f"{output.name}: {output.width} values"
        + (f", from {output.head.name}" if output.head and output.activation else "")
        for output in candidates
    )
    raise DemurError(
        f"the model returns several tensors that could be its logits; name their layer with {format_option('head')}, "
        f"or return them alone or under the key 'logits':{format_list(descriptions)}"
    )


def _iter_tensors(value: Any, name: str = "output") -> Iterator[tuple[str, Tensor]]:
    """Yield each tensor in nested sequences, mappings and dataclasses, with its key, field name or index."""
    children: Mapping[Any, Any] = {}
    if isinstance(value, Tensor):
        yield name, value
    elif isinstance(value, Mapping):
        children = value
    elif isinstance(value, tuple | list):
        names = getattr(value, "_fields", None) or [f"{name}[{index}]" for index in range(len(value))]
        children = dict(zip(names, value, strict=True))
    elif hasattr(value, "logits"):
        children = {"logits": value.logits}
    elif is_dataclass(value):
        children = {field: getattr(value, field) for field in value.__dataclass_fields__}
    for key, child in children.items():
        yield from _iter_tensors(child, str(key))


def _is_layer_input(values: Tensor, calls: list[ModuleCall]) -> bool:
    """Return whether a linear or convolutional layer depends on `values`, which marks them as features."""
    inputs = [call.input for call in calls if isinstance(call.module, _HEAD_TYPES) and call.input is not None]
    ancestors = ({tensor.grad_fn, *count_node_consumers(tensor)} - {None} for tensor in inputs)
    return any(tensor is values for tensor in inputs) or any(values.grad_fn in nodes for nodes in ancestors)


def _find_head(calls: list[ModuleCall], values: Tensor, head_name: str | None) -> tuple[ModuleCall | None, str | None]:
    """Return the head's call, and the activation that maps its output to the (N, C) `values`, if one does."""
    candidates = [call for call in calls if isinstance(call.module, _HEAD_TYPES)]
    if head_name:
        candidates = [call for call in calls if call.name == head_name and call.input is not None]
        if not candidates:
            raise DemurError(f"{format_option('head', head_name)} is not a module that the forward pass calls")
    for call in reversed(candidates):
        module = call.module
        is_pointwise = isinstance(module, nn.Conv2d) and module.kernel_size == (1, 1) and module.groups == 1
        if not (is_pointwise or isinstance(module, nn.Linear | GodinHead)) or call.input is None:
            continue
        if call.input.ndim == 2 or (is_pointwise and call.input.shape[2:].numel() == 1):
            with torch.no_grad():
                logits = module(call.input).flatten(1)
            outputs = logits, logits.softmax(1), logits.log_softmax(1), logits.sigmoid()
            for activation, expected in zip(("logits", "softmax", "log-softmax", "sigmoid"), outputs, strict=True):
                if expected.shape == values.shape and torch.allclose(expected, values, rtol=1e-5, atol=1e-12):
                    return call, activation
    return (candidates[-1] if candidates else None), None
