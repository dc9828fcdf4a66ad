"""`--user-dir xentw`."""

import importlib
from pathlib import Path
from typing import Any

from xentw.repairs.patching import Call, Patches, around, repair


@repair("fairseq.utils", is_feature=True)
def user_dir(utils: Any) -> Patches:
    """Accept `--user-dir xentw`, or the package's path, when xentw is already loaded.

    fairseq looks for a bare name only beside itself and in the working directory, and refuses a loaded package as "not
    globally unique" unless the path is spelled exactly as it was imported.
    """

    package = Path(__file__).resolve().parents[1]

    def recognise_xentw(call: Call, args: Any) -> None:
        folder = getattr(args, "user_dir", None)
        if folder is None or not (Path(folder) == Path("xentw") or Path(folder).resolve() == package):
            return call()
        try:
            importlib.import_module("xentw.plugin")
        except Exception as error:  # Asked for by name, so this is an error, and no sign that the repair is a misfit.
            raise RuntimeError(f"--user-dir {folder}: the plugin does not load into this fairseq: {error!r}") from error

    yield around(utils, "import_user_module", recognise_xentw)
