"""The exemplar scorer of guards that learned in format 2, which keep their scores until they are updated."""

import torch
from torch import Tensor

from demur.detectors.exemplars import EVIDENCE_SLOPE, HIGH_Z_SCORE, ExemplarScorer


class ExemplarScorerV2(ExemplarScorer):
    """log(exp(s + 1.5 relu(s - 2)) + Σ exp(2.5 e - d)), in the notation of `ExemplarScorer`. It has no knots."""

    def adjust_scores(self, scores: Tensor, cosines: Tensor) -> tuple[Tensor, Tensor]:
        z_scores = self.score_standardizer(scores)[:, None]
        base_logits = z_scores + (EVIDENCE_SLOPE - 1) * (z_scores - HIGH_Z_SCORE).relu()
        logits = torch.cat([base_logits, self.compute_group_logits(scores, cosines)], 1)
        is_eligible = torch.cat([torch.ones_like(z_scores), self.cosine_standardizer(cosines) - HIGH_Z_SCORE], 1) > 0
        dominant_groups = logits.masked_fill(~is_eligible, -torch.inf).argmax(1) - 1
        return self.score_standardizer.center + self.score_standardizer.scale * logits.logsumexp(1), dominant_groups
