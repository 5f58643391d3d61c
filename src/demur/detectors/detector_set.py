"""The classifier heads together with their detectors: everything between an extractor's features and the scores."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from demur.detectors.base import Detector
from demur.detectors.exemplars import ExemplarScorer
from demur.models.classifier import ClassifierHeads, ModelSpec, Pipeline
from demur.models.extractor import ExtractorSession
from demur.models.features import Features
from demur.models.heads import ShrinkageLDA
from demur.stats.modules import copy_to_device


def get_extractor_features(model_spec: ModelSpec, detectors: Iterable[Detector | type[Detector]]) -> frozenset[str]:
    """Return the names of the features that the extractor must compute for the logits and `detectors`."""
    return model_spec.get_extractor_features({"logits"}.union(*(detector.required_features for detector in detectors)))


@dataclass(frozen=True)
class DetectorSet:
    """Fitted heads and detectors, on the CPU. `exemplar_scorer` adjusts the score of the first, primary detector."""

    model_spec: ModelSpec
    heads: ClassifierHeads
    detectors: Mapping[str, Detector]
    exemplar_scorer: ExemplarScorer | None = None

    @property
    def required_features(self) -> frozenset[str]:
        names = get_extractor_features(self.model_spec, self.detectors.values())
        return names | {"pooled_features"} if self.exemplar_scorer else names

    @property
    def lda(self) -> ShrinkageLDA:
        assert self.heads.lda is not None
        return self.heads.lda

    @property
    def reasons(self) -> tuple[str, ...]:
        """The primary detector's reasons for a high score, followed by the exemplar scorer's."""
        reasons = next(iter(self.detectors.values())).reasons
        return reasons + self.exemplar_scorer.reasons if self.exemplar_scorer else reasons


class DetectorSession(nn.Module):
    """A `DetectorSet` on one device, with the extractor session that input perturbation runs again."""

    def __init__(self, detector_set: DetectorSet, extractor_session: ExtractorSession, device: torch.device) -> None:
        super().__init__()
        self.pipeline = Pipeline(detector_set.model_spec, extractor_session, copy_to_device(detector_set.heads, device))
        self.detectors: Any = copy_to_device(nn.ModuleList(detector_set.detectors.values()), device)
        self.exemplar_scorer = detector_set.exemplar_scorer and copy_to_device(detector_set.exemplar_scorer, device)

    def forward(self, extractor_features: Features) -> tuple[Tensor, Tensor, Tensor]:
        return self.score_features(self.pipeline.heads(extractor_features))

    def score_features(self, features: Features) -> tuple[Tensor, Tensor, Tensor]:
        """Return the (N, columns) scores as in a `CalibrationTable`, the (N, C) probabilities, and the primary score's
        (N,) indices into `DetectorSet.reasons`. `features` must include the outputs of the heads."""
        probabilities = self.pipeline.compute_probabilities(features)
        if not self.detectors:  # `learn` may refit the heads alone
            return probabilities[:, :0], probabilities, torch.zeros(len(probabilities), dtype=torch.long)
        results = [detector.score_with_reasons(features, self.pipeline) for detector in self.detectors]
        scores, reason_indices = [score for score, _ in results], results[0][1]
        if self.exemplar_scorer is not None and (lda := self.pipeline.heads.lda):
            adjusted, group_ids = self.exemplar_scorer(scores[0], lda.compute_embeddings(features["pooled_features"]))
            scores = [adjusted, *scores[1:], scores[0]]
            reason_indices = reason_indices.where(group_ids < 0, len(self.detectors[0].reasons) + group_ids)
        return torch.stack(scores, 1), probabilities, reason_indices
