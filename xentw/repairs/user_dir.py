"""`--user-dir xentw`."""

from pathlib import Path
from types import ModuleType

from xentw.repairs.patching import Call, Patches, around, repair

_PACKAGE = Path(__file__).resolve().parent.parent


@repair("fairseq.utils", is_feature=True)
def user_dir(utils: ModuleType) -> Patches:
    """Accept `--user-dir xentw`, or the package's path, when xentw is already loaded.

    fairseq looks for a bare name only beside itself and in the working directory, and refuses a loaded package as "not
    globally unique" unless the path is spelled exactly as it was imported. Only the plugin installs repairs, so here
    nothing is left to import.
    """

    def unless_it_is_xentw(call: Call, args: object) -> None:
        folder = getattr(args, "user_dir", None)
        is_xentw = folder is not None and (Path(folder) == Path("xentw") or Path(folder).resolve() == _PACKAGE)
        if not is_xentw:
            call()

    yield around(utils, "import_user_module", unless_it_is_xentw)
