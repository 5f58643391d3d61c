"""Marks for tests that need particular hardware."""

import pytest
import torch

from demur.models.runtime import supports_bfloat16

requires_bfloat16 = pytest.mark.skipif(not supports_bfloat16(torch.device("cpu")), reason="the CPU has no bfloat16")
PRECISIONS = ["fp32", pytest.param("auto", marks=requires_bfloat16)]
