"""The false-alarm rate when each patient contributes many correlated images."""

from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from benchmarks.common import TinyModel, open_cached_backbone, print_table
from benchmarks.simulation import simulate_false_alarm_rate
from demur import DemurError
from demur.data.sources import DataSource, load_labeled_data
from demur.data.splits import SplitMode
from demur.data.tables import TableOptions
from demur.fitting.fit import fit_backbone
from demur.fitting.options import FitOptions
from demur.utils.console import format_percent

SPLIT_MODES = {"cross-fitted": SplitMode.CROSS_FIT, "held out": SplitMode.TO_BE_TRAINED}
PATIENT_COUNTS = (5, 10, 19, 20, 30, 38, 60, 100, 200)
CORRELATIONS = (0, 0.5, 0.8)


def run_false_alarms(
    data: Annotated[Path | None, typer.Argument(help="Also leave out one slide at a time of DATA/colon.")] = None,
    repeats: int = 400,
    tiny_model: TinyModel = False,
) -> None:
    """Simulate the false-alarm rate through the real splits and policy, by patient count and correlation."""
    cohorts = list(product((False, True), CORRELATIONS))
    columns = [f"{'unequal' if is_unequal else 'equal'}, {correlation}" for is_unequal, correlation in cohorts]
    rows = [["Split", "Patients", *columns]]
    for (name, mode), count in product(SPLIT_MODES.items(), PATIENT_COUNTS):
        try:
            cells = [format_percent(simulate_false_alarm_rate(count, *cohort, mode, repeats)) for cohort in cohorts]
        except DemurError:
            cells = ["refused"] * len(cohorts)
        rows.append([name, str(count), *cells])
    print_table("Mean false-alarm rate in percent, at a target of 5%", rows)
    if data:
        _cross_validate_slides(data / "colon", tiny_model)


def _cross_validate_slides(directory: Path, tiny_model: bool) -> None:
    """Print the false-alarm rate on each slide of a guard that is fitted on the other slides."""
    table_options = TableOptions(group_column="taken_from")
    sources = [load_labeled_data(directory / name, table_options) for name in ("train.csv", "test.csv")]
    tiles, backbone = [tile for source in sources for tile in source.items], open_cached_backbone(tiny_model)
    options = replace(FitOptions.from_keywords({"false_alarm": 0.1}), calibrate_all_precisions=False)
    deferrals = []
    for slide in sorted({tile.groups for tile in tiles}):
        training = DataSource([tile for tile in tiles if tile.groups != slide])
        test = DataSource([tile for tile in tiles if tile.groups == slide])
        guard = fit_backbone(backbone, training, options, {"command": "fit"})
        deferrals.append(guard.score(test)["decision"] == "defer")
    slide_mean, tile_mean = np.mean([is_deferred.mean() for is_deferred in deferrals]), np.concatenate(deferrals).mean()
    print(f"\nColon at a target of 10%: {slide_mean:.1%} deferred as a mean over slides, {tile_mean:.1%} of all tiles")
