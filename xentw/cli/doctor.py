"""`xentw doctor`: what is installed, which backends can run, and what xentw does to this fairseq."""

import argparse
import contextlib
import logging
import platform
import subprocess
import sys
import traceback
import warnings
from collections.abc import Iterator
from importlib import import_module, metadata, util
from pathlib import Path

import xentw
from xentw.cli.main import install_command
from xentw.kernels import describe_backends
from xentw.repairs import guards
from xentw.repairs.patching import REPAIRS, State

_PACKAGES = "xentw torch numba numpy triton fairseq fairseq-fixed hydra-core omegaconf torchaudio torch-xla".split()


def main(argv: list[str]) -> int:
    """Print the report. Return 1 if fairseq is installed, but it, the plugin or a repair does not work."""
    argparse.ArgumentParser("xentw doctor", description="List versions, backends and repairs.").parse_args(argv)
    versions = {name: _version(name) for name in _PACKAGES}
    _print_section("Versions", {"python": platform.python_version(), **versions})
    _print_section("Backends", describe_backends())
    _print_section("Start-up hook", {"state": _hook_state()})

    spec = util.find_spec("fairseq")
    if spec is None or spec.origin is None:
        advice = f"not installed; the library works without it, and `{install_command('fairseq')}` adds it"
        _print_section("fairseq", {"state": advice})
        return 0
    with _quietly():
        if not _report_plugin(Path(spec.origin).parent):
            return 1
        _report_torchaudio()
        verdicts = [_report_repairs(), _report_skipped_names()]
    return 0 if all(verdicts) else 1


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _hook_state() -> str:
    # Only a new interpreter shows whether start-up imports the hook: this one may have imported it since.
    probe = "import sys; print(getattr(sys.modules.get('_xentw_autoload'), 'ENABLED', None))"
    enabled = subprocess.run([sys.executable, "-c", probe], capture_output=True, text=True, check=False).stdout.strip()
    instead = f"pass --user-dir {Path(xentw.__file__).parent}"
    if enabled == "True":
        return "on: fairseq's commands know --criterion label_smoothed_xent_w"
    if enabled == "False":
        return f"off, by XENTW_AUTOLOAD: unset it, or {instead}"
    return f"missing, as Python did not run xentw_autoload.pth: install xentw again, or {instead}"


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Keep what other packages log and warn as they are imported out of the report."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(logging.NOTSET)


def _report_plugin(folder: Path) -> bool:
    failure = _import_failure("fairseq") or _import_failure("xentw.plugin")
    _print_section("fairseq", {"folder": str(folder), **(failure or {"state": "imports, and the plugin loads"})})
    return not failure


def _report_torchaudio() -> None:
    """Some versions of fairseq import it only when they first read audio, and train on text without it."""
    failure = _import_failure("torchaudio") if util.find_spec("torchaudio") else {}
    if failure:
        _print_section("torchaudio, which fairseq's speech tasks need", failure)


def _report_repairs() -> bool:
    """Print the state of each patch: the repairs of fairseq's faults, and apart from them xentw's own features."""
    import_targets()
    for title, is_feature in (("Repairs", False), ("Features, which XENTW_SKIP_REPAIRS=all keeps", True)):
        rows = {}
        for name, repair in REPAIRS.items():
            if repair.is_feature == is_feature:
                state = f"{repair.state.value}: {repair.cause}" if repair.cause else repair.state.value
                rows[name] = f"{state:<10}  {repair.summary}"
        _print_section(title, rows)
    return not any(repair.state in (State.MISFIT, State.FAILED) for repair in REPAIRS.values())


def import_targets() -> None:
    """Import the target of each repair that is still waiting, so that every state is final."""
    for repair in list(REPAIRS.values()):
        if repair.state is not State.WAITING:
            continue
        try:
            import_module(repair.target)
        except Exception as error:
            is_absent = isinstance(error, ModuleNotFoundError) and f"{repair.target}.".startswith(f"{error.name}.")
            if is_absent:
                repair.state = State.NOT_NEEDED
            else:
                repair.state = State.FAILED
                repair.cause = f"`import {repair.target}` raises {error!r}"


def _report_skipped_names() -> bool:
    try:
        guards.check_skipped_names()
    except ValueError as error:
        _print_section("Settings", {"state": str(error)})
        return False
    return True


def _import_failure(module: str) -> dict[str, str]:
    """Import `module`. Return no rows if that works, and otherwise those that say why not."""
    try:
        import_module(module)
    except Exception as error:  # A broken binary package raises OSError, a wrong Python version ValueError.
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith("<")]
        *_, innermost = frames
        rows = {
            "state": f"`import {module}` fails with {type(error).__name__}: {error}",
            "raised at": f"{innermost.filename}:{innermost.lineno}",
        }
        if any("torchaudio" in Path(frame.filename).parts for frame in frames):
            rows["advice"] = f"install the torchaudio that was built for torch {_version('torch')}, from the same index"
        elif "mutable default" in str(error):
            rows["advice"] = "this fairseq needs Python 3.10; on later ones `xentw[fairseq]` installs one that works"
        return rows
    return {}


def _print_section(title: str, rows: dict[str, str]) -> None:
    width = max(map(len, rows))
    print(title)
    for name, text in rows.items():
        print(f"  {name:<{width}}  {text}", flush=True)
