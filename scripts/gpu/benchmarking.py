"""The benchmarks, in a process that is started again without any step that hangs or crashes."""

import dataclasses
import gc
import multiprocessing
import time
from collections import defaultdict
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path

import torch
from measuring import OUT_OF_MEMORY, failure_words
from problems import Setting
from results import SAMPLED, Row, save
from running import Measured, is_ours, run_case

ROUNDS = 3
LONGEST_TURN = 90  # seconds for one step's turn, compiling included
LARGEST_ERROR = 0.02  # of an exact gradient in 16 bits; rounding gives a quarter of that
LARGEST_SAMPLED_ERROR = 0.5
SETTING_UP = "setting up"


@dataclass(frozen=True)
class Job:
    case: str
    size: str
    tiny_size: str  # for a rehearsal
    dtype: str = "bfloat16"
    ignored: float = 0.1

    def key(self, rehearse: bool) -> str:
        size = self.tiny_size if rehearse else self.size
        return f"{self.case} {size}, {self.dtype}, {self.ignored:.0%} ignored"


# The most telling first, in case the time runs out. Sizes are rows x classes x width.
JOBS = (
    Job("peers", "8192x128256x4096", "8x128x8"),
    Job("peers", "8192x131072x1024", "40x128x8", dtype="float16"),
    Job("peers", "8192x50257x768", "24x127x8"),
    Job("peers", "512x256000x2304", "4x128x16"),
    Job("peers", "2048x128256x4096", "4x128x8"),
    Job("peers", "8192x128256x4096", "16x128x8", ignored=0.7),
    Job("loss", "8192x131072", "8x64"),
    Job("peers", "32768x128256x4096", "48x128x8"),
    Job("loss", "8192x50257", "8x67"),
    Job("sizes", "256x1000", "4x10"),
)


def run_benchmarks(output: Path, facts: dict[str, str], deadline: float, rehearse: bool) -> list[str]:
    """Save a table for each job. Returns xentw's own faults; a peer's failure is only noted in its row."""
    jobs = list(JOBS)
    if not rehearse and torch.cuda.get_device_capability() < (8, 0):  # such a GPU has no bfloat16 matmul
        jobs = [dataclasses.replace(job, dtype="float16") for job in jobs]
    broken: dict[Job, dict[str, str]] = defaultdict(dict)  # why a step took the process down
    faults = []
    worker = None
    try:
        for job in jobs:
            measured = None
            while measured is None and SETTING_UP not in broken[job] and time.time() < deadline:
                worker = worker or _Worker(rehearse)
                measured = worker.measure(job, broken[job], deadline)
                if measured is None:
                    worker.process.kill()
                    worker = None
            rows = [] if measured is None else measured.rows
            rows += [{"name": name, "failure": why} for name, why in broken[job].items()]
            faults += [f"{job.key(rehearse)}: {row}" for row in rows if _is_our_fault(row)]
            rows = rows or [{"name": "all", "failure": "not run: the time was up"}]
            save(output, job.key(rehearse), rows, dtype=job.dtype, **facts)
    finally:
        if worker is not None:
            worker.stop()
    return faults


def _is_our_fault(row: Row) -> bool:
    if not is_ours(row["name"]) and row["name"] != SETTING_UP:
        return False
    if "failure" in row:
        return row["failure"] != OUT_OF_MEMORY
    is_accurate = row.get("error", 0) <= (
        LARGEST_SAMPLED_ERROR if row["name"] == SAMPLED else LARGEST_ERROR
    )  # false for NaN
    return not is_accurate


class _Worker:
    def __init__(self, rehearse: bool) -> None:
        context = multiprocessing.get_context("spawn")
        self.connection, its_end = context.Pipe()
        self.process = context.Process(target=_serve, args=(its_end, rehearse))  # no daemon: the compiler has children
        self.process.start()
        its_end.close()

    def stop(self) -> None:
        self.connection.close()
        self.process.join(10)
        self.process.kill()

    def measure(self, job: Job, broken: dict[str, str], deadline: float) -> Measured | None:
        """None if the time is up, or if a step hung or crashed. That step is then added to `broken`."""
        step = SETTING_UP
        try:
            self.connection.send((job, list(broken)))
            while self.connection.poll(min(LONGEST_TURN, max(0, deadline - time.time()))):
                message = self.connection.recv()
                if isinstance(message, Measured):
                    return message
                step = message
        except (EOFError, OSError):
            broken[step] = "it crashed"
            return None
        if time.time() < deadline:
            broken[step] = f"it took over {LONGEST_TURN} seconds"
        return None


def _serve(connection: Connection, rehearse: bool) -> None:
    """For each job, send the name of each step before its turn, and then the results."""
    device = torch.device("cpu" if rehearse else "cuda")
    while True:
        try:
            job, left_out = connection.recv()
        except EOFError:
            return
        setting = Setting(
            shape=tuple(map(int, (job.tiny_size if rehearse else job.size).split("x"))),
            dtype=getattr(torch, job.dtype),
            device=device,
            ignored=job.ignored,
            backend="triton",  # by name, so that no figure is the lean form's
            compiler="aot_eager" if rehearse else "inductor",
        )
        connection.send(_measure(job, setting, left_out, connection, rounds=1 if rehearse else ROUNDS))
        gc.collect()
        torch.cuda.empty_cache()


def _measure(job: Job, setting: Setting, left_out: list[str], connection: Connection, rounds: int) -> Measured:
    try:
        return run_case(
            job.case, setting, rounds=rounds, wanted=lambda name: name not in left_out, announce=connection.send
        )
    except torch.cuda.OutOfMemoryError as error:
        return Measured([{"name": SETTING_UP, "failure": failure_words(error)}], subject="")
