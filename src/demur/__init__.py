"""Out-of-distribution detection for medical image classifiers, with a conformal bound on the false-alarm rate."""

import os
from importlib import import_module
from typing import Any

import lazy_loader

# ONNX Runtime reads this variable when it is imported, and child processes inherit it. Without it, ONNX Runtime
# writes a device id to the user's cache directory and sends usage events to Microsoft.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

# The public names are in __init__.pyi. Each is imported on first use, so `demur --help` does not wait for torch.
_import_public_name, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> Any:
    return import_module("importlib.metadata").version("demur") if name == "__version__" else _import_public_name(name)
