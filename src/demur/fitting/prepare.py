"""Reading, validating and splitting the in-distribution images."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from demur.data import sources
from demur.data.classes import Classes
from demur.data.cleaning import CleaningResult, clean_images
from demur.data.decoding import DecodedImages
from demur.data.sources import DataSource, Inputs, LabeledData, load_calibration_data
from demur.data.splits import SplitMode, Splits, split_by_patient
from demur.decision.conformal import count_required_patients
from demur.decision.policy import check_settings_supported
from demur.decision.records import PRIMARY_DETECTOR
from demur.detectors.registry import DETECTORS
from demur.errors import DemurError, format_option
from demur.fitting.options import FitOptions
from demur.io.preprocessing import Preprocessing
from demur.io.records import MASK_LABEL, UNLABELED, Item, Label, get_label_names, normalize_name
from demur.options import parse_names
from demur.utils.console import logger


@dataclass(frozen=True)
class PreparedData:
    """Decoded images with their classes and splits. `outliers` are the user's OOD images, for tuning."""

    images: DecodedImages
    classes: Classes
    labels: np.ndarray
    cleaned: CleaningResult
    splits: Splits
    outliers: DecodedImages | None


def load_training_data(
    data: LabeledData, options: FitOptions, class_names: list[str] | None = None, allow_unlabeled: bool = False
) -> DataSource:
    """Return `data` without its test split and without the classes in `hold_out`."""
    source = sources.drop_ood_items(sources.load_labeled_data(data, options.table, class_names, allow_unlabeled))
    held_out = {normalize_name(name): name for name in parse_names(options.hold_out)}

    def iter_training_items() -> Iterator[Item]:
        seen_keys = set()
        for item in source.items:
            keys = set(map(normalize_name, get_label_names(item.label)))
            seen_keys |= keys
            if item.split != "test" and not keys & held_out.keys():
                yield item
        if missing := [name for key, name in held_out.items() if key not in seen_keys]:
            raise DemurError(
                f"{format_option('hold_out', missing[0])} is not a class of the data: {', '.join(sorted(seen_keys))}"
            )

    training_source = replace(
        source, items=iter_training_items() if source.is_streaming else list(iter_training_items())
    )
    if training_source.item_count == 0:
        raise DemurError("no images are left once the test split and the held-out classes are set aside")
    return training_source


def ensure_labeled(source: DataSource) -> DataSource:
    """Return `source`, as a single class if it has no labels at all."""
    if not sources.is_unlabeled(source):
        return source
    cause = source.missing_labels_error or "no image has a label"
    logger.warning("The guard will know no classes, only what is in-distribution: %s", cause)
    return sources.assign_single_class(source)


def read_outliers(inputs: Inputs, preprocessing: Preprocessing, options: FitOptions) -> DecodedImages:
    """Return the user's decoded OOD images, for tuning or for outlier exposure."""
    outliers = DecodedImages(preprocessing, options.runtime.get_worker_count(), options.skip_bad)
    table_options = replace(options.table, images=None, label_column=None, group_pattern=None, embeddings=None)
    outliers.add(sources.load_ood_inputs(inputs, table_options).items, require_labels=False)
    return outliers


def prepare_data(
    source: DataSource,
    preprocessing: Preprocessing,
    options: FitOptions,
    match_model_classes: Callable[[Classes], Classes] | None = None,
    split_mode: SplitMode = SplitMode.CROSS_FIT,
) -> PreparedData:
    """Decode, clean and split `source`. For a user's model, `match_model_classes` returns the model's classes."""
    images = DecodedImages(
        preprocessing, options.runtime.get_worker_count(), options.skip_bad, options.table.ignore_groups
    )
    has_calibration_data = options.calibrate_on is not None
    if not match_model_classes:
        _check_single_labels((item.name, item.label) for item in source.listed_items)
    input_labels = {item.label for item in source.listed_items}
    images.add(
        _record_labels(source.items, input_labels) if source.is_streaming else source.items,
        split="train" if has_calibration_data else None,
    )
    classes = Classes.from_labels(images.labels)
    if MASK_LABEL in classes.names:
        raise DemurError("a label looks like a mask; a classifier needs a class, or one flag for each")
    if options.skip_bad:
        _check_no_class_skipped(input_labels, classes)
    if match_model_classes:
        classes = _match_classes(classes, match_model_classes)
    else:
        _check_single_labels((record.name, record.label) for record in images.records)
    if has_calibration_data:
        class_names = None if UNLABELED in classes.names else source.class_names
        table_options = replace(options.table, embeddings=None, form=preprocessing.form)
        calibration_source = load_calibration_data(
            options.calibrate_on, table_options, classes, class_names=class_names
        )
        images.add(calibration_source.items, require_labels=False, split="val")
    labels = classes.encode(images.labels)
    cleaned = clean_images(images, labels, options.seed)
    is_val = np.array([record.split == "val" for record in images.records])
    primary_detector = DETECTORS.get(parse_names(options.detectors)[PRIMARY_DETECTOR])
    if split_mode is SplitMode.CROSS_FIT and primary_detector and not primary_detector.supports_cross_fitting:
        split_mode = SplitMode.HOLD_OUT
    splits = split_by_patient(
        cleaned, labels, is_val, count_required_patients(options.policy.false_alarm), split_mode, has_calibration_data
    )
    if not match_model_classes and (missing_classes := set(range(len(classes))) - set(labels[splits.fit].tolist())):
        name = classes.names[min(missing_classes)]
        raise DemurError(f"the class {name!r} has no training image; add one, or use {format_option('hold_out')}")
    calibration_indices = splits.calibrate if len(splits.calibrate) else splits.fit
    check_settings_supported(
        options.policy, classes, labels[calibration_indices], cleaned.patients[calibration_indices]
    )
    skipped = f"; {source.skipped_count} other files skipped" if source.skipped_count else ""
    logger.info("%d classes: %s%s", len(classes), splits, skipped)
    outliers = None if options.tune_on is None else read_outliers(options.tune_on, preprocessing, options)
    return PreparedData(images, classes, labels, cleaned, splits, outliers)


def _check_single_labels(labels: Iterable[tuple[str, Label]]) -> None:
    if multi_labeled := [(name, label) for name, label in labels if isinstance(label, tuple)]:
        name, label = next((pair for pair in multi_labeled if len(pair[1]) != 1), multi_labeled[0])
        raise DemurError(
            f"some images have several labels or none ({name}: {', '.join(label) or 'none'}). demur builds "
            f"single-label classifiers: choose one column with {format_option('label_column')}, or guard your own "
            f"multi-label model with {format_option('model')}"
        )


def _record_labels(items: Iterable[Item], labels: set[Label]) -> Iterator[Item]:
    for item in items:
        labels.add(item.label)
        yield item


def _check_no_class_skipped(input_labels: set[Label], remaining_classes: Classes) -> None:
    names = {name for label in input_labels for name in get_label_names(label)}
    if skipped_names := sorted(name for name in names if remaining_classes.get_index(name) is None):
        raise DemurError(
            f"every image of the class {skipped_names[0]!r} was skipped; repair them, or leave the class out with "
            + format_option("hold_out", ",".join(skipped_names))
        )


def _match_classes(data_classes: Classes, match_model_classes: Callable[[Classes], Classes]) -> Classes:
    """Return the model's classes. A multi-label model may have an output for `No Finding`, or omit it."""
    try:
        return match_model_classes(data_classes)
    except DemurError:
        classes = match_model_classes(data_classes.drop_no_finding())
        if not classes.multi_label:
            raise
        return classes
