"""The screening of reviews by `learn`: feature outliers and misspelled class names."""

import shutil

import numpy as np
import pytest
import torch
from embedding_population import EmbeddingPopulation

import demur
from demur import DemurError
from demur.incremental.screening import compute_separation
from demur.incremental.spelling import NameRelation, compare_names, count_edits

CLASS_NAMES = ["neutrophil", "grade3", "hypochromic"]


@pytest.fixture
def population():
    population = EmbeddingPopulation(3, 64, 4, seed=0)
    population.sample_known(300)  # the guard's training rows
    return population


@pytest.fixture(scope="module")
def vector_guard():
    vectors, _ = EmbeddingPopulation(3, 64, 4, seed=0).sample_known(300)
    return demur.fit((vectors, CLASS_NAMES * 100))


@pytest.mark.parametrize("scale", [30, 100, 1e15])
@pytest.mark.parametrize(("class_index", "name"), [(0, "neutrophil"), (5, "blast"), (5, None)])
def test_gross_outlier_is_left_out(class_index, name, scale, vector_guard, population, caplog):
    def learn_vectors(vectors):
        return vector_guard.learn((vectors, [name] * len(vectors))) if name else vector_guard.learn(unknown=vectors)

    vectors, _ = population.sample([class_index] * 9)
    vectors[4] *= scale
    learned, expected = learn_vectors(vectors), learn_vectors(np.delete(vectors, 4, 0))
    assert caplog.text.count("#4: its features are far") == 1
    test_vectors, _ = population.sample_known(60)
    np.testing.assert_allclose(learned.score(test_vectors)["score"], expected.score(test_vectors)["score"], atol=1e-4)


@pytest.mark.parametrize("name", ["neutrophil", "blast"])
@pytest.mark.parametrize("row_count", [1, 9])
def test_reviews_that_are_all_scaled_change_nothing(name, row_count, vector_guard, population):
    vectors = 100 * (1 + population.sample([0] * row_count)[0])
    learned, test_vectors = vector_guard.learn((vectors, [name] * row_count)), population.sample_known(30)[0]
    assert learned.score(test_vectors).equals(vector_guard.score(test_vectors))


def test_distant_new_class_is_learned_in_every_round(vector_guard, population):
    vectors = population.sample_novel(0, 30) + 3
    learned = vector_guard.learn((vectors[:6], ["blast"] * 6)).learn((vectors[6:7], ["blast"]))
    assert learned.memory.reviewed.size == 7
    assert set(learned.score(vectors[7:])["label"]) == {"blast"}


def select_most_unusual(guard, population, class_index, count):
    vectors, _ = population.sample([class_index] * 1000)
    return vectors[np.argsort(guard.score(vectors)["score"].to_numpy())[-count:]]


def test_unusual_images_of_a_known_class_are_kept(vector_guard, population):
    vectors = select_most_unusual(vector_guard, population, 0, 20)
    assert set(vector_guard.score(vectors)["decision"]) == {"defer"}
    assert vector_guard.learn((vectors, ["neutrophil"] * 20)).memory.reviewed.size == 20


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        *((name, "neutrophil", NameRelation.VARIANT) for name in ("Neutrophils", "neutro-phil", "néutrophil")),
        ("naevi", "naevus", NameRelation.VARIANT),
        ("band_cell", "Band cells", NameRelation.VARIANT),
        ("grade 3", "grade3", NameRelation.VARIANT),
        *((name, "neutrophil", NameRelation.MISSPELLING) for name in ("nuetrophil", "neutrofil", "neutroph1l")),
        ("bcc", "scc", NameRelation.MISSPELLING),
        ("grade3", "grade4", NameRelation.CONTRAST),
        ("type A", "type B", NameRelation.CONTRAST),
        ("CIN I", "CIN III", NameRelation.CONTRAST),
        ("HER2+", "HER2-", NameRelation.CONTRAST),
        ("hypochromic", "hyperchromic", NameRelation.CONTRAST),
        ("normal", "abnormal", NameRelation.CONTRAST),
        ("myelocyte", "metamyelocyte", None),
        ("basophil", "eosinophil", None),
        ("nv", "df", None),
        ("6", "7", None),
    ],
)
def test_name_relations(first, second, expected):
    assert compare_names(first, second) is compare_names(second, first) is expected


def test_edit_distance_matches_textbook_values():
    pairs = [("kitten", "sitting"), ("ab", "ba"), ("ca", "abc"), ("", "abc"), ("flaw", "lawn")]
    assert [count_edits(*pair) for pair in pairs] == [3, 1, 3, 3, 2]


def test_separation_matches_its_definition():
    rows, reference, patients = torch.randn(7, 5) + 0.5, torch.randn(9, 5), np.array([0, 0, 1, 2, 2, 2, 3])
    is_ordered = [
        (rows[i] - reference[j]) @ (rows[patients != patients[i]].mean(0) - reference[np.arange(9) != j].mean(0)) > 0
        for i, j in np.ndindex(7, 9)
    ]
    assert compute_separation(rows, patients, reference) == pytest.approx(np.mean(is_ordered))


@pytest.mark.parametrize(
    ("class_index", "typo"), [(0, "neutrophils"), (0, "nuetrophil"), (1, "grade 3"), (2, "hypocromic")]
)
@pytest.mark.parametrize("row_count", [1, 20])
def test_typo_is_refused(class_index, typo, row_count, vector_guard, population):
    vectors = select_most_unusual(vector_guard, population, class_index, row_count)
    with pytest.raises(DemurError, match=rf"(?s)new_class='{typo}'.*'{typo}' .* like '{CLASS_NAMES[class_index]}'"):
        vector_guard.learn((vectors, [typo] * row_count))


def test_typo_on_misclassified_images_is_refused(vector_guard, population):
    with pytest.raises(DemurError, match="like 'neutrophil'"):
        vector_guard.learn((population.sample([1] * 20)[0], ["nuetrophil"] * 20))


def test_two_spellings_of_a_new_class_are_refused(vector_guard, population):
    for typo in ("blasts", "balst"):
        with pytest.raises(DemurError, match=f"'{typo}' is spelled nearly like 'blast'"):
            vector_guard.learn((population.sample_novel(0, 20), [typo] * 8 + ["blast"] * 12))


@pytest.mark.parametrize(("class_index", "name"), [(1, "grade4"), (2, "hyperchromic"), (0, "neurophile")])
def test_features_decide_on_a_neighboring_name(class_index, name, vector_guard, population):
    assert vector_guard.learn((population.sample_novel(0, 20), [name] * 20)).classes[-1] == name
    with pytest.raises(DemurError, match=f"like '{CLASS_NAMES[class_index]}'"):
        vector_guard.learn((population.sample([class_index] * 20)[0], [name] * 20))


def test_user_model_refuses_a_typo_unless_confirmed(fit_user_model_guard, cell_images, tmp_path):
    guard = fit_user_model_guard()
    shutil.copytree(cell_images / "test" / "round", tmp_path / "rounds")
    with pytest.raises(DemurError, match="'rounds' is spelled nearly like 'round'"):
        guard.learn(tmp_path)
    assert guard.learn(tmp_path, new_class="Rounds").memory.exemplar_labels == ("rounds",)
