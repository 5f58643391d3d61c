"""Synthetic images that resemble blood cells, for the demo and the tests. None is a medical image."""

from pathlib import Path

import numpy as np
from PIL import Image

ID_CLASSES = ("granular", "lobed", "round")
NOVEL_CLASS = "spiked"
SUBTLE_CLASS = "infected"
FAR_OOD_CLASS = "scan"


def draw_image(class_name: str, rng: np.random.Generator, size: int = 64) -> Image.Image:
    """Return one cell of `ID_CLASSES` or `NOVEL_CLASS`, or a grayscale image of `FAR_OOD_CLASS`.

    `SUBTLE_CLASS` is a lobed cell with a small green dot.
    """
    y, x = np.mgrid[-1 : 1 : size * 1j, -1 : 1 : size * 1j]
    if class_name == FAR_OOD_CLASS:
        ribs = np.sin(rng.uniform(9, 15) * (y + 0.4 * x**2) + rng.uniform(0, 6))
        gray = 150 * np.exp(-(x**2) / rng.uniform(0.3, 1)) + 35 * ribs + rng.normal(20, 6, x.shape)
        return Image.fromarray(gray.clip(0, 255).astype(np.uint8))
    canvas = np.ones((size, size, 3)) * (np.array([240, 224, 214]) + rng.normal(0, 3, 3))

    def draw_disc(center: np.ndarray, radius: float, color: tuple[int, int, int], spikes: float = 0) -> None:
        dx, dy = x - center[0], y - center[1]
        edge = radius * (1 + spikes * np.sin(7 * np.arctan2(dy, dx) + rng.uniform(0, 6)))
        alpha = ((edge - np.hypot(dx, dy)) * size / 3 + 0.5).clip(0, 1)[..., None]
        canvas[:] += alpha * (np.array(color) + rng.normal(0, 4, 3) - canvas)

    def to_cartesian(distance: float, angle: float) -> np.ndarray:
        return distance * np.array([np.cos(angle), np.sin(angle)])

    for _ in range(rng.integers(2, 6)):
        draw_disc(to_cartesian(rng.uniform(0.85, 1.2), rng.uniform(0, 6.3)), 0.25, (214, 160, 160))
    center, cell_radius, rotation = rng.normal(0, 0.05, 2), rng.uniform(0.5, 0.62), rng.uniform(0, 6.3)
    draw_disc(
        center,
        cell_radius,
        (150, 130, 205) if class_name == NOVEL_CLASS else (205, 180, 215),
        0.3 if class_name == NOVEL_CLASS else 0.02,
    )
    if class_name == "granular":
        for _ in range(18):
            draw_disc(
                center + to_cartesian(cell_radius * rng.uniform(0.2, 0.85), rng.uniform(0, 6.3)), 0.07, (215, 105, 90)
            )
    shape = "lobed" if class_name == SUBTLE_CLASS else class_name
    lobe_count, radius = {"lobed": (3, 0.3), "round": (1, 0.75), "granular": (1, 0.35), NOVEL_CLASS: (2, 0.22)}[shape]
    for lobe in range(lobe_count):
        draw_disc(
            center + to_cartesian(cell_radius * (0.45 if lobe_count > 1 else 0.1), rotation + 6.3 * lobe / lobe_count),
            cell_radius * radius,
            (90, 50, 135),
        )
    if class_name == SUBTLE_CLASS:
        draw_disc(center, 0.13, (120, 160, 150))
    return Image.fromarray((canvas + rng.normal(0, 2.5, canvas.shape)).clip(0, 255).astype(np.uint8))


def write_images(directory: Path, class_names: tuple[str, ...], count: int, seed: int, size: int = 64) -> Path:
    """Write `count` PNG files of each class into a subdirectory of its name, and return `directory`."""
    rng = np.random.default_rng(seed)
    for class_name in class_names:
        (directory / class_name).mkdir(parents=True, exist_ok=True)
        for index in range(count):
            draw_image(class_name, rng, size).save(
                directory / class_name / f"synthetic_{index:03d}.png", compress_level=1
            )
    return directory
