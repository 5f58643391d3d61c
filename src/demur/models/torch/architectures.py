"""Building timm, torchvision and transformers architectures by name, and loading their pretrained weights."""

import contextlib
import os
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn

from demur import stored_keys
from demur.errors import DemurError, describe_exception, format_list, format_option
from demur.models.torch import hub
from demur.models.torch.checkpoints import StateDict, load_checkpoint, read_checkpoint, select_state_dict
from demur.models.torch.modules import WideResNet

DEFAULT_BACKBONE = "vit_small_patch14_dinov2.lvd142m"
WIDE_RESNET_NAME = "wrn-40-2"
INCEPTION_INPUT_SIZES = {"inception_v3": (299, 299), "googlenet": (224, 224)}
type WeightsPath = str | os.PathLike[str] | None


@dataclass(frozen=True)
class Architecture:
    """The specification from which a model is rebuilt offline, without stored code."""

    library: str  # timm, torchvision, transformers, demur, or user for a module that must be passed again on loading
    name: str
    output_count: int = 0
    channels: int = 3
    size: tuple[int, int] | None = None
    has_separate_weights: bool = False  # the user's module was given together with a weights file
    has_godin_head: bool = False
    has_aux_heads: bool = True  # applies to torchvision's Inception v3 and GoogLeNet
    transform_input: bool | None = None  # None if the model has no such attribute, or until it is inferred
    patch_size: int | None = None  # overrides timm's default
    config: dict[str, Any] | None = field(default=None, hash=False)  # the configuration of a Hub model
    origin: str = ""  # the repository id or directory of a Hub model; stored as an empty string

    __pydantic_config__ = stored_keys.ARCHITECTURE

    @property
    def is_inception(self) -> bool:
        return self.library == "torchvision" and self.name in INCEPTION_INPUT_SIZES

    @property
    def class_names(self) -> tuple[str, ...]:
        """The class names in a Hub classifier's configuration, in logit order."""
        if not (self.config and self.output_count):
            return ()
        if self.library == "transformers":
            return hub.get_transformers_class_names(self.config)
        return tuple(map(str, self.config["label_names"] or ()))

    def build_model(self, **timm_args: Any) -> nn.Module:
        """Return a new model, randomly initialized unless `timm_args` requests pretrained weights."""
        if self.library == "demur":
            return WideResNet(self.output_count, self.channels)
        if self.library == "transformers":
            return hub.build_transformers_model(self.config or {}, is_classifier=bool(self.output_count))
        if not is_registered_model(self.library, self.name):
            raise DemurError(f"{self.library} has no model called {self.name!r}; check that it is up to date")
        if self.library == "torchvision":
            import torchvision

            extra_args = {"image_size": self.size[0]} if self.size and self.name.startswith("vit_") else {}
            if self.is_inception:
                extra_args = {"aux_logits": self.has_aux_heads, "transform_input": bool(self.transform_input)}
                extra_args["init_weights"] = False
            return torchvision.models.get_model(self.name, weights=None, num_classes=self.output_count, **extra_args)
        import timm

        model_args = hub.get_timm_model_args(self.config) if self.config else {}
        model_args |= {"num_classes": self.output_count, "in_chans": self.channels, **timm_args}
        if self.patch_size:
            model_args["patch_size"] = self.patch_size
        with contextlib.suppress(TypeError):  # only models with a fixed input size accept img_size
            if self.size and _get_pretrained_config(self.name).fixed_input_size:
                sized_args: dict[str, Any] = {**model_args, "img_size": self.size}
                return timm.create_model(self.name, **sized_args)
        return timm.create_model(self.name, **model_args)

    def get_default_preprocessing(self) -> dict[str, Any]:
        """Return the `Preprocessing` fields that the pretrained weights expect."""
        if self.library == "demur":
            return {"size": (32, 32)}
        if self.library == "transformers":
            return hub.infer_transformers_preprocessing(self.origin)
        if self.config:
            return hub.get_timm_preprocessing(self.config)
        config = _get_pretrained_config(self.name)
        # DINOv2's published input size, 518 pixels, takes seven times as long.
        size = (224, 224) if "dinov2" in self.name else tuple(config.input_size[1:])
        return {"size": size, "mean": config.mean, "std": config.std, "interpolation": config.interpolation}


def is_registered_model(library: str, name: str) -> bool:
    """Return whether `name` is in the model registry of `library`, which is timm or torchvision."""
    if library == "torchvision":
        import torchvision

        return name in torchvision.models.list_models(torchvision.models)
    import timm

    return library == "timm" and ":" not in name and timm.is_model(name)


def _get_pretrained_config(name: str) -> Any:
    import timm

    try:
        return timm.models.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    except RuntimeError as error:
        raise DemurError(describe_exception(error)) from error


def resolve_hub_architecture(name: object, is_classifier: bool) -> Architecture | None:
    """Return the architecture of a Hub model, or None unless `name` has a prefix such as `hf:` or `hf-hub:`."""
    if not (isinstance(name, str) and name.startswith((hub.TRANSFORMERS_PREFIX, *hub.TIMM_PREFIXES))):
        return None
    if (origin := name.partition(":")[2]).startswith("~"):
        origin = str(Path(origin).expanduser())
    if name.startswith(hub.TRANSFORMERS_PREFIX):
        config = hub.read_transformers_config(origin)
        display_name = config["model_type"] if Path(origin).is_dir() else origin
        output_count = len(hub.get_transformers_class_names(config)) if is_classifier else 0
        return Architecture("transformers", display_name, output_count, config=config, origin=origin)
    config = hub.read_timm_config(origin)
    output_count = config["num_classes"] if is_classifier else 0
    if is_classifier and not output_count:
        raise DemurError(f"{name} has no classifier head; to build one on it, use {format_option('backbone')}")
    return Architecture("timm", config["architecture"], output_count, config=config, origin=origin)


def resolve_backbone_architecture(name: str | None) -> Architecture:
    """Return the architecture for the `backbone` option, by default DINOv2-S."""
    name = name or DEFAULT_BACKBONE
    if not isinstance(name, str):
        raise DemurError(f"{format_option('backbone')} must be a name; pass a module as {format_option('model')}")
    if architecture := resolve_hub_architecture(name, is_classifier=False):
        return architecture
    if name == WIDE_RESNET_NAME:
        return Architecture("demur", name)
    if not is_registered_model("timm", name):
        raise DemurError(
            f"{format_option('backbone', name)} is not a known model; expected {WIDE_RESNET_NAME}, a timm model such "
            "as resnet50.a1_in1k, or hf:NAME"
        )
    return Architecture("timm", name)


def load_pretrained_backbone(architecture: Architecture, weights: WeightsPath) -> nn.Module:
    """Return the model with the weights in a file, its pretrained weights for None, or random weights for "none"."""
    if weights == "none" or (architecture.library == "demur" and weights is None):
        return architecture.build_model()
    if architecture.library == "transformers":
        if weights is not None:
            raise DemurError(f"a transformers model takes no {format_option('weights')}; pass hf:DIRECTORY instead")
        is_classifier = bool(architecture.output_count)
        return hub.load_transformers_model(architecture.origin, architecture.config or {}, is_classifier)
    if weights is None and architecture.origin:
        weights = hub.fetch_timm_weights(architecture.origin)
    if weights is None:
        try:
            return architecture.build_model(pretrained=True)
        except Exception as error:  # huggingface_hub's exceptions have no common base class
            raise DemurError(
                f"cannot download the weights of {architecture.name}: {describe_exception(error)}. To work offline, "
                f"download model.safetensors from huggingface.co/timm/{architecture.name} on another machine and "
                f"pass it as {format_option('weights')}"
            ) from error
    model = architecture.build_model()
    state = select_state_dict(read_checkpoint(weights), [model], str(weights))
    error_prefix = f"the weights in {weights} do not match {architecture.name}:"
    bad_keys: list[str] = []
    with model.register_load_state_dict_post_hook(
        lambda _, result: bad_keys.extend(result.missing_keys + result.unexpected_keys)
    ):
        try:
            head_prefixes = _load_backbone_weights(model, architecture, state)
        except (RuntimeError, KeyError, ValueError) as error:
            raise DemurError(f"{error_prefix} {describe_exception(error)}") from error
    if mismatches := [f"{key}: missing or unexpected" for key in bad_keys if not key.startswith(head_prefixes)]:
        raise DemurError(error_prefix + format_list(mismatches, 8))
    return model


def _load_backbone_weights(model: Any, architecture: Architecture, state: StateDict) -> tuple[str, ...]:
    """Load all but the head, and return its key prefixes. timm adapts the input channels and position embeddings."""
    if architecture.library == "demur":
        model.load_state_dict({key: value for key, value in state.items() if not key.startswith("fc.")}, strict=False)
        return ("fc.",)
    from timm.models import load_pretrained

    config = model.pretrained_cfg | {"state_dict": dict(state), "custom_load": False, "num_classes": -1}
    filter_fn = getattr(sys.modules[type(model).__module__], "checkpoint_filter_fn", None)
    load_pretrained(model, config, architecture.output_count, architecture.channels, filter_fn, strict=False)
    head_names = config.get("classifier") or ()
    return tuple(f"{name}." for name in ([head_names] if isinstance(head_names, str) else head_names))


def load_hub_classifier(architecture: Architecture, weights: WeightsPath) -> nn.Module:
    """Return a Hub model including its classifier head."""
    if architecture.library == "transformers":
        return load_pretrained_backbone(architecture, weights)
    model = architecture.build_model()
    load_checkpoint(model, weights or hub.fetch_timm_weights(architecture.origin))
    return model
