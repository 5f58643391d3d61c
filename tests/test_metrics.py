"""Detection metrics, compared with scikit-learn and with their definitions."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import average_precision_score, roc_auc_score, roc_curve

from demur import DemurError, metrics

SCORE_LISTS = st.lists(st.integers(-5, 5), min_size=1, max_size=40)


@pytest.mark.parametrize("scale", [1, 10_000])
def test_large_scores_do_not_saturate(scale):
    assert metrics.auroc([97 * scale, 98 * scale], [99 * scale, 100 * scale]) == 1


def test_constant_scores():
    functions = metrics.auroc, metrics.aupr_known, metrics.aupr_unknown, metrics.tnr_at_tpr
    assert [function([3] * 90, [3] * 10) for function in functions] == pytest.approx([0.5, 0.9, 0.1, 0])


@given(SCORE_LISTS, SCORE_LISTS)
def test_metrics_match_scikit_learn(id_scores, ood_scores):
    is_ood, scores = np.r_[np.zeros(len(id_scores)), np.ones(len(ood_scores))], np.r_[id_scores, ood_scores]
    assert metrics.auroc(id_scores, ood_scores) == pytest.approx(roc_auc_score(is_ood, scores))
    assert metrics.aupr_known(id_scores, ood_scores) == pytest.approx(average_precision_score(1 - is_ood, -scores))
    fpr, tpr, _ = roc_curve(1 - is_ood, -scores, drop_intermediate=False)
    assert metrics.tnr_at_tpr(id_scores, ood_scores) == pytest.approx(1 - fpr[np.argmax(tpr >= 0.95)])


@pytest.mark.parametrize("invalid_scores", [[], [np.nan]])
def test_empty_or_nan_scores_are_rejected(invalid_scores):
    with pytest.raises(DemurError, match=r"^known has"):
        metrics.auroc(invalid_scores, [1])
    with pytest.raises(DemurError, match=r"^unknown has"):
        metrics.aupr_known([1], invalid_scores)


def test_augrc_equals_area_under_generalized_risk_curve():
    rng = np.random.default_rng(0)
    confidences = rng.random(500)
    is_wrong = rng.random(500) > confidences
    generalized_risks = np.r_[0, is_wrong[np.argsort(-confidences)].cumsum()] / 500
    assert metrics.augrc(confidences, is_wrong) == pytest.approx(np.trapezoid(generalized_risks, dx=1 / 500))
    assert [metrics.augrc([1, 2], errors) for errors in ([0, 0], [1, 1])] == [0, 0.5]


@pytest.mark.parametrize("function", [metrics.auroc, metrics.aupr_known, metrics.aupr_unknown, metrics.tnr_at_tpr])
@pytest.mark.parametrize("labels", [[0, 0, 1, 1], [False, True, True, False], [-1.0, 1.0, 1.0, -1.0]])
def test_labels_in_place_of_id_scores_are_rejected(function, labels):
    with pytest.raises(DemurError, match=r"binary labels.*y_score\[y_true == 1\]"):
        function(labels, [0.1, 0.4, 0.35, 0.8])
