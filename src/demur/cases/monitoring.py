"""Case counts by week and device, and an anytime-valid drift alarm.

The alarm tests whether, from some change point on, cases are flagged as out-of-distribution (OOD) more often than the
calibration allows. Its statistic is a mixture test supermartingale, with weight 1/(n(n + 1)) on change point n. The
weights sum to at most 1, so without drift it ever reaches 1/alpha with probability at most alpha (Ville's inequality).
"""

import math
from collections import Counter, defaultdict
from itertools import chain
from typing import Any

import numpy as np

from demur.cases.repository import CaseRepository, format_timestamp

ALPHA = 0.05  # the probability that a guard ever raises a false drift alarm, over all devices together
_CALIBRATION_ALPHA = 0.01  # the part of ALPHA that is spent on `compute_rate_bound`
_ODDS_RATIOS = (2, 4, 16)


def compute_rate_bound(false_alarm: float, patient_count: float) -> float:
    """Return an upper confidence bound on the true false-alarm rate, which is Beta-distributed given the setting."""
    from scipy.special import betaincinv

    rank = max(1, math.floor(false_alarm * (patient_count + 1) + 1e-9))
    return float(betaincinv(rank, patient_count + 1 - rank, 1 - _CALIBRATION_ALPHA))


def compute_alarm_states(case_ids: np.ndarray, is_ood: np.ndarray, rate_bound: float, stream_index: int) -> np.ndarray:
    """Return the (N,) alarm states after each of N independent cases.

    The store's `case_ids` set the mixture weights, so that none is used twice. `stream_index` is 0 for all cases
    together, and counts devices from 1 in order of first appearance.
    """
    log_weights = -np.log(case_ids) - np.log1p(case_ids) - math.log(len(_ODDS_RATIOS))
    log_e_values = []
    for odds_ratio in _ODDS_RATIOS:
        log_ratios = is_ood * math.log(odds_ratio) - math.log1p(rate_bound * (odds_ratio - 1))
        cumulative = log_ratios.cumsum()
        log_e_values.append(cumulative + np.logaddexp.accumulate(log_weights - (cumulative - log_ratios)))
    stream_alpha = (ALPHA - _CALIBRATION_ALPHA) / ((stream_index + 1) * (stream_index + 2))
    return np.asarray(np.logaddexp.reduce(log_e_values) >= -math.log(stream_alpha))


def find_drift_alarms(repository: CaseRepository, guard_id: str, rate_bound: float) -> dict[str | None, str]:
    """Return the start time of each active alarm, by device and under None for all devices together."""
    device_codes: dict[str | None, int] = {None: 0}
    rows = (
        (*row[:3], device_codes.setdefault(row[3], len(device_codes))) for row in repository.iter_first_cases(guard_id)
    )
    values = np.fromiter(chain.from_iterable(rows), float)  # keeping an object per row would take most of the time
    if not len(values):
        return {}
    *columns, case_devices = values.reshape(-1, 4)[np.argsort(values[::4])].T
    cases, devices, alarms = np.array(columns), list(device_codes), {}
    for stream_index, code in enumerate(dict.fromkeys([0, *case_devices.astype(int).tolist()])):
        case_ids, is_ood, times = cases[:, case_devices == code] if stream_index else cases
        states = compute_alarm_states(case_ids, is_ood, rate_bound, stream_index)
        if states[-1]:
            onset_index = np.flatnonzero(np.diff(states, prepend=False))[-1]
            alarms[devices[code]] = format_timestamp(times[onset_index])
    return alarms


def compute_trend(repository: CaseRepository, guard_id: str, rate_bound: float) -> dict[str, Any]:
    """Return the response of `GET /trend`: the counts of all guards' cases, and the drift alarms of `guard_id`."""
    alarms = find_drift_alarms(repository, guard_id, rate_bound)
    by_week: dict[int, Counter[str]] = defaultdict(Counter)
    by_device: dict[str, Counter[str]] = defaultdict(Counter)
    for counts in repository.count_cases_by_week_and_device():
        for totals in (by_week[counts.pop("week")], by_device[counts.pop("device")]):
            totals.update(counts)
    return {
        "weeks": [{"week": format_timestamp(week)[:10], **by_week[week]} for week in sorted(by_week, reverse=True)],
        "devices": [{"device": name, **by_device[name], "drift_since": alarms.get(name)} for name in sorted(by_device)],
        "drift_since": alarms.get(None),
    }
