"""The one reader of fairseq's logs: its console's and a Hydra job's, in the `json`, `simple` and `tqdm` formats."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

Record = dict[str, float]

_HYDRA_LINE = re.compile(r"\[[^\]]*\]\[(?P<logger>[^\]]*)\]\[\w+\] - (?P<message>.*)")
_CONSOLE_LINE = re.compile(r"[\d: -]+ \| [A-Z]+ \| (?P<logger>\S+) \| (?P<message>.*)")
_TEXT_STAT = re.compile(r"(?:\| |, |\d )(\w+)[ =]([^\s,]+)")


class LogLine(NamedTuple):
    logger: str  # empty for output that no logger wrote
    message: str
    record: Record  # the message's numbers, keyed without the logger's name


def parse_line(line: str) -> LogLine:
    """Split one line of a log into its parts.

    >>> parse_line('[10:00:05][valid][INFO] - {"valid_loss": "5.1"}').record
    {'loss': 5.1}
    """
    match = _HYDRA_LINE.match(line) or _CONSOLE_LINE.match(line)
    if match is None:
        return LogLine(logger="", message=line.rstrip(), record={})
    record: Record = {}
    for key, value in _stats(match["message"]).items():
        with suppress(ValueError, OverflowError):  # Not every statistic is a number.
            record[key.removeprefix(f"{match['logger']}_")] = float(str(value))
    return LogLine(logger=match["logger"], message=match["message"], record=record)


def _stats(message: str) -> dict[str, object]:
    if not message.startswith("{"):
        return dict(_TEXT_STAT.findall(message))
    try:
        return json.loads(message)
    except (ValueError, RecursionError):  # It was cut short, or is no JSON.
        return {}


def read_lines(log: Path) -> list[LogLine]:
    """The lines that a logger wrote to the file `log`. One without its end may stop in mid-number, and is left out."""
    with log.open(encoding="utf-8-sig", errors="replace") as file:
        lines = (parse_line(line) for line in file if line.endswith("\n"))
        return [line for line in lines if line.logger]


def read_records(log: Path, logger: str) -> list[Record]:
    """What `logger` measured, in order: "train_inner" at intervals, "train" by epoch, or a validation subset."""
    return [line.record for line in read_lines(log) if line.logger == logger and "num_updates" in line.record]
