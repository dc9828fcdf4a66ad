"""Read what Hydra jobs leave behind: their settings, curves and outcome. Checkpoints are never opened."""

import json
import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import yaml

CONFIG = Path(".hydra", "config.yaml")
MAX_CONFIG_BYTES = 1_000_000  # A real one has about 7,000.

Record = dict[str, float]

_LOG_LINE = re.compile(r"\[[^\]]*\]\[([^\]]*)\]\[\w+\] - (.*)")
_TEXT_STAT = re.compile(r"(?:\| |, |\d )(\w+)[ =]([^\s,]+)")


@dataclass
class Run:
    name: str
    settings: dict[str, str] = field(default_factory=dict)
    status: Literal["finished", "unfinished", "failed", "unreadable"] = "unfinished"
    cause: str = ""
    # Each maps a number of updates to what was logged there.
    validations: dict[float, Record] = field(default_factory=dict)
    intervals: dict[float, Record] = field(default_factory=dict)
    epochs: dict[float, Record] = field(default_factory=dict)


def read_runs(root: Path) -> list[Run]:
    if not root.is_dir():
        raise NotADirectoryError(f"{root} is not a folder")
    folders = [config.parents[1] for config in root.rglob(str(CONFIG))]
    if not folders:
        raise ValueError(f"{root} holds no Hydra job: no folder in it has a {CONFIG}")
    # Shorter names first puts job 2 before job 10.
    folders.sort(key=lambda folder: [(len(part), part) for part in folder.parts])
    return [read_run(folder, os.path.relpath(folder, root)) for folder in folders]


def read_run(folder: Path, name: str) -> Run:
    """One damaged job is marked as such, and does not hide the others."""
    run = Run(name)
    try:
        run.settings = _read_settings(folder / CONFIG)
        for log in sorted(folder.glob("*.log")):
            with log.open(encoding="utf-8-sig", errors="replace") as lines:
                for line in lines:
                    if match := _LOG_LINE.match(line):
                        _take_message(run, *match.groups())
    except (ValueError, OSError) as error:
        return Run(name, status="unreadable", cause=str(error))
    return run


class _TextLoader(yaml.BaseLoader):
    """Loads strings, lists and mappings only. Hydra writes no aliases, and a few nested ones can fill the memory."""

    def compose_node(self, parent: Any, index: Any) -> Any:
        if self.check_event(yaml.AliasEvent):
            raise yaml.YAMLError("it uses an alias")
        return super().compose_node(parent, index)


def _read_settings(path: Path) -> dict[str, str]:
    if path.stat().st_size > MAX_CONFIG_BYTES:
        raise ValueError(f"{CONFIG} is larger than {MAX_CONFIG_BYTES:,} bytes")
    try:
        config = yaml.load(path.read_bytes(), _TextLoader)
        if not isinstance(config, dict):
            raise yaml.YAMLError("it holds no keys")
        return dict(_flatten(config))
    except (yaml.YAMLError, RecursionError, OverflowError) as error:
        raise ValueError(f"{CONFIG} cannot be read: {' '.join(str(error).split())}") from None


def _flatten(config: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in config.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, f"[{', '.join(map(str, value))}]" if isinstance(value, list) else value


def _take_message(run: Run, logger: str, message: str) -> None:
    # fairseq tracks its best score on the first validation subset alone.
    subset = run.settings.get("dataset.valid_subset", "valid").split(",")[0]
    curve = {"train_inner": run.intervals, "train": run.epochs, subset: run.validations}.get(logger)
    if curve is not None:
        record = _parse_record(message, logger)
        updates = record.get("num_updates", math.nan)
        if math.isfinite(updates):
            # A job that starts again from an earlier point replaces what it had logged since.
            while curve and next(reversed(curve)) >= updates:
                curve.popitem()
            curve[updates] = record
    elif message.startswith("Crashed! "):
        run.status, run.cause = "failed", message.removeprefix("Crashed! ")
    elif logger == "fairseq_cli.train" and message.startswith("done training"):
        run.status = "finished"
    elif logger == "fairseq_cli.train" and message.startswith("task: "):  # The job was started, perhaps anew.
        run.status, run.cause = "unfinished", ""


def _parse_record(message: str, logger: str) -> Record:
    """The numbers of a line in the `json`, `simple` or `tqdm` log format. A line that was cut short has none."""
    if message.startswith("{"):
        try:
            pairs = [(key.removeprefix(f"{logger}_"), value) for key, value in json.loads(message).items()]
        except (ValueError, RecursionError):
            return {}
    else:
        pairs = _TEXT_STAT.findall(message)
    record = {}
    for key, value in pairs:
        try:
            record[key] = float(value)
        except (ValueError, TypeError, OverflowError):
            continue
    return record
