"""Raises the primary score of images that are similar to exemplars: reviewed images that must be deferred."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from demur.stats.clustering import compute_unit_centroids
from demur.stats.modules import FittedModule, Standardizer

EXEMPLAR_FALSE_ALARM_FRACTION = 0.1
EVIDENCE_SLOPE, HIGH_Z_SCORE = 2.5, 2.0
_BASE_SCORE_WEIGHT, _MAX_EXEMPLAR_Z_SCORE = 0.75, 4.0
_MIN_GROUP_OFFSET = 1.0  # with less, a group that resembles the ID images would take all the exemplars' false alarms
_SMALL_GROUP_PENALTY = 5.0  # divided by a group's size and added to its offset
_KNOT_RATES = 0.8 / 2.0 ** np.arange(10)
_MIN_KNOT_SPACING = 1e-3


class Exemplars(NamedTuple):
    """The exemplars' (N, D) unit embeddings, (N,) unadjusted primary scores and (N,) group indices."""

    vectors: Tensor
    scores: Tensor
    groups: Tensor


class ExemplarScorer(FittedModule):
    """max(s, f(log Σ exp(2.5 e - d))) over G groups with offsets d, for (N,) base scores s and (N, G) evidence e.

    e = c + 0.75 max(s, -2), where c is the cosine to a group's centroid, and s, c and e are z-scores among ID images.

    The maximum is the union of two tests. f is increasing and piecewise linear, and is fitted so that at any
    false-alarm rate the second test adds `EXEMPLAR_FALSE_ALARM_FRACTION` of it, and the base score keeps the rest.
    """

    centroids: Tensor
    group_offsets: Tensor
    evidence_knots: Tensor
    score_knots: Tensor

    def __init__(self, group_names: Sequence[str]) -> None:
        super().__init__()
        self.group_names = tuple(group_names)
        self.score_standardizer, self.cosine_standardizer = Standardizer(), Standardizer()
        self.evidence_standardizer = Standardizer()

    @property
    def reasons(self) -> tuple[str, ...]:
        return tuple("like reviewed examples" + (f" of {name}" if name else "") for name in self.group_names)

    def fit(self, exemplars: Exemplars, id_scores: Tensor, id_cosines: Tensor) -> Self:
        """Fit on the `exemplars`, and on the out-of-fold (N,) scores and (N, G) cosines of ID images."""
        vectors, scores, groups = exemplars
        group_count = len(self.group_names)
        self.score_standardizer.fit(id_scores)
        self.cosine_standardizer.fit(id_cosines)
        self.evidence_standardizer.fit(self._compute_raw_evidence(id_scores, id_cosines))
        # Leave-one-out centroids give each exemplar the cosine that a new image of its group would have.
        sums = torch.zeros(group_count, vectors.shape[1]).index_add(0, groups, vectors)
        cosines = torch.cosine_similarity(vectors, sums[groups] - vectors)[:, None].expand(-1, group_count)
        # Exemplars tend to be the most obvious cases, and it is the milder ones of their group that must be detected.
        scores = scores.minimum(self.score_standardizer.center + _MAX_EXEMPLAR_Z_SCORE * self.score_standardizer.scale)
        evidence = self.evidence_standardizer(self._compute_raw_evidence(scores, cosines))
        by_group = (evidence[groups == group, group] for group in range(group_count))
        offsets = [e.quantile(0.5).clamp(min=_MIN_GROUP_OFFSET) + _SMALL_GROUP_PENALTY / len(e) for e in by_group]
        self.register_buffers(centroids=compute_unit_centroids(vectors, groups), group_offsets=torch.stack(offsets))
        return self._fit_knots(id_scores, id_cosines)

    def recalibrate(self, id_scores: Tensor, id_cosines: Tensor) -> "ExemplarScorer":
        """Return a scorer with the same groups, whose fraction of the false alarms holds on these other ID images."""
        scorer = ExemplarScorer(self.group_names).restore_buffers(self.state_dict())
        return scorer._fit_knots(id_scores, id_cosines)

    def _fit_knots(self, id_scores: Tensor, id_cosines: Tensor) -> Self:
        """Store the thresholds of both tests at each of `_KNOT_RATES`. Images that fail the first do not count for
        the second."""
        scores, evidence = id_scores.numpy(), self.compute_group_logits(id_scores, id_cosines).logsumexp(1).numpy()
        knots = []
        for rate in _KNOT_RATES:
            score_knot = _estimate_threshold(scores, (1 - EXEMPLAR_FALSE_ALARM_FRACTION) * rate, scores.std())
            remaining = np.where(scores > score_knot, evidence.min(), evidence)
            evidence_knot = _estimate_threshold(remaining, EXEMPLAR_FALSE_ALARM_FRACTION * rate, evidence.std())
            knots.append([evidence_knot, score_knot])
        evidence_knots, score_knots = torch.tensor(knots).T
        self.register_buffers(evidence_knots=evidence_knots + _MIN_KNOT_SPACING * torch.arange(len(knots)))
        self.register_buffers(score_knots=score_knots)
        return self

    def _compute_raw_evidence(self, scores: Tensor, cosines: Tensor) -> Tensor:
        # A detector may score the exemplars below every ID image, which must not cancel their similarity.
        z_scores = self.score_standardizer(scores).clamp(min=-HIGH_Z_SCORE)
        return self.cosine_standardizer(cosines) + _BASE_SCORE_WEIGHT * z_scores[:, None]

    def compute_group_logits(self, scores: Tensor, cosines: Tensor) -> Tensor:
        """Return the (N, G) terms 2.5 e - d."""
        evidence = self.evidence_standardizer(self._compute_raw_evidence(scores, cosines))
        return EVIDENCE_SLOPE * evidence - self.group_offsets

    def _map_to_scores(self, evidence: Tensor) -> Tensor:
        """Return f of (N,) `evidence`. Outside the knots, f has its mean slope."""
        knots, values = self.evidence_knots, self.score_knots
        fractions = ((evidence[:, None] - knots[:-1]) / (knots[1:] - knots[:-1])).clamp(0, 1)
        excess = (evidence - knots[-1]).relu() - (knots[0] - evidence).relu()
        mean_slope = (values[-1] - values[0]) / (knots[-1] - knots[0])
        return values[0] + (fractions * (values[1:] - values[:-1])).sum(1) + mean_slope * excess

    def adjust_scores(self, scores: Tensor, cosines: Tensor) -> tuple[Tensor, Tensor]:
        """Return the (N,) adjusted scores, in the units of `scores`, and the (N,) dominant groups, -1 for none."""
        logits = self.compute_group_logits(scores, cosines)
        exemplar_scores = self._map_to_scores(logits.logsumexp(1))
        # A very high base score is evidence for every group, so the dominant one must also have a high cosine.
        is_similar = self.cosine_standardizer(cosines) > HIGH_Z_SCORE
        dominant_groups = logits.masked_fill(~is_similar, -torch.inf).argmax(1)
        return scores.maximum(exemplar_scores), dominant_groups.where(is_similar.any(1), -1)

    def forward(self, scores: Tensor, embeddings: Tensor) -> tuple[Tensor, Tensor]:
        return self.adjust_scores(scores, embeddings @ self.centroids.T)


def _estimate_threshold(values: np.ndarray, rate: float, std: float) -> float:
    """Return the value that a new draw exceeds with probability `rate`. Past the largest, the tail is Gaussian."""
    from scipy.special import ndtri

    supported_rate = max(rate, 1 / (len(values) + 1))
    quantile = np.quantile(values, 1 - supported_rate, method="weibull")
    return float(quantile + std * (ndtri(supported_rate) - ndtri(rate)))
