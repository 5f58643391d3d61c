"""Running a torch model with forward hooks that compute every required feature in one pass, and saliency maps.

Each feature map is reduced inside its hook, so none is kept after its layer has run.
"""

import copy
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_weights
from torch.utils.hooks import RemovableHandle

from demur.io.preprocessing import Preprocessing
from demur.models.extractor import ExtractorSession, Normalizer
from demur.models.features import LAYER_FEATURES, Features, HookPoint
from demur.models.runtime import ieee_precision_scope
from demur.models.torch import modules
from demur.models.torch.layout import ModelLayout
from demur.models.torch.modules import GodinHead
from demur.models.torch.tracing import get_backbone_features, get_logits, get_main_tensor

_POOLED = "pooled_features"
_TTA_CROP_MARGIN = 0.15
_MIN_POSITIVE_PEAK_RATIO = 0.25  # of the largest positive attribution to the largest negative one


def build_inference_model(
    model: nn.Module, conv_bn_pairs: Iterable[tuple[str, str]], device: torch.device, precision: str
) -> nn.Module:
    """Return a frozen, channels-last copy of `model` with fused batch norms. In bf16, run it under `use_precision`."""
    # The copy shares the weights' storage; only weights that are fused, moved or cast allocate memory.
    shared_weights = {id(weight): nn.Parameter(weight.data, requires_grad=False) for weight in model.parameters()}
    fused = copy.deepcopy(model, shared_weights).eval()
    for conv_name, norm_name in conv_bn_pairs:
        conv: Any = fused.get_submodule(conv_name)
        norm: Any = fused.get_submodule(norm_name)
        conv.weight, conv.bias = fuse_conv_bn_weights(
            conv.weight, conv.bias, norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
        )
        # timm's BatchNormAct2d holds the activation as a child module.
        fused.set_submodule(norm_name, nn.Sequential(OrderedDict(norm.named_children())))
    fused.to(device).requires_grad_(False)
    if not modules.has_3d_convolutions(fused):
        fused.to(memory_format=torch.channels_last)
    if precision == "bf16":
        float32_modules = {child for head in fused.modules() if isinstance(head, GodinHead) for child in head.modules()}
        for module in fused.modules():
            if type(module) in (nn.Conv2d, nn.Linear) and module not in float32_modules:
                module.to(torch.bfloat16)
    return fused


@contextmanager
def use_precision(device: torch.device, precision: str) -> Iterator[None]:
    """Enable autocast for bf16. Float32 operators never use TF32, which is the default of CUDA convolutions."""
    with ieee_precision_scope, modules.use_autocast(device.type, enabled=precision == "bf16"):
        yield


def filter_layer_features(feature_names: Collection[str]) -> list[str]:
    """Return those of `feature_names` that are computed from intermediate layers."""
    return [name for name in LAYER_FEATURES if name in feature_names]


class HookOutputs:
    """The per-layer features that hooks have recorded during one forward pass. `detach` cuts them from autograd."""

    def __init__(self, feature_names: Iterable[str], detach: bool = False) -> None:
        self.by_layer: dict[str, list[Tensor]] = {name: [] for name in feature_names}
        self.call_counts, self.detach = Counter[str](), detach

    def concatenate_layers(self) -> Features:
        return {name: torch.cat(layers, -1) for name, layers in self.by_layer.items()}


type OutputsGetter = Callable[[], HookOutputs | None]


class FeatureHooks(nn.Module):
    """Forward hooks that compute `required_features` for `model` or for a copy of it."""

    def __init__(self, model: nn.Module, layout: ModelLayout, required_features: Collection[str]) -> None:
        super().__init__()
        self.layout, self.head_name = layout, layout.head_name if "logits" in required_features else None
        self.points = {name: layout.hook_points[feature.hook_group] for name, feature in LAYER_FEATURES.items()}
        self.features_by_call: dict[tuple[str, int], list[tuple[str, HookPoint]]] = defaultdict(list)
        for name in filter_layer_features(required_features):
            for point in self.points[name]:
                self.features_by_call[point.module, point.call_index].append((name, point))
        self.module_names = {module_name for module_name, _ in self.features_by_call}
        self.head: nn.Module | None = None
        if self.head_name and layout.has_linear_head:  # rerun in float32: bfloat16 logits are too coarse for ranking
            self.head = modules.build_float32_head(model.get_submodule(self.head_name))

    def register(self, model: nn.Module, get_outputs: OutputsGetter) -> list[RemovableHandle]:
        """Register the hooks on `model`. They write to `get_outputs()`, and do nothing while it returns None."""
        handles = [
            model.get_submodule(name).register_forward_hook(partial(self._record_layer, get_outputs, name))
            for name in self.module_names
        ]
        if self.head_name:
            head = model.get_submodule(self.head_name)
            handles.append(head.register_forward_pre_hook(partial(_record_head_input, get_outputs)))
        return handles

    def _record_layer(self, get_outputs: OutputsGetter, module_name: str, _: nn.Module, args: Any, result: Any) -> None:
        if (outputs := get_outputs()) is None:
            return
        maps, call_index = get_main_tensor(result), outputs.call_counts[module_name]
        outputs.call_counts[module_name] += 1
        for name, point in self.features_by_call.get((module_name, call_index), ()):
            if name in outputs.by_layer and maps is not None:
                maps = maps.detach() if outputs.detach else maps
                with modules.use_autocast(maps.device.type, enabled=False):
                    # The backward pass needs a clone, because a later layer may modify the output in place.
                    values = LAYER_FEATURES[name].compute(maps.clone() if maps.requires_grad else maps, point)
                outputs.by_layer[name].append(values)

    def compute_head_outputs(self, result: Any, features: Features) -> Features:
        """Return float32 (N, classes) logits, recomputed from the penultimate features or read from `result`."""
        if isinstance(self.head, GodinHead):
            penultimate = features["features"]
            return {"logits": self.head(penultimate), "head_cosines": self.head.compute_cosines(penultimate)}
        if self.head is not None:
            return {"logits": self.head(features["features"])}
        logits = get_logits(result, self.layout.logits_index)
        logits = logits.float().reshape(logits.shape[0], -1)
        if self.layout.output_activation == "softmax":
            logits = logits.clamp(min=1e-30).log()
        elif self.layout.output_activation == "sigmoid":
            logits = logits.clamp(min=1e-30).log() - (1 - logits).clamp(min=1e-7).log()
        return {"logits": modules.expand_binary_logit(logits, 1) if self.layout.output_count == 1 else logits}


def _record_head_input(get_outputs: OutputsGetter, head: nn.Module, args: tuple[Any, ...]) -> None:
    """Record the head's input as the (N, D) penultimate features, averaged over any spatial or token axes."""
    if (outputs := get_outputs()) is None:
        return
    features = (args[0].detach() if outputs.detach else args[0]).float()
    if features.ndim > 2:
        is_channels_first = isinstance(head, nn.Conv2d | nn.Conv3d)
        features = features.flatten(2).mean(2) if is_channels_first else features.flatten(1, -2).mean(1)
    outputs.by_layer["features"] = [features.clone()]


class _StopForward(Exception):
    """Raised by a hook to skip the remaining layers."""


class TorchSession(ExtractorSession):
    """An inference copy of a torch model on one device, with feature hooks registered."""

    def __init__(
        self,
        model: nn.Module,
        layout: ModelLayout,
        preprocessing: Preprocessing,
        uses_tta: bool,
        required_features: Collection[str],
        device: torch.device,
        precision: str,
    ) -> None:
        super().__init__()
        self.layout, self.uses_tta, self.required_features = layout, uses_tta, frozenset(required_features)
        self.device, self.precision = device, precision
        self.hooks = FeatureHooks(model, layout, required_features).to(device)
        conv_bn_pairs = [(conv, norm) for conv, norm in layout.conv_bn_pairs if conv not in self.hooks.module_names]
        self.model = build_inference_model(model, conv_bn_pairs, device, precision)
        self.normalizer = Normalizer(preprocessing).to(device)
        self._outputs: HookOutputs | None = None
        self.hooks.register(self.model, lambda: self._outputs)

    def forward(self, batch: Tensor) -> Features:
        return self.forward_inputs(self.prepare_inputs(batch))

    def prepare_inputs(self, batch: Tensor) -> Tensor:
        return self.normalizer(batch)

    def get_pixel_range(self) -> Tensor:
        return 255 * self.normalizer.gain

    def forward_inputs(self, images: Tensor, required_features: Collection[str] | None = None) -> Features:
        names = self.required_features if required_features is None else required_features
        needs_result = "logits" in self.required_features or "features" in names
        result, features = self._run_model(images, filter_layer_features(names), needs_result)
        if self.uses_tta and _POOLED in names:
            views = [self._run_model(view, [_POOLED], needs_result=False)[1] for view in build_tta_views(images)]
            features[_POOLED] = torch.stack([view[_POOLED] for view in (features, *views)]).mean(0)
        if "logits" in self.required_features:
            features |= self.hooks.compute_head_outputs(result, features)
        elif needs_result:
            last_stage = self.hooks.points[_POOLED][-1]
            features["features"] = get_backbone_features(result, self.layout.logits_index, last_stage)
        return features | ({"images": images} if "images" in names else {})

    def _run_model(self, images: Tensor, feature_names: list[str], needs_result: bool) -> tuple[Any, Features]:
        """Return the model's result and the layer features. Without `needs_result`, the pass may stop early."""
        if not needs_result:
            layer_counts = {name: len(self.hooks.points[name]) for name in feature_names}
            return None, self._run_first_layers(images, layer_counts).concatenate_layers()
        with self._record_outputs(feature_names) as outputs:
            result = self.model(images)
        return result, outputs.concatenate_layers()

    @contextmanager
    def _record_outputs(self, feature_names: Iterable[str]) -> Iterator[HookOutputs]:
        """Enable the hooks and the session's precision for one forward pass."""
        self._outputs = HookOutputs(feature_names)
        with use_precision(self.device, self.precision):
            yield self._outputs
        self._outputs = None

    def _run_first_layers(self, images: Tensor, layer_counts: dict[str, int]) -> HookOutputs:
        """Run the model only until each feature has been recorded from `layer_counts[name]` layers."""

        def stop_if_complete(*_: Any) -> None:
            if all(len(outputs.by_layer[name]) >= count for name, count in layer_counts.items()):
                raise _StopForward

        with self._record_outputs(layer_counts) as outputs, ExitStack() as handles, suppress(_StopForward):
            for name, count in layer_counts.items():
                last_module = self.model.get_submodule(self.hooks.points[name][count - 1].module)
                handles.enter_context(last_module.register_forward_hook(stop_if_complete))
            self.model(images)
        return outputs

    def compute_layer_means(self, images: Tensor, layer: int) -> Tensor:
        return self._run_first_layers(images, {"means": layer + 1}).by_layer["means"][layer]

    def compute_saliency(
        self, batch: Tensor, required_features: Collection[str], score_fn: Callable[[Features], Tensor]
    ) -> np.ndarray:
        """Backpropagate layer features only to their own feature maps, and other features through the model."""
        names, points = filter_layer_features(required_features), self.hooks.points
        images = self.prepare_inputs(batch.clone()).requires_grad_(not names)
        with capture_feature_maps(self.model, {point for name in names or [_POOLED] for point in points[name]}) as maps:
            features = self.forward_inputs(images)
        if names:
            maps = {point: values.float().requires_grad_() for point, values in maps.items()}
        for name in names:
            reduce = LAYER_FEATURES[name].reduce
            recomputed = torch.cat([reduce(point.flatten_positions(maps[point]), point) for point in points[name]], -1)
            features[name] = features[name] + recomputed - recomputed.detach()  # same values, with gradients
        return compute_saliency_maps(score_fn(features), maps, batch.shape[1:3])


def build_tta_views(images: Tensor) -> list[Tensor]:
    """Return two test-time augmentations of (N, C, H, W) `images`: a mirrored 70% center crop, and a 180° rotation."""
    height, width = images.shape[2:]
    top, left = round(_TTA_CROP_MARGIN * height), round(_TTA_CROP_MARGIN * width)
    center_crop = images[:, :, top : height - top, left : width - left]
    return [F.interpolate(center_crop, (height, width), mode="bilinear").flip(3), images.flip(2, 3)]


@contextmanager
def capture_feature_maps(model: nn.Module, points: Collection[HookPoint]) -> Iterator[dict[HookPoint, Tensor]]:
    """Yield a dictionary that the first forward pass in the block fills with the output at each of `points`."""
    maps: dict[HookPoint, Tensor] = {}
    call_counts = Counter[str]()
    points_by_call = {(point.module, point.call_index): point for point in points}

    def capture_output(name: str, module: nn.Module, args: Any, result: Any) -> Tensor | None:
        point, output = points_by_call.get((name, call_counts[name])), get_main_tensor(result)
        call_counts[name] += 1
        if point is None or output is None:
            return None
        maps[point] = output if output is result else output.clone()
        return output.clone() if output is result else None  # later layers may operate in place

    with ExitStack() as handles:
        for name in {point.module for point in points}:
            handles.enter_context(model.get_submodule(name).register_forward_hook(partial(capture_output, name)))
        yield maps


def compute_saliency_maps(scores: Tensor, maps: Mapping[HookPoint, Tensor], size: torch.Size) -> np.ndarray:
    """Return (N, H, W) saliency maps of the (N,) `scores`, each scaled to a maximum of 1, or all zero.

    An image can be anomalous because it lacks something, such as a cell that is too small. Almost no position then
    has a positive attribution, and the map shows the negative attributions instead.
    """
    gradients = torch.autograd.grad(scores.sum(), list(maps.values()), allow_unused=True)
    saliency = scores.new_zeros(len(scores), 1, *size)
    for (point, values), gradient in zip(maps.items(), gradients, strict=True):
        if gradient is not None:
            saliency += F.interpolate(_compute_attribution(point, values.detach(), gradient), size, mode="bilinear")
    saliency = saliency[:, 0].nan_to_num(0, 0, 0)
    is_negative = saliency.amax((1, 2), keepdim=True) < -_MIN_POSITIVE_PEAK_RATIO * saliency.amin((1, 2), keepdim=True)
    saliency = saliency.where(~is_negative, -saliency).clamp(min=0)
    return (saliency / saliency.amax((1, 2), keepdim=True).clamp(min=1e-30)).cpu().numpy()


def _compute_attribution(point: HookPoint, maps: Tensor, gradient: Tensor) -> Tensor:
    """Return the (N, 1, *grid) gradient × (feature − the image's median feature), smoothed by a 3×3 mean filter."""
    maps, gradient = (point.flatten_positions(tensor)[:, point.prefix_tokens :].float() for tensor in (maps, gradient))
    attribution = ((maps - maps.median(1, keepdim=True).values) * gradient).sum(2)
    return F.avg_pool2d(F.pad(attribution.view(-1, 1, *point.grid), (1, 1, 1, 1), "replicate"), 3, 1)
