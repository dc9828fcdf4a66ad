"""Turn a checkpoint of xentw's criterions and tasks into one of fairseq's own."""

import dataclasses
from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from fairseq.criterions import CRITERION_DATACLASS_REGISTRY, CRITERION_REGISTRY
from fairseq.models import ARCH_MODEL_NAME_REGISTRY
from fairseq.tasks import TASK_DATACLASS_REGISTRY, TASK_REGISTRY

from xentw.checkpoints import best_checkpoint
from xentw.checkpoints.format import KEY
from xentw.checkpoints.loading import read_plain
from xentw.checkpoints.runs import Run, criterion_class, section


def convert_file(source: Path, destination: Path) -> list[str]:
    """Write the stock form of `source` to a new file, and return what its user should know."""
    if destination.exists() or destination.is_symlink():
        raise FileExistsError(f"{destination} exists already: name a new file")
    state = _read(source)
    notes = _convert(state, source)
    destination.parent.mkdir(parents=True, exist_ok=True)
    with destination.open("xb") as file:
        try:
            torch.save(state, file)
            file.flush()
        except BaseException as error:
            destination.unlink()
            if isinstance(error, RuntimeError):  # as torch reports a full disk
                raise OSError(f"{destination} could not be written: {error}") from error
            raise
    return notes


def _read(path: Path) -> dict[str, Any]:
    state = read_plain(path)
    if not (isinstance(state, dict) and all(state.get(key) for key in ("cfg", "optimizer_history", "extra_state"))):
        raise ValueError(f"{path} is not a checkpoint of fairseq-train")
    return state


def _convert(state: dict[str, Any], path: Path) -> list[str]:
    cfg = state["cfg"]
    before = Run.of_checkpoint({**state, "cfg": dict(cfg)})
    saved_task = section(cfg, "task").get("_name", "")
    task = _stock_task(saved_task)
    if not before.is_xentw and task == saved_task:
        raise ValueError(f"{path} uses no criterion or task of xentw's, so fairseq reads it as it is")
    criterion = _stock_criterion(before.name, task) if before.is_xentw else before.criterion["_name"]

    if task != saved_task:
        cfg["task"] = _config(TASK_DATACLASS_REGISTRY[task], task, section(cfg, "task"), cfg)
    if before.is_xentw:
        cfg["criterion"] = _config(CRITERION_DATACLASS_REGISTRY[criterion], criterion, before.criterion, cfg)
        state["optimizer_history"][-1]["criterion_name"] = CRITERION_REGISTRY[criterion].__name__
    state["extra_state"].pop(KEY, None)
    for part in cfg.values():
        if isinstance(part, Namespace):  # the whole command line
            part.criterion, part.task = criterion, task

    notes = [f"it resumes with --task {task} --criterion {criterion}"]
    now = Run.of_checkpoint(state)
    if (changed := best_checkpoint.changes(before, now)) and best_checkpoint.forget(state, now):
        notes.append(
            f"its best score is dropped, since fairseq's would not compare (changed: {', '.join(changed)}): resume "
            "into a new --save-dir, or the first validation replaces checkpoint_best.pt"
        )
    if not _make_plain(state):
        notes.append(
            "like fairseq's own checkpoints of this model, it holds an argparse.Namespace: from torch 2.6 on, call "
            "torch.serialization.add_safe_globals([argparse.Namespace]) before fairseq loads it"
        )
    return notes


def _stock_task(name: str) -> str:
    if name not in TASK_REGISTRY or not TASK_REGISTRY[name].__module__.startswith("xentw."):
        return name
    stock = {cls: key for key, cls in TASK_REGISTRY.items() if cls.__module__.startswith("fairseq.")}
    return next(stock[base] for base in TASK_REGISTRY[name].__mro__ if base in stock)


def _stock_criterion(class_name: str, task: str) -> str:
    if task.endswith("masked_lm"):  # The other stock criterions would divide by all tokens, not by the masked ones.
        return "masked_lm"
    known = {cls.__name__: key for key, cls in CRITERION_REGISTRY.items()}
    for stock in getattr(criterion_class(class_name), "resumes_from", ()):
        if stock in known:
            return known[stock]
    raise ValueError(f"the checkpoint's criterion, {class_name}, is not one of xentw's own, and has no stock form")


def _config(schema: Any, name: str, saved: dict[str, Any], cfg: dict[str, Any]) -> dict[str, Any]:
    """The keys of `schema`, with the saved values where there are any."""
    values = {key: saved.get(key, default) for key, default in dataclasses.asdict(schema()).items()}
    for key, value in values.items():
        if isinstance(value, str) and value.startswith("${"):
            part, _, option = value[2:-1].partition(".")
            values[key] = section(cfg, part).get(option)
    return values | {"_name": name}


def _make_plain(state: dict[str, Any]) -> bool:
    """Leave only what torch loads by default, where that changes nothing, and return whether it was possible."""
    cfg = state["cfg"]
    # Hydra's configs give the transformer a dictionary too. Other models, and tasks, may rely on a Namespace.
    is_transformer = ARCH_MODEL_NAME_REGISTRY.get(section(cfg, "model").get("_name")) == "transformer"
    for name in ("optimizer", "lr_scheduler", *(["model"] if is_transformer else [])):
        if isinstance(cfg.get(name), Namespace):
            cfg[name] = section(cfg, name)
    # The counts of the last --eval-bleu, which each validation makes anew.
    for meters in state["extra_state"].get("metrics", {}).values():
        meters[:] = [m for m in meters if not any(isinstance(v, np.ndarray | np.generic) for v in m[-1].values())]
    return not any(isinstance(part, Namespace) for part in cfg.values())
