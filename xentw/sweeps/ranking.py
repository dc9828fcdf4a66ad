"""Order the settings of a sweep by their runs' best validation scores."""

import math
from dataclasses import dataclass, field
from statistics import fmean

from xentw import metrics
from xentw.sweeps.logs import Record
from xentw.sweeps.runs import SweepRun

_SEED = "common.seed"
_MAX_SCORE = 1e300  # Past this a run has diverged, and a mean could overflow.


@dataclass(frozen=True)
class Entry:
    """A run with its best validation. If it logged no finite score, `best` is empty and `score` is None."""

    run: SweepRun
    best: Record
    score: float | None


@dataclass
class Group:
    """Finished runs that differ in their seed alone, and share a rank. A run without a rank is a group by itself."""

    entries: list[Entry] = field(default_factory=list)
    rank: int | None = None

    @property
    def scores(self) -> list[float]:
        return [entry.score for entry in self.entries if entry.score is not None]

    @property
    def mean(self) -> float:
        return fmean(self.scores)

    @property
    def spread(self) -> float:
        """The sample standard deviation, and 0 for a single score."""
        deviations = [score - self.mean for score in self.scores]
        return math.hypot(*deviations) / math.sqrt(max(len(deviations) - 1, 1))


@dataclass(frozen=True)
class Ranking:
    metric: str
    maximize: bool
    differing: list[str]  # the keys whose values are not the same in all runs
    ranked: list[Group]  # the best first
    unranked: list[Group]

    @property
    def groups(self) -> list[Group]:
        return self.ranked + self.unranked

    @property
    def entries(self) -> list[Entry]:
        return [entry for group in self.groups for entry in group.entries]


def rank(runs: list[SweepRun], metric: str | None = None, maximize: bool | None = None) -> Ranking:
    """Rank the finished `runs` by the mean, over seeds, of their best validation scores.

    Args:
        runs: the jobs, in the order that ties keep.
        metric: the validation key. By default it is the runs' own objective, unless that is `loss`.
        maximize: whether higher is better. By default the metric's name tells.

    >>> def finished(name, bleu):
    ...     return SweepRun(name, {"lr": name}, "finished", validations={10: {"bleu": bleu}})
    >>> [entry.run.name for entry in rank([finished("a", 20), finished("b", 30)], "bleu").entries]
    ['b', 'a']
    """
    logged = {key for run in runs for record in run.validations.values() for key in record}
    if metric and logged and metric not in logged:
        raise ValueError(f"no run logs {metric!r} in validation; they log {', '.join(sorted(logged))}")
    metric = metric or _default_metric(runs, logged)
    if maximize is None:
        maximize = _is_maximized(runs, metric)
    sign = -1 if maximize else 1

    scored: list[Entry] = []
    others: list[Entry] = []
    for run in runs:
        entry = _best_validation(run, metric, sign)
        if run.status == "finished" and entry.score is not None:
            scored.append(entry)
        else:
            others.append(entry)

    differing = _differing_keys(runs)
    ranked = sorted(_group_by_setting(scored, differing), key=lambda group: sign * group.mean)
    means = [round(group.mean, 9) for group in ranked]
    for group, mean in zip(ranked, means, strict=True):
        group.rank = means.index(mean) + 1

    others.sort(key=lambda entry: math.inf if entry.score is None else sign * entry.score)
    others.sort(key=lambda entry: entry.run.status != "finished")
    unranked = [Group([entry]) for entry in others]
    return Ranking(metric=metric, maximize=maximize, differing=differing, ranked=ranked, unranked=unranked)


def _best_validation(run: SweepRun, metric: str, sign: int) -> Entry:
    finite = [record for record in run.validations.values() if abs(record.get(metric, math.nan)) < _MAX_SCORE]
    # Of equal scores the last, as fairseq's best checkpoint is.
    best = min(reversed(finite), key=lambda record: sign * record[metric], default={})
    return Entry(run, best, best.get(metric))


def _differing_keys(runs: list[SweepRun]) -> list[str]:
    readable = [run.settings for run in runs if run.settings]
    keys = dict.fromkeys(key for settings in readable for key in settings)
    return [key for key in keys if len({settings.get(key) for settings in readable}) > 1]


def _group_by_setting(entries: list[Entry], differing: list[str]) -> list[Group]:
    """A second run with the same seed is no further sample, so it goes into another group."""
    groups: dict[tuple[object, int], Group] = {}
    seeds_seen: dict[object, list[str | None]] = {}
    for entry in entries:
        setting = tuple(entry.run.settings.get(key) for key in differing if key != _SEED)
        seed = entry.run.settings.get(_SEED)
        seeds = seeds_seen.setdefault(setting, [])
        groups.setdefault((setting, seeds.count(seed)), Group()).entries.append(entry)
        seeds.append(seed)
    return list(groups.values())


def _default_metric(runs: list[SweepRun], logged: set[str]) -> str:
    """The runs' own objective, unless that is `loss`, whose meaning changes with the weights and smoothing."""
    objectives = {run.objective for run in runs if run.validations}
    if len(objectives) == 1 and objectives != {"loss"} and objectives <= logged:
        return objectives.pop()
    if "loss" in logged and "nll_loss" not in logged:
        return "loss"
    return "nll_loss"


def _is_maximized(runs: list[SweepRun], metric: str) -> bool:
    """Where the name does not tell, a job that had the metric as its objective does. Else lower is better."""
    by_name = metrics.higher_is_better(metric)
    if by_name is not None:
        return by_name
    for run in runs:
        if run.objective == metric.removeprefix("best_"):
            return run.settings.get("checkpoint.maximize_best_checkpoint_metric", "").lower() == "true"
    return False
