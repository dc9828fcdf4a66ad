"""A ranking in words and cells, which the terminal and the page share."""

import re

from xentw import metrics
from xentw.sweeps.ranking import Entry, Group, Ranking

_MAX_CELL_LENGTH = 200


def table(ranking: Ranking) -> list[list[str]]:
    """A header, and a row for each entry: its rank, status and score, and the settings in which the runs differ."""
    has_seeds = any(len(group.entries) > 1 for group in ranking.ranked)
    header = ["rank", "run", "status"]
    if has_seeds:
        header.append("mean ± sd")
    header += [ranking.metric, "at update", *_short_names(ranking.differing)]

    rows = [header]
    for group in ranking.groups:
        for entry in group.entries:
            row = [str(group.rank or "-"), entry.run.name, _status(entry)]
            if has_seeds:
                row.append(_mean(group))
            row += _score_and_update(entry)
            row += [_shortened(entry.run.settings.get(key, "-")) for key in ranking.differing]
            rows.append(row)
    return rows


def verdict(ranking: Ranking) -> str:
    """One sentence that names the best runs, their score, and which way is better."""
    if not ranking.ranked:
        return f"No run has finished with a validation {ranking.metric}."
    winners = [group for group in ranking.ranked if group.rank == 1]
    names = ", tied with ".join(", ".join(entry.run.name for entry in group.entries) for group in winners)
    better = "higher is better" if ranking.maximize else "lower is better"
    best = winners[0]
    if len(best.entries) == 1:
        return f"Best run: {names}, with validation {ranking.metric} {best.mean:g} ({better})."
    score = f"{best.mean:.3f} ± {best.spread:.3f} ({len(best.entries)} seeds; {better})"
    return f"Best runs: {names}, with mean validation {ranking.metric} {score}."


def remarks(ranking: Ranking) -> list[str]:
    """Why runs failed, and reasons to doubt the order."""
    runs = [entry.run for entry in ranking.entries]
    found = [f"Run {run.name} ({run.status}): {run.cause}" for run in runs if run.cause]
    if keys := [key for key in ranking.differing if metrics.changes_meaning(ranking.metric, key)]:
        found.append(f"The runs differ in {', '.join(keys)}, so their {ranking.metric} may not compare.")
    if len({len(group.entries) for group in ranking.ranked}) > 1:
        found.append("Some settings finished with fewer seeds than others; a mean leaves out runs without a rank.")
    if len(ranking.ranked) > 1:
        first, second, *_ = ranking.ranked
        if abs(first.mean - second.mean) < max(first.spread, second.spread):
            found.append("The first two settings are closer than the spread between seeds.")
    return found


def _short_names(keys: list[str]) -> list[str]:
    """A key's group is left out where its last part is enough to tell it from the others."""
    ends = [key.split(".")[-1] for key in keys]
    return [key if end == "_name" or ends.count(end) > 1 else end for key, end in zip(keys, ends, strict=True)]


def _status(entry: Entry) -> str:
    if entry.run.status == "finished" and entry.score is None:
        return "no score"
    return entry.run.status


def _mean(group: Group) -> str:
    if group.rank is None:
        return "-"
    if len(group.entries) == 1:
        return f"{group.mean:.3f}"
    return f"{group.mean:.3f} ± {group.spread:.3f} ({len(group.entries)} seeds)"


def _score_and_update(entry: Entry) -> list[str]:
    if entry.score is None:
        return ["-", "-"]
    return [f"{entry.score:.3f}", f"{entry.best['num_updates']:.0f}"]


def _shortened(setting: str) -> str:
    if re.fullmatch(r"-?\d+\.\d{12,}(e-\d+)?", setting):  # A sampled number: a few digits tell it from the others.
        return f"{float(setting):g}"
    if len(setting) > _MAX_CELL_LENGTH:
        return f"{setting[:_MAX_CELL_LENGTH]}..."
    return setting
