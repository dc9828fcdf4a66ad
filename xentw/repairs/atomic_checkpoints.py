"""Replace `checkpoint_last.pt` in one step, so that a job killed while saving can still resume.

fairseq writes one checkpoint atomically, and then copies it over the old `checkpoint_last.pt` and `checkpoint_best.pt`.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from xentw.repairs.patching import around

TARGET = "fairseq.file_io"


def install(file_io: ModuleType) -> bool:
    paths = file_io.PathManager

    @around(paths, "copy")
    def copy_then_rename(original: Callable[..., Any], src_path: str, dst_path: str, overwrite: bool = False) -> Any:
        if not (overwrite and str(dst_path).endswith(".pt") and paths.supports_rename(dst_path)):
            return original(src_path, dst_path, overwrite)
        copied = original(src_path, f"{dst_path}.tmp", overwrite)
        if copied:
            paths.rename(f"{dst_path}.tmp", dst_path)
        return copied

    return True
