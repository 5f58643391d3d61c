"""Frozen files of guard format 3, memory format 2 and exported format 3. Never regenerate them.

`updated` is an int8 guard after `learn` and `calibrate` at another site. `findings` is multi-label, around a user's
module. `strata` is a per-class guard whose memory holds only half of its calibration rows.
"""

import json
from pathlib import Path

import numpy as np
import pytest
from released_files import assert_scores_match, load_stored_weights
from tiny_model import TinyCNN

import demur

FIXTURES = Path(__file__).with_name("fixtures") / "format-3"
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())


@pytest.mark.parametrize("file_name", EXPECTED)
def test_frozen_file_scores_unchanged(file_name):
    path, expected = FIXTURES / file_name, EXPECTED[file_name]
    guard = demur.load(path, load_stored_weights(TinyCNN(), path) if file_name == "findings.demur" else None)
    inputs = np.load(FIXTURES / "inputs.npz")["embeddings" if path.stem == "strata" else "images"]
    table = guard.score(inputs, device="cpu", probabilities=True).drop(columns="path")
    assert guard.id == expected["id"]
    assert_scores_match(table, expected["scores"], "int8" if path.stem == "updated" else "fp32")
    if path.suffix == ".demur":
        comparison = demur.compare(guard, guard, device="cpu")
        assert (comparison["images"], comparison["notes"]) == (expected["memory_images"], [])
