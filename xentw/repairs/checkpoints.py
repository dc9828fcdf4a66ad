"""Repairs of writing checkpoints: each file is whole or absent, and the one that it replaces survives a failure."""

import contextlib
import logging
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, BinaryIO

import torch

from xentw.files import atomic_write
from xentw.repairs.patching import Call, Patches, around, every_run, repair

if TYPE_CHECKING:
    from fairseq.dataclass.configs import FairseqConfig

logger = logging.getLogger("xentw.repairs")

_PAUSES = (1.0, 4.0)  # seconds before each further try of a write
_DRAFTS = ".xentw-draft-*"  # what `atomic_write` leaves when its process is killed
_ABANDONED_AFTER = 600  # seconds since a draft last grew. Another rank or job may be writing a younger one


@repair("fairseq.checkpoint_utils", protects=every_run)
def atomic_checkpoints(module: ModuleType) -> Patches:
    """Write and copy each checkpoint whole or not at all, so that a kill or a full disk loses none.

    After a failed write, fairseq tries again on the same open file, and so leaves a stump in front of the archive. It
    then copies that file over `checkpoint_best.pt` and `checkpoint_last.pt`, in place.
    """
    paths = module.PathManager

    def save(call: Call, obj: object, filename: str) -> None:
        is_local = paths.supports_rename(filename)
        opener = _replacing if is_local else lambda name: paths.open(name, "wb")
        _write_patiently(filename, opener, lambda stream: torch.save(obj, stream))

    def copy(call: Call, src_path: str, dst_path: str, overwrite: bool) -> bool:
        is_local = paths.supports_rename(str(src_path)) and paths.supports_rename(str(dst_path))
        if not (overwrite and is_local and str(dst_path).endswith(".pt")):
            return call()
        with Path(src_path).open("rb") as source:

            def from_the_start(stream: BinaryIO) -> None:
                source.seek(0)
                shutil.copyfileobj(source, stream, length=1 << 20)

            _write_patiently(dst_path, _replacing, from_the_start)
        return True

    yield around(module, "torch_persistent_save", save)
    yield around(paths, "copy", copy)


def _write_patiently(
    path: str, opener: Callable[[str], contextlib.AbstractContextManager[BinaryIO]], write: Callable[[BinaryIO], None]
) -> None:
    for pause in (*_PAUSES, None):
        try:
            with opener(path) as stream:
                write(stream)
        except (OSError, RuntimeError) as error:  # torch reports a full disk as either
            if pause is None:
                raise OSError(
                    f"{path} could not be written ({error}). The earlier checkpoints are whole: make room on the disk "
                    "or mend it, and run the same command to resume"
                ) from error
            logger.warning("%s could not be written (%s): trying again in %g s", path, error, pause)
            time.sleep(pause)
        else:
            return


@contextlib.contextmanager
def _replacing(name: str) -> Iterator[BinaryIO]:
    path = Path(name)
    _remove_abandoned_drafts(path.parent)
    if not path.is_symlink():
        with atomic_write(path) as stream:
            yield stream
        return
    # People link `checkpoint_last.pt` to a pretrained model. The link is replaced, and that model is left alone.
    beside = path.with_name(f"{path.name}.tmp")
    with atomic_write(beside) as stream:
        yield stream
    beside.replace(path)


def _remove_abandoned_drafts(folder: Path) -> None:
    for draft in folder.glob(_DRAFTS):
        with contextlib.suppress(OSError):
            if time.time() - draft.stat().st_mtime > _ABANDONED_AFTER:
                draft.unlink()


@repair("fairseq.distributed.utils")
def synchronous_checkpoints(distributed: ModuleType) -> Patches:
    """Turn off `--write-checkpoints-asynchronously`, under which a run loses its checkpoints.

    fairseq then writes only the first of the names that are due, and that in place, so `checkpoint_last.pt` and
    `checkpoint_best.pt` are missing or old. Without iopath, it trains nothing and exits with 0.
    """

    def turn_off(call: Call, cfg: "FairseqConfig") -> object:
        if "checkpoint" in cfg and cfg.checkpoint.write_checkpoints_asynchronously:
            synchronous_checkpoints.announce("training waits for each checkpoint, so that best and last are written")
            cfg.checkpoint.write_checkpoints_asynchronously = False
        return call()

    yield around(distributed, "call_main", turn_off)
