"""Read what Hydra jobs leave behind: their settings, curves and outcome. Checkpoints are never opened."""

import math
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import yaml

from xentw import metrics
from xentw.repairs.hydra_jobs.settings import flatten
from xentw.sweeps.logs import LogLine, Record, read_lines

CONFIG = Path(".hydra", "config.yaml")
_HYDRA_CONFIG = Path(".hydra", "hydra.yaml")
MAX_CONFIG_BYTES = 1_000_000  # A real one has about 7,000.
_DIVERGED = "it diverged"

Curve = dict[float, Record]  # what was logged, by the number of updates


@dataclass
class SweepRun:
    """One job of a sweep. `cause` says why it failed, or could not be read."""

    name: str
    settings: dict[str, str] = field(default_factory=dict)
    status: Literal["finished", "unfinished", "failed", "unreadable"] = "unfinished"
    cause: str = ""
    validations: Curve = field(default_factory=dict)
    intervals: Curve = field(default_factory=dict)
    epochs: Curve = field(default_factory=dict)

    @property
    def objective(self) -> str:
        """The metric that chose the job's best checkpoint."""
        metric = self.settings.get("checkpoint.best_checkpoint_metric", "loss")
        if metric == metrics.UNNAMED:
            return metrics.default_metric(self.settings.get("criterion._name", ""))
        return metric


def read_runs(root: Path) -> list[SweepRun]:
    """Every job in the folder `root`, at any depth, each named by its path from there."""
    if not root.is_dir():
        raise NotADirectoryError(f"{root} is not a folder")
    jobs = [folder for folder in _folders(root) if os.path.lexists(folder / CONFIG)]
    if not jobs:
        raise ValueError(f"{root} holds no Hydra job: no folder in it has a {CONFIG}")
    # Shorter names first puts job 2 before job 10.
    jobs.sort(key=lambda folder: [(len(part), part) for part in folder.parts])
    return [_read_run(folder, os.path.relpath(folder, root)) for folder in jobs]


def _folders(root: Path) -> list[Path]:
    """Links are followed last, so that a job has its own name and counts once. One that leads above `root` is not."""
    seen = set(root.resolve().parents)
    folders = []
    tops = [root]
    while tops:
        for path, subfolders, _ in os.walk(tops.pop(0)):
            folder = Path(path)
            if folder.resolve() in seen:
                subfolders.clear()
                continue
            seen.add(folder.resolve())
            folders.append(folder)
            tops += sorted(folder / name for name in subfolders if (folder / name).is_symlink())
    return folders


def _read_run(folder: Path, name: str) -> SweepRun:
    """One damaged job is marked as such, and does not hide the others."""
    try:
        run = SweepRun(name, _read_settings(folder, CONFIG))
        for log in sorted(folder.glob(_log_pattern(folder))):
            for line in read_lines(log):
                _take_measurement(run, line)
                _take_event(run, line)
    except (ValueError, OSError) as error:
        return SweepRun(name, status="unreadable", cause=str(error))
    return run


class _TextLoader(yaml.BaseLoader):
    """Loads strings, lists and mappings only. Hydra writes no aliases, and a few nested ones can fill the memory."""

    def compose_node(self, parent: yaml.Node | None, index: int) -> yaml.Node | None:
        if self.check_event(yaml.AliasEvent):
            raise yaml.YAMLError("it uses an alias")
        return super().compose_node(parent, index)


def _read_settings(folder: Path, name: Path) -> dict[str, str]:
    """The values in the file `folder / name`, by dotted key. A damaged file raises a ValueError that quotes `name`."""
    path = folder / name
    if path.stat().st_size > MAX_CONFIG_BYTES:
        raise ValueError(f"{name} is larger than {MAX_CONFIG_BYTES:,} bytes")
    try:
        config = yaml.load(path.read_bytes(), _TextLoader)
        if not isinstance(config, dict):
            raise yaml.YAMLError("it holds no keys")
        return {key: _as_text(value) for key, value in flatten(config).items()}
    except (yaml.YAMLError, RecursionError, OverflowError) as error:
        raise ValueError(f"{name} cannot be read: {' '.join(str(error).split())}") from None


def _as_text(value: object) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(str, value))}]"
    return str(value)


def _log_pattern(folder: Path) -> str:
    """The log's name as Hydra noted it. Other logs in the folder are not this job's."""
    hydra = _read_settings(folder, _HYDRA_CONFIG) if (folder / _HYDRA_CONFIG).exists() else {}
    name = hydra.get("hydra.job_logging.handlers.file.filename", "${hydra.job.name}.log")
    name = name.replace("${hydra.job.name}", hydra.get("hydra.job.name", "hydra_train"))
    return Path(re.sub(r"(\$\{.*?\}|[*[])+", "*", name)).name


def _take_measurement(run: SweepRun, line: LogLine) -> None:
    # fairseq tracks its best score on the first validation subset alone.
    subset, _, _ = run.settings.get("dataset.valid_subset", "valid").partition(",")
    curve = {"train_inner": run.intervals, "train": run.epochs, subset: run.validations}.get(line.logger)
    updates = line.record.get("num_updates", math.nan)
    if curve is None or not math.isfinite(updates):
        return
    # A job that starts again from an earlier point replaces what it had logged since.
    while curve and next(reversed(curve)) >= updates:
        curve.popitem()
    curve[updates] = line.record


def _take_event(run: SweepRun, line: LogLine) -> None:
    if line.logger == "fairseq.nan_detector" and " detected in " in line.message and run.status != "failed":
        run.status = "failed"
        run.cause = f"{_DIVERGED}: {line.message}"
    elif line.message.startswith("Crashed! ") and not run.cause.startswith(_DIVERGED):  # The detector may crash too.
        run.status = "failed"
        run.cause = line.message.removeprefix("Crashed! ")
    elif line.logger == "fairseq_cli.train" and line.message.startswith("done training"):
        run.status = "finished"
    elif line.logger == "fairseq_cli.train" and line.message.startswith("task: "):  # The job was started, perhaps anew.
        run.status = "unfinished"
        run.cause = ""
    elif line.logger == "fairseq.trainer" and line.message.startswith("No existing checkpoint"):
        run.validations.clear()
        run.intervals.clear()
        run.epochs.clear()
