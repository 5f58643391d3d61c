"""Aggregation of the frames of a file or series into one decision, and detection of a series' missing slices."""

import math
from array import array
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from demur.data.classes import Classes
from demur.decision.records import ScoredFrame
from demur.io.records import SlicePosition

_MAX_LENGTH_RATIO = 1.5
_MIN_PARALLEL_COSINE = 0.9999  # between the slice normals of one stack
_DEPTH_TOLERANCE_MM = 0.02
_MIN_GAP_RATIO = 1.5  # an interval this many times the smallest one has room for another slice
_MULTIPLE_TOLERANCE = 0.03  # how far a ratio of intervals may be from an integer


def aggregate_frames(
    frames: Iterable[ScoredFrame], per: str, detector_index: int, classes: Classes
) -> Iterator[ScoredFrame]:
    """Yield one frame for each image, file or series. Series may be interleaved, so they follow the whole input."""
    if per == "image":
        yield from frames
    elif per == "file":
        for _, file_frames in groupby(frames, lambda frame: frame.origin.position):
            aggregator = _FrameAggregator(detector_index, classes)
            for frame in file_frames:
                aggregator.add(frame)
            yield aggregator.finalize()
    else:
        aggregators: dict[str, _SeriesAggregator] = defaultdict(lambda: _SeriesAggregator(detector_index, classes))
        for frame in frames:
            aggregators[frame.origin.group_keys.series].add(frame)
        yield from (aggregator.finalize() for aggregator in aggregators.values())


def pool_probabilities(rows: ArrayLike, classes: Classes) -> tuple[float, ...]:
    """Return the C probabilities of a file or series, from the (frames, C) `rows`: their means, or for a multi-label
    model each finding's maximum, since a finding may show on one slice only, and the minimum of `No Finding`."""
    values = np.array(rows)
    if not classes.multi_label:
        return tuple(values.mean(0).tolist())
    return tuple(np.where(np.isin(classes.names, classes.findings), values.max(0), values.min(0)).tolist())


class _FrameAggregator:
    """Keeps the highest-scoring of the frames that get one decision, and the probabilities of all."""

    def __init__(self, detector_index: int, classes: Classes) -> None:
        self._detector_index, self._classes, self._frame_count = detector_index, classes, 0
        self._max_frame: ScoredFrame | None = None
        self._probabilities = array("d")  # row-major (frames, C)

    def add(self, frame: ScoredFrame) -> None:
        self._max_frame = max(self._max_frame or frame, frame, key=self._get_sort_key)
        self._frame_count += 1
        if frame.prediction:
            self._probabilities.extend(frame.prediction.probabilities)

    def _get_sort_key(self, frame: ScoredFrame) -> tuple[float, float]:
        """Errors sort highest. Ties between pixel outliers are broken by their scores, not by their input order."""
        if frame.prediction is None:
            return math.inf, math.inf
        return frame.prediction.get_effective_score(self._detector_index), frame.prediction.score

    def finalize(self) -> ScoredFrame:
        assert self._max_frame is not None
        if prediction := self._max_frame.prediction:
            rows = np.reshape(self._probabilities, (-1, len(prediction.probabilities)))
            prediction = replace(prediction, probabilities=pool_probabilities(rows, self._classes))
        return replace(self._max_frame, prediction=prediction, frame_count=self._frame_count)


class _SeriesAggregator(_FrameAggregator):
    """Also counts a duplicated slice once, and turns a series with a missing slice into an error."""

    def __init__(self, detector_index: int, classes: Classes) -> None:
        super().__init__(detector_index, classes)
        self._duplicate_keys: set[Hashable] = set()
        self._slices: list[SlicePosition] = []

    def add(self, frame: ScoredFrame) -> None:
        origin = frame.origin
        if origin.slice_position and origin.group_keys.series_uid:
            if key := origin.slice_position.get_duplicate_key(origin.frame_index, origin.group_keys.digest):
                if key in self._duplicate_keys:
                    return
                self._duplicate_keys.add(key)
            self._slices.append(origin.slice_position)
        super().add(frame)

    def finalize(self) -> ScoredFrame:
        frame = super().finalize()
        if not frame.error and (error := describe_missing_slices(self._slices)):
            return replace(frame, prediction=None, error=error)
        return frame


def find_similar_length_units(
    frame_count: int, frame_counts: np.ndarray, patients: np.ndarray, min_patients: int
) -> np.ndarray | None:
    """Return a mask of the calibration units with about `frame_count` frames, widened to the nearest lengths until it
    has `min_patients`. Return None if `frame_count` is over 1.5 times their median."""
    ratios = np.maximum(frame_counts / frame_count, frame_count / frame_counts)
    order = np.argsort(ratios, kind="stable")
    last_rank = np.sort(np.unique(patients[order], return_index=True)[1])[min_patients - 1]
    mask = ratios <= max(_MAX_LENGTH_RATIO, ratios[order[last_rank]])
    return mask if frame_count <= _MAX_LENGTH_RATIO * np.median(frame_counts[mask]) else None


class _SliceLocation(NamedTuple):
    """The images at one depth, in mm, along a stack's normal. `first_slice` has the lowest InstanceNumber."""

    depth: float
    image_count: int
    first_slice: SlicePosition


class _InstanceNumbers:
    """The distinct InstanceNumbers of a series as consecutive pairs, and those pairs that skip a number."""

    def __init__(self, slices: Sequence[SlicePosition]) -> None:
        numbers = sorted({image.instance_number for image in slices if image.instance_number is not None})
        self.pairs = set(pairwise(numbers))
        stride = math.gcd(*(high - low for low, high in self.pairs)) if len(numbers) > 2 else 1
        self.gaps = [(low, high) for low, high in pairwise(numbers) if high - low > stride]


def describe_missing_slices(slices: Sequence[SlicePosition]) -> str:
    """Return an error message if the tags of a series' distinct `slices` show that some are missing, or else "".

    No single tag is sufficient. InstanceNumber skips where a localizer took one, or rises in tens; positions repeat
    with each echo; and their spacing may change along a scan.
    """
    problem = next(_iter_problems(slices), None) if slices else None
    return f"the series is incomplete: {problem}" if problem else ""


def _iter_problems(slices: Sequence[SlicePosition]) -> Iterator[str]:
    declared = max(slices, key=lambda image: image.expected_count)
    if len(slices) < declared.expected_count:
        yield f"it has {len(slices)} of the {declared.expected_count} images that {declared.count_keyword} gives"
    numbers = _InstanceNumbers(slices)
    stacks = [locations for locations in map(_group_by_depth, _group_by_orientation(slices)) if len(locations) > 1]
    for locations in stacks:
        yield from _iter_position_gaps(locations, numbers)
    # If every location has equally many images, a skipped InstanceNumber did not belong to a slice.
    if not stacks or any(len({location.image_count for location in locations}) > 1 for locations in stacks):
        yield from (f"InstanceNumber jumps from {low} to {high}" for low, high in numbers.gaps)


def _group_by_orientation(slices: Sequence[SlicePosition]) -> list[list[SlicePosition]]:
    """Return the slices that have a position, as stacks of parallel slices."""
    stacks: list[list[SlicePosition]] = []
    for image in (image for image in slices if image.position):
        for stack in stacks:
            if abs(np.dot(stack[0].normal, image.normal)) > _MIN_PARALLEL_COSINE:
                stack.append(image)
                break
        else:
            stacks.append([image])
    return stacks


def _group_by_depth(stack: Sequence[SlicePosition]) -> list[_SliceLocation]:
    depths = np.array([image.position for image in stack]) @ stack[0].normal
    order, locations = np.argsort(depths), []
    for indices in np.split(order, np.flatnonzero(np.diff(depths[order]) > _DEPTH_TOLERANCE_MM) + 1):
        first_slice = min((stack[index] for index in indices), key=lambda image: image.instance_number or 0)
        locations.append(_SliceLocation(float(depths[indices[0]]), len(indices), first_slice))
    return locations


def _iter_position_gaps(locations: Sequence[_SliceLocation], numbers: _InstanceNumbers) -> Iterator[str]:
    intervals = [upper.depth - lower.depth for lower, upper in pairwise(locations)]
    min_interval = min(intervals) if len(intervals) > 1 else locations[0].first_slice.slice_spacing
    for index, (lower, upper) in enumerate(pairwise(location.first_slice for location in locations)):
        interval, adjacent = intervals[index], intervals[max(index - 1, 0) : index] + intervals[index + 1 : index + 2]
        if lower.slice_spacing != upper.slice_spacing:  # the scan continues with another slice thickness
            continue
        if not numbers.pairs or lower.instance_number is None or upper.instance_number is None:
            is_gap = _count_steps(interval, min_interval) > 1
        else:
            low, high = sorted((lower.instance_number, upper.instance_number))
            skips_number = any(low <= gap_start < high for gap_start, _ in numbers.gaps)
            step_count = _count_steps(interval, lower.slice_spacing)
            is_decimated = (low, high) in numbers.pairs and step_count == high - low > 1
            is_multiple = bool(adjacent) and all(_count_steps(interval, step) > 1 for step in adjacent)
            is_irregular = is_multiple and lower.acquisition_number == upper.acquisition_number
            is_gap = (skips_number and interval > _MIN_GAP_RATIO * min_interval) or is_decimated or is_irregular
        if is_gap:
            start = locations[index].depth
            yield f"slices are missing between the positions {start:.5g} and {start + interval:.5g} mm"


def _count_steps(distance: float, step: float) -> int:
    """Return `distance / step` if that is an integer within the tolerance, or else 0."""
    count = distance / step if step > _DEPTH_TOLERANCE_MM else 0
    return round(count) if abs(count - round(count)) < _MULTIPLE_TOLERANCE else 0
