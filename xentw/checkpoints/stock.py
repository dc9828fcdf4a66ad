"""Turn a checkpoint of xentw's criterions and tasks into one of fairseq's own."""

import dataclasses
from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from fairseq.criterions import CRITERION_DATACLASS_REGISTRY, CRITERION_REGISTRY
from fairseq.dataclass import FairseqDataclass
from fairseq.models import ARCH_MODEL_NAME_REGISTRY
from fairseq.tasks import TASK_DATACLASS_REGISTRY, TASK_REGISTRY

from xentw.checkpoints import best_checkpoint
from xentw.checkpoints.distribution import Distribution
from xentw.checkpoints.format import KEY, PATIENCE_KEY, State, section
from xentw.checkpoints.loading import read_plain
from xentw.checkpoints.runs import Run, resumes_from
from xentw.files import atomic_write

_LOGGED_BY_FAIRSEQ = ("loss", "nll_loss", "ppl", "accuracy", "bleu")
_CRITERION_OF_A_TERM = {  # first those that give the model something of their own
    "ctc_weight": "label_smoothed_cross_entropy_with_ctc",
    "alignment_lambda": "label_smoothed_cross_entropy_with_alignment",
    "rdrop_alpha": "label_smoothed_cross_entropy_with_rdrop",
}


def convert_file(source: Path, destination: Path) -> list[str]:
    """Write the stock form of the checkpoint `source` to the new file `destination`, whole or not at all.

    Returns:
        What the copy's user should know, a sentence an item.
    """
    if destination.exists() or destination.is_symlink():
        raise FileExistsError(f"{destination} exists already: name a new file")
    state = read_plain(source)
    if not (isinstance(state, dict) and all(state.get(key) for key in ("cfg", "optimizer_history", "extra_state"))):
        raise ValueError(f"{source} is not a checkpoint of fairseq-train")
    notes = _convert(state, source)
    destination.parent.mkdir(parents=True, exist_ok=True)
    try:
        with atomic_write(destination) as stream:
            torch.save(state, stream)
    except RuntimeError as error:  # as torch reports a full disk
        raise OSError(f"{destination} could not be written: {error}") from error
    return notes


def _convert(state: State, path: Path) -> list[str]:
    cfg = state["cfg"]
    before = Run.of_checkpoint({**state, "cfg": dict(cfg)})
    saved_task = section(cfg, "task").get("_name", "")
    task = _stock_task(saved_task)
    if not before.is_xentw and task == saved_task:
        raise ValueError(f"{path} uses no criterion or task of xentw's, so fairseq reads it as it is")
    distribution = Distribution.of(cfg)
    if not distribution.is_plain:
        raise ValueError(
            f"{path} was trained with {distribution.flags()}, which fairseq alone would leave out, and so give other "
            "probabilities: use it where xentw is installed, or first train it on without that"
        )

    if task != saved_task:
        cfg["task"] = _config(TASK_DATACLASS_REGISTRY[task], task, section(cfg, "task"), cfg)
    criterion = before.criterion["_name"]
    if before.is_xentw:
        criterion = _stock_criterion(before, task)
        cfg["criterion"] = _config(CRITERION_DATACLASS_REGISTRY[criterion], criterion, before.criterion, cfg)
        state["optimizer_history"][-1]["criterion_name"] = CRITERION_REGISTRY[criterion].__name__
    for key in (KEY, PATIENCE_KEY):
        state["extra_state"].pop(key, None)
    for part in cfg.values():
        if isinstance(part, Namespace):  # the whole command line
            part.criterion = criterion
            part.task = task

    flags = f"--task {task} --criterion {criterion}"
    notes = []
    now = Run.of_checkpoint(state)
    changed = best_checkpoint.changes(before, now) if now.metric in _LOGGED_BY_FAIRSEQ else ["best_checkpoint_metric"]
    schedule = state["optimizer_history"][-1]["lr_scheduler_state"]
    if changed and best_checkpoint.forget(state["extra_state"], schedule, maximizes=now.maximizes):
        notes.append(
            f"its best score is dropped, since fairseq's would not compare (changed: {', '.join(changed)}): resume "
            "into a new --save-dir, or the first validation replaces checkpoint_best.pt"
        )
    elif not changed and now.metric != "loss":
        flags += f" --best-checkpoint-metric {now.metric}"
        if now.maximizes:
            flags += " --maximize-best-checkpoint-metric"
    if not _make_plain(state):
        notes.append(
            "like fairseq's own checkpoints of this model, it holds an argparse.Namespace: from torch 2.6 on, call "
            "torch.serialization.add_safe_globals([argparse.Namespace]) before fairseq loads it"
        )
    return [f"it resumes with {flags}", *notes]


def _stock_task(name: str) -> str:
    if name not in TASK_REGISTRY or not TASK_REGISTRY[name].__module__.startswith("xentw."):
        return name
    stock = {cls: key for key, cls in TASK_REGISTRY.items() if cls.__module__.startswith("fairseq.")}
    return next(stock[base] for base in TASK_REGISTRY[name].__mro__ if base in stock)


def _stock_criterion(run: Run, task: str) -> str:
    if task.endswith("masked_lm"):  # The other stock criterions would divide by all tokens, not by the masked ones.
        return "masked_lm"
    for weight, criterion in _CRITERION_OF_A_TERM.items():
        if run.criterion.get(weight) and criterion in CRITERION_REGISTRY:
            return criterion
    known = {cls.__name__: key for key, cls in CRITERION_REGISTRY.items()}
    for stock in resumes_from(run.criterion_class):
        if stock in known:
            return known[stock]
    raise ValueError(f"the checkpoint's criterion, {run.criterion_class}, is not xentw's own, and has no stock form")


def _config(schema: type[FairseqDataclass], name: str, saved: dict[str, Any], cfg: dict[str, Any]) -> dict[str, Any]:
    """The keys of `schema`, with the saved values where there are any."""
    values = {key: saved.get(key, default) for key, default in dataclasses.asdict(schema()).items()}
    for key, value in values.items():
        if isinstance(value, str) and value.startswith("${"):
            part, _, option = value[2:-1].partition(".")
            values[key] = section(cfg, part).get(option)
    return values | {"_name": name}


def _make_plain(state: State) -> bool:
    """Leave only what torch loads by default, where that changes nothing, and return whether it was possible."""
    cfg = state["cfg"]
    # Hydra's configs give the transformer a dictionary too. Other models, and tasks, may rely on a Namespace.
    plain_parts = ["optimizer", "lr_scheduler"]
    if ARCH_MODEL_NAME_REGISTRY.get(section(cfg, "model").get("_name")) == "transformer":
        plain_parts.append("model")
    for name in plain_parts:
        if isinstance(cfg.get(name), Namespace):
            cfg[name] = dict(section(cfg, name))
    for meters in state["extra_state"].get("metrics", {}).values():
        meters[:] = [meter for meter in meters if not _holds_numpy(meter)]
    return not any(isinstance(part, Namespace) for part in cfg.values())


def _holds_numpy(meter: tuple[Any, ...]) -> bool:
    """As do the counts of the last --eval-bleu, which each validation makes anew."""
    _priority, _name, _class_name, fields = meter
    return any(isinstance(value, np.ndarray | np.generic) for value in fields.values())
