"""Helpers that the tests of the file readers share."""

import numpy as np

from demur.io import registry
from demur.io.preprocessing import Preprocessing
from demur.io.reader import read_frames
from demur.io.records import Item

SIZE = (32, 48)
GRADIENT = np.linspace(0, 255, 32 * 48).round().astype(np.uint8).reshape(SIZE)


def decode(source, size=SIZE, **options):
    """Return all frames of `source`. `options` are fields of `Preprocessing`."""
    return list(read_frames(Item("input", source), Preprocessing(size, **options)))


def assert_decodes_to(source, expected_images, tolerance=0, **options):
    """Assert that `source` has one frame for each expected image, at most `tolerance` pixel values away from it."""
    frames = decode(source, expected_images[0].shape[:2], **options)
    assert [(frame.index, frame.error) for frame in frames] == [(index, "") for index in range(len(expected_images))]
    for frame, expected in zip(frames, expected_images, strict=True):
        assert np.abs(frame.pixels.astype(int) - np.atleast_3d(expected)).max() <= tolerance


def disable_workers(monkeypatch):
    """Decode every file in this process, because neither patches nor tracemalloc reach a worker."""
    monkeypatch.setattr(registry, "can_decode_in_process", lambda *_: True)
