"""Seeded random chains of learn, calibrate, save, load and export, on embeddings and on a tiny network.

Every step's comparison must equal what `score` gives, and the false-alarm rate must hold after it.
"""

import numpy as np
import pytest
import torch
from embedding_population import EmbeddingPopulation
from PIL import Image

import demur
from demur.demo import synthetic
from demur.guard import get_comparison

STEPS = ("learn known", "learn unknown", "learn class", "calibrate", "reload", "export")


class EmbeddingSampler:
    """Samples inputs as arrays, and turns them into what `fit`, `learn` and `calibrate` take."""

    fit_options, supports_export = {}, False

    def __init__(self, seed, directory):
        self.population = EmbeddingPopulation(3, 32, 4, seed)

    def sample_known(self, count):
        return self.population.sample_known(count)

    def sample_novel(self, novel_index, count):
        return self.population.sample([3 + novel_index] * count)

    def to_data(self, inputs, labels):
        return inputs, labels


class ImageSampler:
    supports_export = True

    def __init__(self, seed, directory):
        self.rng, self.directory = np.random.default_rng(seed), directory
        precision = ("fp32", "int8")[seed % 2]
        self.fit_options = {"backbone": "test_resnet", "weights": "none", "size": 32, "precision": precision}

    def _sample(self, labels):
        return np.stack([synthetic.draw_image(label, self.rng, 32) for label in labels]), labels

    def sample_known(self, count):
        return self._sample([synthetic.ID_CLASSES[index % 3] for index in range(count)])

    def sample_novel(self, novel_index, count):
        return self._sample([(synthetic.SUBTLE_CLASS, synthetic.NOVEL_CLASS)[novel_index]] * count)

    def to_data(self, inputs, labels):
        directory = self.directory / str(self.rng.integers(2**62))
        for index, (pixels, label) in enumerate(zip(inputs, labels, strict=True)):
            (directory / label).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(directory / label / f"{index}.png")
        return directory


def count_changes(old, new, inputs):
    """Return the numbers of changed decisions and labels, from two calls of `score`."""
    old_rows, new_rows = old.score(inputs), new.score(inputs)
    return [int((old_rows[column] != new_rows[column]).sum()) for column in ("decision", "label")]


def select_stored_inputs(inputs, *guards):
    """Return the inputs whose features are in any guard's memory."""
    names = "fitting", "tuning", "calibration", "reviewed", "exemplars"
    samples = [getattr(guard.memory, name) for guard in guards for name in names]
    stored = torch.cat([sample.pooled_features.flatten(1) for sample in samples if sample.size])
    distances = torch.cdist(torch.from_numpy(guards[0].embed(inputs)).double(), stored.double()).amin(1)
    return inputs[(distances < 1e-3 * stored.std(0).norm()).numpy()]


def apply_step(step, guard, sampler, directory):
    """Return the next guard, and the inputs that the step used."""
    if step == "reload":
        guard.save(directory / "guard.demur")
        return demur.load(directory / "guard.demur"), []
    if step == "export":
        demur.export(guard, directory / "guard.onnx")
        return demur.load(directory / "guard.onnx"), []
    if step == "learn unknown":
        inputs, _ = sampler.sample_novel(0, 10)
        return guard.learn(unknown=inputs), [inputs]
    if step == "calibrate":
        inputs, labels = sampler.sample_known(240)
        return guard.calibrate(sampler.to_data(inputs, labels), random_sample=True), [inputs]
    inputs, labels = sampler.sample_known(9) if step == "learn known" else sampler.sample_novel(1, 12)
    return guard.learn(sampler.to_data(inputs, labels)), [inputs]


@pytest.mark.parametrize(("sampler_type", "seed_count", "step_count"), [(EmbeddingSampler, 4, 8), (ImageSampler, 2, 6)])
def test_comparisons_match_scoring_and_the_rate_holds(sampler_type, seed_count, step_count, tmp_path):
    false_alarm_rates, change_counts = [], []
    for seed in range(seed_count):
        sampler, rng = sampler_type(seed, tmp_path), np.random.default_rng(seed)
        inputs, labels = sampler.sample_known(240)
        guard, used_inputs = demur.fit(sampler.to_data(inputs, labels), **sampler.fit_options), [inputs]
        known = sampler.sample_known(400)[0]
        probe = np.concatenate([known[:60], *(sampler.sample_novel(index, 30)[0] for index in (0, 1))])
        steps = [step for step in STEPS if step != "export" or sampler.supports_export]
        for step in rng.permutation([*steps, *rng.choice(steps, step_count - len(steps))]):
            new, new_inputs = apply_step(step, guard, sampler, tmp_path)
            used_inputs += new_inputs
            comparison = demur.compare(guard, new, probe)
            change_counts.append(count_changes(guard, new, probe))
            assert [comparison.changed_decisions, comparison.changed_labels] == change_counts[-1], (seed, step)
            if new_inputs:
                comparison, stored_inputs = (
                    get_comparison(new),
                    select_stored_inputs(np.concatenate(used_inputs), guard, new),
                )
                expected = [len(stored_inputs), *count_changes(guard, new, stored_inputs)]
                actual = [comparison["images"], comparison.changed_decisions, comparison.changed_labels]
                assert actual == expected, (seed, step)
                assert new.info()["history"]["parent"] == guard.id
            else:
                assert change_counts[-1] == [0, 0], (seed, step)
            false_alarm_rates.append((new.score(known)["decision"] == "defer").mean())
            guard = guard if step == "export" else new
    assert np.sum(change_counts, 0).min() > 20
    # With 240 calibration images and 400 to test, one guard's rate has a standard deviation of 1.8 points.
    assert max(false_alarm_rates) < 0.1
    assert 0.025 < np.mean(false_alarm_rates) < 0.07
