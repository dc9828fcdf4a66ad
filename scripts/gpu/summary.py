"""All that a run found, short enough to be read at the end of its output."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from benchmarking import OBJECTIVES, Job, our_fault
from results import OURS, Row, grid, milliseconds, speed_ups
from testing import Report

_MOST_LINES = 15  # of each list


def faults(report: Report | None, results: Mapping[Job, list[Row]]) -> list[str]:
    """A line for each failed test, and for each step of xentw's that failed or gave a wrong gradient."""
    failures = {} if report is None else report.failures
    found = [f"{test}: {_last_words(details)}" for test, details in failures.items()]
    for job, rows in results.items():
        found += [f"{job.key}: {row['name']}: {our_fault(row)}" for row in rows if our_fault(row)]
    return found


def summary(report: Report | None, jobs: Sequence[Job], results: Mapping[Job, list[Row]]) -> str:
    """`jobs` are the benchmarks that were to run, and `results` the rows of those that did."""
    parts = []
    if results:
        parts.append("Each cell has the ms of a call, the host's ms in brackets, and the speed-up over the first row.")
    of_objectives = {job: rows for job, rows in results.items() if job.case in OBJECTIVES}
    of_peers = {job: rows for job, rows in results.items() if job.case not in OBJECTIVES}
    parts += [_grid(of_objectives, by_size=True), _grid(of_peers, by_size=False)]
    slower = (job.key for job, rows in results.items() if speed_ups({"rows": rows}).get(OURS, 1) < 1)
    parts.append(_listed("xentw is slower than the first row in", slower))
    parts.append(_listed("The time was up before", (job.key for job in jobs if job not in results)))
    if report is not None:
        parts.append("Tests: " + ", ".join(f"{count} {outcome}" for outcome, count in report.counts.items() if count))
        parts.append(_listed("Still running at the time limit", report.cut_off))
    parts.append(_listed("These failed", faults(report, results)) or "Nothing failed.")
    return "\n\n".join(filter(None, parts))


def _grid(results: Mapping[Job, list[Row]], by_size: bool) -> str:
    """A column for each size, and a line for each step of each case; or a column for each job."""
    lines: dict[str, dict[str, str]] = defaultdict(dict)
    for job, rows in results.items():
        ratios = speed_ups({"rows": rows})
        for row in rows:
            line, column = row["name"], job.key
            if by_size:
                line, column = f"{job.case}, {job.dtype}: {row['name']}", job.size
            lines[line][column] = _cell(row, ratios)
    columns = list(dict.fromkeys(column for cells in lines.values() for column in cells))
    body = ([line, *(cells.get(column, "") for column in columns)] for line, cells in lines.items())
    return grid(["", *columns], body) if lines else ""


def _cell(row: Row, ratios: Mapping[str, float]) -> str:
    if "failure" in row:
        return "failed"
    host = f" ({milliseconds(row['host_seconds'])})" if "host_seconds" in row else ""
    return f"{milliseconds(row['seconds'])}{host} {ratios[row['name']]:.2f}x"


def _listed(title: str, items: Iterable[str]) -> str:
    lines = [f"- {item[:200]}" for item in items]
    if len(lines) > _MOST_LINES:
        lines[_MOST_LINES:] = [f"- and {len(lines) - _MOST_LINES} more"]
    return "\n".join([f"{title}:", *lines]) if lines else ""


def _last_words(details: str) -> str:
    """pytest's first line about the error, or else the last line."""
    lines = details.strip().splitlines() or [""]
    return next((line[1:].strip() for line in lines if line.startswith("E ")), lines[-1])
