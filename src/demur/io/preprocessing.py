"""The settings that turn an image into the model's input. A guard stores them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from PIL import Image, ImageOps

from demur import stored_keys
from demur.errors import DemurError, check_choice, format_option
from demur.io.limits import MAX_PIXELS, check_image_size
from demur.io.pixels import Window, rescale_to_uint8

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
InputForm = Literal["image", "volume", "vector"]
FORM_BY_NDIM: dict[int, InputForm] = {1: "vector", 3: "image", 4: "volume"}
FORM_DESCRIPTIONS: dict[InputForm | None, str] = {
    "image": "images",
    "volume": "volumes, as tensors from a Dataset or loader",
    "vector": "embeddings, as an array or a .npy file",
}
_PAD_CENTERING = (0.49999, 0.49999)  # The extra pixel of an odd margin always goes to the right or the bottom.


@dataclass(slots=True)
class DatasetImage:
    """A PIL image or array from a Dataset. `is_cropped` means that the Dataset's transform already cropped it."""

    image: Any
    is_cropped: bool


@dataclass(frozen=True)
class Preprocessing:
    """The resizing, channel conversion and normalization that the model expects.

    Attributes:
        size: The model's input (height, width).
        mpp: The resolution of slide tiles, in microns per pixel.
        tensors_only: Whether the guard was fitted on float tensors that cannot be reproduced from images.
        crop_from: The shorter side, or (height, width), to resize to before a center crop; 0 does not resize.
        grayscale: Whether to convert to grayscale even with three channels.
        draft_jpeg: Whether to decode a large JPEG at reduced scale, which is faster and changes pixels slightly.
        mismatch_reason: Why decoded files may differ from the samples of the guard's Dataset, or "".
        form: The kind of input. A "volume" is (D, H, W, channels) of any size and a "vector" is (channels,).
            Both reach the model unchanged, and no other setting applies to them.
        crop_rounds_down: Whether the extra pixel of an odd crop margin is at the right or bottom, as in transformers.
    """

    size: tuple[int, int] = (224, 224)
    resize: str = "stretch"
    interpolation: str = "bilinear"
    channels: int = 3
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD
    window: Window | None = None
    mpp: float = 0.5
    tensors_only: bool = False
    crop_from: int | tuple[int, int] | None = None
    grayscale: bool = False
    draft_jpeg: bool = True
    mismatch_reason: str = ""
    form: InputForm = "image"
    crop_rounds_down: bool = False

    __pydantic_config__ = stored_keys.PREPROCESSING

    def __post_init__(self) -> None:
        if not self.is_image:
            return
        check_choice(format_option("resize"), self.resize, ("stretch", "crop", "pad"))
        check_choice(format_option("interpolation"), self.interpolation, ("bilinear", "bicubic", "nearest", "lanczos"))
        size, mean, std, window = map(format_option, ("size", "mean", "std", "window"))
        if len(self.size) != 2 or min(self.size) < 1 or math.prod(self.size) > MAX_PIXELS:
            raise DemurError(f"{size} takes N or HxW in pixels, such as 224 or 192x256; got {self.size}")
        if self.channels not in (1, 3) and not self.tensors_only:
            raise DemurError(f"{format_option('channels')} is {self.channels}; choose 1 or 3")
        if len(self.mean) != self.channels or len(self.std) != self.channels:
            raise DemurError(f"{mean} and {std} take one number, or one for each of the {self.channels} channels")
        if min(self.std) <= 0 or not all(map(math.isfinite, self.mean + self.std)):
            raise DemurError(f"{mean} must be finite and {std} above 0; got {self.mean} and {self.std}")
        if self.window and (len(self.window) != 2 or not 0 < self.window[1] < math.inf):
            raise DemurError(f"{window} takes CENTER,WIDTH with a width above 0, such as 40,400; got {self.window}")
        if not 0 < self.mpp < math.inf:
            raise DemurError(f"{format_option('mpp')} must be finite and above 0; got {self.mpp}")
        if self.crop_from is not None:
            self._check_crop(self.crop_from)

    def _check_crop(self, crop_from: int | tuple[int, int]) -> None:
        argument = format_option("crop_from", format_size(crop_from))
        if self.resize != "crop":
            raise DemurError(f"{argument} requires {format_option('resize', 'crop')}; got {self.resize!r}")
        resized_size = np.broadcast_to(crop_from, 2)
        min_size = min(self.size) if isinstance(crop_from, int) else self.size
        if crop_from and (resized_size < min_size).any():
            raise DemurError(f"{argument} is smaller than the crop, {format_option('size', format_size(self.size))}")
        if math.prod(resized_size.tolist()) > MAX_PIXELS:
            raise DemurError(f"{argument} exceeds the limit of {MAX_PIXELS:,} pixels per frame")

    @classmethod
    def create_passthrough(cls, form: InputForm, channels: int) -> "Preprocessing":
        """Return the settings for volumes or vectors, which reach the model unchanged."""
        return cls((1, 1), channels=channels, mean=(0,), std=(1,), tensors_only=True, form=form)

    @property
    def is_image(self) -> bool:
        return self.form == "image"

    @property
    def preserves_aspect_ratio(self) -> bool:
        return self.resize != "stretch" and not isinstance(self.crop_from, tuple)

    @property
    def _resampling(self) -> Image.Resampling:
        return Image.Resampling[self.interpolation.upper()]

    def describe_shape_mismatch(self, shape: tuple[int, ...]) -> str:
        """Return why a channels-last float array of `shape` is not a valid model input, or "" if it is valid."""
        if (form := FORM_BY_NDIM.get(len(shape))) != self.form:
            return f"this guard takes {FORM_DESCRIPTIONS[self.form]}; got {FORM_DESCRIPTIONS.get(form, shape)}"
        if self.is_image and shape != (expected := (*self.size, self.channels)):
            return (
                "a float tensor counts as already preprocessed, so its height, width and channels must be "
                f"{expected}, not {shape}"
            )
        unit = "numbers" if self.form == "vector" else "channels"
        return "" if shape[-1] == self.channels else f"the input has {shape[-1]} {unit}; expected {self.channels}"

    def resample_to_square_pixels(self, image: np.ndarray, spacing: Sequence[float]) -> np.ndarray:
        """Upsample the coarser axis, so that no detail is lost. `spacing` is a pixel's (height, width)."""
        height, width = (round(side * step / min(spacing)) for side, step in zip(image.shape, spacing, strict=False))
        if (height, width) == image.shape[:2]:
            return image
        check_image_size(height, width)
        return np.asarray(Image.fromarray(image).resize((width, height), self._resampling))

    def transform_image(self, source: Image.Image | np.ndarray) -> np.ndarray:
        """Return an 8-bit image as an (H, W, channels) uint8 array at the model's input size."""
        image = Image.fromarray(source) if isinstance(source, np.ndarray) else source
        if image.mode not in ("L", "RGB"):
            image = (image.convert("RGBA") if image.mode in ("P", "PA") else image).convert("RGB")
        size = self.size[::-1]
        if self.crop_from is not None:
            image = _crop_center(_resize(image, self.crop_from, self._resampling), size, self.crop_rounds_down)
        elif image.size != size:
            if self.resize == "stretch":
                image = image.resize(size, self._resampling)
            elif self.resize == "crop":
                image = ImageOps.fit(image, size, self._resampling)
            else:
                image = ImageOps.pad(image, size, self._resampling, centering=_PAD_CENTERING)
        return self.convert_channels(image)

    def convert_channels(self, image: Image.Image) -> np.ndarray:
        """Return an image that already has the model's input size as an (H, W, channels) uint8 array."""
        if self.grayscale:
            image = image.convert("L")
        mode = "RGB" if self.channels == 3 else "L"
        return np.asarray(image if image.mode == mode else image.convert(mode)).reshape(*self.size, self.channels)

    def normalize(self, pixels: np.ndarray) -> np.ndarray:
        """Return channels-last pixel values in [0, 255] as the model's float32 input."""
        return ((pixels / 255 - self.mean) / self.std).astype(np.float32)

    def to_pixel_values(self, values: np.ndarray) -> np.ndarray:
        """Invert `normalize`, without rounding or clipping."""
        return (values * np.array(self.std) + self.mean) * 255

    def to_display_image(self, pixels: np.ndarray) -> Image.Image:
        """Return a frame's pixels, or a volume's middle slice, as an RGB image. Vectors are not supported."""
        if self.form == "volume":
            middle_slice = pixels[len(pixels) // 2, ..., :1]
            pixels = rescale_to_uint8(middle_slice, middle_slice.min(), middle_slice.max())
        if pixels.dtype != np.uint8:
            pixels = self.to_pixel_values(pixels).clip(0, 255).round().astype(np.uint8)
        return Image.fromarray(pixels if pixels.shape[2] == 3 else pixels[..., 0]).convert("RGB")


def format_size(size: int | tuple[int, int]) -> int | str:
    """Return `size` as an option takes it: N or "HxW"."""
    return size if isinstance(size, int) else "{}x{}".format(*size)


def _resize(image: Image.Image, size: int | tuple[int, int], resampling: Image.Resampling) -> Image.Image:
    """Resize like torchvision's `Resize`, which rounds the longer side down."""
    if not size:
        return image
    if isinstance(size, int):
        size = size * image.height // min(image.size), size * image.width // min(image.size)
    check_image_size(*size)  # An extreme aspect ratio makes the longer side very large.
    return image.resize(size[::-1], resampling)


def _crop_center(image: Image.Image, size: tuple[int, int], rounds_down: bool) -> Image.Image:
    """Crop to `size`, (width, height), like torchvision's `CenterCrop`, which pads a smaller image with black."""
    margins = (image.width - size[0]) / 2, (image.height - size[1]) / 2
    round_margin = math.floor if rounds_down else round
    left, top = (round_margin(margin) if margin >= 0 else math.ceil(margin) for margin in margins)
    return image.crop((left, top, left + size[0], top + size[1]))
