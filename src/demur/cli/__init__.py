"""The command line. It holds no logic, and imports torch only once a command runs."""

import ctypes
import gc
import logging
import os
import sys
import warnings
from contextlib import nullcontext

from demur.errors import DemurError, describe_exception, use_cli_syntax
from demur.utils.distributed import is_launched_by_torchrun, use_process_group

EXIT_ROW_ERRORS, EXIT_FAILURE, EXIT_INTERRUPTED = 1, 2, 130
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_GC_THRESHOLD = 50_000
_STREAMING_COMMANDS = frozenset({"score", "serve"})  # their memory use must not grow with the input


def configure_allocator() -> None:
    """Stop glibc from returning each feature map to the system and faulting it in again, at 10% of the run time."""
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 256 << 20)


def raise_gc_threshold() -> None:
    """Collect garbage less often, since each collection scans the many objects that importing torch creates.

    The collection at exit stays enabled: without it, Triton reports its objects as leaked.
    """
    gc.set_threshold(_GC_THRESHOLD)


def main() -> None:
    """Run a command. An error prints one message and exits with status 2; `DEMUR_DEBUG=1` shows the traceback."""
    from demur.cli.app import app

    is_debug, is_sharded = bool(os.environ.get("DEMUR_DEBUG")), is_launched_by_torchrun()
    logger = logging.getLogger("demur")
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.ERROR if is_sharded and os.environ["RANK"] != "0" else logging.INFO)
    if not is_debug:  # the warnings of decoders and the hub client repeat what rows and messages report
        warnings.simplefilter("ignore")
        logging.getLogger().addHandler(logging.NullHandler())
        logger.propagate = False
        os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    configure_allocator()
    if _STREAMING_COMMANDS.isdisjoint(sys.argv[1:2]):
        raise_gc_threshold()
    try:
        with use_cli_syntax(), use_process_group() if is_sharded else nullcontext():
            app(prog_name="demur")
    except KeyboardInterrupt:
        sys.exit(EXIT_INTERRUPTED)
    except Exception as error:
        if is_debug:
            raise
        print(f"Error: {_format_error(error)}", file=sys.stderr)
        sys.exit(EXIT_FAILURE)


def _format_error(error: Exception) -> str:
    if isinstance(error, DemurError | OSError):
        return str(error)
    if isinstance(error, MemoryError) or "out of memory" in str(error) or "allocate memory" in str(error):
        return "out of memory; lower --batch-size or --size"
    return f"{type(error).__name__}: {describe_exception(error)} (DEMUR_DEBUG=1 shows the traceback)"
