"""Accept `--user-dir xentw`, or the package's path, when xentw is already loaded.

fairseq looks for a bare name only beside itself and in the working directory, and refuses a loaded package as "not
globally unique" unless the path is spelled exactly as it was imported.
"""

import importlib
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from xentw.repairs.patching import around

TARGET = "fairseq.utils"

_PACKAGE = Path(__file__).resolve().parents[1]


def install(utils: ModuleType) -> bool:
    @around(utils, "import_user_module")
    def recognise_xentw(original: Callable[[Any], None], args: Any) -> None:
        folder = getattr(args, "user_dir", None)
        if folder is not None and (Path(folder) == Path("xentw") or Path(folder).resolve() == _PACKAGE):
            importlib.import_module("xentw.plugin")  # Asked for by name, so a failure is an error and not a warning.
        else:
            original(args)

    return True
