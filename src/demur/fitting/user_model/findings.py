"""Checks that a multi-label model's outputs are logits, and are in the order of its findings."""

import numpy as np

from demur import metrics
from demur.calibration.feature_store import ExtractorRunner
from demur.errors import DemurError, format_option
from demur.fitting.prepare import PreparedData
from demur.fitting.user_model.checks import match_classes_to_logits, predict_logits
from demur.models.torch.extractor import TorchExtractor
from demur.stats.intervals import compute_auroc_interval

_IMAGES_PER_FINDING = 32
_MIN_IMAGES_PER_SIDE = 8  # positives, and negatives, for a finding's order to be assessed
_AUROC_SCALE = 10  # `match_classes_to_logits` then keeps a finding's output unless another gains 0.01 in AUROC


def check_finding_outputs(runner: ExtractorRunner, prepared: PreparedData) -> None:
    """Raise DemurError if the model's outputs would give wrong findings, judged on a sample of the fitting images."""
    fit_indices = prepared.splits.fit
    is_present = prepared.classes.encode_findings(prepared.images.labels)
    strata = np.column_stack([is_present, ~is_present.any(1)])[fit_indices]
    indices = np.unique(np.concatenate([fit_indices[mask][:_IMAGES_PER_FINDING] for mask in strata.T]))
    logits = predict_logits(runner, prepared.images.read_pixels, indices, cache=True)
    extractor = runner.extractor
    # Saturated probabilities can sum to 1 in the traced pass, and are then read as those of a softmax.
    is_read_as_softmax = isinstance(extractor, TorchExtractor) and extractor.layout.output_activation == "softmax"
    if extractor.get_linear_head() is None and (is_read_as_softmax or (logits.min() >= 0 and logits.max() <= 1)):
        raise DemurError(
            "the model's outputs all lie between 0 and 1, but do not come from a final sigmoid, so they cannot be "
            "read as the logits of findings; make the model return its logits, or their sigmoid"
        )
    names = prepared.classes.names
    targets = np.zeros(logits.shape, bool)
    targets[:, np.isin(names, prepared.classes.findings)] = is_present[indices]
    _check_finding_order(names, targets, logits, prepared.cleaned.patients[indices])


def _check_finding_order(names: tuple[str, ...], targets: np.ndarray, logits: np.ndarray, patients: np.ndarray) -> None:
    """Raise DemurError if, under the permutation of the highest total AUROC, at least two and at least half of the
    moved findings are significantly better predicted. `targets` and `logits` are (N, C)."""
    assessed = np.flatnonzero(np.minimum(targets.sum(0), (~targets).sum(0)) >= _MIN_IMAGES_PER_SIDE)
    aurocs = np.full((len(names), len(names)), 0.5)
    for index in assessed:
        aurocs[index] = [metrics.auroc(column[~targets[:, index]], column[targets[:, index]]) for column in logits.T]
    permutation = match_classes_to_logits(_AUROC_SCALE * aurocs)

    def is_significant(index: int) -> bool:
        mask = targets[:, index]
        current, permuted = (
            compute_auroc_interval(logits[~mask, output], logits[mask, output], patients[~mask], patients[mask])
            for output in (index, permutation[index])
        )
        return permuted.low > max(current.high, 0.5)

    moved = [index for index in assessed.tolist() if permutation[index] != index]
    if sum(map(is_significant, moved)) >= max(2, len(moved) / 2):
        suggestion = format_option("classes", ",".join(names[index] for index in np.argsort(permutation)))
        raise DemurError(
            f"the model's logits do not appear to be in the order {','.join(names)}: the affected findings have a mean "
            f"AUROC of {aurocs[moved, moved].mean():.0%}, and {aurocs[moved, permutation[moved]].mean():.0%} with "
            + suggestion
        )
