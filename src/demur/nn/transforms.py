"""Batched AugMix (Hendrycks et al., 2020), and the jigsaw and random convolution that make pixel-space outliers.

Images are (N, C, H, W) floats from 0 to 255, and each gets its own parameters, such as an (N,) `magnitude` from 0 to 1.
AugMix draws its random numbers on the CPU, so it never synchronizes with a GPU.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from demur.models.extractor import Normalizer

CHAIN_COUNT, MAX_CHAIN_DEPTH = 3, 3
OUTLIER_SEVERITY = 11
TILES_PER_SIDE = 4
MIN_KERNEL_SIZE, MAX_KERNEL_SIZE = 9, 19
_MAX_AFFINE_PARAMETERS = torch.tensor([30, 0.3, 0.3, 1 / 3, 1 / 3])


def _expand_per_image(values: Tensor, images: Tensor) -> Tensor:
    return values.to(images.device, non_blocking=True).view(-1, 1, 1, 1)


def apply_autocontrast(images: Tensor, magnitude: Tensor) -> Tensor:
    low, high = images.amin((2, 3), keepdim=True), images.amax((2, 3), keepdim=True)
    return torch.where(high > low, (images - low) * (255 / (high - low).clamp(min=1)), images)


def apply_equalize(images: Tensor, magnitude: Tensor) -> Tensor:
    values = images.round().long().flatten(2)
    histogram = images.new_zeros(*values.shape[:2], 256).scatter_add_(2, values, images.new_ones(values.shape))
    step = (values.shape[2] - histogram.gather(2, values.amax(2, keepdim=True))) // 255
    lookup_table = ((histogram.cumsum(2) - histogram + step // 2) // step.clamp(min=1)).clamp(max=255)
    return torch.where(step > 0, lookup_table.gather(2, values), values).view(images.shape)


def apply_posterize(images: Tensor, magnitude: Tensor) -> Tensor:
    step = _expand_per_image(2 ** (4 + (4 * magnitude).floor()), images)
    return (images / step).floor() * step


def apply_solarize(images: Tensor, magnitude: Tensor) -> Tensor:
    return torch.where(images >= _expand_per_image(256 - (256 * magnitude).floor(), images), 255 - images, images)


def _to_grayscale(images: Tensor) -> Tensor:
    if images.shape[1] != 3:
        return images.mean(1, keepdim=True)
    return 0.299 * images[:, :1] + 0.587 * images[:, 1:2] + 0.114 * images[:, 2:]


def _interpolate_from(degenerate: Tensor, images: Tensor, magnitude: Tensor) -> Tensor:
    return torch.lerp(degenerate, images, _expand_per_image(1.8 * magnitude + 0.1, images)).clamp_(0, 255)


def adjust_saturation(images: Tensor, magnitude: Tensor) -> Tensor:
    return _interpolate_from(_to_grayscale(images), images, magnitude)


def adjust_contrast(images: Tensor, magnitude: Tensor) -> Tensor:
    return _interpolate_from(_to_grayscale(images).mean((2, 3), keepdim=True), images, magnitude)


def adjust_brightness(images: Tensor, magnitude: Tensor) -> Tensor:
    return _interpolate_from(images.new_zeros(()), images, magnitude)


def adjust_sharpness(images: Tensor, magnitude: Tensor) -> Tensor:
    rows = images[:, :, :-2] + images[:, :, 1:-1] + images[:, :, 2:]
    blurred = images.clone()
    blurred[:, :, 1:-1, 1:-1] = (rows[..., :-2] + rows[..., 1:-1] + rows[..., 2:] + 4 * images[:, :, 1:-1, 1:-1]) / 13
    return _interpolate_from(blurred, images, magnitude)


def warp_affine(images: Tensor, parameters: Tensor, mode: str = "bilinear", padding: str = "zeros") -> Tensor:
    """Warp by (N, 5) `parameters`: rotation in degrees, x and y shear, and x and y shift as a fraction of the side."""
    degrees, shear_x, shear_y, shift_x, shift_y = parameters.unbind(1)
    cos, sin, aspect = degrees.deg2rad().cos(), degrees.deg2rad().sin(), images.shape[2] / images.shape[3]
    entries = [cos, (shear_x - sin) * aspect, 2 * shift_x, (shear_y + sin) / aspect, cos, 2 * shift_y]
    matrices = torch.stack(entries, 1).view(-1, 2, 3).to(images.device, non_blocking=True)
    return F.grid_sample(images, F.affine_grid(matrices, list(images.shape), False), mode, padding, False)


_HISTOGRAM_OPS = (apply_autocontrast, apply_equalize, apply_posterize, apply_solarize)
_INTENSITY_OPS = (*_HISTOGRAM_OPS, adjust_saturation, adjust_contrast, adjust_brightness, adjust_sharpness)


def apply_augmix(images: Tensor, severity: float) -> Tensor:
    """Mix each image with three chains of one to three of the 13 operations, at magnitudes U(0.1, severity) / 10."""
    count = len(images) * CHAIN_COUNT
    chains, depths = images.contiguous().repeat(CHAIN_COUNT, 1, 1, 1), torch.randint(1, MAX_CHAIN_DEPTH + 1, (count,))

    def apply_where(mask: Tensor, operation: Callable[[Tensor, Tensor], Tensor], parameters: Tensor) -> None:
        if len(indices := mask.nonzero()[:, 0]):
            on_device = indices.to(chains.device, non_blocking=True)
            chains.index_copy_(0, on_device, operation(chains.index_select(0, on_device), parameters[indices]))

    for depth in range(MAX_CHAIN_DEPTH):
        choices = torch.where(depths > depth, torch.randint(len(_INTENSITY_OPS) + 5, (count,)), -1)
        magnitudes = torch.empty(count).uniform_(0.1, severity) / 10
        for index, operation in enumerate(_INTENSITY_OPS):
            apply_where(choices == index, operation, magnitudes)
        signed = magnitudes * (2 * torch.randint(2, (count,)) - 1)
        affine = F.one_hot((choices - len(_INTENSITY_OPS)).clamp(min=0), 5) * _MAX_AFFINE_PARAMETERS * signed[:, None]
        apply_where(choices >= len(_INTENSITY_OPS), warp_affine, affine)
    weights = torch.empty(CHAIN_COUNT, len(images)).exponential_()  # Dirichlet(1), once normalized
    mixed = (chains * _expand_per_image(weights / weights.sum(0), images)).unflatten(0, (CHAIN_COUNT, -1)).sum(0)
    return torch.lerp(images, mixed, _expand_per_image(torch.rand(len(images)), images))


def apply_jigsaw(images: Tensor) -> Tensor:
    """Shuffle each image's 4×4 tiles, never into the original order. Remaining rows and columns are unchanged."""
    (count, channels, height, width), side = images.shape, TILES_PER_SIDE
    tile_height, tile_width = height // side, width // side
    orders = torch.rand(count, side**2).argsort(1)
    is_identity = (orders == torch.arange(side**2)).all(1, keepdim=True)
    orders = torch.where(is_identity, orders.roll(1, 1), orders).to(images.device, non_blocking=True)
    result = images.clone()
    region = result[:, :, : tile_height * side, : tile_width * side]
    tiles = region.reshape(count, channels, side, tile_height, side, tile_width)
    shuffled = tiles[torch.arange(count, device=images.device)[:, None], :, orders // side, :, orders % side]
    region.copy_(shuffled.unflatten(1, (side, side)).permute(0, 3, 1, 4, 2, 5).reshape(region.shape))
    return result


def sample_random_kernels(count: int, channels: int, device: torch.device | None = None) -> tuple[Tensor, Tensor]:
    """Return (N, C, C, 19, 19) Kaiming-normal kernels, of odd sizes from 9 and zero-padded, and (N, C, 1, 1) biases."""
    radii = torch.randint(MIN_KERNEL_SIZE // 2, MAX_KERNEL_SIZE // 2 + 1, (count, 1, 1, 1, 1), device=device)
    offsets = (torch.arange(MAX_KERNEL_SIZE, device=device) - MAX_KERNEL_SIZE // 2).abs()
    mask = torch.maximum(offsets[:, None], offsets) <= radii
    fan_in = channels * (2 * radii + 1) ** 2
    normal = torch.randn(count, channels, channels, MAX_KERNEL_SIZE, MAX_KERNEL_SIZE, device=device)
    uniform = 2 * torch.rand(count, channels, 1, 1, device=device) - 1
    return normal * mask * (2 / fan_in).sqrt(), uniform * fan_in[..., 0].rsqrt()


def apply_convolution(images: Tensor, kernels: Tensor, biases: Tensor) -> Tensor:
    """Convolve each image with its own kernel, with zero padding. The FFT's cost does not grow with the kernel."""
    (height, width), radius = images.shape[2:], kernels.shape[-1] // 2
    fft_size = [-(-max(side + radius, 2 * radius + 1) // 16) * 16 for side in (height, width)]
    spectra = torch.fft.rfft2(images, fft_size)[:, None] * torch.fft.rfft2(kernels, fft_size)
    padded = torch.fft.irfft2(spectra.sum(2), fft_size)
    return padded[:, :, radius : radius + height, radius : radius + width] + biases


def generate_pixel_outliers(images: Tensor, normalizer: Normalizer) -> Tensor:
    """Return one outlier per image: by AugMix and a jigsaw for the first half, by a random convolution for the rest."""
    first_half, second_half = images.tensor_split(2)
    shuffled = apply_jigsaw(apply_augmix(first_half, OUTLIER_SEVERITY))
    if not len(second_half):
        return shuffled
    kernels, biases = sample_random_kernels(len(second_half), images.shape[1], images.device)
    convolved = apply_convolution(normalizer.normalize(second_half), kernels, biases)
    return torch.cat([shuffled, normalizer.invert(convolved).clamp(0, 255)])
