"""The named features of a batch, and the reductions that compute those of intermediate layers.

| Name | Shape | Meaning |
|---|---|---|
| `logits`, `features` | (N, classes), (N, D) | the head's output and input; a backbone's `features` are its output |
| `classifier_features` | (N, D) | the cosine classifier's features; for a model with a head, `features` |
| `logistic_logits` | (N, classes) | the logits of a logistic regression on a backbone's features |
| `pooled_features` | (N, 5, C) | the statistics in `POOLING_NAMES`, at a few stages |
| `means` | (N, C) | the channel means at the same stages |
| `row_sums`, `power_row_sums` | (N, C), (N, orders, C) | the row sums of each layer's Gram matrices |
| `images` | (N, channels, H, W) | the model's normalized input |
| `head_cosines` | (N, classes) | the cosines of G-ODIN's head |
| `class_distances`, `class_cosines` | (N, classes) | whitened squared distance and cosine to each class mean |
| `center_distance` | (N,) | the squared distance to the center of the class means, within their span |
| `whitened_norm` | (N,) | the distance to that center in the whole whitened space |
| `principal_direction` | (N, 192) | the unit vector along the main axes of the within-class covariance |

C counts the channels of all layers, concatenated. A reduction takes one layer as (N, positions, C) and returns float32.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache

import torch
from torch import Tensor

from demur import stored_keys

type Features = dict[str, Tensor]
POOLING_NAMES = ("mean", "log_std", "max_pool", "foreground_mean", "foreground_log_std")
GRAM_ORDERS = 9
_SAMPLED_GRID_SIZE = 14  # larger feature maps are subsampled to about this many positions per side before pooling


@dataclass(frozen=True)
class HookPoint:
    """One call of a module whose output is hooked.

    `tensor_format` is `maps` (N, C, H, W) or (N, C, D, H, W), `maps-last` (N, H, W, C), `flat` (N, C), or `tokens`
    (N, T, C), with `prefix_tokens` tokens before the grid.
    """

    module: str
    call_index: int
    tensor_format: str
    channels: int
    grid: tuple[int, ...]
    prefix_tokens: int = 0
    gram_orders: int = GRAM_ORDERS

    __pydantic_config__ = stored_keys.HOOK_POINT

    def flatten_positions(self, output: Tensor) -> Tensor:
        """Return `output` as (N, positions, C), which is a view if its memory format is channels-last."""
        if self.tensor_format == "maps":
            output = output.permute(0, *range(2, output.ndim), 1)
        return output.unsqueeze(1) if self.tensor_format == "flat" else output.flatten(1, -2)


def compute_channel_means(values: Tensor, hook_point: HookPoint) -> Tensor:
    return values.mean(1, dtype=torch.float32)


def _can_reduce_in_bfloat16(values: Tensor, hook_point: HookPoint) -> bool:
    is_2d_grid = not hook_point.prefix_tokens and len(hook_point.grid) == 2
    return values.dtype == torch.bfloat16 and values.is_cpu and is_2d_grid


def compute_gram_row_sums(values: Tensor, hook_point: HookPoint | None = None) -> Tensor:
    """Return the (N, C) row sums of the Gram matrix FFᵀ, computed as F(Fᵀ1) without forming the matrix."""
    if hook_point and _can_reduce_in_bfloat16(values, hook_point):
        # A float32 copy would cost more than the sums. Each row of the feature map accumulates in float32 and is
        # rounded once, and the rows are summed in float32.
        rows = values.unflatten(1, hook_point.grid)
        return (rows.sum(3).unsqueeze(2) @ rows).sum((1, 2), dtype=torch.float32)
    values = values.float()
    return (values.sum(2).unsqueeze(1) @ values).squeeze(1)


def _compute_max_magnitude(values: Tensor) -> Tensor:
    if values.dtype != torch.bfloat16:
        return values.abs().amax((1, 2), keepdim=True)
    # Without its sign bit, a bfloat16 sorts like an integer, and a CPU compares integers three times as fast.
    return (values.view(torch.int16) & 0x7FFF).amax((1, 2), keepdim=True).view(torch.bfloat16).float()


def compute_power_gram_row_sums(values: Tensor, hook_point: HookPoint) -> Tensor:
    """Return the (N, orders, C) row sums of FᵖFᵖᵀ, raised to the power 1/p, for each order p."""
    values = values if _can_reduce_in_bfloat16(values, hook_point) else values.float()
    max_order = hook_point.gram_orders
    # The highest power of the maximum is scaled to about 2^48, which avoids overflow and leaves the most room
    # against underflow. The scale is a power of 2, so dividing by it is exact.
    scale = 2 ** (_compute_max_magnitude(values.detach()).clamp(min=1e-15).log2() - 48 / max_order).ceil()
    power = base = values * (1 / scale).to(values.dtype)
    row_sums = [compute_gram_row_sums(base, hook_point)]
    for order in range(2, max_order + 1):
        power = power * base if order == 2 or base.requires_grad else power.mul_(base)
        row_sums.append(compute_gram_row_sums(power, hook_point))
    stacked = torch.stack(row_sums, 1)
    exponents = 1 / torch.arange(1, max_order + 1, device=values.device)[:, None]
    return stacked.sign() * stacked.abs().clamp(min=1e-37) ** exponents * scale.square()


def compute_pooled_features(values: Tensor, hook_point: HookPoint) -> Tensor:
    """Return the (N, 5, C) statistics in `POOLING_NAMES`. `max_pool` is the class token, if there is one.

    The foreground weights each position by its distance from the border's features and its closeness to the center,
    so that a small lesion or a single cell is not averaged away.
    """
    subsample = (slice(None, None, stride) for stride in _get_strides(hook_point))
    grid = values[:, hook_point.prefix_tokens :].unflatten(1, hook_point.grid)[:, *subsample]
    get_weights = _get_spatial_weights.__wrapped__ if torch.compiler.is_dynamo_compiling() else _get_spatial_weights
    averaging_weights, center_prior = get_weights(_get_sampled_grid(hook_point), values.device)
    patches = grid.float().flatten(1, -2)
    mean, border_mean = (averaging_weights @ patches).unbind(1)
    offsets = patches - border_mean.unsqueeze(1)
    squares = offsets * offsets
    foreground = (squares.sum(2) + 1e-12) * center_prior
    uniform = averaging_weights[0].expand_as(foreground)
    weights = torch.stack([uniform, foreground / foreground.sum(1, keepdim=True)], 1)
    mean_offsets = weights @ offsets
    stds = ((weights @ squares - mean_offsets * mean_offsets).clamp(min=0) + 1e-12).sqrt()
    # Standard deviations vary multiplicatively. The added term limits the influence of a nearly dead channel.
    log_stds = (stds + 0.1 * stds.mean(2, keepdim=True)).log()
    max_pool = values[:, 0].float() if hook_point.prefix_tokens else _compute_max_pool(patches)
    return torch.stack([mean, log_stds[:, 0], max_pool, border_mean + mean_offsets[:, 1], log_stds[:, 1]], 1)


def _compute_max_pool(patches: Tensor) -> Tensor:
    # An int8 graph has a static batch size of 1, and ONNX Runtime reduces the first axis four times as fast.
    if torch.compiler.is_exporting() and isinstance(patches.shape[0], int) and patches.shape[0] == 1:
        return patches.flatten(0, 1).amax(0, keepdim=True)
    return patches.amax(1)


def _get_strides(hook_point: HookPoint) -> list[int]:
    """Return a stride for each axis: the same for both axes of an image, but not of a volume, which may be thin."""
    grid = hook_point.grid
    return [max(1, (size if len(grid) > 2 else min(grid)) // _SAMPLED_GRID_SIZE) for size in grid]


def _get_sampled_grid(hook_point: HookPoint) -> tuple[int, ...]:
    return tuple(-(-size // stride) for size, stride in zip(hook_point.grid, _get_strides(hook_point), strict=True))


@lru_cache(maxsize=64)
def _get_spatial_weights(grid: tuple[int, ...], device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the (2, positions) weights of the global and the border mean, and a (positions,) Gaussian center prior."""
    with torch.inference_mode(False):
        axes = [(2 * torch.arange(size, device=device) + 1) / size - 1 for size in grid]
        coordinates = torch.stack(torch.meshgrid(axes, indexing="ij")).flatten(1)
        border = (coordinates.abs().amax(0) >= min(0.8, 0.999 - 1 / min(grid))).float()
        averaging_weights = torch.stack([torch.full_like(border, 1 / math.prod(grid)), border / border.sum()])
        return averaging_weights, (-2.25 * coordinates.square().sum(0)).exp()


@dataclass(frozen=True)
class LayerFeature:
    """A reduction over a group of hook points. A CPU takes `chunk_size` values at a time, so copies stay in cache."""

    hook_group: str
    reduce: Callable[[Tensor, HookPoint], Tensor]
    chunk_size: int = 1 << 20

    def compute(self, output: Tensor, hook_point: HookPoint) -> Tensor:
        """Return the feature of one layer from its raw `output`."""
        if len(hook_point.grid) > 2:  # volumes differ in size
            hook_point = replace(hook_point, grid=tuple(output.shape[2:]))
        values = hook_point.flatten_positions(output)
        if not values.is_cpu or torch.compiler.is_compiling():
            return self.reduce(values, hook_point)
        grid = _get_sampled_grid(hook_point) if self.reduce is compute_pooled_features else hook_point.grid
        images_per_chunk = max(1, self.chunk_size // (hook_point.channels * math.prod(grid)))
        return torch.cat([self.reduce(chunk, hook_point) for chunk in values.split(images_per_chunk)])


LAYER_FEATURES = {
    "means": LayerFeature("stages", compute_channel_means),
    "pooled_features": LayerFeature("stages", compute_pooled_features),
    "row_sums": LayerFeature("activations", compute_gram_row_sums, 1 << 24),
    "power_row_sums": LayerFeature("all", compute_power_gram_row_sums, 1 << 22),
}
