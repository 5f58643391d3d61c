"""The detectors by name. A new one is a subclass of `Detector` and a line here; the shared tests then cover it."""

from collections.abc import Sequence

from demur.detectors import features, fusion, gram, logits, perturbation
from demur.detectors.base import Detector
from demur.errors import DemurError, check_choice, format_option
from demur.models.classifier import ModelSpec

DETECTORS: dict[str, type[Detector]] = {
    "fusion": fusion.Fusion,
    "energy": logits.Energy,
    "gram": gram.Gram,
    "gram-star": gram.GramStar,
    "msp": logits.MaxSoftmax,
    "max-logit": logits.MaxLogit,
    "entropy": logits.Entropy,
    "odin": perturbation.Odin,
    "g-odin": perturbation.GeneralizedOdin,
    "mahalanobis": features.Mahalanobis,
    "mahalanobis++": features.NormalizedMahalanobis,
    "relative-mahalanobis": features.RelativeMahalanobis,
    "mahalanobis-layers": perturbation.LayerMahalanobis,
    "knn": features.NearestNeighbor,
    "vim": features.VirtualLogit,
    "residual": features.Residual,
    "react": logits.ReAct,
    "ash": logits.ActivationShaping,
    "scale": logits.Scale,
    "she": features.HopfieldEnergy,
}


def check_detector_names(names: Sequence[str], has_outliers: bool) -> None:
    if not names:
        raise DemurError(f"{format_option('detectors')} is empty; expected at least one detector name")
    for name in names:
        check_choice(f"a name in {format_option('detectors')}", name, [*DETECTORS, "all"])
        if name != "all" and DETECTORS[name].requires_outliers and not has_outliers:
            raise DemurError(f"the detector {name} is tuned on real outliers; pass them as {format_option('tune_on')}")


def select_detectors(names: Sequence[str], model_spec: ModelSpec, has_outliers: bool) -> dict[str, type[Detector]]:
    """Return the named detector types, in order. `all` expands to those that the model and the options support."""
    selected = {}
    for requested in names:
        for name in DETECTORS if requested == "all" else [requested]:
            incompatibility = DETECTORS[name].find_incompatibility(model_spec)
            if incompatibility and requested != "all":
                raise DemurError(f"the detector {name} cannot be used with this model: {incompatibility}")
            if not incompatibility and (has_outliers or not DETECTORS[name].requires_outliers):
                selected[name] = DETECTORS[name]
    return selected
