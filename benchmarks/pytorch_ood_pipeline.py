"""The baseline for scoring speed: pytorch-ood from files to scores."""

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from pytorch_ood import detector as ood
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from benchmarks.common import DEVICE
from demur.io.preprocessing import IMAGENET_MEAN, IMAGENET_STD
from demur.models.runtime import TorchRuntime, supports_bfloat16

_MODEL_DETECTORS = {
    "energy": ood.EnergyBased,
    "msp": ood.MaxSoftmax,
    "max-logit": ood.MaxLogit,
    "entropy": ood.Entropy,
    "odin": ood.ODIN,
}
_SHAPING_DETECTORS = {"react": lambda *parts: ood.ReAct(*parts, threshold=1.0), "ash": ood.ASH, "scale": ood.SCALE}
_FEATURE_DETECTORS = {
    "mahalanobis": lambda encoder, _: ood.Mahalanobis(encoder),
    "relative-mahalanobis": lambda encoder, _: ood.RMD(encoder),
    "knn": lambda encoder, _: ood.KNN(encoder),
    "vim": lambda encoder, head: ood.ViM(encoder, min(1000, head.in_features // 2), head.weight, head.bias),
    "she": lambda encoder, _: ood.SHE(encoder, lambda features: features[:, :3]),
}
SHARED_DETECTORS = (*_MODEL_DETECTORS, *_FEATURE_DETECTORS, *_SHAPING_DETECTORS)


class FileDataset(Dataset):
    """A typical user's dataset of JPEG files, DICOM files, or the tiles of one slide that is all tissue."""

    def __init__(self, paths: list[Path], size: int) -> None:
        self.size = size
        self.entries: list[Any] = paths
        if paths[0].suffix == ".tif":
            import openslide

            self.slide = openslide.OpenSlide(paths[0])
            width, height = self.slide.dimensions
            self.entries = [(x, y) for y in range(0, height, size) for x in range(0, width, size)]
        self.transform = transforms.Compose(
            [transforms.Resize((size, size)), transforms.ToTensor(), transforms.Normalize(IMAGENET_MEAN, IMAGENET_STD)]
        )

    def __len__(self) -> int:
        return len(self.entries)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        entry = self.entries[index]
        if isinstance(entry, tuple):
            image = self.slide.read_region(entry, 0, (self.size, self.size))
        elif entry.suffix == ".dcm":
            import pydicom

            values = pydicom.dcmread(entry).pixel_array.astype(np.float32)
            image = Image.fromarray((255 * (values - values.min()) / np.ptp(values)).astype(np.uint8))
        else:
            image = Image.open(entry)
        return self.transform(image.convert("RGB")), index % 3


class PytorchOodPipeline:
    """pytorch-ood as its manual shows or, if `is_tuned`, with demur's precision, memory format and batch size."""

    def __init__(self, model: nn.Module, size: int, is_tuned: bool) -> None:
        self.size = size
        self.memory_format = torch.channels_last if is_tuned else torch.contiguous_format
        self.uses_bfloat16 = is_tuned and supports_bfloat16(DEVICE)
        self.batch_size = TorchRuntime().get_image_batch_size((size, size)) if is_tuned else 32
        self.model: Any = copy.deepcopy(model).eval().to(DEVICE, memory_format=self.memory_format)

    def build_detector(self, name: str) -> Any:
        """Return one of `SHARED_DETECTORS`. All but those on logits need a timm ResNet.

        Feature detectors are fitted on random features, which does not change the time that scoring takes.
        """
        model = self.model
        if name in _MODEL_DETECTORS:
            return _MODEL_DETECTORS[name](self._wrap_autocast(model))
        encoder = self._wrap_autocast(lambda images: model.global_pool(model.forward_features(images)))
        if name in _SHAPING_DETECTORS:
            return _SHAPING_DETECTORS[name](lambda images: encoder(images)[..., None, None], model.forward_head)
        features, labels = torch.rand(96, model.fc.in_features, device=DEVICE), torch.arange(96, device=DEVICE) % 3
        return _FEATURE_DETECTORS[name](encoder, model.fc).fit_features(features, labels)

    def fit_gram(self, order_count: int, paths: list[Path]) -> Any:
        """Return a Gram detector fitted on the residual blocks of a timm ResNet, the layers that `gram-star` uses."""
        model = self.model
        first_block, *other_blocks = (*model.layer1, *model.layer2, *model.layer3, *model.layer4)
        stem = nn.Sequential(model.conv1, model.bn1, model.act1, model.maxpool, first_block)
        layers = [self._wrap_autocast(layer, to_float32=False) for layer in (stem, *other_blocks)]
        detector = ood.Gram(self._wrap_autocast(model.forward_head), layers, 3, list(range(1, order_count + 1)))
        batches = [
            (images.contiguous(memory_format=self.memory_format), labels)
            for images, labels in self._create_loader(paths)
        ]
        return detector.to(DEVICE).fit(batches)

    @torch.no_grad()
    def score(self, detector: Any, paths: list[Path]) -> Tensor:
        """Return the (N,) scores of the images in `paths`."""
        batches = (images.to(DEVICE, memory_format=self.memory_format) for images, _ in self._create_loader(paths))
        return torch.cat([detector(images).cpu() for images in batches])

    def _create_loader(self, paths: list[Path]) -> DataLoader:
        is_cuda = DEVICE.type == "cuda"
        worker_count = TorchRuntime().get_worker_count() if is_cuda else 0
        return DataLoader(FileDataset(paths, self.size), self.batch_size, num_workers=worker_count, pin_memory=is_cuda)

    def _wrap_autocast(self, module: Callable[[Tensor], Tensor], to_float32: bool = True) -> Callable[[Tensor], Tensor]:
        def forward(images: Tensor) -> Tensor:
            with torch.autocast(DEVICE.type, torch.bfloat16, enabled=self.uses_bfloat16):
                output = module(images)
            return output.float() if to_float32 else output

        return forward
