"""demur computes in IEEE float32 under any of torch's global precision settings, and leaves them as it found them."""

import warnings
from operator import attrgetter

import numpy as np
import pytest
import torch

from demur.models.torch.onnx_export import export_function
from demur.models.torch.session import use_precision
from demur.utils.onnx_runtime import OnnxRunner

OPERATORS = ["cudnn.conv", "cudnn.rnn", "cuda.matmul", "mkldnn.conv", "mkldnn.matmul"]
SETTINGS = [
    ("fp32_precision", "none"),
    ("fp32_precision", "ieee"),
    ("fp32_precision", "tf32"),
    ("cudnn.conv.fp32_precision", "ieee"),
    ("cudnn.allow_tf32", False),
    ("cuda.matmul.allow_tf32", True),
    ("mkldnn.conv.fp32_precision", "bf16"),
]


def read_setting(name):
    try:
        return attrgetter(name)(torch.backends)
    except RuntimeError:
        return "raises"


def read_settings():
    names = [f"{operator}.fp32_precision" for operator in OPERATORS] + ["cudnn.allow_tf32", "cuda.matmul.allow_tf32"]
    return {name: read_setting(name) for name in names}


@pytest.fixture(params=SETTINGS, ids=str)
def caller_settings(request, monkeypatch):
    """Apply one setting as a caller would, and return what torch then reports."""
    if not hasattr(torch.backends, "_get_fp32_precision_state"):
        pytest.skip("this version of torch cannot restore its settings for later tests")
    original, restore_state = torch.backends._get_fp32_precision_state(), torch.backends._set_fp32_precision_state
    owner, _, attribute = f"backends.{request.param[0]}".rpartition(".")
    with warnings.catch_warnings(action="ignore"):
        setattr(attrgetter(owner)(torch), attribute, request.param[1])
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    yield read_settings()
    restore_state(original)


@pytest.mark.parametrize("has_snapshot", [True, False])
def test_cuda_forward_pass_uses_ieee_and_restores_settings(has_snapshot, caller_settings, monkeypatch):
    if not has_snapshot:
        monkeypatch.delattr(torch.backends.m, "_get_fp32_precision_state")
    with use_precision(torch.device("cuda"), "fp32"):
        assert {read_setting(f"{operator}.fp32_precision") for operator in OPERATORS} == {"ieee"}
        assert torch.backends.cudnn.deterministic
    assert read_settings() == caller_settings


def test_onnx_export_works_and_restores_settings(caller_settings):
    graph = export_function(lambda inputs: {"y": inputs["x"] * 2}, {"x": torch.ones(1, 2)}).SerializeToString()
    assert OnnxRunner(graph, 1)({"x": np.ones((1, 2), np.float32)})["y"].tolist() == [[2, 2]]
    assert read_settings() == caller_settings
