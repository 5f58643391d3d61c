"""Loading transformers and timm models from the Hugging Face Hub or from a local directory.

Only architectures that these libraries implement are built: remote code is never executed. A model's `origin` is its
repository id or directory.
"""

import json
import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import nn

from demur.errors import DemurError, describe_exception, format_option, import_optional
from demur.io.preprocessing import Preprocessing
from demur.models.torch.checkpoints import read_checkpoint
from demur.quantization.synthetic import generate_synthetic_images

TRANSFORMERS_PREFIX = "hf:"
TIMM_PREFIXES = ("hf-hub:", "hf_hub:", "local-dir:")
_CONVNEXT_MIN_UNCROPPED_SIZE = 384
_TEST_IMAGE_SIZE = (300, 410)
_MAX_MEAN_PIXEL_ERROR = 1.0  # on a scale of 0 to 255
_LAYER_SCALE_INIT = 1e-5  # any value other than None makes timm build LayerScale; the checkpoint overwrites it


@contextmanager
def _use_transformers(error_prefix: str) -> Iterator[Any]:
    """Yield the transformers module with logging and progress bars disabled, and raise its errors as DemurError."""
    transformers = import_optional("transformers", "hf", "A Hugging Face model")
    verbosity, shows_progress = transformers.logging.get_verbosity(), transformers.logging.is_progress_bar_enabled()
    transformers.logging.set_verbosity(logging.ERROR)
    transformers.logging.disable_progress_bar()
    try:
        yield transformers
    except Exception as error:  # huggingface_hub and transformers have no common exception base class
        if "trust_remote_code" in str(error):
            raise DemurError(
                f"{error_prefix}: it requires remote code, which demur never runs. Build the model yourself and pass "
                "the module, or fit on its embeddings"
            ) from error
        raise DemurError(f"{error_prefix}: {describe_exception(error)}") from error
    finally:
        transformers.logging.set_verbosity(verbosity)
        if shows_progress:
            transformers.logging.enable_progress_bar()


def read_transformers_config(origin: str) -> dict[str, Any]:
    """Return the model's configuration as JSON values, without its local path."""
    with _use_transformers(f"cannot open {TRANSFORMERS_PREFIX}{origin}") as transformers:
        config = transformers.AutoConfig.from_pretrained(origin, trust_remote_code=False)
        return {key: value for key, value in json.loads(config.to_json_string()).items() if key != "_name_or_path"}


def get_transformers_class_names(config: dict[str, Any]) -> tuple[str, ...]:
    """Return the class names in logit order. transformers omits its two default labels from a configuration."""
    labels = config.get("id2label") or {0: "LABEL_0", 1: "LABEL_1"}
    return tuple(labels[key] for key in sorted(labels, key=int))


def build_transformers_model(config: dict[str, Any], is_classifier: bool) -> nn.Module:
    """Return a randomly initialized classifier or backbone for `config`."""
    with _use_transformers(f"transformers cannot build the model {config.get('model_type')!r}") as transformers:
        model_config = _parse_transformers_config(transformers, config)
        model = _get_auto_class(transformers, is_classifier).from_config(model_config, trust_remote_code=False)
        return _get_vision_model(model, is_classifier)


def load_transformers_model(origin: str, config: dict[str, Any], is_classifier: bool) -> nn.Module:
    """Return the pretrained classifier or backbone. Raises DemurError if any required weights are missing."""
    with _use_transformers(f"cannot open {TRANSFORMERS_PREFIX}{origin}") as transformers:
        auto_class = _get_auto_class(transformers, is_classifier)
        model_config = _parse_transformers_config(transformers, config)
        options = {"config": model_config, "trust_remote_code": False, "output_loading_info": True}
        model, loading_info = auto_class.from_pretrained(origin, **options)
    # A backbone's pooler follows every hooked layer, so its weights may be missing.
    if missing_keys := sorted(key for key in loading_info["missing_keys"] if is_classifier or "pooler" not in key):
        advice = f"; to build a classifier on it, use {format_option('backbone')}" if is_classifier else ""
        raise DemurError(f"{TRANSFORMERS_PREFIX}{origin} has no weights for {missing_keys[0]}{advice}")
    return _get_vision_model(model, is_classifier)


def _parse_transformers_config(transformers: Any, config: dict[str, Any]) -> Any:
    """Return a configuration object without keys such as `attn_implementation`, at any depth. Their values can name a
    kernel on the Hub, whose code transformers would download and run."""

    def drop_implementations(entries: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in entries.items() if "_implementation" not in key}

    safe_config = json.loads(json.dumps(config), object_hook=drop_implementations)
    return transformers.CONFIG_MAPPING[config["model_type"]].from_dict(safe_config)


def _get_auto_class(transformers: Any, is_classifier: bool) -> Any:
    return transformers.AutoModelForImageClassification if is_classifier else transformers.AutoModel


def _get_vision_model(model: Any, is_classifier: bool) -> Any:
    """Return `model` in float32 and evaluation mode; for a vision-language backbone such as CLIP, its image encoder."""
    return (model if is_classifier else getattr(model, "vision_model", model)).float().eval()


def infer_transformers_preprocessing(origin: str) -> dict[str, Any]:
    """Return the `Preprocessing` fields that reproduce the model's image processor, verified on a synthetic image."""
    with _use_transformers(f"cannot read the preprocessing of {TRANSFORMERS_PREFIX}{origin}") as transformers:
        processor = transformers.AutoImageProcessor.from_pretrained(origin, trust_remote_code=False)
        image = Image.fromarray(generate_synthetic_images(4, _TEST_IMAGE_SIZE, 3)[-1])
        fields: dict[str, Any] = _get_resizing(processor) | _get_normalization(processor) | {"crop_rounds_down": True}
        reference = np.moveaxis(processor(image, return_tensors="pt")["pixel_values"][0].numpy(), 0, -1)
    preprocessing = Preprocessing(**fields)
    actual, expected = preprocessing.transform_image(image), preprocessing.to_pixel_values(reference)
    if actual.shape != expected.shape or np.abs(expected - actual).mean() > _MAX_MEAN_PIXEL_ERROR:
        raise DemurError(
            f"demur cannot reproduce the preprocessing of {TRANSFORMERS_PREFIX}{origin}; specify it with "
            f"{format_option('size')}, {format_option('mean')} and {format_option('std')}"
        )
    return fields


def _get_resizing(processor: Any) -> dict[str, Any]:
    def parse_size(size: Any) -> Any:
        return size.get("shortest_edge") or (size["height"], size["width"])

    size = parse_size(processor.size)
    fields = {"interpolation": Image.Resampling(int(processor.resample)).name.lower()}
    if getattr(processor, "do_center_crop", False):
        return fields | {"size": parse_size(processor.crop_size), "resize": "crop", "crop_from": size}
    if not isinstance(size, int):
        return fields | {"size": size}
    crop_fraction = getattr(processor, "crop_pct", None)
    if crop_fraction and size >= _CONVNEXT_MIN_UNCROPPED_SIZE:
        return fields | {"size": (size, size)}
    return fields | {"size": (size, size), "resize": "crop", "crop_from": math.floor(size / (crop_fraction or 1))}


def _get_normalization(processor: Any) -> dict[str, Any]:
    max_value = 255 * processor.rescale_factor if processor.do_rescale else 255
    mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else (0, 1)
    mean, std = (tuple((np.broadcast_to(values, 3) / max_value).tolist()) for values in (mean, std))
    return {"mean": mean, "std": std}


def _fetch_file(origin: str, *filenames: str) -> Path:
    """Return the local path of the first of `filenames` that the repository or directory contains."""
    from huggingface_hub import hf_hub_download

    repository, _, revision = origin.partition("@")
    errors = []
    for filename in filenames:
        try:
            if not Path(origin).is_dir():
                return Path(hf_hub_download(repository, filename, revision=revision or None))
            return (Path(origin) / filename).resolve(strict=True)
        except Exception as error:  # huggingface_hub's exceptions have no common base class
            errors.append(error)
    raise DemurError(f"cannot fetch {filenames[0]} from {origin}: {describe_exception(errors[0])}") from errors[0]


def fetch_timm_weights(origin: str) -> Path:
    return _fetch_file(origin, "model.safetensors", "pytorch_model.bin")


def read_timm_config(origin: str) -> dict[str, Any]:
    """Return the model's `architecture`, `num_classes`, `label_names`, `model_args` and `pretrained_cfg`."""
    try:
        hub_config = json.loads(_fetch_file(origin, "config.json").read_text(encoding="utf-8"))
        config = {key: hub_config.get(key) for key in ("num_classes", "label_names")}
        config |= {"architecture": hub_config["architecture"], "model_args": dict(hub_config.get("model_args", {}))}
    except (KeyError, TypeError, AttributeError, json.JSONDecodeError) as error:
        raise DemurError(f"{origin} is not a timm model; for a transformers model, use hf:{origin}") from error
    config["pretrained_cfg"] = hub_config.get("pretrained_cfg", hub_config)
    if config["architecture"].startswith("vit_"):
        config["model_args"] |= _infer_vit_args(origin)
    return config


def _infer_vit_args(origin: str) -> dict[str, Any]:
    """Infer LayerScale and a gated MLP from the weights: several foundation models omit them from config.json."""
    state = next(iter(read_checkpoint(fetch_timm_weights(origin)).values()))
    model_args: dict[str, Any] = {"init_values": _LAYER_SCALE_INIT} if "blocks.0.ls1.gamma" in state else {}
    fc1, fc2 = (state.get(f"blocks.0.mlp.{name}.weight") for name in ("fc1", "fc2"))
    if fc1 is not None and fc2 is not None and len(fc1) == 2 * fc2.shape[1]:
        model_args["gated_mlp"] = True
    return model_args


def get_timm_model_args(config: dict[str, Any]) -> dict[str, Any]:
    """Return the keyword arguments for `timm.create_model`, excluding any that could name a file to load."""
    from timm.layers import SwiGLUPacked

    excluded_prefixes = ("pretrained", "checkpoint")
    model_args = {key: value for key, value in config["model_args"].items() if not key.startswith(excluded_prefixes)}
    if model_args.pop("gated_mlp", False):
        model_args |= {"mlp_layer": SwiGLUPacked, "act_layer": nn.SiLU}
    return model_args


def get_timm_preprocessing(config: dict[str, Any]) -> dict[str, Any]:
    """Return the `Preprocessing` fields that reproduce timm's evaluation transform."""
    data_config = config["pretrained_cfg"]
    channels, *size = data_config.get("input_size", (3, 224, 224))
    normalization = {key: tuple(data_config[key]) for key in ("mean", "std") if key in data_config}
    scaled_size = tuple(math.floor(side / data_config.get("crop_pct", 0.875)) for side in size)
    crop_from = scaled_size if data_config.get("crop_mode") == "squash" or size[0] != size[1] else scaled_size[0]
    resizing = {"resize": "crop", "crop_from": crop_from, "interpolation": data_config.get("interpolation", "bicubic")}
    return {"size": tuple(size), "channels": channels, **resizing, **normalization}
