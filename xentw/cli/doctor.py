"""`xentw doctor`: what is installed, which backends can run, and what xentw does to this fairseq."""

import argparse
import platform
import subprocess
import sys
import traceback
from importlib import import_module, metadata, util
from pathlib import Path

from xentw import repairs
from xentw.cli.main import install_command
from xentw.kernels import describe_backends
from xentw.repairs.patching import State, import_targets

_PACKAGES = "xentw torch numba numpy triton fairseq fairseq-fixed hydra-core omegaconf torchaudio torch-xla".split()
_CRITERION = "label_smoothed_xent_w"


def main(argv: list[str]) -> int:
    """Print the report. Return 1 if fairseq is installed but the plugin or a repair does not work in it."""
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
    location = {"folder": str(Path(spec.origin).parent)}
    for module in ("fairseq", "xentw.plugin"):
        try:
            import_module(module)
        except Exception as error:  # A broken binary package raises OSError, a wrong Python version ValueError.
            _print_section("fairseq", location | _explain_failure(module, error, versions))
            return 1
    _print_section("fairseq", location | {"state": "imports, and the plugin loads"})

    import_targets()
    _print_section("Repairs", {name: f"{r.state.value:<10}  {r.summary}" for name, r in repairs.REPAIRS.items()})
    return int(any(r.state in (State.FAILED, State.MISFIT) for r in repairs.REPAIRS.values()))


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _hook_state() -> str:
    # Only a new interpreter shows whether start-up imports the hook: this one has imported it for the repairs.
    probe = "import sys; print(getattr(sys.modules.get('_xentw_autoload'), 'ENABLED', None))"
    enabled = subprocess.run([sys.executable, "-c", probe], capture_output=True, text=True, check=False).stdout.strip()
    instead = f"pass --user-dir {Path(repairs.__file__).parents[1]}"
    return {
        "True": f"on: fairseq's commands know --criterion {_CRITERION}",
        "False": f"off, by XENTW_AUTOLOAD: unset it, or {instead}",
    }.get(enabled, f"missing, as Python did not run xentw_autoload.pth: install xentw again, or {instead}")


def _explain_failure(module: str, error: Exception, versions: dict[str, str]) -> dict[str, str]:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith("<")]
    rows = {
        "state": f"`import {module}` fails with {type(error).__name__}: {error}",
        "raised at": f"{frames[-1].filename}:{frames[-1].lineno}",
    }
    if any("torchaudio" in Path(frame.filename).parts for frame in frames):
        rows["advice"] = f"install the torchaudio that was built for torch {versions['torch']}, from the same index"
    elif "mutable default" in str(error):
        rows["advice"] = "this fairseq needs Python 3.10; on later versions `xentw[fairseq]` installs one that works"
    return rows


def _print_section(title: str, rows: dict[str, str]) -> None:
    width = max(map(len, rows))
    print(title, *(f"  {name:<{width}}  {text}" for name, text in rows.items()), sep="\n", flush=True)
