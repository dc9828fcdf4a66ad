"""Run the installed console scripts as real processes, and read what fairseq logs.

Importing torch and fairseq costs more than a tiny training run, so by default a command is forked from a server that
has imported them once. `fresh=True` starts the script itself, for tests of start-up or of variables read at import.
"""

import json
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from importlib.metadata import entry_points
from pathlib import Path

os.environ.update(GLOO_SOCKET_IFNAME="lo", PJRT_DEVICE="CPU", TPU_SKIP_MDS_QUERY="1")
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"  # a tiny model takes far longer to compile than to run

_SERVER = multiprocessing.get_context("forkserver")
_SERVER.set_forkserver_preload(["fairseq_cli.train", "torch._dynamo", "tests.support.warm_server", __name__])
_ONE_THREAD = {"OMP_NUM_THREADS": "1"}


@dataclass
class Result:
    returncode: int
    output: str  # stdout and stderr together

    def records(self, tag):
        """The `--log-format json` lines of one logger ("train_inner", "train", "valid"), with numbers as floats."""
        marker = f"| {tag} | {{"
        lines = [json.loads("{" + line.split(marker)[1]) for line in self.output.splitlines() if marker in line]
        return [{key: value if value is None else float(value) for key, value in line.items()} for line in lines]

    def series(self, key, tag="train_inner"):
        return [record[key] for record in self.records(tag)]


def _run_entry_point(command, arguments, cwd, env, log):
    import torch

    torch.set_num_threads(1)
    os.environ.update(env)
    os.chdir(cwd)
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    sys.argv = [command, *arguments]
    (entry_point,) = entry_points(group="console_scripts", name=command)
    sys.exit(entry_point.load()())


class Process:
    """A started command: a console script's name, or "python" (which is always fresh)."""

    def __init__(self, command, *arguments, cwd=None, env=None, fresh=False):
        arguments = [str(argument) for argument in arguments]
        env = _ONE_THREAD | {name: str(value) for name, value in (env or {}).items()}
        self._log = tempfile.NamedTemporaryFile("ab")  # noqa: SIM115
        self._fresh = fresh or command == "python"
        if self._fresh:
            program = Path(sys.executable).with_name(command)
            self._child = subprocess.Popen(
                [program, *arguments], cwd=cwd, env=os.environ | env, stdout=self._log, stderr=subprocess.STDOUT
            )
        else:
            job = (command, arguments, cwd or Path.cwd(), env, self._log.name)
            self._child = _SERVER.Process(target=_run_entry_point, args=job)
            self._child.start()

    @property
    def output(self):
        return Path(self._log.name).read_text(encoding="utf-8", errors="replace")

    @property
    def pid(self):
        return self._child.pid

    def kill(self):
        if self._wait(0) is None:
            os.kill(self._child.pid, signal.SIGKILL)

    def _wait(self, timeout):
        if not self._fresh:
            self._child.join(timeout)
            return self._child.exitcode
        try:
            return self._child.wait(timeout)
        except subprocess.TimeoutExpired:
            return None

    def finish(self, check=True, timeout=600):
        returncode = self._wait(timeout)
        self.kill()
        assert returncode is not None, f"still running after {timeout} s:\n{self.output[-6000:]}"
        assert not (check and returncode), f"exit {returncode}:\n{self.output[-6000:]}"
        return Result(returncode, self.output)


def run(command, *arguments, check=True, timeout=600, **options):
    return Process(command, *arguments, **options).finish(check, timeout)
