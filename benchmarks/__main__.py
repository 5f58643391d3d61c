"""Run one benchmark: `python -m benchmarks COMMAND NAME [ARGUMENTS]`. Add --help after NAME for its arguments."""

import argparse
import pkgutil
import sys
from collections.abc import Sequence

import typer

# Functions are imported on demand, because some need a library that is not installed by default.
BENCHMARKS = {
    "detection": {
        "broad": "broad:run_broad",
        "exemplars": "exemplars:run_exemplars",
        "grayscale": "grayscale:run_grayscale",
        "onnx": "onnx_model:run_onnx_model",
        "volumes": "volumes:run_volumes",
        "audit": "audit:run_audit_comparison",
        "saliency": "skin_guard:run_saliency",
    },
    "calibration": {
        "false-alarms": "false_alarms:run_false_alarms",
        "error-bound": "error_bound:run_error_bound",
        "intervals": "intervals:run_intervals",
        "drift": "skin_guard:run_drift",
        "precision": "agreement:run_precision",
        "export": "agreement:run_export",
    },
    "performance": {
        "release": "commands:run_release",
        "commands": "commands:run_commands",
        "archive": "commands:run_archive",
        "memory": "commands:run_memory",
        "detectors": "throughput:run_detectors",
        "sizes": "throughput:run_sizes",
        "formats": "throughput:run_formats",
        "watch": "throughput:run_watch",
        "fitting": "throughput:run_fitting",
        "training": "training:run_training",
        "audit": "audit:run_audit_scaling",
    },
    "service": {
        "load": "service:run_load",
        "crashes": "service:run_crashes",
        "queries": "service:run_queries",
    },
}


def main(arguments: Sequence[str]) -> None:
    """Run the benchmark that the first two arguments name. The others are parsed from its function's signature."""
    listing = "\n".join(f"{command}: {', '.join(names)}" for command, names in BENCHMARKS.items())
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description=__doc__, epilog=listing, formatter_class=argparse.RawTextHelpFormatter
    )
    commands = parser.add_subparsers(dest="command", required=True)
    for command, names in BENCHMARKS.items():
        commands.add_parser(command).add_argument("name", choices=names)
    selection = parser.parse_args(arguments[:2])
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    app.command()(pkgutil.resolve_name(f"benchmarks.{BENCHMARKS[selection.command][selection.name]}"))
    app(arguments[2:], prog_name=f"{parser.prog} {selection.command} {selection.name}")


if __name__ == "__main__":
    main(sys.argv[1:])
