"""The Typer application, with its commands in the order of `demur --help`."""

from typing import Annotated

import typer

import demur
from demur.cli import audit, compare, evaluate, export, fit, learn, score, serve

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(demur.__version__)
        raise typer.Exit


@app.callback()
def _parse_global_options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """Out-of-distribution detection for medical image classifiers: defer unfamiliar images to a person."""


for _command in (
    *(fit.run_demo, audit.run_audit, fit.run_fit, fit.run_train, score.run_score, audit.run_discover),
    *(
        learn.run_learn,
        compare.run_compare,
        evaluate.run_evaluate,
        export.run_info,
        learn.run_calibrate,
        score.run_explain,
    ),
    *(evaluate.run_drift, export.run_export, serve.run_serve, serve.run_cases, evaluate.run_benchmark),
    audit.run_preview,
):
    app.command(_command.__name__.removeprefix("run_"))(_command)
