"""`train`: trains a classifier with a recipe, and then fits a guard around it."""

import hashlib
from dataclasses import asdict, replace
from pathlib import Path
from typing import Unpack

import numpy as np
import torch
from pydantic import TypeAdapter

from demur.data.decoding import DecodedImages
from demur.data.sources import DataSource, Inputs, LabeledData
from demur.data.splits import SplitMode
from demur.errors import DemurError, check_choice, format_command, format_option
from demur.fitting.assemble import assemble_guard, build_fit_spec, create_runner
from demur.fitting.fit import fit_backbone
from demur.fitting.options import FitOptions
from demur.fitting.prepare import PreparedData, load_training_data, prepare_data, read_outliers
from demur.guard import Guard
from demur.models.extractor import ModelRequest
from demur.models.torch.architectures import WIDE_RESNET_NAME, Architecture
from demur.models.torch.extractor import TorchExtractor
from demur.options import FilePath, FittingKeywords, check_keywords
from demur.serialization.container import StoredFile, get_memory_path
from demur.serialization.schema import compute_guard_id, encode_preprocessing
from demur.training.recipes import RECIPES, TrainingObjective
from demur.training.trainer import EpochCallback, Trainer, TrainingCheckpoint, TrainingOptions, get_checkpoint_path
from demur.utils import distributed
from demur.utils.outputs import check_output_path, lock_output


@check_keywords
def train(
    data: LabeledData,
    *,
    backbone: str | None = None,
    weights: FilePath | None = None,
    recipe: str | None = None,
    epochs: int | None = None,
    learning_rate: float | None = None,
    outliers: Inputs | None = None,
    output: FilePath | None = None,
    resume: bool = False,
    **keywords: Unpack[FittingKeywords],
) -> Guard:
    """Train a network with a recipe, keep the epoch with the best balanced accuracy, and fit a guard around it.

    `batch_size` is the training batch size.

    Args:
        data: As for `fit`.
        backbone: A timm name, or wrn-40-2. Default: DINOv2-S.
        output: The path of the guard. During training, a checkpoint for `resume` is kept next to it.
    """
    training = build_training_options(backbone, weights, epochs, learning_rate)
    recipe = recipe or ("plain" if training.needs_gradient_steps else "views")
    check_choice(format_option("recipe"), recipe, RECIPES)
    if RECIPES[recipe].frozen and training.needs_gradient_steps:
        raise DemurError(f"{format_option('recipe', recipe)} needs pretrained weights, and no epochs or learning rate")
    if (RECIPES[recipe].outliers == "user") != (outliers is not None):
        raise DemurError(f"{format_option('recipe', 'outlier-exposure')} and {format_option('outliers')} go together")
    if resume and output is None:
        raise DemurError(f"{format_option('resume', True)} needs {format_option('output')} to locate the checkpoint")
    options = FitOptions.from_keywords(keywords)
    output_path = None if output is None else check_output_path(output, [data, weights])
    if output_path:
        check_output_path(get_memory_path(output_path), [data, weights])
    with lock_output(output_path), options.use_seed():
        source = load_training_data(data, options)
        request = options.build_model_request(backbone, weights, source, is_backbone=True)
        if not RECIPES[recipe].frozen:
            return train_network(request, source, recipe, training, outliers, options, output_path, resume)
        guard = fit_backbone(open_tta_extractor(request), source, options, {"command": "train", "recipe": recipe})
        if output_path:
            guard.save(output_path)
    return guard


def build_training_options(
    backbone: str | None, weights: FilePath | None, epochs: int | None, learning_rate: float | None
) -> TrainingOptions:
    from_scratch = weights == "none" or (backbone == WIDE_RESNET_NAME and weights is None)
    return TrainingOptions(from_scratch, epochs, learning_rate)


def open_tta_extractor(request: ModelRequest) -> TorchExtractor:
    """Return the extractor of the recipe `views`, which uses test-time augmentation."""
    return replace(TorchExtractor.open(request), uses_tta=True)


def train_network(
    request: ModelRequest,
    source: DataSource,
    recipe: str,
    training: TrainingOptions,
    outliers: Inputs | None,
    options: FitOptions,
    output_path: Path | None,
    resume: bool,
    callback: EpochCallback | None = None,
) -> Guard:
    """Return the guard of a recipe that takes gradient steps, and save it to `output_path`, if there is one."""
    preprocessing = TorchExtractor.resolve_backbone(request)[1]
    data = prepare_data(source, preprocessing, options, split_mode=SplitMode.TO_BE_TRAINED)
    if len(data.classes) < 2:
        raise DemurError(f"training needs at least 2 classes; {format_command('fit')} can guard a single one")
    user_outliers = None if outliers is None else read_outliers(outliers, preprocessing, options)
    extractor = TorchExtractor.build_for_training(request, len(data.classes), RECIPES[recipe].divided_head)
    build_fit_spec(extractor, data.classes, options, has_cosine_classifier=False)  # validates the detectors early

    runtime, labels = options.runtime.with_default_precision("auto"), data.labels[data.splits.fit]
    schedule = training.build_schedule(extractor.layout, len(labels), runtime.batch_size)
    history = {"command": "train", "recipe": recipe, **asdict(schedule)}
    settings = history | {
        "seed": options.seed,
        "backbone": TypeAdapter(Architecture).dump_python(extractor.architecture, by_alias=True),
        "preprocessing": encode_preprocessing(preprocessing),
        "starting weights": compute_guard_id(StoredFile({}, {"model": extractor.get_tensors()})),
        "images": _hash_images(data, user_outliers),
    }
    checkpoint = TrainingCheckpoint(output_path and get_checkpoint_path(output_path), resume, settings)
    class_frequencies = torch.from_numpy(np.bincount(labels) / len(labels))
    objective = TrainingObjective(extractor, RECIPES[recipe], class_frequencies, runtime.resolve_precision())
    with torch.enable_grad():
        trainer = Trainer(objective, data, user_outliers, schedule, runtime.get_device(), options.seed)
        history |= trainer.run(checkpoint, callback)
    del trainer, objective

    options = replace(options, runtime=replace(runtime, batch_size=None))
    fit_spec = build_fit_spec(extractor, data.classes, options, has_cosine_classifier=False)  # with the trained head
    guard = assemble_guard(create_runner(extractor, fit_spec, data, options), fit_spec, data, options, history)
    if output_path:
        guard.save(output_path)
        if distributed.is_main_process():
            get_checkpoint_path(output_path).unlink(missing_ok=True)
    return guard


def _hash_images(data: PreparedData, outliers: DecodedImages | None) -> str:
    digest = hashlib.sha256()
    for index in data.splits.fit:
        digest.update(data.images.records[index].group_keys.digest + data.labels[index].tobytes())
    for record in outliers.records if outliers else ():
        digest.update(record.group_keys.digest)
    return digest.hexdigest()
