"""Read what Hydra jobs leave behind: their settings, curves and outcome. Checkpoints are never opened."""

import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import yaml

from xentw.sweeps.logs import Record, read_lines

CONFIG = Path(".hydra", "config.yaml")
MAX_CONFIG_BYTES = 1_000_000  # A real one has about 7,000.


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
    # Links are followed last, so that a job has its own name and counts once. One that leads above `root` is not.
    found, tops = dict.fromkeys(root.resolve().parents, root), [root]
    for top in tops:
        for path, subfolders, _ in os.walk(top):
            if found.setdefault((folder := Path(path)).resolve(), folder) != folder:
                subfolders.clear()
            tops += sorted(folder / name for name in subfolders if (folder / name).is_symlink())
    jobs = {folder for folder in found.values() if os.path.lexists(folder / CONFIG)}
    if not jobs:
        raise ValueError(f"{root} holds no Hydra job: no folder in it has a {CONFIG}")
    # Shorter names first puts job 2 before job 10.
    ordered = sorted(jobs, key=lambda folder: [(len(part), part) for part in folder.parts])
    return [read_run(folder, os.path.relpath(folder, root)) for folder in ordered]


def read_run(folder: Path, name: str = "") -> Run:
    """One damaged job is marked as such, and does not hide the others."""
    try:
        run = Run(name, _read_settings(folder, CONFIG))
        for log in sorted(folder.glob(_log_pattern(folder))):
            for line in read_lines(log):
                _take_line(run, *line)
    except (ValueError, OSError) as error:
        return Run(name, status="unreadable", cause=str(error))
    return run


def _log_pattern(folder: Path) -> str:
    """The log's name as Hydra noted it. Other logs in the folder are not this job's."""
    noted = CONFIG.with_name("hydra.yaml")
    hydra = _read_settings(folder, noted) if (folder / noted).exists() else {}
    name = hydra.get("hydra.job_logging.handlers.file.filename", "${hydra.job.name}.log")
    name = name.replace("${hydra.job.name}", hydra.get("hydra.job.name", "hydra_train"))
    return Path(re.sub(r"(\$\{.*?\}|[*[])+", "*", name)).name


class _TextLoader(yaml.BaseLoader):
    """Loads strings, lists and mappings only. Hydra writes no aliases, and a few nested ones can fill the memory."""

    def compose_node(self, parent: Any, index: Any) -> Any:
        if self.check_event(yaml.AliasEvent):
            raise yaml.YAMLError("it uses an alias")
        return super().compose_node(parent, index)


def _read_settings(folder: Path, name: Path) -> dict[str, str]:
    if (folder / name).stat().st_size > MAX_CONFIG_BYTES:
        raise ValueError(f"{name} is larger than {MAX_CONFIG_BYTES:,} bytes")
    try:
        if not isinstance(config := yaml.load((folder / name).read_bytes(), _TextLoader), dict):
            raise yaml.YAMLError("it holds no keys")
        return dict(flatten(config))
    except (yaml.YAMLError, RecursionError, OverflowError) as error:
        raise ValueError(f"{name} cannot be read: {' '.join(str(error).split())}") from None


def flatten(config: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if isinstance(value, dict):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, f"[{', '.join(map(str, value))}]" if isinstance(value, list) else value


def _take_line(run: Run, logger: str, message: str, record: Record) -> None:
    # fairseq tracks its best score on the first validation subset alone.
    subset = run.settings.get("dataset.valid_subset", "valid").split(",")[0]
    curve = {"train_inner": run.intervals, "train": run.epochs, subset: run.validations}.get(logger)
    if curve is not None and math.isfinite(updates := record.get("num_updates", math.nan)):
        # A job that starts again from an earlier point replaces what it had logged since.
        while curve and next(reversed(curve)) >= updates:
            curve.popitem()
        curve[updates] = record
    elif logger == "fairseq.nan_detector" and " detected in " in message and run.status != "failed":
        run.status, run.cause = "failed", f"it diverged: {message}"  # The detector may then crash, hiding this.
    elif message.startswith("Crashed! ") and not run.cause.startswith("it diverged"):
        run.status, run.cause = "failed", message.removeprefix("Crashed! ")
    elif logger == "fairseq_cli.train" and message.startswith("done training"):
        run.status = "finished"
    elif logger == "fairseq_cli.train" and message.startswith("task: "):  # The job was started, perhaps anew.
        run.status, run.cause = "unfinished", ""
    elif logger == "fairseq.trainer" and message.startswith("No existing checkpoint"):
        run.validations, run.intervals, run.epochs = {}, {}, {}
