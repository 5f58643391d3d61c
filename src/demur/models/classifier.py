"""A classifier: an extractor, the heads that follow it, and its classes."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor, nn

from demur.data.classes import Classes
from demur.models import heads
from demur.models.extractor import Extractor, ExtractorSession, LinearHead
from demur.models.features import Features


@dataclass(frozen=True)
class ModelSpec:
    """The properties of a model that a detector can depend on.

    With `has_cosine_classifier` that head computes the logits; with `uses_classifier_features`, the final features too.
    """

    class_count: int
    multi_label: bool
    layer_channels: Mapping[str, tuple[int, ...]]
    feature_names: frozenset[str]
    has_linear_head: bool
    has_gradients: bool
    has_cosine_classifier: bool
    uses_classifier_features: bool

    @classmethod
    def from_extractor(cls, extractor: Extractor, classes: Classes, has_cosine_classifier: bool) -> Self:
        capabilities = extractor.capabilities
        head_features = heads.COSINE_CLASSIFIER_OUTPUTS | ({"features"} if has_cosine_classifier else set())
        return cls(
            len(classes),
            classes.multi_label and capabilities.output_count != 1,  # a single logit expands to a softmax over two
            capabilities.layer_channels,
            heads.LDA_FEATURES.union(capabilities.layer_channels, capabilities.other_features, head_features),
            has_linear_head=has_cosine_classifier or extractor.get_linear_head() is not None,
            has_gradients=capabilities.has_gradients,
            has_cosine_classifier=has_cosine_classifier,
            uses_classifier_features=has_cosine_classifier and "features" not in capabilities.other_features,
        )

    @property
    def derived_features(self) -> frozenset[str]:
        """The features that the heads compute from the pooled features."""
        if not self.has_cosine_classifier:
            return heads.LDA_FEATURES
        final_features = ["features"] if self.uses_classifier_features else []
        return heads.LDA_FEATURES.union(heads.COSINE_CLASSIFIER_OUTPUTS, final_features)

    def get_extractor_features(self, required_features: Collection[str]) -> frozenset[str]:
        """Return the features that the extractor must compute for `required_features` to exist after the heads."""
        sources = {heads.CLASSIFIER_FEATURES: "features"} | dict.fromkeys(self.derived_features, "pooled_features")
        return frozenset(sources.get(name, name) for name in required_features)


class ClassifierHeads(nn.Module):
    """The modules after the extractor: the LDA if anything reads it, the cosine classifier if the model has no head,
    and the logistic head if a detector reads a backbone's final features."""

    def __init__(
        self,
        lda: heads.ShrinkageLDA | None = None,
        cosine_classifier: heads.CosineClassifier | None = None,
        logistic_head: heads.LogisticHead | None = None,
    ) -> None:
        super().__init__()
        self.lda, self.cosine_classifier, self.logistic_head = lda, cosine_classifier, logistic_head

    def get_linear_head(self, required_features: Collection[str]) -> LinearHead | None:
        """Return the fitted head on the final features among `required_features`, or None if the model has its own."""
        head = self.logistic_head if self.logistic_head and "features" in required_features else self.cosine_classifier
        return head.get_linear_head() if head else None

    def forward(self, features: Features) -> Features:
        if self.logistic_head and "features" in features:
            features = features | {heads.LOGISTIC_LOGITS: self.logistic_head(features["features"])}
        if self.lda is None or "pooled_features" not in features:
            return features
        whitened = self.lda(features["pooled_features"])
        classifier_outputs = self.cosine_classifier(whitened) if self.cosine_classifier else {}
        return classifier_outputs | features | self.lda.compute_features(whitened)


class Pipeline(nn.Module):
    """An extractor session and its heads on one device, which map a batch to all features."""

    def __init__(self, model_spec: ModelSpec, session: ExtractorSession, classifier_heads: ClassifierHeads) -> None:
        super().__init__()
        self.model_spec, self.extractor_session, self.heads = model_spec, session, classifier_heads

    def forward(self, batch: Tensor) -> Features:
        return self.heads(self.extractor_session(batch))

    def forward_inputs(self, images: Tensor, required_features: Collection[str] | None = None) -> Features:
        """Return the features of normalized, possibly perturbed, input; or only those behind `required_features`."""
        names = None if required_features is None else self.model_spec.get_extractor_features(required_features)
        return self.heads(self.extractor_session.forward_inputs(images, names))

    def compute_probabilities(self, features: Features) -> Tensor:
        """Return (N, classes) probabilities; or (N, 0) without logits, as when `learn` replays a user's model."""
        if (logits := features.get("logits")) is None:
            return features["pooled_features"][:, 0, :0]
        return logits.sigmoid() if self.model_spec.multi_label else logits.softmax(1)


@dataclass(frozen=True, eq=False)
class Classifier:
    """A fitted classifier on the CPU, as it is saved."""

    extractor: Extractor
    heads: ClassifierHeads
    classes: Classes

    @property
    def model_spec(self) -> ModelSpec:
        """Detectors fitted without a logistic head, as all in format 1 were, read the cosine classifier's features."""
        spec = ModelSpec.from_extractor(self.extractor, self.classes, self.heads.cosine_classifier is not None)
        return replace(spec, uses_classifier_features=spec.has_cosine_classifier and self.heads.logistic_head is None)
