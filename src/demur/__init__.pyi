from . import metrics as metrics
from .auditing.audit import audit as audit
from .benchmarking.runner import benchmark as benchmark
from .discovery.discover import discover as discover
from .errors import DemurError as DemurError
from .evaluation.drift import drift as drift
from .evaluation.evaluate import evaluate as evaluate
from .fitting.fit import fit as fit
from .guard import Guard as Guard
from .guard import compare as compare
from .guard import load as load
from .onnx_export import export as export
from .saliency import explain as explain
from .training.train import train as train
from .utils.distributed import use_process_group as use_process_group

__version__: str
