"""The keys of stored files, as maps from a name in the code to the key that guard, memory and ONNX files hold.

The stored keys are part of the file formats and of a guard's id, and never change. To rename a field, a buffer or a
feature, change only its name in the code here. A field or buffer that is missing from its map cannot be saved.
"""

import re
from collections.abc import Mapping
from typing import Any

type KeyMap = Mapping[str, str]

LIST_INDEX = re.compile(r"(?<=\.)\d+(?=\.)")


def _map_keys(*unchanged: str, **renamed: str) -> dict[str, str]:
    return {name: name for name in unchanged} | renamed


def _nest_keys(name: str, stored_name: str, keys: KeyMap) -> dict[str, str]:
    """Return the `keys` of a child module as its parent's state dict holds them. `*` stands for a list index."""
    return {f"{name}.{key}": f"{stored_name}.{stored_key}" for key, stored_key in keys.items()}


def _configure_fields(*unchanged: str, **renamed: str) -> Any:
    """Return a pydantic configuration that reads and writes the stored keys, and rejects any other key."""
    return {
        "alias_generator": _map_keys(*unchanged, **renamed).__getitem__,
        "validate_by_name": True,
        "extra": "forbid",
    }


def encode_keys[T](values: Mapping[str, T], keys: KeyMap) -> dict[str, T]:
    """Return `values` under their stored keys. Raises KeyError for a name that `keys` lacks."""

    def translate(name: str) -> str:
        return keys[LIST_INDEX.sub("*", name)].replace("*", "{}").format(*LIST_INDEX.findall(name))

    return {translate(name): value for name, value in values.items()}


def decode_keys[T](values: Mapping[str, T], keys: KeyMap) -> dict[str, T]:
    """Return stored `values` under their names in the code."""
    return encode_keys(values, {stored_key: name for name, stored_key in keys.items()})


# JSON: the fields of dataclasses and pydantic models.
PREPROCESSING = _configure_fields(
    *("size", "resize", "interpolation", "channels", "mean", "std", "window", "mpp", "tensors_only", "crop_from"),
    *("draft_jpeg", "form", "crop_rounds_down"),
    grayscale="grey",
    mismatch_reason="unmatched",
)
INPUT_FORMS = _map_keys("volume", "vector", image="picture")
CLASSES = _configure_fields("names", "multi_label", has_numbered_labels="numbered", learned_count="learned")
ARCHITECTURE = _configure_fields(
    *("library", "name", "channels", "size", "transform_input", "patch_size", "config", "origin"),
    output_count="outputs",
    has_separate_weights="bare",
    has_godin_head="divided_head",
    has_aux_heads="aux_heads",
)
MODEL_LAYOUT = _configure_fields(
    hook_points="taps",
    head_name="head",
    has_linear_head="linear_head",
    output_count="outputs",
    output_activation="ends_in",
    conv_bn_pairs="folds",
    logits_index="output",
)
HOOK_POINT = _configure_fields(
    "module", "channels", "grid", "gram_orders", call_index="repeat", tensor_format="form", prefix_tokens="prefix"
)
ONNX_INPUT = _configure_fields("name", "dtype", "channels_last")
ONNX_LAYOUT = _configure_fields(
    "ends_in_sigmoid",
    input_spec="entrance",
    hook_points="taps",
    logits_name="logits",
    features_name="features",
    output_count="outputs",
)

# Tensors of the calibration table and of the memory file.
CALIBRATION_TABLE = _map_keys("scores", "file", "series", "patient", "probabilities", "labels", "independent", "strata")
MOMENTS = _map_keys("counts", "sums", "squares")
FEATURE_SAMPLE = _map_keys(
    *("labels", "fitted_labels", "patients", "digests"),
    *("precision_codes", "pixel_statistics", "logits", "detector_scores"),  # from memory format 2 on
    pooled_features="pools",
)
MEMORY_PRECISIONS = ("fp32", "int8", "bf16-cpu", "bf16-cuda")  # the precision keys that `precision_codes` index
MEMORY_SAMPLES = _map_keys("fitting", "tuning", "calibration", "reviewed", exemplars="examples")

# A training checkpoint's only renamed module, as (name, stored name).
CHECKPOINT_NORMALIZER = "normalizer", "normalise"

# Inputs and outputs of stored ONNX graphs. Any other keeps its name.
GRAPH_VALUES = {
    "pixel_values": "levels",
    "pooled_features": "pools",
    "row_sums": "row sums",
    "power_row_sums": "power row sums",
    "head_cosines": "head cosines",
    "reason_indices": "reasons",
    "is_pixel_outlier": "foreign",
}

# The buffers of fitted modules, by their section of the guard file.
HEAD_SECTIONS = _map_keys(lda="discriminant", cosine_classifier="probe", logistic_head="feature_head")
_STANDARDIZER = _map_keys("scale", center="centre")
_MAHALANOBIS = _map_keys("origin", whitening_matrix="whiten", centers="centres")
_LOW_RANK_MAHALANOBIS = _map_keys("origin", "scale", "precisions", eigenvectors="axes", residual_precision="rest")
_CLASS_MAHALANOBIS = _nest_keys("class_distance", "by_class", _MAHALANOBIS)
_GRAM = _map_keys(lower_bounds="low", upper_bounds="high", mean_deviations="typical")
_LINEAR_HEAD = _map_keys("weight", "bias")
_RESIDUAL = _map_keys("origin", residual_basis="minor")
BUFFERS: dict[str, KeyMap] = {
    "discriminant": _map_keys(
        "origin", "scale", "directions", "damping", "span_basis", centers="centres", variance_floor="floor"
    ),
    "probe": _map_keys("weight"),
    "feature_head": _LINEAR_HEAD,
    "pixel check": _map_keys("origin", whitening_matrix="whiten", threshold="limit"),
    "watchlist": {
        **_map_keys("evidence_knots", "score_knots", centroids="directions", group_offsets="distances"),
        **_nest_keys("score_standardizer", "own_scale", _STANDARDIZER),
        **_nest_keys("cosine_standardizer", "cosine_scale", _STANDARDIZER),
        **_nest_keys("evidence_standardizer", "evidence_scale", _STANDARDIZER),
    },
    "detector fusion": {
        **_map_keys("prototypes", class_mean_log_norms="usual_lengths", acquisition_offset="scene_offset"),
        **_map_keys(whitened_norm_weight="appearance_weight"),
        **_nest_keys("acquisition_distance", "scene", _LOW_RANK_MAHALANOBIS),
        **_nest_keys("class_distance_standardizer", "fit_scale", _STANDARDIZER),
        **_nest_keys("component_standardizer", "part_scale", _STANDARDIZER),
        # Only in guards that were fitted in format 1.
        **_map_keys(foreground_weight="subject_weight"),
        **_nest_keys("layer_distances.*", "appearances.*", _LOW_RANK_MAHALANOBIS),
        **_nest_keys("measurement_standardizer", "measure_scale", _STANDARDIZER),
    },
    "detector gram": _GRAM,
    "detector gram-star": _GRAM,
    "detector odin": _map_keys("temperature", step_size="step"),
    "detector g-odin": _map_keys(step_size="step"),
    "detector mahalanobis": _CLASS_MAHALANOBIS,
    "detector mahalanobis++": _CLASS_MAHALANOBIS,
    "detector relative-mahalanobis": _CLASS_MAHALANOBIS | _nest_keys("background", "background", _MAHALANOBIS),
    "detector mahalanobis-layers": {
        **_map_keys("weights", "bias", step_size="step"),
        **_nest_keys("layers.*", "layers.*", _MAHALANOBIS),
    },
    "detector knn": _map_keys(feature_bank="bank"),
    "detector residual": _RESIDUAL,
    "detector vim": _RESIDUAL | _map_keys("scale"),
    "detector react": _LINEAR_HEAD | _map_keys(clip_threshold="ceiling"),
    "detector ash": _LINEAR_HEAD,
    "detector scale": _LINEAR_HEAD,
    "detector she": _map_keys("patterns"),
}
"""A detector with no entry is stored under the names of its buffers."""
