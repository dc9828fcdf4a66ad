"""The one reader of fairseq's logs: its console's and a Hydra job's, in the `json`, `simple` and `tqdm` formats."""

import json
import re
from contextlib import suppress
from pathlib import Path

Record = dict[str, float]

_LINE = re.compile(r"\[[^\]]*\]\[([^\]]*)\]\[\w+\] - (.*)|[\d: -]+ \| [A-Z]+ \| (\S+) \| (.*)")
_TEXT_STAT = re.compile(r"(?:\| |, |\d )(\w+)[ =]([^\s,]+)")


def parse_line(line: str) -> tuple[str, str, Record]:
    """The logger, the message, and its numbers, keyed without the logger's name. Other output has the logger ""."""
    if not (match := _LINE.match(line)):
        return "", line.rstrip(), {}
    logger, message = match.group(1, 2) if match[3] is None else match.group(3, 4)
    record: Record = {}
    with suppress(ValueError, RecursionError):  # JSON that was cut short.
        for key, value in json.loads(message).items() if message.startswith("{") else _TEXT_STAT.findall(message):
            with suppress(ValueError, TypeError, OverflowError):
                record[key.removeprefix(f"{logger}_")] = float(value)
    return logger, message, record


def read_lines(log: Path) -> list[tuple[str, str, Record]]:
    with log.open(encoding="utf-8-sig", errors="replace") as lines:
        return [parsed for parsed in map(parse_line, lines) if parsed[0]]


def read_records(log: Path, logger: str) -> list[Record]:
    """What `logger` measured, in order: "train_inner" at intervals, "train" by epoch, or a validation subset."""
    return [record for name, _, record in read_lines(log) if name == logger and "num_updates" in record]
