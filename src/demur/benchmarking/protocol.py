"""The schema and validation of a protocol: a TOML file of datasets, tasks and comparisons."""

import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import field, replace
from itertools import product
from pathlib import Path
from typing import Any, cast

from pydantic import ConfigDict, NonNegativeInt, ValidationError
from pydantic.dataclasses import dataclass

from demur.data.patients import compile_group_pattern
from demur.detectors.perturbation import GridSearchDetector
from demur.detectors.registry import DETECTORS
from demur.errors import DemurError, check_choice, describe_exception, find_closest_match, format_list
from demur.fitting.options import FitOptions
from demur.models.torch.architectures import DEFAULT_BACKBONE, resolve_backbone_architecture
from demur.options import FittingKeywords, RuntimeKeywords
from demur.training.recipes import RECIPES

BUILTIN_PROTOCOL_DIRECTORY = Path(__file__).with_name("protocols")
OCCLUSION_PREFIX = "box:"
_TRAINING_KEYS = ("epochs", "learning_rate")
_STRICT_CONFIG = ConfigDict(extra="forbid", coerce_numbers_to_str=True)


@dataclass(frozen=True, config=_STRICT_CONFIG)
class DatasetSpec:
    """A dataset, with paths relative to the data directory. `source` and `expected` are shown if it is missing."""

    path: str
    test: str | None = None
    images: str | None = None
    label_column: str | None = None
    group_pattern: str | None = None
    metadata: list[str] = field(default_factory=list)
    test_share: float = 0.2
    layout: str = "auto"
    centres: list[int] = field(default_factory=list)
    url: str | None = None
    md5: str | None = None
    source: str = ""
    expected: str = ""


@dataclass(frozen=True, config=_STRICT_CONFIG)
class BenchmarkTask:
    """An in-distribution dataset (`known`), whose `hold_out` classes are novel and whose `without` classes are unused.

    `unknown` maps each OOD set's name to datasets, paths, or `box:FRACTION` for occluded ID test images.
    """

    name: str
    known: str
    hold_out: list[str] = field(default_factory=list)
    without: list[str] = field(default_factory=list)
    unknown: dict[str, str | list[str]] = field(default_factory=dict)
    accuracy_on: list[str] = field(default_factory=list)
    outliers: str | None = None
    submission: str | None = None
    options: dict[str, Any] = field(default_factory=dict)

    def get_ood_sets(self) -> dict[str, list[str]]:
        return {name: [sources] if isinstance(sources, str) else sources for name, sources in self.unknown.items()}

    def list_ood_sources(self) -> list[str]:
        return [source for sources in self.get_ood_sets().values() for source in sources]


@dataclass(frozen=True, config=_STRICT_CONFIG)
class Comparison:
    """A grid of task × backbone × recipe × seed. The recipe `fit` trains nothing; `own` is a recipe's own detector."""

    backbones: list[str] = field(default_factory=lambda: [DEFAULT_BACKBONE])
    recipes: list[str] = field(default_factory=lambda: ["fit"])
    detectors: list[str] = field(default_factory=lambda: ["own"])
    unbiased: list[str] = field(default_factory=list)
    seeds: list[int] = field(default_factory=lambda: [0, 1, 2])
    tasks: list[str] = field(default_factory=list)
    options: dict[str, Any] = field(default_factory=dict)
    label: str = ""
    curve_every: NonNegativeInt = 0  # the epochs between measurements of the energy score's AUROC


@dataclass(frozen=True, config=_STRICT_CONFIG)
class PublishedTable:
    """Results from a paper, shown next to the measured ones."""

    title: str
    rows: list[list[Any]]


@dataclass(frozen=True, config=_STRICT_CONFIG)
class Experiment:
    """One cell of a comparison's grid: a guard to fit and evaluate. The manual calls it a run."""

    task: BenchmarkTask
    backbone: str
    recipe: str
    seed: int
    detectors: list[str]
    unbiased: list[str]
    options: dict[str, Any]
    label: str
    curve_every: int = 0

    @property
    def name(self) -> str:
        return " ".join(filter(None, [self.task.name, self.backbone, self.recipe, self.label, f"seed {self.seed}"]))


@dataclass(frozen=True, config=_STRICT_CONFIG)
class BenchmarkProtocol:
    """The contents of a protocol file."""

    name: str
    description: str = ""
    datasets: dict[str, DatasetSpec] = field(default_factory=dict)
    tasks: list[BenchmarkTask] = field(default_factory=list)
    compare: list[Comparison] = field(default_factory=lambda: [Comparison()])
    published: list[PublishedTable] = field(default_factory=list)
    checkpoints: bool = True

    def get_dataset(self, name: str) -> DatasetSpec:
        """Return the dataset declared as `name`; an undeclared name is taken as a path."""
        return self.datasets.get(name) or DatasetSpec(name)

    def iter_experiments(self) -> Iterator[Experiment]:
        for grid in self.compare:
            tasks = [task for task in self.tasks if task.name in grid.tasks or not grid.tasks]
            for seed, task, backbone, recipe in product(grid.seeds, tasks, grid.backbones, grid.recipes):
                recipe_detector = "fusion" if recipe == "fit" else RECIPES[recipe].score
                detectors = list(dict.fromkeys(recipe_detector if name == "own" else name for name in grid.detectors))
                options = grid.options | task.options
                if not needs_training(recipe):
                    options = {key: value for key, value in options.items() if key not in _TRAINING_KEYS}
                yield Experiment(
                    task, backbone, recipe, seed, detectors, grid.unbiased, options, grid.label, grid.curve_every
                )


def needs_training(recipe: str) -> bool:
    return recipe != "fit" and not RECIPES[recipe].frozen


def list_builtin_protocols() -> list[str]:
    return sorted(path.stem for path in BUILTIN_PROTOCOL_DIRECTORY.glob("*.toml"))


def read_protocol(name: str | Path) -> BenchmarkProtocol:
    """Return a built-in protocol by name, or the one in a TOML file, with all of its experiments validated."""
    builtin_names = list_builtin_protocols()
    path = BUILTIN_PROTOCOL_DIRECTORY / f"{name}.toml" if name in builtin_names else Path(name)
    if not path.is_file():
        raise DemurError(f"protocol {name} is neither a file nor one of {', '.join(builtin_names)}")
    try:
        protocol = BenchmarkProtocol(path.stem, **tomllib.loads(path.read_text(encoding="utf-8-sig")))
        _validate_protocol(protocol)
    except ValidationError as error:
        raise DemurError(f"protocol {path} is invalid:{format_list(map(_describe_error, error.errors()))}") from error
    except (ValueError, TypeError) as error:
        raise DemurError(f"protocol {path} is invalid: {describe_exception(error)}") from error
    return protocol


def build_fit_options(experiment: Experiment, runtime: RuntimeKeywords) -> FitOptions:
    """Return the options that fit an experiment's guard, which is calibrated only in the precision in use."""
    allowed_keys = [*FittingKeywords.__annotations__, *_TRAINING_KEYS, "weights"]
    for key in experiment.options.keys() - set(allowed_keys):
        raise DemurError(f"options has no key {key!r}; did you mean {find_closest_match(key, allowed_keys)!r}?")
    keywords = experiment.options | {name: value for name, value in runtime.items() if value is not None}
    keywords |= {"detectors": experiment.detectors, "hold_out": experiment.task.hold_out, "seed": experiment.seed}
    return replace(FitOptions.from_keywords(cast(FittingKeywords, keywords)), calibrate_all_precisions=False)


def _describe_error(error: Mapping[str, Any]) -> str:
    location = ".".join(map(str, error["loc"]))
    if error["type"] != "unexpected_keyword_argument":
        return f"{location}: {error['msg']}"
    schemas = {"datasets": DatasetSpec, "tasks": BenchmarkTask, "compare": Comparison, "published": PublishedTable}
    keys = schemas.get(error["loc"][0], BenchmarkProtocol).__annotations__
    return f"{location} is not a key; did you mean {find_closest_match(error['loc'][-1], keys)!r}?"


def _validate_protocol(protocol: BenchmarkProtocol) -> None:
    task_names = [task.name for task in protocol.tasks]
    if not task_names or len(set(task_names)) < len(task_names):
        raise DemurError(f"expected at least one [[tasks]] table, each with a unique name; got {task_names}")
    for dataset in protocol.datasets.values():
        check_choice("layout", dataset.layout, ("auto", "camelyon17"))
        if dataset.group_pattern is not None:
            compile_group_pattern(dataset.group_pattern)
        if dataset.url and not dataset.md5:
            raise DemurError(f"{dataset.path} has a url but no md5")
    tunable = [name for name, cls in DETECTORS.items() if issubclass(cls, GridSearchDetector)]
    choices = {"tasks": task_names, "recipes": ["fit", *RECIPES], "unbiased": tunable}
    for comparison, key in product(protocol.compare, choices):
        for name in getattr(comparison, key):
            check_choice(f"compare.{key}", name, choices[key])
    experiments = list(protocol.iter_experiments())
    if len({experiment.name for experiment in experiments}) < len(experiments):
        raise DemurError("two comparisons have a task, backbone, recipe and seed in common; give one a label")
    for experiment in experiments:
        _validate_experiment(experiment)


def _validate_experiment(experiment: Experiment) -> None:
    resolve_backbone_architecture(experiment.backbone)
    build_fit_options(experiment, {})
    task = experiment.task
    if experiment.options.keys() & {"tune_on", "calibrate_on"} or task.outliers in task.list_ood_sources():
        raise DemurError(f"{task.name}: nothing may be tuned or trained on a set that is reported; see `unbiased`")
    if "group_pattern" in experiment.options:
        raise DemurError(f"{task.name}: group_pattern belongs in [datasets.NAME], not in options")
    if experiment.recipe == "outlier-exposure" and not task.outliers:
        raise DemurError(f"{task.name}: the recipe outlier-exposure requires the key `outliers`")
    if experiment.unbiased and len(task.unknown) < 2:
        raise DemurError(f"{task.name}: `unbiased` tunes on one `unknown` set and tests on the others, so it needs two")
    for source in task.list_ood_sources():
        if source.startswith(OCCLUSION_PREFIX) and not 0 < float(source.removeprefix(OCCLUSION_PREFIX)) < 1:
            raise DemurError(f"{task.name}: the occluded fraction in {source!r} must be between 0 and 1")
