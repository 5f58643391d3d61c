"""What the commands share: generated options, positional arguments, output and exit statuses."""

import inspect
from collections.abc import Callable, Collection
from functools import wraps
from typing import Annotated, Any

import typer
from typer import Argument, Option

from demur.cli import EXIT_ROW_ERRORS
from demur.errors import DemurError
from demur.options import OPTION_SPECS, FittingKeywords, ImageKeywords, PolicyKeywords, RuntimeKeywords, TableKeywords
from demur.utils import distributed

type Command = Callable[..., None]

_RUNTIME_PANEL = "Running the model"
_PANELS: dict[type, str] = {
    TableKeywords: "Tables",
    PolicyKeywords: "Deciding",
    ImageKeywords: "Preprocessing (default: the model's)",
    RuntimeKeywords: _RUNTIME_PANEL,
    FittingKeywords: "Fitting",
}

# These are assignments, since Typer does not resolve `type` aliases.
Data = Annotated[
    str, Argument(metavar="DATA", help="A directory with a subdirectory per class, a table, or a MedMNIST .npz.")
]
Inputs = Annotated[
    list[str], Argument(metavar="INPUT...", help="Files, directories, tables, MedMNIST files or embeddings.")
]
GuardFile = Annotated[str, Argument(metavar="GUARD", help="A file made by fit or train.")]
GuardOrExport = Annotated[str, Argument(metavar="GUARD", help="A file made by fit or train, or FILE.onnx by export.")]
OutputGuard = Annotated[str, Option("-o", "--output", metavar="GUARD", help="The guard file to write.")]
OutputCsv = Annotated[str | None, Option("-o", "--output", metavar="FILE.csv", help="Default: standard output.")]
OutputJson = Annotated[str | None, Option("--json", metavar="FILE", help="Write the metrics as JSON.")]
Report = Annotated[str | None, Option(metavar="FILE.html", help="Write a self-contained report.")]
ComparisonJson = Annotated[
    str | None, Option("--json", metavar="FILE", help="Write the comparison with the old guard as JSON.")
]
ComparisonReport = Annotated[
    str | None, Option(metavar="FILE.html", help="Write the comparison with the old guard as a report.")
]
UnknownSets = Annotated[
    list[str] | None, Option(metavar="NAME=INPUT", help="A set of out-of-distribution images; repeatable.")
]
NoImages = Annotated[bool, Option("--no-images", help="Include no images of the data in the report.")]
NoPaths = Annotated[bool, Option("--no-paths", help="Include no file names in the report.")]
UserModel = Annotated[
    str | None,
    Option(metavar="FILE.py:FUNCTION", help="The architecture, if it is your own.", rich_help_panel=_RUNTIME_PANEL),
]


def add_options(*options: str | type, exclude: Collection[str] = ()) -> Callable[[Command], Command]:
    """Decorate a command with options from `OPTION_SPECS`, given by name or by their class of keywords.

    The command's `**keywords` receive only the options that the user set, so the Python defaults apply to the rest.
    """
    names = [name for option in options for name in ([option] if isinstance(option, str) else option.__annotations__)]
    generated = [_build_parameter(name) for name in names if name not in exclude]

    def decorate(command: Command) -> Command:
        @wraps(command)
        def run_command(**arguments: Any) -> None:
            unset = {parameter.name for parameter in generated if arguments[parameter.name] is None}
            command(**{name: value for name, value in arguments.items() if name not in unset})

        *explicit, _ = inspect.signature(command).parameters.values()
        run_command.__signature__ = inspect.Signature([*explicit, *generated])  # type: ignore[attr-defined]
        return run_command

    return decorate


def _build_parameter(name: str) -> inspect.Parameter:
    spec, flag = OPTION_SPECS[name], name.replace("_", "-")
    # A guard stores its policy, so a flag of the policy needs a negative form to override it.
    is_negatable = spec.cli_type is bool and name in PolicyKeywords.__annotations__
    option = Option(
        f"--{flag}/--no-{flag}" if is_negatable else f"--{flag}",
        metavar=spec.metavar,
        help=spec.help,
        show_default=False,
        rich_help_panel=next((title for group, title in _PANELS.items() if name in group.__annotations__), None),
    )
    annotation = Annotated[spec.cli_type | None, option]  # type: ignore[name-defined]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def parse_named_inputs(entries: list[str]) -> dict[str, list[str]]:
    """Return the paths of `NAME=INPUT` entries, grouped by name."""
    paths_by_name: dict[str, list[str]] = {}
    for entry in entries:
        name, _, path = entry.partition("=")
        if not name or not path:
            raise DemurError(f"--unknown {entry!r} must be NAME=INPUT, such as x-ray=other/chest")
        paths_by_name.setdefault(name, []).append(path)
    return paths_by_name


def print_result(text: str) -> None:
    """Print to standard output, in the main process only."""
    if distributed.is_main_process():
        print(text)


def exit_with_status(error_count: int) -> None:
    """End a command that processed all its inputs, of which `error_count` could not be scored."""
    raise typer.Exit(EXIT_ROW_ERRORS if error_count else 0)
