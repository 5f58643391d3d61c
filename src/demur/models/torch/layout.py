"""Inferring the classifier head and the layers to hook in an arbitrary CNN or transformer."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from demur import stored_keys
from demur.errors import DemurError, format_option
from demur.models.features import GRAM_ORDERS, LAYER_FEATURES, HookPoint
from demur.models.torch import tracing
from demur.models.torch.tracing import ModuleCall

HOOK_GROUPS = ("stages", "activations", "all")
"""A few layers at spread depths; the activations, for Gram-OOD*; and those plus the convolutions, for Gram-OOD."""
STAGE_COUNT = 6
_WEIGHTED_TYPES = (nn.Conv2d, nn.Conv1d, nn.Conv3d, nn.Linear, nn.MultiheadAttention)
_CONTAINER_TYPES = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_ACTIVATION_NAMES = ("relu", "relu6", "gelu", "gelutanh", "silu", "swish", "mish", "elu", "selu", "celu", "tanh")
_REARRANGING_NODES = tuple(
    f"{name}Backward"
    for name in ("Cat", "Stack", "View", "UnsafeView", "Squeeze", "Unsqueeze", "Select", "Slice", "Index", "ToCopy")
)
_TRACE_BATCH_SIZE = 2
_MAX_PREFIX_TOKENS = 32  # class, distillation and register tokens

type Shape = tuple[int, ...]


@dataclass(frozen=True)
class ModelLayout:
    """The structure of a torch model, as inferred from a traced forward pass."""

    hook_points: dict[str, tuple[HookPoint, ...]]  # for each of HOOK_GROUPS
    head_name: str | None  # the module whose input is the penultimate features
    has_linear_head: bool  # the output of that module is the logits
    output_count: int  # 0 for a model that outputs only feature or segmentation maps
    output_activation: str  # logits (none), softmax, log-softmax, sigmoid, or maps
    conv_bn_pairs: tuple[tuple[str, str], ...]  # each convolution whose only consumer is a batch norm, and that module
    logits_index: int | None = None  # among the returned tensors; None if the model returns a bare tensor

    __pydantic_config__ = stored_keys.MODEL_LAYOUT


def infer_layout(
    model: nn.Module,
    input_shape: Shape,
    layer_patterns: Sequence[str] | None = None,
    head_name: str | None = None,
    gram_orders: int = GRAM_ORDERS,
    class_count: int | None = None,
    depth_fraction: float = 1,
) -> ModelLayout:
    """Trace `model`, which must be in evaluation mode, on random images of the channels-first `input_shape`.

    Glob `layer_patterns` override the choice of layers. Otherwise the stages lie in the first `depth_fraction`.
    """
    images = torch.randn(_TRACE_BATCH_SIZE, *input_shape, generator=torch.Generator().manual_seed(0))
    calls, result = tracing.trace_module_calls(model, images)
    points = _infer_hook_points(calls, input_shape[1:], gram_orders)
    groups = dict.fromkeys(HOOK_GROUPS, _match_layers(calls, points, layer_patterns)) if layer_patterns else None
    logits = tracing.find_logits(calls, result, _TRACE_BATCH_SIZE, head_name, class_count)
    include_first = logits is None or len(input_shape) > 3
    groups = groups or _select_hook_groups(model, calls, points, depth_fraction, include_first)
    hook_points = {group: tuple(points[call.index] for call in members) for group, members in groups.items()}
    if logits is None:
        maps = tracing.get_main_tensor(result)
        conv_bn_pairs = () if maps is None else _find_conv_bn_pairs(calls, maps)
        return ModelLayout(hook_points, None, False, 0, "maps", conv_bn_pairs)
    return ModelLayout(
        hook_points,
        head_name=logits.head.name if logits.head else None,
        has_linear_head=logits.activation is not None,
        output_count=logits.width,
        output_activation=logits.activation or _infer_activation(logits.values),
        conv_bn_pairs=_find_conv_bn_pairs(calls, logits.values),
        logits_index=None if isinstance(result, Tensor) else logits.index,
    )


def _infer_hook_points(calls: list[ModuleCall], input_size: Shape, gram_orders: int) -> dict[int, HookPoint]:
    """Return a hook point for each call with a batched floating-point output, keyed by `ModuleCall.index`."""
    points, follows_linear = {}, False
    conv_grids: set[Shape] = set()
    for call in calls:
        if isinstance(call.module, _WEIGHTED_TYPES):
            follows_linear = isinstance(call.module, nn.Linear)
        if call.output.shape[:1] != (_TRACE_BATCH_SIZE,) or not call.output.is_floating_point():
            continue
        channels_last: bool | None = True if follows_linear and call.output.is_contiguous() else None
        if isinstance(call.module, nn.Conv2d | nn.BatchNorm2d):
            channels_last = False
        if point := infer_hook_point(call.name, tuple(call.output.shape), input_size, conv_grids, channels_last):
            points[call.index] = replace(point, call_index=call.call_index, gram_orders=gram_orders)
            if isinstance(call.module, nn.Conv2d):
                conv_grids.add(point.grid)
    return points


def infer_hook_point(
    name: str, shape: Shape, input_size: Shape, conv_grids: Collection[Shape], channels_last: bool | None = None
) -> HookPoint | None:
    """Return the hook point for a batched output of `shape`, or None if its tensor format is unsupported.

    `conv_grids` are the spatial sizes of convolution outputs. `channels_last` is a hint, or None if there is none.
    """
    if len(shape) == 2:
        return HookPoint(name, 0, "flat", shape[1], (1, 1))
    if len(input_size) == 3:  # for volumes, only (N, C, D, H, W) feature maps are supported
        return HookPoint(name, 0, "maps", shape[1], shape[2:]) if len(shape) == 5 and not channels_last else None
    if len(shape) == 3:
        grid = infer_token_grid(shape[1], conv_grids, input_size)
        return HookPoint(name, 0, "tokens", shape[2], grid, shape[1] - math.prod(grid))
    if len(shape) != 4:
        return None
    # Choose the format under which the feature map's aspect ratio is closer to the input's.
    aspect_ratio = input_size[0] / input_size[1]
    nchw_error, nhwc_error = (abs(math.log(height / width / aspect_ratio)) for height, width in (shape[2:], shape[1:3]))
    if channels_last is not False and (nhwc_error <= nchw_error if channels_last else nhwc_error < nchw_error - 0.7):
        return HookPoint(name, 0, "maps-last", shape[3], shape[1:3])
    return HookPoint(name, 0, "maps", shape[1], shape[2:])


def infer_token_grid(token_count: int, conv_grids: Collection[Shape], input_size: Shape) -> Shape:
    """Return the largest (rows, columns) grid that `token_count` tokens fill, apart from prefix tokens.

    The count alone is ambiguous, so the candidates are `conv_grids`, which include the patch embedding's, halved any
    number of times as by token merging or pooling. If none matches, square patches of `input_size` are assumed.
    """
    halved_grids = {
        (round_side(grid[0] / 2**level), round_side(grid[-1] / 2**level))
        for grid in conv_grids
        for level in range(min(grid[0], grid[-1]).bit_length())
        for round_side in (math.floor, math.ceil)
    }
    matches = sorted(grid for grid in halved_grids if 0 <= token_count - math.prod(grid) <= _MAX_PREFIX_TOKENS)
    patch_grids = [(input_size[0] // patch, input_size[1] // patch) for patch in range(1, min(input_size) + 1)]
    candidates = matches or [grid for grid in patch_grids if math.prod(grid) <= token_count]
    return max(candidates, key=math.prod, default=(1, 1))


def select_stages[T](layers: Sequence[T], get_channels: Callable[[T], int], include_first: bool) -> list[T]:
    """Split `layers` into `STAGE_COUNT` equal ranges, and return the last layer of maximum width in each.

    3-D and segmentation networks need `include_first`: later layers smooth away the noise that identifies a scanner.
    """
    if include_first and len(layers) > 1:
        return [layers[0], *select_stages(layers[1:], get_channels, include_first=False)]
    ranges = np.array_split(np.arange(len(layers)), min(STAGE_COUNT, len(layers)))
    return [layers[max(indices.tolist(), key=lambda index: (get_channels(layers[index]), index))] for indices in ranges]


def _match_layers(calls: list[ModuleCall], points: dict[int, HookPoint], patterns: Sequence[str]) -> list[ModuleCall]:
    """Return the hookable calls whose module names match a glob pattern with the same nesting depth."""
    hookable = [call for call in calls if call.index in points]

    def is_match(call: ModuleCall, pattern: str) -> bool:
        return call.name.count(".") == pattern.count(".") and fnmatchcase(call.name, pattern)

    for pattern in patterns:
        if not any(is_match(call, pattern) for call in hookable):
            names = ", ".join(dict.fromkeys(call.name for call in hookable if call.name.count(".") < 2))[:600]
            raise DemurError(f"{format_option('layers', pattern)} matches no executed layer; the model has {names}")
    return [call for call in hookable if any(is_match(call, pattern) for pattern in patterns)]


def _select_hook_groups(
    model: nn.Module, calls: list[ModuleCall], points: dict[int, HookPoint], depth_fraction: float, include_first: bool
) -> dict[str, list[ModuleCall]]:
    """Return the calls in each of `HOOK_GROUPS`, preferring residual blocks, then activations, then weighted layers."""
    hookable = [call for call in calls if call.index in points]
    if not hookable:
        raise DemurError("the model has no layer with an output that features can be extracted from")
    spatial = [call for call in hookable if math.prod(points[call.index].grid) > 1] or hookable
    weighted = [call for call in spatial if isinstance(call.module, _WEIGHTED_TYPES)] or spatial
    activations = [call for call in spatial if _is_activation(call.module)]
    blocks = _find_residual_blocks(model, calls, spatial)
    activation_nodes = {call.output_node for call in activations}
    unactivated_blocks = [call for call in blocks if call.output_node not in activation_nodes]
    uses_blocks = bool(blocks) and all(points[call.index].tensor_format != "maps" for call in unactivated_blocks)
    layers = blocks or (activations if len(activations) >= 2 else weighted)
    layers = layers[: math.ceil(depth_fraction * len(layers))]
    convolutions = [call for call in weighted if isinstance(call.module, nn.Conv2d | nn.Conv3d)]
    all_layers = convolutions + activations + (unactivated_blocks if uses_blocks else [])
    return {
        "stages": select_stages(layers, lambda call: points[call.index].channels, include_first),
        "activations": blocks if uses_blocks else activations or weighted,
        "all": sorted(all_layers, key=lambda call: call.index) or weighted,
    }


def _is_activation(module: nn.Module) -> bool:
    return not any(module.children()) and type(module).__name__.lower().endswith(_ACTIVATION_NAMES)


def _find_residual_blocks(model: nn.Module, calls: list[ModuleCall], spatial: list[ModuleCall]) -> list[ModuleCall]:
    """Return the repeated blocks of a ResNet, MobileNet or transformer, if at least a third preserve their shape."""
    modules = dict(model.named_modules())
    candidates = [
        call
        for call in spatial
        if not isinstance(call.module, _CONTAINER_TYPES)
        and isinstance(modules[call.name.rpartition(".")[0]], _CONTAINER_TYPES)
        and sum(isinstance(inner.module, _WEIGHTED_TYPES) for inner in calls[call.start_index : call.index]) >= 2
    ]

    def is_nested(inner: ModuleCall, outer: ModuleCall) -> bool:
        return outer.start_index <= inner.index < outer.index

    candidates = [call for call in candidates if sum(is_nested(inner, call) for inner in candidates) < 2]
    blocks = [call for call in candidates if not any(is_nested(call, outer) for outer in candidates)]
    same_shape_count = sum(call.input is not None and call.input.shape == call.output.shape for call in blocks)
    return blocks if len(blocks) >= 3 and 3 * same_shape_count >= len(blocks) else []


def _infer_activation(values: Tensor) -> str:
    if values.grad_fn and _is_sigmoid_output(values.grad_fn):
        return "sigmoid"
    outputs = values.detach().reshape(len(values), -1)
    sums_to_one = outputs.shape[1] > 1 and (outputs >= 0).all() and torch.allclose(outputs.sum(1), torch.ones(1))
    return "softmax" if sums_to_one else "logits"


def _is_sigmoid_output(node: Any) -> bool:
    """Return whether an autograd node is a sigmoid, or only rearranges sigmoids, as with one head for each finding."""
    if not node.name().startswith(_REARRANGING_NODES):
        return bool(node.name().startswith("SigmoidBackward"))
    return all(parent and _is_sigmoid_output(parent) for parent, _ in node.next_functions)


def _find_conv_bn_pairs(calls: list[ModuleCall], output: Tensor) -> tuple[tuple[str, str], ...]:
    """Return the (convolution, batch norm) module names that can be fused without changing `output`."""
    consumer_counts, call_counts = tracing.count_node_consumers(output), Counter(call.name for call in calls)
    conv_names = {
        call.output_node: call.name
        for call in calls
        if type(call.module).__name__ in ("Conv2d", "Conv2dSame") and not call.module._forward_pre_hooks
        if call_counts[call.name] == 1 and consumer_counts[call.output_node] == 1
    }
    return tuple(
        (conv_names[call.input_node], call.name)
        for call in calls
        if type(call.module).__name__ in ("BatchNorm2d", "BatchNormAct2d") and call.module.running_var is not None
        if call_counts[call.name] == 1 and call.input_node in conv_names
    )


def get_layer_channels(hook_points: dict[str, tuple[HookPoint, ...]]) -> dict[str, Shape]:
    """Return, for each of `LAYER_FEATURES`, the channel count of every layer that it is computed from."""
    channels = {group: tuple(point.channels for point in points) for group, points in hook_points.items()}
    return {name: channels[feature.hook_group] for name, feature in LAYER_FEATURES.items()}
