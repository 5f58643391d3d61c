"""The commands `serve` and `cases`."""

import sys
from functools import partial
from typing import Annotated, Any, cast

from typer import Argument, Option

from demur.cli.common import GuardOrExport, OutputCsv, UserModel, add_options
from demur.options import PolicyKeywords, RuntimeKeywords, ScoringKeywords
from demur.utils.outputs import write_csv, write_csv_rows


def _create_option(metavar: str, description: str, **limits: Any) -> Any:
    return Option(metavar=metavar, help=description, rich_help_panel="Storing cases", **limits)


@add_options("per", PolicyKeywords, RuntimeKeywords)
def run_serve(
    guard: GuardOrExport,
    port: Annotated[int, Option(metavar="N", min=0, max=65535, help="The port to listen on.")] = 8000,
    host: Annotated[str, Option(metavar="ADDRESS", help="Any but loopback needs a token.")] = "127.0.0.1",
    token: Annotated[str | None, Option(envvar="DEMUR_TOKEN", metavar="TEXT", help="Clients' bearer token.")] = None,
    max_upload: Annotated[float, Option(metavar="MB", min=0.001, help="The largest request.")] = 100,
    max_waiting: Annotated[int, Option(metavar="N", min=1, max=1024, help="Concurrent requests; more get 429.")] = 32,
    store: Annotated[str | None, _create_option("DIR", "Store each decision as a case, and serve /review.")] = None,
    dicom_port: Annotated[int | None, _create_option("N", "Receive DICOM on this port.", min=0, max=65535)] = None,
    ae_title: Annotated[str, _create_option("TITLE", "The receiver's AE title.")] = "DEMUR",
    allow_sender: Annotated[
        list[str] | None, _create_option("[TITLE@]ADDRESS", "An allowed DICOM sender; repeatable. Default: loopback.")
    ] = None,
    watch: Annotated[str | None, _create_option("DIR", "Ingest the files that appear in this directory.")] = None,
    quiet_for: Annotated[
        float, _create_option("SECONDS", "Decide a series after this long with no slice.", min=0)
    ] = 30,
    sample: Annotated[float, _create_option("RATE", "The fraction of accepted cases to review.", min=0, max=1)] = 0.02,
    retention: Annotated[float | None, _create_option("DAYS", "Delete older cases. Default: keep them.", min=0)] = None,
    model: UserModel = None,
    **keywords: Any,
) -> None:
    """Score uploads over HTTP, with a page to drop an image on. With --store, also ingest studies and reviews."""
    from demur.inference.predictor import load_predictor
    from demur.server import launcher
    from demur.server.ingestion.worker import CaseStoreOptions

    per, load = keywords.pop("per", "image"), partial(load_predictor, guard, model)
    options = CaseStoreOptions(store, dicom_port, ae_title, allow_sender or (), watch, quiet_for, sample, retention)
    launcher.serve(load, host, port, token, max_upload, max_waiting, cast(ScoringKeywords, keywords), per, options)


def run_cases(
    store: Annotated[str, Argument(metavar="DIR", help="A store made by serve --store. The service may be running.")],
    output: OutputCsv = None,
    replaced: Annotated[bool, Option("--replaced", help="Also list decisions that a late slice replaced.")] = False,
) -> None:
    """List the cases of a store, with their reviews."""
    from demur.cases.repository import CaseRepository
    from demur.cli import files

    repository = CaseRepository(store)
    if output_path := files.check_output(output, store):
        write_csv(output_path, *repository.list_cases(replaced))
    else:
        write_csv_rows(sys.stdout, *repository.list_cases(replaced))
