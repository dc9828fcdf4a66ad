"""Order runs by their best validation score, and lay out the table that the terminal and the page share."""

import math
import re
from dataclasses import dataclass

from xentw.cli.runs import Record, Run

_MAX_CELL_LENGTH = 200


@dataclass(frozen=True)
class Entry:
    run: Run
    best: Record | None  # The validation with the best score.
    rank: int | None  # Only for a finished run with a score. Equal scores share a rank.

    @property
    def status(self) -> str:
        return "no score" if self.run.status == "finished" and self.best is None else self.run.status


@dataclass(frozen=True)
class Ranking:
    metric: str
    maximize: bool
    entries: list[Entry]
    differing: list[str]  # Keys of the settings that are not the same in all runs.

    def verdict(self) -> str:
        winners = [entry for entry in self.entries if entry.rank == 1]
        if not winners or winners[0].best is None:
            return f"No run has finished with a validation {self.metric}."
        names = " = ".join(entry.run.name for entry in winners)
        direction = "higher" if self.maximize else "lower"
        score = winners[0].best[self.metric]
        return f"Best run: {names}, with validation {self.metric} {score:g} ({direction} is better)."

    def causes(self) -> list[str]:
        runs = [entry.run for entry in self.entries if entry.run.cause]
        return [f"Run {run.name} ({run.status}): {run.cause}" for run in runs]

    def cautions(self) -> list[str]:
        """Reasons why the scores may not measure the same thing."""
        changes_meaning = ["task.data", "dataset.valid_subset", "criterion.ignore_prefix_size"]
        if self.metric == "loss":
            changes_meaning += [key for key in self.differing if key.startswith("criterion.")]
        keys = [key for key in self.differing if key in changes_meaning]
        return [f"The runs differ in {', '.join(keys)}, so their {self.metric} may not compare."] if keys else []

    def table(self) -> list[list[str]]:
        """A header, then a row for each entry."""
        # A key's group is left out where its last part is enough to tell it from the others.
        endings = [key.rpartition(".")[2] for key in self.differing]
        labels = [
            ending if endings.count(ending) == 1 and ending != "_name" else key
            for key, ending in zip(self.differing, endings, strict=True)
        ]
        rows = [["rank", "run", "status", self.metric, "at update", *labels]]
        for entry in self.entries:
            score = [f"{entry.best[self.metric]:.3f}", f"{entry.best['num_updates']:.0f}"] if entry.best else ["-", "-"]
            settings = [_rounded(entry.run.settings.get(key, "-")) for key in self.differing]
            rows.append([str(entry.rank or "-"), entry.run.name, entry.status, *score, *settings])
        return [
            [cell if len(cell) <= _MAX_CELL_LENGTH else f"{cell[:_MAX_CELL_LENGTH]}..." for cell in row] for row in rows
        ]


def _rounded(setting: str) -> str:
    """A sampled number has 17 digits, and a few tell it from the others."""
    return f"{float(setting):g}" if re.fullmatch(r"-?\d+\.\d{12,}(e-\d+)?", setting) else setting


def rank(runs: list[Run], metric: str | None = None, maximize: bool | None = None) -> Ranking:
    logged = {key for run in runs for record in run.validations.values() for key in record}
    if metric is None:
        metric = _default_metric(runs, logged)
    elif logged and metric not in logged:
        raise ValueError(f"no run logs {metric!r} in validation; they log {', '.join(sorted(logged))}")
    if maximize is None:
        maximize = _is_higher_better(runs, metric)
    sign = -1 if maximize else 1

    def cost(record: Record | None) -> float:
        return math.inf if record is None else sign * record[metric]

    scored = []
    for run in runs:
        records = [record for record in run.validations.values() if math.isfinite(record.get(metric, math.nan))]
        scored.append((run, min(records, key=cost, default=None)))
    scored.sort(key=lambda pair: (pair[0].status != "finished", cost(pair[1])))
    costs = [cost(best) for run, best in scored if run.status == "finished" and best]
    entries = [
        Entry(run, best, costs.index(cost(best)) + 1 if run.status == "finished" and best else None)
        for run, best in scored
    ]
    readable = [run.settings for run in runs if run.settings]
    keys = dict.fromkeys(key for settings in readable for key in settings)
    differing = [key for key in keys if len({settings.get(key) for settings in readable}) > 1]
    return Ranking(metric, maximize, entries, differing)


def _default_metric(runs: list[Run], logged: set[str]) -> str:
    """The runs' own objective, unless that is `loss`, whose meaning changes with the weights and smoothing."""
    objectives = {run.settings.get("checkpoint.best_checkpoint_metric", "loss") for run in runs if run.validations}
    if len(objectives) == 1 and objectives != {"loss"} and objectives <= logged:
        return objectives.pop()
    return "loss" if "loss" in logged and "nll_loss" not in logged else "nll_loss"


def _is_higher_better(runs: list[Run], metric: str) -> bool:
    for run in runs:
        if run.settings.get("checkpoint.best_checkpoint_metric") == metric:
            return run.settings.get("checkpoint.maximize_best_checkpoint_metric", "").lower() == "true"
    return metric.startswith(("accuracy", "bleu"))
