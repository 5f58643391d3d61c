"""The torch modules that demur defines (G-ODIN's head and WideResNet-40-2), and helpers for classifier heads."""

import copy
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from demur.models.extractor import LinearHead


def use_autocast(device_type: str, enabled: bool) -> AbstractContextManager[Any]:
    """Return a context that sets bfloat16 autocast. A redundant one is omitted: it doubles `torch.export` time."""
    if not (enabled or torch.is_autocast_enabled(device_type)):
        return nullcontext()
    # Cast weights stay cached until the outermost autocast exits, which would hide optimizer steps in training.
    return torch.autocast(device_type, torch.bfloat16, enabled, cache_enabled=False)


class GodinHead(nn.Module):
    """G-ODIN's head (Hsu et al., 2020): the cosine similarity to each class weight, divided by a learned gate."""

    def __init__(self, feature_count: int, class_count: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(nn.init.kaiming_normal_(torch.empty(class_count, feature_count)))
        self.gate = nn.Sequential(nn.Linear(feature_count, 1), nn.BatchNorm1d(1), nn.Sigmoid())

    def compute_cosines(self, features: Tensor) -> Tensor:
        """Return the (N, classes) cosine similarities between (N, D) `features` and the class weights."""
        return F.normalize(features) @ F.normalize(self.weight).T

    def forward(self, features: Tensor) -> Tensor:
        with use_autocast(features.device.type, enabled=False):
            return self.compute_cosines(features.float()) / self.gate(features.float())


def expand_binary_logit(logit: Tensor, dim: int) -> Tensor:
    """Return the symmetric pair (-z/2, z/2) along `dim`, whose softmax equals the sigmoid of the single logit z."""
    return torch.cat([-logit, logit], dim) / 2


def build_linear_head(weight: Tensor, bias: Tensor) -> LinearHead:
    """Return a head with copies of the (classes, D) `weight` and `bias`. A single output is expanded to two."""
    if len(weight) == 1:
        return LinearHead(expand_binary_logit(weight, 0), expand_binary_logit(bias, 0))
    return LinearHead(weight.clone(), bias.clone())


def copy_linear_head(head: Any) -> LinearHead:
    """Return the parameters of a linear or 1×1 convolutional layer as a `LinearHead`."""
    weight = head.weight.detach().flatten(1)
    return build_linear_head(weight, weight.new_zeros(len(weight)) if head.bias is None else head.bias.detach())


def build_float32_head(head: nn.Module) -> nn.Module:
    """Return a frozen copy of `head` that maps (N, D) features to (N, classes) logits."""
    if isinstance(head, GodinHead):
        return copy.deepcopy(head).requires_grad_(False)
    weight, bias = copy_linear_head(head)
    linear = nn.Linear(weight.shape[1], len(weight), device="meta")
    linear.weight, linear.bias = nn.Parameter(weight, False), nn.Parameter(bias, False)
    return linear


def has_3d_convolutions(model: nn.Module) -> bool:
    return any(isinstance(module, nn.Conv3d) for module in model.modules())


class ByteDropout(nn.Dropout):
    """Dropout that draws one random byte per element on the CPU, so `p` is rounded to a multiple of 1/256.

    torch's CPU dropout draws a full random number per element, which takes 40% of a WideResNet training step.
    """

    def forward(self, inputs: Tensor) -> Tensor:
        if not (self.training and inputs.is_cpu):
            return super().forward(inputs)
        threshold = round(256 * self.p)
        noise = torch.empty(-(-inputs.numel() // 8), dtype=torch.int64).random_(-(2**63), None).view(torch.uint8)
        keep_mask = noise.as_strided(inputs.shape, torch.empty_like(inputs, device="meta").stride()).ge_(threshold)
        return inputs * keep_mask.to(inputs.dtype).mul_(256 / (256 - threshold))


class _PreActivationBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, stride: int, dropout: float) -> None:
        super().__init__()
        self.bn1, self.relu1 = nn.BatchNorm2d(in_channels), nn.ReLU(inplace=True)
        self.conv1 = nn.Conv2d(in_channels, out_channels, 3, stride, 1, bias=False)
        self.bn2, self.relu2 = nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True)
        self.dropout = ByteDropout(dropout)
        self.conv2 = nn.Conv2d(out_channels, out_channels, 3, 1, 1, bias=False)
        needs_projection = in_channels != out_channels
        self.shortcut = nn.Conv2d(in_channels, out_channels, 1, stride, bias=False) if needs_projection else None

    def forward(self, inputs: Tensor) -> Tensor:
        activations = self.relu1(self.bn1(inputs))
        residual = self.conv2(self.dropout(self.relu2(self.bn2(self.conv1(activations)))))
        return residual + (inputs if self.shortcut is None else self.shortcut(activations))


class WideResNet(nn.Module):
    """WideResNet-40-2 (Zagoruyko and Komodakis, 2016), the network of the dual-energy recipes on MedMNIST."""

    def __init__(self, num_classes: int, in_chans: int = 3, dropout: float = 0.3) -> None:
        super().__init__()
        channels = 16
        self.stem = nn.Conv2d(in_chans, channels, 3, 1, 1, bias=False)
        self.blocks = nn.Sequential()
        for width, stride in ((32, 1), (64, 2), (128, 2)):
            for index in range(6):
                self.blocks.append(_PreActivationBlock(channels, width, 1 if index else stride, dropout))
                channels = width
        self.bn, self.relu = nn.BatchNorm2d(channels), nn.ReLU(inplace=True)
        self.fc = nn.Linear(channels, num_classes) if num_classes else nn.Identity()
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_out")

    def forward(self, images: Tensor) -> Tensor:
        return self.fc(self.relu(self.bn(self.blocks(self.stem(images)))).mean((2, 3)))
