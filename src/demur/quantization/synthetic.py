"""Synthetic images that activate a network as medical images do, for use where real images may not be."""

import numpy as np
from PIL import Image

_TEXTURE_RESOLUTIONS = (2, 7, 20, 60, 224)
_MASK_RESOLUTIONS = (3, 5, 9, 24)
_BACKGROUND_VALUES = (5, 230, 150, 200)


def generate_synthetic_images(count: int, size: tuple[int, int], channels: int) -> np.ndarray:
    """Return deterministic (N, H, W, C) uint8 images: textured blobs of rising contrast on plain backgrounds."""
    rng = np.random.default_rng(0)

    def sample_noise(resolution: int) -> np.ndarray:
        coarse = Image.fromarray(rng.standard_normal((resolution, resolution), np.float32))
        return np.asarray(coarse.resize(size[::-1], Image.Resampling.BICUBIC))[..., None]

    def sample_texture() -> np.ndarray:
        return np.sum([sample_noise(resolution) * resolution**-0.3 for resolution in _TEXTURE_RESOLUTIONS], 0)

    images = []
    for index, contrast in enumerate(np.linspace(8, 50, count)):
        background = rng.normal(_BACKGROUND_VALUES[index % len(_BACKGROUND_VALUES)], 10, channels) + sample_noise(60)
        colors = np.concatenate([sample_texture() for _ in range(channels)], 2)
        foreground = rng.normal(130, 35, channels) + contrast * (sample_texture() + colors / 3)
        mask = (8 * sample_noise(rng.choice(_MASK_RESOLUTIONS)) + rng.uniform(-6, 10)).clip(0, 1)
        images.append(background + mask * (foreground - background))
    return np.stack(images).clip(0, 255).astype(np.uint8)
