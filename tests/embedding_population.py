"""Embeddings from Gaussian classes that share a covariance with a decaying spectrum, as a network's features have."""

import numpy as np


class EmbeddingPopulation:
    """Classes from index `class_count` on are novel. `separation` is a class mean's norm in standard deviations."""

    def __init__(self, class_count, dimension, separation, seed):
        self.class_count, self.rng = class_count, np.random.default_rng(seed)
        self.means = self.rng.normal(0, separation / np.sqrt(dimension), (class_count + 10, dimension))
        basis, _ = np.linalg.qr(self.rng.normal(size=(dimension, dimension)))
        self.transform = basis / np.sqrt(1 + np.arange(dimension))[:, None]

    def sample(self, class_indices):
        """Return one embedding for each class index, and the class names."""
        latent = self.rng.normal(self.means[class_indices])
        return (latent @ self.transform).astype(np.float32), [f"class {index:03}" for index in class_indices]

    def sample_known(self, row_count):
        return self.sample(np.arange(row_count) % self.class_count)

    def sample_novel(self, novel_index, row_count):
        return self.sample([self.class_count + novel_index] * row_count)[0]


def compute_deferral_rate(guard, inputs):
    return float((guard.score(inputs)["decision"] == "defer").mean())
