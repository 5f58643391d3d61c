"""Fitting a guard around a user's classifier or segmentation model, whose predictions stay unchanged."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from demur.calibration.feature_store import ExtractorRunner
from demur.data.classes import FINDING_SEPARATOR, Classes
from demur.data.sources import DataSource, LabeledData
from demur.data.splits import SplitMode
from demur.decision.labeling import ALL_FINDINGS, DEFAULT_FINDING_THRESHOLD
from demur.errors import DemurError, format_option
from demur.fitting.assemble import assemble_guard, build_fit_spec, create_runner
from demur.fitting.options import FitOptions
from demur.fitting.prepare import ensure_labeled, load_training_data, prepare_data
from demur.fitting.user_model import checks
from demur.fitting.user_model.findings import check_finding_outputs
from demur.guard import Guard
from demur.io.records import PreprocessedInput, get_label_names, normalize_name
from demur.models.extractor import Extractor, ExtractorCapabilities
from demur.models.registry import open_extractor
from demur.options import FilePath
from demur.utils.console import logger


def fit_user_model(
    data: LabeledData,
    model: Any,
    weights: FilePath | None,
    class_names: list[str],
    unseen: bool,
    multi_label: bool,
    transform_input: bool | str | None,
    options: FitOptions,
) -> Guard:
    """Return a guard around `model`. The arguments are those of `demur.fit`; `class_names` may be empty."""
    if len(set(map(normalize_name, class_names))) < len(class_names):
        raise DemurError(f"{format_option('classes', ','.join(class_names))} contains a duplicate class name")
    # One name is the positive class of a single logit, so it is not the name of the integer label 0.
    source = load_training_data(data, options, class_names if len(class_names) > 1 else None, allow_unlabeled=True)
    if not (unseen or options.calibrate_on is not None or any(item.split == "val" for item in source.listed_items)):
        raise DemurError(
            "the model was probably trained on these images, and a threshold calibrated on them would defer far too "
            f"many new images: pass held-out in-distribution images as {format_option('calibrate_on')} or as a val "
            f"split, or pass {format_option('unseen', True)} if the model was not trained on these"
        )
    request = options.build_model_request(model, weights, source, is_backbone=False)
    extractor = open_extractor(replace(request, class_count=_estimate_class_count(class_names, source)))
    if transform_input is not None:
        extractor = checks.set_transform_input(extractor, transform_input)
    capabilities, split_mode = extractor.capabilities, SplitMode.CROSS_FIT if unseen else SplitMode.ALREADY_TRAINED
    if capabilities.problem_type == "regression":
        raise DemurError(
            "the model's configuration has problem_type='regression', so its outputs are not class scores; guard a "
            f"classifier, or fit one on this model's features with {format_option('backbone')}"
        )
    if not capabilities.output_count:
        if class_names or multi_label:
            option_names = f"{format_option('classes')} and {format_option('multi_label')}"
            raise DemurError(f"{option_names} do not apply to a model that outputs segmentation maps")
        return _fit_segmentation_model(extractor, source, split_mode, options)
    if source.missing_labels_error:
        raise source.missing_labels_error
    class_names = _validate_class_names(class_names, capabilities.output_count)
    multi_label = multi_label or _is_multi_label(capabilities, source)
    if multi_label:
        source = replace(source, items=Classes((), multi_label=True).interpret_items(source.items))
    resolve_classes = partial(_resolve_classes, class_names, capabilities, source, multi_label)
    prepared = prepare_data(source, extractor.preprocessing, options, resolve_classes, split_mode)
    if prepared.classes.multi_label:  # the guard records every finding's threshold
        thresholds = (ALL_FINDINGS, DEFAULT_FINDING_THRESHOLD), *options.policy.finding_thresholds
        options = replace(options, policy=replace(options.policy, finding_thresholds=thresholds))
    fit_spec = build_fit_spec(extractor, prepared.classes, options, has_cosine_classifier=False)
    runtime = options.runtime.with_default_precision("fp32")
    extractor = checks.infer_transform_input(extractor, prepared, runtime)
    runner = create_runner(extractor, fit_spec, prepared, options, is_user_model=True)
    # An int8 graph has a fixed input size, and its quantization error could be mistaken for wrong preprocessing.
    float_runner = ExtractorRunner(extractor, ["logits"], runtime) if runner.extractor.int8_graph else runner
    if prepared.classes.multi_label:
        check_finding_outputs(float_runner, prepared)
    else:
        is_order_explicit = bool(class_names) or isinstance(request.example, PreprocessedInput)
        is_size_explicit = options.image_options.size is not None
        checks.check_logit_order(float_runner, prepared, is_order_explicit)
        checks.check_preprocessing(float_runner, source.listed_items, prepared.classes, is_size_explicit)
    return assemble_guard(runner, fit_spec, prepared, options, {"command": "fit"})


def _fit_segmentation_model(extractor: Extractor, source: DataSource, mode: SplitMode, options: FitOptions) -> Guard:
    """Return a guard with a cosine classifier, as on a backbone, because the model predicts no image-level class."""
    logger.info("The model outputs segmentation maps and no image-level class: the guard scores its inner layers")
    prepared = prepare_data(ensure_labeled(source), extractor.preprocessing, options, split_mode=mode)
    fit_spec = build_fit_spec(extractor, prepared.classes, options, has_cosine_classifier=True)
    runner = create_runner(extractor, fit_spec, prepared, options, is_user_model=True)
    return assemble_guard(runner, fit_spec, prepared, options, {"command": "fit"})


def _is_multi_label(capabilities: ExtractorCapabilities, source: DataSource) -> bool:
    """Return whether the model or the listed labels imply independent findings."""
    is_declared = capabilities.has_independent_outputs or capabilities.problem_type == "multi_label_classification"
    return is_declared or any(isinstance(item.label, tuple) for item in source.listed_items)


def _estimate_class_count(class_names: list[str], source: DataSource) -> int | None:
    """Return the number of classes, or None if it is unknown until the images are read."""
    label_names = {normalize_name(name) for item in source.listed_items for name in get_label_names(item.label)}
    return len(class_names or source.class_names or label_names) or None


def _validate_class_names(names: list[str], output_count: int) -> list[str]:
    """Return `names` after checking their count. One name for a single logit is the positive class of two."""
    if len(names) == 1 == output_count:
        return [f"not {names[0]}", names[0]]
    if names and len(names) != max(2, output_count):
        raise DemurError(f"{format_option('classes')} has {len(names)} names, but the model has {output_count} outputs")
    return names


def _contains_all_classes(names: Sequence[str], classes: Classes) -> bool:
    """Return whether `names` are distinct and include all of `classes`."""
    keys = set(map(normalize_name, names))
    return len(keys) == len(names) and keys.issuperset(map(normalize_name, classes.names))


def _resolve_classes(
    class_names: list[str], capabilities: ExtractorCapabilities, source: DataSource, multi_label: bool, classes: Classes
) -> Classes:
    """Return the data's `classes` in the logit order given by the user, the model or a Dataset, or else sorted."""
    class_count = max(2, capabilities.output_count)  # a single logit represents two classes
    if class_names:
        names = class_names
    elif _contains_all_classes(capabilities.class_names, classes):
        names = _validate_class_names(list(capabilities.class_names), capabilities.output_count)
    elif multi_label and len(classes) == 1 == capabilities.output_count:
        names = _validate_class_names(list(classes.names), 1)
    elif source.class_names and len(source.class_names) == class_count:
        names = source.class_names
    elif len(classes) == class_count:
        names = list(classes.names)
    elif source.is_streaming and classes.has_only_indices_below(class_count):  # a Dataset's labels are logit indices
        names = [str(index) for index in range(class_count)]
    else:
        raise DemurError(
            f"the model has {capabilities.output_count} outputs but the data has {len(classes)} classes; "
            f"list the model's classes in logit order in {format_option('classes')}"
        )
    outputs = replace(classes.match_model_outputs(names), multi_label=multi_label or classes.multi_label)
    if outputs.multi_label and capabilities.problem_type == "single_label_classification":
        raise DemurError(
            "the model's configuration has problem_type='single_label_classification', but "
            f"{format_option('multi_label', True)} or the labels state that it is multi-label; give each image one "
            "class, or correct problem_type"
        )
    if invalid_names := [name for name in outputs.findings if FINDING_SEPARATOR in name]:
        raise DemurError(
            f"the finding {invalid_names[0]!r} contains {FINDING_SEPARATOR!r}, which separates the findings of a "
            f"label; rename it in {format_option('classes')} and in the data"
        )
    if capabilities.output_count == 1 and len(outputs.findings) == 2:
        logger.info("The model's single logit chooses between %s and %s, so each image gets one class", *names)
        return replace(outputs, multi_label=False)
    return outputs
