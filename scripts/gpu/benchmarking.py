"""The benchmarks, in a process that is started again without any step that hangs or crashes."""

import dataclasses
import gc
import multiprocessing
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection

import torch
from measuring import OUT_OF_MEMORY, failure_words
from problems import COMPILE, Setting
from results import SAMPLED, Row
from running import Measured, is_limit, is_ours, run_case

ROUNDS = 3
LONGEST_TURN = 90  # seconds for one step's turn, compiling included
LARGEST_ERROR = 0.02  # of an exact gradient in 16 bits; rounding gives a quarter of that
LARGEST_SAMPLED_ERROR = 0.5
SETTING_UP = "setting up"
_HUNG = f"it took over {LONGEST_TURN} seconds"


@dataclass(frozen=True)
class Job:
    case: str
    size: str  # rows x classes x width
    dtype: str = "bfloat16"
    ignored: float = 0.1

    @property
    def key(self) -> str:
        return f"{self.case} {self.size}, {self.dtype}, {self.ignored:.0%} ignored"

    def times(self, step: str) -> bool:
        """`torch.compile` takes long to start, so among the heads only `peers` has it."""
        is_objective = self.case in OBJECTIVES
        return not (is_objective and (step == COMPILE or (is_limit(step) and self.case != "fused")))


def _objectives(size: str) -> list[Job]:
    first, *others = (Job(case, size) for case in OBJECTIVES)
    return [first, Job("fused", size, dtype="float16"), *others]


OBJECTIVES = (
    "fused",
    "capped",
    "sampled_flat",
    "focal_and_z_loss",
    "token_scores",
    "saved_teacher",
    "distillation",
    "jsd",
    "rdrop",
)
# The most telling first, in case the time runs out: two of fairseq's translation models, Llama 3 and GPT-2.
JOBS = (
    *_objectives("3584x6632x512"),
    *_objectives("4096x32768x512"),
    *_objectives("8192x128256x4096"),
    Job("peers", "4096x32768x512"),
    Job("peers", "8192x128256x4096"),
    *_objectives("8192x50257x768"),
    Job("peers", "8192x50257x768", dtype="float16"),
    Job("loss", "8192x131072"),
    Job("sizes", "256x1000"),
    Job("peers", "512x256000x2304"),
    Job("peers", "8192x128256x4096", ignored=0.7),
    Job("peers", "32768x128256x4096"),
)


@dataclass(frozen=True)
class _Crash:
    reason: str


def chosen_jobs(rehearse: bool) -> list[Job]:
    """A rehearsal has each case once in each dtype, at a tiny size."""
    if rehearse:
        jobs = [Job(job.case, "8x128x8" if job.size.count("x") == 2 else "8x64", job.dtype) for job in JOBS]
    elif torch.cuda.get_device_capability() < (8, 0):  # such a GPU has no bfloat16 matmul
        jobs = [dataclasses.replace(job, dtype="float16") for job in JOBS]
    else:
        jobs = list(JOBS)
    return list(dict.fromkeys(jobs))


def run_benchmarks(jobs: Sequence[Job], deadline: float, rehearse: bool) -> Iterator[tuple[Job, list[Row]]]:
    """The rows of each job, until the time is up."""
    hung: dict[str, dict[str, str]] = defaultdict(dict)  # by case. Such a step is not waited for at another size
    worker = None
    try:
        for job in jobs:
            broken = dict(hung[job.case])  # why a step took the process down
            measured = None
            while measured is None and SETTING_UP not in broken:
                if time.time() >= deadline:
                    if broken:
                        yield job, _failed_rows(broken)
                    return
                worker = worker or _Worker(rehearse)
                measured = worker.measure(job, broken, deadline)
                if measured is None:
                    worker.process.kill()
                    worker = None
            hung[job.case] = {step: why for step, why in broken.items() if why == _HUNG}
            yield job, ([] if measured is None else measured.rows) + _failed_rows(broken)
    finally:
        if worker is not None:
            worker.stop()


def _failed_rows(broken: dict[str, str]) -> list[Row]:
    return [{"name": step, "failure": why} for step, why in broken.items()]


def our_fault(row: Row) -> str | None:
    """What went wrong in this row, if that is xentw's fault. A peer's failure is only noted in its table."""
    if not is_ours(row["name"]) and row["name"] != SETTING_UP:
        return None
    if "failure" in row:
        return None if row["failure"] == OUT_OF_MEMORY else row["failure"]
    largest = LARGEST_SAMPLED_ERROR if row["name"] == SAMPLED else LARGEST_ERROR
    return None if row.get("error", 0) <= largest else f"its gradient is {row['error']:.1%} off"  # as NaN is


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
                if isinstance(message, _Crash):
                    broken[step] = message.reason
                    return None
                step = message
        except (EOFError, OSError):
            broken[step] = "it crashed"
            return None
        if time.time() < deadline:
            broken[step] = _HUNG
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
            shape=tuple(map(int, job.size.split("x"))),
            dtype=getattr(torch, job.dtype),
            device=device,
            ignored=job.ignored,
            zipf=True,
            backend="triton",  # by name, so that no figure is the lean form's
            compiler="aot_eager" if rehearse else "inductor",
        )
        try:
            measured = run_case(
                job.case,
                setting,
                rounds=1 if rehearse else ROUNDS,
                wanted=lambda step, job=job, left_out=left_out: job.times(step) and step not in left_out,
                thorough=True,
                announce=connection.send,
            )
        except Exception as error:  # An error of CUDA's spoils the process, so the next job gets a new one.
            connection.send(_Crash(failure_words(error)))
            return
        connection.send(measured)
        gc.collect()
        torch.cuda.empty_cache()
