"""`fit`: a guard on a frozen backbone, or around a user's model, which is left unchanged."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Unpack

from demur.data import in_memory
from demur.data.sources import DataSource, LabeledData
from demur.errors import DemurError, format_option
from demur.fitting.assemble import assemble_guard, build_fit_spec, create_runner
from demur.fitting.options import FitOptions
from demur.fitting.prepare import ensure_labeled, load_training_data, prepare_data
from demur.fitting.user_model.fit import fit_user_model
from demur.guard import Guard
from demur.models.extractor import Extractor
from demur.models.registry import EMBEDDINGS, find_source, open_extractor
from demur.options import FilePath, FittingKeywords, Names, check_keywords, parse_names


@check_keywords
def fit(
    data: LabeledData,
    *,
    backbone: str | None = None,
    model: Any = None,
    weights: FilePath | None = None,
    classes: Names = None,
    unseen: bool = False,
    multi_label: bool = False,
    transform_input: bool | str | None = None,
    **keywords: Unpack[FittingKeywords],
) -> Guard:
    """Return a guard on a frozen pretrained backbone, or around your own classifier.

    A model of your own was probably trained on `data`, so pass `calibrate_on`, a val split, or `unseen` with it.

    Args:
        data: Class directories, a table, a MedMNIST file, or a Dataset or DataLoader of (image, label). Or embeddings:
            `(vectors, labels)`, `(vectors, labels, patients)`, or a table with `embeddings`.
    """
    options = FitOptions.from_keywords(keywords)
    if model is not None and backbone is not None:
        raise DemurError(f"give {format_option('backbone')} or {format_option('model')}, not both")
    if model is None and (classes or multi_label or transform_input is not None):
        raise DemurError(
            f"{format_option('classes')}, {format_option('multi_label')} and {format_option('transform_input')} "
            f"describe a model of your own, and require {format_option('model')}"
        )
    with options.use_seed():
        if in_memory.is_dataset(data) or isinstance(data, list | tuple):
            network = backbone if model is None else model
            options = replace(options, table=replace(options.table, form=find_source(network).get_input_form(network)))
        if model is not None:
            return fit_user_model(
                data, model, weights, parse_names(classes), unseen, multi_label, transform_input, options
            )
        source = load_training_data(data, options)
        request = options.build_model_request(backbone, weights, source, is_backbone=True)
        if request.form == "vector" and backbone is None and weights is None:
            request = replace(request, model=EMBEDDINGS)
        return fit_backbone(open_extractor(request), source, options, {"command": "fit"})


def fit_backbone(extractor: Extractor, source: DataSource, options: FitOptions, history: Mapping[str, Any]) -> Guard:
    """Return a guard whose classifier is a cosine classifier on the frozen features of `extractor`."""
    prepared = prepare_data(ensure_labeled(source), extractor.preprocessing, options)
    fit_spec = build_fit_spec(extractor, prepared.classes, options, has_cosine_classifier=True)
    return assemble_guard(create_runner(extractor, fit_spec, prepared, options), fit_spec, prepared, options, history)
