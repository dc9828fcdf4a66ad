"""Run `xentw ARGUMENTS` again and again, each time with the next of its writes cut short, until it gets through.

    python failing_sweep.py ARGUMENTS

Each write fails twice: the process is killed in the middle of it, and then the disk is full. The kernel does both,
through a limit on the size of files. Checkpoints and logs are left alone. Prints a JSON line for each attempt.
"""

import importlib
import itertools
import json
import os
import resource
import signal
import sys
from pathlib import Path

from xentw.cli.main import main


def fail_at(write, action):
    count = itertools.count()

    def watch(event, details):
        if event != "open":
            return
        path, _, flags = details
        is_watched = isinstance(path, str | Path) and Path(path).absolute().is_relative_to(sweep)
        if not is_watched or not flags & os.O_WRONLY or flags & os.O_APPEND:
            return
        if "checkpoints" not in Path(path).absolute().relative_to(sweep).parts and next(count) == write:
            signal.signal(signal.SIGXFSZ, action)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_FSIZE, (1, 1))

    sys.addaudithook(watch)


def attempt(write, action):
    child = os.fork()
    if child == 0:
        status = 1
        try:
            for output in (1, 2):
                os.dup2(os.open(os.devnull, os.O_WRONLY), output)
            fail_at(write, action)
            status = main([command, *arguments])
        finally:
            os._exit(status)
    _, status = os.waitpid(child, 0)
    notes = {str(path.relative_to(sweep)): path.stat().st_size for path in sweep.rglob("*.*") if is_output(path)}
    print(json.dumps({"status": os.waitstatus_to_exitcode(status), "sizes": notes}), flush=True)
    return status


def is_output(path):
    return path.suffix in (".yaml", ".json", ".html")


sweep = Path("sweep").absolute()
command, *arguments = sys.argv[1:]
importlib.import_module("xentw.sweeps.launching" if command == "sweep" else "xentw.cli.report")  # once for all attempts
for write in range(20):
    if attempt(write, signal.SIG_DFL) == 0 or attempt(write, signal.SIG_IGN) == 0:
        break
