"""Order settings by their runs' best validation scores, and lay out the table that the terminal and the page share."""

import math
import re
from collections import Counter
from dataclasses import dataclass, field
from statistics import fmean

from xentw.sweeps.logs import Record
from xentw.sweeps.runs import Run

_SEED = "common.seed"
_RISING = re.compile(r"accuracy|bleu|chrf|f1|precision|recall|n_correct|(^|_)(acc|auc|mcc|pearson|spearman)(_|$)")
_MEANING = ("task.data", "task.source_lang", "task.target_lang", "dataset.valid_subset", "criterion.ignore_prefix_size")
_MAX_CELL_LENGTH = 200


@dataclass
class Entry:
    run: Run
    best: Record  # The validation with the best score, or empty.
    # Finished runs with a score have a rank, and `scores`: those of all that differ from this one in the seed alone.
    scores: list[float] = field(default_factory=list)
    rank: int | None = None

    def spread(self) -> float:
        """The sample standard deviation."""
        return math.hypot(*(score - fmean(self.scores) for score in self.scores)) / max(len(self.scores) - 1, 1) ** 0.5

    def summary(self) -> str:
        spread = f" ± {self.spread():.3f} ({len(self.scores)} seeds)" if len(self.scores) > 1 else ""
        return f"{fmean(self.scores):.3f}{spread}" if self.scores else "-"


class Ranking:
    def __init__(self, runs: list[Run], metric: str | None = None, maximize: bool | None = None) -> None:
        logged = {key for run in runs for record in run.validations.values() for key in record}
        if metric and logged and metric not in logged:
            raise ValueError(f"no run logs {metric!r} in validation; they log {', '.join(sorted(logged))}")
        self.metric = metric = metric or _default_metric(runs, logged)
        self.maximize = _is_higher_better(runs, metric) if maximize is None else maximize
        readable = [run.settings for run in runs if run.settings]
        keys = dict.fromkeys(key for settings in readable for key in settings)
        self.differing = [key for key in keys if len({settings.get(key) for settings in readable}) > 1]

        sign = -1 if self.maximize else 1
        groups: dict[tuple, list[Entry]] = {}
        repeats: Counter[tuple] = Counter()  # A second run with the same seed adds no sample, so it stands apart.
        unranked = []
        for run in runs:
            records = [record for record in run.validations.values() if abs(record.get(metric, math.nan)) < 1e300]
            entry = Entry(run, min(records, key=lambda record: sign * record[metric], default={}))
            if run.status == "finished" and records:
                setting = tuple(run.settings.get(key) for key in self.differing if key != _SEED)
                repeats[seeded := (setting, run.settings.get(_SEED))] += 1
                groups.setdefault((setting, repeats[seeded]), []).append(entry)
            else:
                unranked.append(entry)
        self.groups = sorted(groups.values(), key=lambda group: sign * fmean(entry.best[metric] for entry in group))
        scores = [[entry.best[metric] for entry in group] for group in self.groups]
        means = [round(fmean(values), 9) for values in scores]
        for group, values, mean in zip(self.groups, scores, means, strict=True):
            for entry in group:
                entry.scores, entry.rank = values, means.index(mean) + 1
        unranked.sort(
            key=lambda entry: (entry.run.status != "finished", sign * entry.best.get(metric, sign * math.inf))
        )
        self.entries = [entry for group in self.groups for entry in group] + unranked

    def verdict(self) -> str:
        if not self.groups:
            return f"No run has finished with a validation {self.metric}."
        names = " = ".join(", ".join(entry.run.name for entry in group) for group in self.groups if group[0].rank == 1)
        first, better = self.entries[0], f"{'higher' if self.maximize else 'lower'} is better"
        if len(first.scores) > 1:
            return f"Best runs: {names}, with mean validation {self.metric} {first.summary()[:-1]}; {better})."
        return f"Best run: {names}, with validation {self.metric} {first.scores[0]:g} ({better})."

    def remarks(self) -> list[str]:
        """Why runs failed, and reasons to doubt the order."""
        found = [f"Run {run.name} ({run.status}): {run.cause}" for entry in self.entries if (run := entry.run).cause]
        options = ("criterion.", "task.corpus_weights") if self.metric == "loss" else ()
        if keys := [key for key in self.differing if key in _MEANING or key.startswith(options)]:
            found.append(f"The runs differ in {', '.join(keys)}, so their {self.metric} may not compare.")
        if len(set(map(len, self.groups))) > 1:
            found.append("Some settings finished with fewer seeds than others; a mean leaves out runs without a rank.")
        top = [group[0] for group in self.groups[:2]]
        if len(top) == 2 and abs(fmean(top[0].scores) - fmean(top[1].scores)) < max(map(Entry.spread, top)):
            found.append("The first two settings are closer than the spread between seeds.")
        return found

    def table(self) -> list[list[str]]:
        """A header, then a row for each entry."""
        # A key's group is left out where its last part is enough to tell it from the others.
        ends = {key: key.rpartition(".")[2] for key in self.differing}
        labels = [end if [*ends.values(), "_name"].count(end) == 1 else key for key, end in ends.items()]
        seeded = any(len(group) > 1 for group in self.groups)
        rows = [["rank", "run", "status", *["mean ± sd"] * seeded, self.metric, "at update", *labels]]
        for entry in self.entries:
            run, best = entry.run, entry.best
            status = "no score" if run.status == "finished" and not best else run.status
            score = [f"{best[self.metric]:.3f}", f"{best['num_updates']:.0f}"] if best else ["-", "-"]
            settings = [_shortened(run.settings.get(key, "-")) for key in self.differing]
            rows.append([str(entry.rank or "-"), run.name, status, *[entry.summary()] * seeded, *score, *settings])
        return rows


def _shortened(setting: str) -> str:
    if re.fullmatch(r"-?\d+\.\d{12,}(e-\d+)?", setting):  # A sampled number: a few digits tell it from the others.
        return f"{float(setting):g}"
    return setting if len(setting) <= _MAX_CELL_LENGTH else f"{setting[:_MAX_CELL_LENGTH]}..."


def _default_metric(runs: list[Run], logged: set[str]) -> str:
    """The runs' own objective, unless that is `loss`, whose meaning changes with the weights and smoothing."""
    objectives = {run.settings.get("checkpoint.best_checkpoint_metric", "loss") for run in runs if run.validations}
    if len(objectives) == 1 and objectives != {"loss"} and objectives <= logged:
        return objectives.pop()
    return "loss" if "loss" in logged and "nll_loss" not in logged else "nll_loss"


def _is_higher_better(runs: list[Run], metric: str) -> bool:
    for run in runs:
        if run.settings.get("checkpoint.best_checkpoint_metric") == metric.removeprefix("best_"):
            return run.settings.get("checkpoint.maximize_best_checkpoint_metric", "").lower() == "true"
    return bool(_RISING.search(metric))
