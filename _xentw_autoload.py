"""Loads the xentw plugin right after fairseq is imported, because fairseq has no entry points for plugins.

`xentw_autoload.pth` imports this module in every Python process of the environment, so it lives outside the package
and imports only what the interpreter has already loaded. `XENTW_AUTOLOAD=0` turns the hook off.
"""

import os
import sys

TYPE_CHECKING = False  # Importing `typing` would cost more than the rest of this module.
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

ENABLED = os.environ.get("XENTW_AUTOLOAD", "").strip().lower() not in ("0", "false", "no", "off")

_callbacks: "dict[str, list[Callable[[ModuleType], object]]]" = {}
_executing: "list[str]" = []  # the watched modules that are being imported, the outermost first

# The packages that import fairseq, and that the plugin imports.
_PLUGIN_PARTS = ("xentw.checkpoints", "xentw.corpora", "xentw.criterions", "xentw.tasks")


def after_import(name: str, callback: "Callable[[ModuleType], object]") -> None:
    """Call `callback(module)` once, when the module `name` has been imported: now, if it already has."""
    if name in sys.modules and name not in _executing:
        callback(sys.modules[name])
        return
    _callbacks.setdefault(name, []).append(callback)
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)


class _Finder:
    """Finds nothing itself: it wraps the loader that the other finders choose for a watched module."""

    @classmethod
    def find_spec(
        cls, name: str, path: "Sequence[str] | None" = None, target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        # These are what imports fairseq, so they are already executing when someone asks to follow them.
        if name not in _callbacks and not name.startswith(("fairseq_cli.", *_PLUGIN_PARTS)):
            return None
        for finder in sys.meta_path[sys.meta_path.index(cls) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                # A spec without a loader is a bare folder of that name, such as the root of a fairseq clone.
                if spec.loader is not None:
                    spec.loader = _Loader(spec)  # type: ignore[assignment]
                return spec
        return None


class _Loader:
    """Runs the callbacks only after a successful import, so a probe or a failed import leaves them waiting."""

    def __init__(self, spec: "ModuleSpec") -> None:
        self._spec = spec
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def exec_module(self, module: "ModuleType") -> None:
        name = self._spec.name
        module.__loader__ = self._spec.loader = self._loader
        _executing.append(name)
        try:
            self._loader.exec_module(module)
        finally:
            _executing.remove(name)
        for callback in _callbacks.pop(name, ()):
            callback(module)


def _half_defined_part() -> "str | None":
    """The outermost module of the plugin's that is being imported. The plugin cannot load until it is whole."""
    for name in _executing:
        if name.startswith(_PLUGIN_PARTS):
            return name
    return None


def _require_plugin(_: "ModuleType") -> None:
    """For those who ask for the plugin, as `--user-dir xentw` does: its failure is an error."""
    if part := _half_defined_part():
        after_import(part, _require_plugin)
    else:
        __import__("xentw.plugin")


def _offer_plugin(_: "ModuleType") -> None:
    """For those who only import fairseq, which installing xentw must never break."""
    if part := _half_defined_part():
        after_import(part, _offer_plugin)
        return
    try:
        __import__("xentw.plugin")
    except Exception as error:
        _report_failure(error)


def _report_failure(error: Exception) -> None:
    """Stop fairseq's commands, whose results may be wrong without the repairs. Other programs may need none."""
    import warnings

    message = (
        f"xentw could not be loaded into fairseq, so its criterions and repairs are missing: {error!r}. "
        "Run `xentw doctor` for details, or set XENTW_AUTOLOAD=0 to use fairseq without it."
    )

    def stop(_: "ModuleType") -> None:
        raise RuntimeError(message) from error

    after_import("fairseq_cli", stop)
    warnings.warn(message, RuntimeWarning, stacklevel=1)


if ENABLED:
    after_import("fairseq", _offer_plugin)
after_import("xentw.criterions", _require_plugin)
after_import("xentw.tasks", _require_plugin)
