"""One case at one size, from its inputs to the rows of its table."""

import contextlib
import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

import cases
import peers
import torch
from measuring import host_seconds, measure, warm_up
from problems import COMPILE, Case, Setting, relative_error
from results import OURS, Row

CASES: dict[str, Callable[[Setting], Case]] = {
    "loss": cases.loss,
    "sizes": cases.sizes,
    "images": cases.images,
    "fused": cases.fused,
    "capped": cases.capped,
    "focal_and_z_loss": cases.focal_and_z_loss,
    "peers": peers.peers,
    "sampled_flat": cases.sampled_flat,
    "sampled_confident": cases.sampled_confident,
    "distillation": cases.distillation,
    "jsd": cases.jsd,
    "saved_teacher": cases.saved_teacher,
    "token_scores": cases.token_scores,
    "rdrop": cases.rdrop,
}
_SMALL_SIZE = 256
_SETTLING_SECONDS = 0.5


@dataclass(frozen=True)
class Measured:
    rows: list[Row]
    subject: str


def is_ours(name: str) -> bool:
    return name.startswith(OURS)


def is_limit(name: str) -> bool:
    return name.startswith("limit")


def run_case(
    name: str,
    setting: Setting,
    *,
    rounds: int,
    wanted: Callable[[str], bool],
    brief: bool = False,
    thorough: bool = False,
    announce: Callable[[str], None] = lambda name: None,
) -> Measured:
    """Time the steps whose names are `wanted`. Under `brief`, a slow peer gets one round.

    `thorough` adds the host's time, and the error of xentw's gradients against plain torch's.
    """
    uses_triton = setting.device.type == "cuda" or setting.backend == "triton"
    ready = [] if uses_triton else _ready_by_a_small_call(name, setting, wanted)
    case = _build(name, setting, wanted)
    once = [step for step in case.steps if brief and not is_ours(step) and not is_limit(step)]
    rows = measure(case.steps, setting.device, rounds, ready, once, announce)
    for row in rows:
        step = row["name"]
        if "failure" in row or is_limit(step):
            continue
        announce(step)
        with contextlib.suppress(torch.cuda.OutOfMemoryError):  # plain torch may not fit where xentw does
            if thorough:
                row["host_seconds"] = host_seconds(case.steps[step], setting.device, calls=rounds)
            if case.error_of is not None:
                row["error"] = float(f"{case.error_of(case.steps[step]()):.3g}")
            elif thorough and case.reference is not None and is_ours(step):
                row["error"] = float(f"{relative_error(case.steps[step](), case.reference()):.3g}")
    return Measured(rows, case.subject)


def _build(name: str, setting: Setting, wanted: Callable[[str], bool]) -> Case:
    torch.manual_seed(0)
    case = CASES[name](setting)
    case.steps = {step_name: step for step_name, step in case.steps.items() if wanted(step_name)}
    return case


def _ready_by_a_small_call(name: str, setting: Setting, wanted: Callable[[str], bool]) -> list[str]:
    """Triton aside, only `torch.compile` compiles for a shape, so a small call readies the others."""
    small = dataclasses.replace(setting, shape=tuple(min(size, _SMALL_SIZE) for size in setting.shape))
    steps = _build(name, small, lambda step: wanted(step) and step != COMPILE).steps
    ready = []
    for step_name, step in steps.items():
        with contextlib.suppress(Exception):  # it fails again at full size, and gets its row then
            step()
            if small == setting:  # such a call takes microseconds, and would show that the process is still settling
                warm_up(step, setting.device, _SETTLING_SECONDS / len(steps))
            ready.append(step_name)
    return ready
