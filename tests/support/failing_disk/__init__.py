"""A `--user-dir` under which the WRITE-th file that is written into `--save-dir` meets the FAULT.

The operating system's limit on a file's size makes the write itself fail, or kills the process in the middle of it.
"""

import errno
import os
import resource
import signal
import sys
import threading

_FAULT = os.environ["FAULT"]
_WRITE = int(os.environ["WRITE"])
_SAVE_DIR = os.path.realpath(sys.argv[sys.argv.index("--save-dir") + 1])
_LIMIT = 60_000  # bytes: more than the log, and less than a checkpoint
_writes = 0


def _limit_files(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))


def _is_a_checkpoint(path):
    return isinstance(path, str | os.PathLike) and str(path).startswith(_SAVE_DIR) and not str(path).endswith("dummy")


def _watch(event, arguments):
    global _writes
    if event == "open":
        path, _, flags = arguments
        if _is_a_checkpoint(path) and flags & os.O_WRONLY:
            _writes += 1
            if _writes == _WRITE:
                _begin_the_write()
    elif event == "os.rename" and _is_a_checkpoint(arguments[0]) and _writes >= _WRITE:
        if _FAULT == "killed at the rename":
            os.kill(os.getpid(), signal.SIGKILL)
        if _FAULT == "full at the rename":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def _begin_the_write():
    if _FAULT == "killed":
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    if _FAULT in ("killed", "full", "full for a moment"):
        _limit_files(_LIMIT)
    if _FAULT == "full for a moment":
        threading.Timer(0.9, _limit_files, [resource.RLIM_INFINITY]).start()


sys.addaudithook(_watch)
