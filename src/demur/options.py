"""The options of the public functions, each declared once for `help()`, type checkers and the command line.

None always selects the default.
"""

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from functools import wraps
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, TypedDict, Union, get_args

from demur.errors import KeywordError, find_closest_match

if TYPE_CHECKING:
    import torch

type FilePath = str | os.PathLike[str]
type Names = str | Sequence[str] | None
"""A sequence of names, or one comma-separated string."""
type Numbers = float | str | Sequence[float] | None
type ImageSize = int | str | Sequence[int] | None
"""One side in pixels, or height and width as a pair or a string such as 192x256."""
type GroupNames = Mapping[int, str] | Mapping[str, str] | Sequence[str] | str | None
"""A class name for each group number of `discover`: a mapping, or strings such as 1=erythroblast."""


class Spec(NamedTuple):
    """An option's description, and the placeholder and type of its value on the command line."""

    help: str
    metavar: str | None = None
    cli_type: type = str


def _declare_flag(description: str) -> Spec:
    return Spec(description, None, bool)


class RuntimeKeywords(TypedDict, total=False):
    device: Annotated[Union[str, "torch.device", None], Spec("cpu, cuda or cuda:N. Default: CUDA if present.", "NAME")]
    batch_size: Annotated[int | None, Spec("Images per batch. Default: by image size and device.", "N", int)]
    workers: Annotated[int | None, Spec("Decoding threads; 0 for none. Default: one per core, up to 12.", "N", int)]
    precision: Annotated[
        str | None,
        Spec(
            "fp32; int8; or auto: int8 quantization for a backbone, else bfloat16 if the hardware has it. "
            "Default: the guard's own.",
            "auto|fp32|int8",
        ),
    ]


class TableKeywords(TypedDict, total=False):
    images: Annotated[FilePath | None, Spec("The directory of a table's images. Default: the table's own.", "DIR")]
    image_column: Annotated[str | None, Spec("The column of image names. Default: detected by name.", "NAME")]
    label_column: Annotated[
        str | None, Spec("The column of labels, or several one-hot columns. Default: detected by name.", "NAME")
    ]
    group_column: Annotated[
        str | None, Spec("The column of patient or lesion ids; 'none' ignores these and DICOM's PatientID.", "NAME")
    ]
    group_pattern: Annotated[
        str | None, Spec(r"A regular expression for the patient or slide id in a path, such as 'patient\d+'.", "REGEX")
    ]
    embeddings: Annotated[Any, Spec("An (N, D) array or .npy file with one row per row of the table.", "FILE.npy")]


class PolicyKeywords(TypedDict, total=False):
    false_alarm: Annotated[
        float | None,
        Spec("The fraction of in-distribution images to defer. Default: the guard's, initially 0.05.", "RATE", float),
    ]
    max_error: Annotated[
        float | None,
        Spec(
            "Also defer low-confidence predictions, so that at most this fraction of accepted in-distribution images "
            "is misclassified, with 90% confidence. Default: the guard's, initially 1 (no bound).",
            "RATE",
            float,
        ),
    ]
    per_class: Annotated[
        bool | None, _declare_flag("Hold the false-alarm rate in each true class. Default: the guard's, initially no.")
    ]
    finding_thresholds: Annotated[
        float | str | Mapping[str, float] | None,
        Spec(
            "For a multi-label model, the probability above which a finding is reported: one for all, or named ones "
            "such as Edema=0.2,Effusion=0.4. Default: the guard's, initially 0.5.",
            "P|NAME=P,...",
        ),
    ]


class ImageKeywords(TypedDict, total=False):
    size: Annotated[ImageSize, Spec("The model's input size: one side, or height and width.", "N|HxW")]
    resize: Annotated[str | None, Spec("How to change the aspect ratio. Default: stretch.", "stretch|crop|pad")]
    crop_from: Annotated[
        ImageSize, Spec("Resize the shorter side (or both) to this before the centre crop; 0 to not resize.", "N|HxW")
    ]
    interpolation: Annotated[str | None, Spec("bilinear, bicubic, nearest or lanczos.", "NAME")]
    channels: Annotated[int | None, Spec("1 for greyscale, 3 for colour.", "1|3", int)]
    mean: Annotated[Numbers, Spec("The mean to subtract, from 0 to 1: one number, or one per channel.", "R,G,B")]
    std: Annotated[Numbers, Spec("The standard deviation to divide by, on the same scale.", "R,G,B")]
    window: Annotated[
        Numbers, Spec("The window for greyscale DICOM, NIfTI and 16-bit images. Default: the file's.", "CENTER,WIDTH")
    ]
    mpp: Annotated[float | None, Spec("Microns per pixel of slide tiles. Default: 0.5.", "MICRONS", float)]


class InferenceKeywords(RuntimeKeywords, TableKeywords, total=False):
    """The options that list inputs and run a guard's model on them."""


class ScoringKeywords(InferenceKeywords, PolicyKeywords, total=False):
    """The options of every operation that makes decisions."""


class FittingKeywords(ScoringKeywords, ImageKeywords, total=False):
    """The options that `fit` and `train` share."""

    detectors: Annotated[Names, Spec("Detector names, or all. The first one decides. Default: fusion.", "A,B|all")]
    hold_out: Annotated[Names, Spec("Classes to exclude.", "A,B")]
    calibrate_on: Annotated[Any, Spec("In-distribution images to set the threshold on.", "DATA")]
    tune_on: Annotated[Any, Spec("Real out-of-distribution images, for odin and mahalanobis-layers.", "INPUT")]
    layers: Annotated[Names, Spec("Modules to take features from; * is a wildcard. Default: detected.", "A,B")]
    head: Annotated[str | None, Spec("The final linear module. Default: detected.", "NAME")]
    gram_orders: Annotated[int | None, Spec("The highest order of the gram detector. Default: 9.", "N", int)]
    seed: Annotated[int | None, Spec("The random seed of the split and of training. Default: 0.", "N", int)]
    skip_bad: Annotated[bool | None, _declare_flag("Skip missing, unreadable and unlabelled images; do not stop.")]


class ReviewKeywords(TypedDict, total=False):
    """The options of `learn` that say what a person has decided about the images."""

    group: Annotated[
        GroupNames,
        Spec(
            "Name a group in a table from discover as a class, or as unknown: examples to defer. Repeatable; in Python "
            "also a dictionary. Rows of other groups are left out.",
            "N=CLASS",
            list[str],
        ),
    ]
    accept_suggestions: Annotated[
        bool | None, _declare_flag("Take each suggestion of strength 0.5 or more in a table from audit as the label.")
    ]
    new_class: Annotated[Names, Spec("New names that are correct, though spelled nearly like another class.", "A,B")]


class LearningKeywords(InferenceKeywords, ReviewKeywords, total=False):
    """The options of `learn`."""


class AuditKeywords(InferenceKeywords, ImageKeywords, total=False):
    """The options of `fit` that read images and run the backbone."""


OPTION_SPECS: dict[str, Spec] = {
    **{
        name: get_args(annotation)[1]
        for name, annotation in (FittingKeywords.__annotations__ | ReviewKeywords.__annotations__).items()
    },
    # The rest are named parameters of a few functions each.
    "backbone": Spec("A timm name, wrn-40-2, hf-hub:NAME, hf:NAME_OR_DIR or an ONNX file. Default: DINOv2-S.", "NAME"),
    "model": Spec(
        "Your own classifier or segmentation network, in 2-D or 3-D: a module, a timm or torchvision name, "
        "file.py:function, FILE.onnx or hf:NAME_OR_DIR. Neither it nor its predictions change. If it was trained on "
        "the data, calibration needs other images.",
        "SPEC",
    ),
    "weights": Spec("A safetensors or state-dict file of weights; 'none' for random ones.", "FILE"),
    "classes": Spec("Your model's classes, in logit order. Default: the sorted names.", "A,B,C"),
    "unseen": _declare_flag("State that your model was not trained on the data."),
    "multi_label": _declare_flag("State that your model's outputs are independent findings."),
    "transform_input": Spec("How your Inception v3 or GoogLeNet was built. Default: inferred from the data.", "yes|no"),
    "recipe": Spec(
        "views, plain, dual, vos, vos++, nda, nda++, g-odin or outlier-exposure. Default: views, which freezes the "
        "pretrained weights; plain if epochs or a learning rate are given, or the weights are random.",
        "NAME",
    ),
    "epochs": Spec("The number of epochs. Default: 20, or 100 from random weights.", "N", int),
    "learning_rate": Spec("The peak learning rate. Default: 0.001; 0.00003 for a transformer.", "RATE", float),
    "outliers": Spec("Your own out-of-distribution images, for outlier-exposure.", "INPUT"),
    "resume": _declare_flag("Continue an interrupted run that had the same output."),
    "per": Spec("The unit that gets one decision. Default: image.", "image|file|series"),
    "keep": Spec("DICOM keywords or table columns to copy into the rows.", "TAG,..."),
    "split": Spec("Use only this split of a table or MedMNIST file.", "NAME"),
    "probabilities": _declare_flag("Add a column probability_CLASS for each class."),
    "candidates": _declare_flag(
        "Add a column with the conformal prediction set, joined by |. It misses the true class of an in-distribution "
        "image at no more than the false-alarm rate."
    ),
    "unlabelled": _declare_flag("Treat every image as in-distribution, whatever its label."),
    "random_sample": _declare_flag(
        "State that the images were not selected by the guard's decisions. Without this, a set that resembles deferred "
        "cases is rejected."
    ),
}


def check_keywords[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Decorate a public function so that a mistyped keyword raises an error that names the closest one.

    For `help()`, it also expands `**keywords: Unpack[...]` in the signature, and appends to the docstring each
    parameter that the docstring does not describe, from `OPTION_SPECS`.
    """
    signature = inspect.signature(function)
    parameters = []
    for parameter in signature.parameters.values():
        if parameter.kind != parameter.VAR_KEYWORD:
            parameters.append(parameter)
            continue
        for name, annotation in get_args(parameter.annotation)[0].__annotations__.items():
            value_type = get_args(annotation)[0]
            parameters.append(inspect.Parameter(name, parameter.KEYWORD_ONLY, default=None, annotation=value_type))
    names = [parameter.name for parameter in parameters if parameter.name != "self"]

    @wraps(function)
    def call_checked(*arguments: P.args, **keywords: P.kwargs) -> T:
        for name in keywords.keys() - names:
            raise KeywordError(
                f"{function.__name__}() has no keyword {name!r}; did you mean {find_closest_match(name, names)!r}?"
            )
        return function(*arguments, **keywords)

    docstring = inspect.cleandoc(function.__doc__ or "")
    if undocumented := [name for name in names if f"\n    {name}:" not in docstring and name in OPTION_SPECS]:
        docstring += "\n\nKeyword Args:" + "".join(f"\n    {name}: {OPTION_SPECS[name].help}" for name in undocumented)
    call_checked.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    call_checked.__doc__ = docstring
    return call_checked


def select_fields(options_type: type, keywords: Mapping[str, object]) -> dict[str, Any]:
    """Return the `keywords` that are fields of the dataclass `options_type` and are not None."""
    return {field.name: keywords[field.name] for field in fields(options_type) if keywords.get(field.name) is not None}


def build_options[T](options_type: type[T], keywords: Mapping[str, object]) -> T:
    """Return an instance of the dataclass `options_type`, built from the `keywords` that are its fields."""
    return options_type(**select_fields(options_type, keywords))


def parse_names(value: str | Sequence[Any] | None) -> list[str]:
    """Return the stripped, non-empty names of a comma-separated string or a sequence."""
    names = value.split(",") if isinstance(value, str) else () if value is None else map(str, value)
    return [name.strip() for name in names if name.strip()]
