"""The result of a comparison, and the two ways to make one: on images, and on the guards' memories."""

from collections.abc import Mapping, Sequence
from datetime import date
from typing import TYPE_CHECKING, Any

from demur.comparison.images import compare_data, compare_unknown_set, load_compared_data
from demur.comparison.memory import MemoryComparison, MemoryUnavailableError, compare_memories, create_replayers
from demur.comparison.metrics import compute_max_differences, compute_overall_metrics, compute_set_metrics
from demur.comparison.records import ComparedSet, DecisionPair, GuardVersion
from demur.comparison.report import format_comparison, render_comparison_report
from demur.data.classes import join_findings
from demur.data.decoding import DecodedImages
from demur.data.sources import Inputs, load_ood_inputs
from demur.decision.records import PRIMARY_DETECTOR
from demur.errors import DemurError, format_option
from demur.io.preprocessing import FORM_DESCRIPTIONS
from demur.options import FilePath, ScoringKeywords, check_keywords
from demur.utils import distributed
from demur.utils.outputs import check_output_path, write_json, write_text

if TYPE_CHECKING:
    import pandas as pd

_DECISION_FIELDS = {"decision": "outcome", "label": "label", "p_value": "p_value", "reason": "reason"}
_ROW_COLUMNS = (
    *("set", "path", "frame", "true_label"),
    *(f"{side}_{name}" for name in _DECISION_FIELDS for side in ("old", "new")),
)


class Comparison(dict[str, Any]):
    """The metrics of a comparison, as a dictionary that prints as the table of `demur compare`.

    Each rate is a dictionary of `count`, `of`, `rate` from 0 to 1, and its 95% `interval` over patients.

    Attributes:
        max_differences: The largest change of a `probability`, a `p_value` and, relative to its spread, a `score`.
            It is empty if the guards have different classes.
    """

    def __init__(
        self,
        versions: Sequence[GuardVersion],
        precision_keys: Sequence[str],
        keywords: ScoringKeywords,
        compared: MemoryComparison,
        source: str,
        per: str = "image",
        data_name: str | None = None,
    ) -> None:
        old, new = versions
        classes = old.predictor.config.classes, new.predictor.config.classes
        overall = compute_overall_metrics(compared.sets, classes)
        super().__init__(
            old=_describe_version(old, precision_keys[0], keywords),
            new=_describe_version(new, precision_keys[1], keywords),
            date=date.today().isoformat(),
            source=source,
            data=data_name,
            per=per,
            images=overall["images"],
            changed_decisions=overall["changed_decisions"]["count"],
            changed_labels=overall["changed_labels"]["count"],
            overall=overall,
            sets={image_set.name: compute_set_metrics(image_set, classes) for image_set in compared.sets},
            out_of_fold=compared.out_of_fold and compute_set_metrics(compared.out_of_fold, classes),
            notes=compared.notes,
        )
        old_id_scores = old.predictor.config.calibration[precision_keys[0]].scores[:, PRIMARY_DETECTOR]
        has_same_classes = classes[0].names == classes[1].names
        self.max_differences = compute_max_differences(compared.sets, old_id_scores) if has_same_classes else {}
        self._preprocessing = new.predictor.preprocessing
        self._changed_sets = [
            image_set._replace(pairs=[pair for pair in image_set.pairs if pair.has_changed])
            for image_set in compared.sets
        ]

    def __str__(self) -> str:
        return format_comparison(self)

    @property
    def changed_decisions(self) -> int:
        """The number of images, in all sets, whose decision (`accept`, `defer` or `error`) differs."""
        return int(self["changed_decisions"])

    @property
    def changed_labels(self) -> int:
        """The number of images, in all sets, whose label differs, whether or not they are accepted."""
        return int(self["changed_labels"])

    @property
    def changed_rows(self) -> "pd.DataFrame":
        """One row for each image whose decision or label differs, with both guards' values."""
        import pandas as pd

        return pd.DataFrame(self._list_rows(), columns=list(_ROW_COLUMNS))

    @check_keywords
    def save_json(self, path: FilePath, *, paths: bool = True) -> None:
        """Write the metrics as JSON, with the changed rows under `changed_rows`.

        Args:
            path: The file to write.
            paths: Whether to include file names.
        """
        rows = self._list_rows() if paths else [row | {"path": None} for row in self._list_rows()]
        if distributed.is_main_process():
            write_json(check_output_path(path), self | {"data": self["data"] if paths else None, "changed_rows": rows})

    @check_keywords
    def save_report(
        self, path: FilePath, *, images: bool = True, paths: bool = True, title: str = "Guard comparison"
    ) -> None:
        """Write a self-contained HTML report. Without `images` and `paths`, nothing in it identifies a patient.

        Args:
            path: The file to write.
            images: Whether to show changed images.
            paths: Whether to show file names.
            title: The report's heading.
        """
        if distributed.is_main_process():
            page = render_comparison_report(self, self._changed_sets, self._preprocessing, images, paths, title)
            write_text(check_output_path(path), page)

    def _list_rows(self) -> list[dict[str, Any]]:
        return [_build_row(image_set.name, pair) for image_set in self._changed_sets for pair in image_set.pairs]


def _build_row(set_name: str, pair: DecisionPair) -> dict[str, Any]:
    true_label = None if pair.item.label is None else join_findings(pair.item.label)
    values = [getattr(decision, field) for field in _DECISION_FIELDS.values() for decision in (pair.old, pair.new)]
    row = set_name, pair.item.name or None, pair.frame_index, true_label, *values
    return dict(zip(_ROW_COLUMNS, row, strict=True))


def _describe_version(version: GuardVersion, precision_key: str, keywords: ScoringKeywords) -> dict[str, Any]:
    config = version.predictor.config
    return {
        "id": config.guard_id,
        "type": "exported file" if version.is_exported else "guard",
        "classes": list(config.classes.names),
        "detector": config.detectors[PRIMARY_DETECTOR],
        **version.predictor.build_policy_settings(keywords).to_metadata(config.classes),
        "precision": precision_key,
    }


def compare_update(old: GuardVersion, new: GuardVersion, new_images: DecodedImages, device: Any) -> Comparison:
    """Return the comparison of a guard with the one that `learn` or `calibrate` made of it from `new_images`."""
    keywords = ScoringKeywords(device=device)
    replayers = create_replayers(old, new, keywords)
    compared = compare_memories((old, new), replayers, new_images)
    source = "memory" if old.memory else "new calibration set"
    return Comparison((old, new), [replayer.precision_key for replayer in replayers], keywords, compared, source)


def compare_versions(
    old: GuardVersion,
    new: GuardVersion,
    data: Inputs | None,
    unknown: Mapping[str, Inputs],
    split: str | None,
    per: str,
    keywords: ScoringKeywords,
) -> Comparison:
    """Return the comparison on `data`, or on the memories if that is None, and on the `unknown` sets."""
    predictor, forms = new.predictor, [version.predictor.preprocessing.form for version in (old, new)]
    if forms[0] != forms[1]:
        old_form, new_form = (FORM_DESCRIPTIONS[form] for form in forms)
        raise DemurError(f"the old guard takes {old_form} and the new one {new_form}, so no input suits both")
    unknown_sources = {
        str(name): load_ood_inputs(inputs, predictor.build_table_options({})).select_split(split)
        for name, inputs in unknown.items()
    }
    compared, source, data_name = MemoryComparison([], None, []), "data", None
    if data is None:
        try:
            compared, precision_keys = _compare_stored_images(old, new, per, keywords)
            source = "memory and unknown sets" if unknown else "memory"
        except MemoryUnavailableError as error:
            if not unknown:
                raise
            compared.notes.append(f"No known image was compared, since {error.reason}. Give DATA to compare some.")
    if data is not None or unknown:
        jobs = old.predictor.create_job(None, keywords, per), predictor.create_job(None, keywords, per)
        precision_keys = [job.backend.precision_key for job in jobs]
        if data is not None:
            data_source = load_compared_data(data, predictor.build_table_options(keywords), predictor.config.classes)
            compared.sets.extend(compare_data(jobs, data_source.select_split(split)))
            data_name = data_source.name
        for name, unknown_source in unknown_sources.items():
            first_patient_id = 1 + max((int(image_set.patients.max()) for image_set in compared.sets), default=-1)
            compared.sets.append(compare_unknown_set(jobs, name, unknown_source, first_patient_id))
    compared = compared._replace(sets=_rename_colliding_sets(compared.sets))
    return Comparison((old, new), precision_keys, keywords, compared, source, per, data_name)


def _compare_stored_images(
    old: GuardVersion, new: GuardVersion, per: str, keywords: ScoringKeywords
) -> tuple[MemoryComparison, list[str]]:
    if per != "image":
        raise MemoryUnavailableError(f"{format_option('per', per)} needs whole files, and a memory holds single images")
    replayers = create_replayers(old, new, keywords)
    compared = compare_memories((old, new), replayers)
    if not compared.sets:
        raise MemoryUnavailableError("the memory is of format 1, which lacks the outputs of this guard's model")
    return compared, [replayer.precision_key for replayer in replayers]


def _rename_colliding_sets(sets: Sequence[ComparedSet]) -> list[ComparedSet]:
    """Return `sets` with distinct names. The user's sets come last, and keep theirs."""
    renamed: list[ComparedSet] = []
    for image_set in reversed(sets):
        while any(image_set.name == later.name for later in renamed):
            image_set = image_set._replace(name=f"{image_set.name} (DATA)")
        renamed.insert(0, image_set)
    return renamed
