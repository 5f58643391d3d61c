"""Loading a user's model from a registry name and a checkpoint, from `file.py:function`, or from a module."""

import copy
import runpy
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from demur.errors import DemurError, describe_exception, format_list, format_option
from demur.models.extractor import StoredModel
from demur.models.torch import architectures, checkpoints
from demur.models.torch.architectures import Architecture, WeightsPath
from demur.models.torch.modules import has_3d_convolutions
from demur.utils.console import logger

# The auxiliary heads of Inception v3 and GoogLeNet run only in training, and users often replace or remove them.
_AUX_HEAD_NAMES = ("AuxLogits", "aux1", "aux2")
_IMAGENET_CLASS_COUNT = 1000


def load_user_model(
    model: str | nn.Module, weights: WeightsPath, size: tuple[int, int] | None
) -> tuple[nn.Module, Architecture]:
    """Return the model and its architecture. A name in both timm and torchvision is resolved by matching `weights`."""
    prefix, _, name = model.rpartition(":") if isinstance(model, str) else ("user", "", "")
    libraries = [library for library in ("timm", "torchvision") if prefix in (library, "")]
    libraries = [library for library in libraries if architectures.is_registered_model(library, name)]
    if name == architectures.WIDE_RESNET_NAME:
        libraries = ["demur"]
    if not libraries:
        module = copy_user_model(model)
        if weights is not None:
            checkpoints.load_checkpoint(module, weights)
        architecture = Architecture("user", type(module).__name__, has_separate_weights=weights is not None)
        return module, replace(architecture, transform_input=get_transform_input(module))
    if weights is None:
        raise DemurError(
            f"{format_option('model', model)} requires {format_option('weights')}; "
            f"to build on a pretrained network, use {format_option('backbone')}"
        )
    checkpoint = checkpoints.read_checkpoint(weights)
    candidates = [Architecture(library, name, _IMAGENET_CLASS_COUNT, size=size) for library in libraries]
    if is_inception := candidates[-1].is_inception:  # timm's version takes the same weights, but lacks transform_input
        candidates = [replace(candidates[-1], has_aux_heads=False)]
    templates = {candidate: candidate.build_model() for candidate in candidates}
    state = checkpoints.select_state_dict(checkpoint, list(templates.values()), str(weights))
    if is_inception:
        state = {key: tensor for key, tensor in state.items() if key.partition(".")[0] not in _AUX_HEAD_NAMES}
    candidates = [_adapt_architecture(candidate, template, state) for candidate, template in templates.items()]
    modules = {candidate: candidate.build_model() for candidate in candidates}
    architecture = min(modules, key=lambda candidate: len(checkpoints.list_key_mismatches(modules[candidate], state)))
    checkpoints.load_weights(modules[architecture], state, str(weights))
    return modules[architecture].eval(), architecture


def _adapt_architecture(architecture: Architecture, template: nn.Module, state: checkpoints.StateDict) -> Architecture:
    """Return `architecture` with the output and input channel counts of `state`. `template` has 1,000 and 3."""
    shapes = {key: tensor.shape for key, tensor in template.state_dict().items() if key in state and tensor.ndim > 1}
    output_counts = [len(state[key]) for key, shape in shapes.items() if shape[0] == _IMAGENET_CLASS_COUNT]
    channels = [state[key].shape[1] for key, shape in shapes.items() if len(shape) == 4 and shape[1] == 3]
    output_count = output_counts[-1] if output_counts else _IMAGENET_CLASS_COUNT
    return replace(architecture, output_count=output_count, channels=channels[0] if channels else 3)


def restore_user_model(model: Any, architecture: Architecture, head_name: str | None, stored: StoredModel) -> nn.Module:
    """Return a copy of `model` with the stored weights.

    A module must already have those weights. A function may also return an untrained model, but no other trained one.
    """
    if model is None:
        raise DemurError(
            f"{stored.path} was fitted on a custom model ({architecture.name}), and a guard file contains no code: "
            f"pass the model again, as in {format_option('model', 'file.py:function')}"
        )
    module = copy_user_model(model)
    if architecture.transform_input not in (None, get_transform_input(module)):
        raise DemurError(
            f"{stored.path} was fitted on a model with transform_input={architecture.transform_input}; "
            "build the model with the same value, or fit a new guard"
        )
    if not architecture.has_aux_heads:
        for name in dict(module.named_children()).keys() & _AUX_HEAD_NAMES:
            setattr(module, name, None)
    state = checkpoints.strip_wrapper_prefixes(stored.tensors, module.state_dict())
    if mismatches := checkpoints.list_key_mismatches(module, state):
        raise DemurError(
            f"the model's weights differ in name or shape from those that {stored.path} was fitted on; pass the same "
            f"architecture ({architecture.name}), or fit a new guard:{format_list(mismatches, 5)}"
        )
    # If the function was fitted with a weights file, those weights replaced whichever it returns.
    is_overwritten = isinstance(model, str) and architecture.has_separate_weights
    if not is_overwritten and (differences := checkpoints.list_weight_differences(module, state)):
        if not (isinstance(model, str) and _is_untrained(model, module, head_name)):
            advice = "return an untrained model, " if isinstance(model, str) else ""
            raise DemurError(
                f"the model's weights differ from those that {stored.path} was fitted on; load the same weights, "
                f"{advice}or fit a new guard:{format_list(differences, 5)}"
            )
        logger.info("%s returns an untrained model, which gets the weights stored in %s", model, stored.path)
        if "reference_outputs" not in stored.settings:
            logger.warning(
                "%s has no reference outputs, so only the tensor names and shapes of %s were compared with its %s",
                *(stored.path, model, architecture.name),
            )
    checkpoints.load_weights(module, state, stored.path)
    return module


class _ReseedingMode(TorchFunctionMode):
    """Reseeds torch before each operation, so that random initialization differs even after `torch.manual_seed`."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        torch.default_generator.seed()
        return func(*args, **(kwargs or {}))


def _is_untrained(spec: str, module: nn.Module, head_name: str | None) -> bool:
    """Return whether the function `spec`, which returned `module`, initializes its head and loads no weights into it.

    The other layers may be pretrained. A head of zeros is untrained; without a head, any random parameter counts.
    """
    with torch.random.fork_rng([]), _ReseedingMode():
        rebuilt = unwrap_module(_call_model_factory(spec)).state_dict()
    parameters = dict(module.named_parameters())
    head_keys = [key for key in parameters if key.startswith(f"{head_name}.")]
    if head_keys and not any(parameters[key].any() for key in head_keys):
        return True
    return any(not torch.equal(parameters[key], rebuilt[key].to(parameters[key])) for key in head_keys or parameters)


def copy_user_model(model: str | nn.Module) -> nn.Module:
    """Return a float32 CPU copy, in evaluation mode, of a module or of the result of `file.py:function`."""
    module = _call_model_factory(model) if isinstance(model, str) else model
    if not isinstance(module, nn.Module):
        raise DemurError(f"{format_option('model')} must be a torch.nn.Module, got {type(module).__name__}")
    if isinstance(module, torch.jit.ScriptModule):
        raise DemurError("a TorchScript model does not support hooks; pass the original torch.nn.Module")
    module = unwrap_module(module)
    # Non-leaf tensors, left by a training step or created by `weight_norm`, cannot be deep-copied.
    tensors = [value for child in module.modules() for value in vars(child).values() if torch.is_tensor(value)]
    try:
        module = copy.deepcopy(module, {id(tensor): tensor.detach().clone() for tensor in tensors})
    except (TypeError, RuntimeError) as error:
        raise DemurError(f"the model cannot be copied: {describe_exception(error)}") from error
    return module.cpu().float().eval()


def _call_model_factory(spec: str) -> Any:
    """Execute the file in a `file.py:function` specification, and return the function's result."""
    path, _, function_name = spec.rpartition(":")
    option = format_option("model", spec)
    if not path.endswith(".py") or not Path(path).is_file():
        raise DemurError(f"{option} is neither a timm or torchvision name nor file.py:function with an existing file")
    sys.path.insert(0, directory := str(Path(path).resolve().parent))
    try:
        namespace = runpy.run_path(path)
        if function_name not in namespace:
            raise DemurError(f"the file does not define {function_name!r}")
        return namespace[function_name]()
    except Exception as error:  # user code can raise anything
        raise DemurError(f"{option} failed: {type(error).__name__}: {describe_exception(error)}") from error
    finally:
        sys.path.remove(directory)


def unwrap_module(module: nn.Module) -> nn.Module:
    """Return the module inside `torch.compile`, DataParallel and DistributedDataParallel wrappers."""
    module = getattr(module, "_orig_mod", module)
    return module.module if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel) else module


def is_volumetric_model(model: object) -> bool:
    """Return whether `model` is a module or factory function with 3-D convolutions. Named models are all 2-D."""
    if isinstance(model, str) and model.rpartition(":")[0].endswith(".py"):
        model = _call_model_factory(model)
    return isinstance(model, nn.Module) and has_3d_convolutions(model)


def get_transform_input(model: nn.Module) -> bool | None:
    """Return the `transform_input` flag of a torchvision Inception v3 or GoogLeNet within `model`, or None."""
    flags = (getattr(module, "transform_input", None) for module in model.modules())
    return next((flag for flag in flags if isinstance(flag, bool)), None)


def infer_user_model_preprocessing(model: nn.Module, architecture: Architecture) -> dict[str, Any]:
    """Return the `Preprocessing` fields that timm's `pretrained_cfg` and the first convolution imply.

    Interpolation is excluded: most users resize with torchvision's default, bilinear, regardless of the model.
    """
    config: Any = getattr(model, "pretrained_cfg", None) or {}
    fields = {key: config[key] for key in ("mean", "std") if key in config}
    if "input_size" in config:
        fields["size"] = getattr(getattr(model, "patch_embed", None), "img_size", None) or config["input_size"][1:]
    elif architecture.library == "demur":
        fields = architecture.get_default_preprocessing()
    elif architecture.is_inception:
        fields["size"] = architectures.INCEPTION_INPUT_SIZES[architecture.name]
    first_conv = next((module for module in model.modules() if isinstance(module, nn.Conv2d)), None)
    return fields | ({"channels": 1} if first_conv and first_conv.in_channels == 1 else {})
