"""Repairs of saving and loading."""

import argparse
from typing import Any

import numpy as np
import torch

from xentw.repairs.patching import Call, Patches, around, repair


def allow_checkpoint_types() -> None:
    """A checkpoint holds options as an `argparse.Namespace` and, after `--eval-bleu`, NumPy counts in its meters."""
    # NumPy names the functions that rebuild its arrays and scalars only in their pickles.
    rebuilders: list[Any] = [value.__reduce__()[0] for value in (np.zeros(0), np.float64(0))]
    dtypes = [type(np.dtype(name)) for name in ("int32", "int64", "float32", "float64")]
    torch.serialization.add_safe_globals([argparse.Namespace, np.ndarray, np.dtype, *rebuilders, *dtypes])


@repair("fairseq.distributed.utils")
def resume_broadcast(distributed: Any) -> Patches:
    """Resume on several ranks under torch's `weights_only` default, which stays on.

    Rank 0 reads the checkpoint and sends it on with its config as an OmegaConf object and its tensors as placeholders.
    The other ranks may unpickle neither.
    """
    from omegaconf import OmegaConf

    def with_plain_config(call: Call, obj: Any) -> Any:
        if isinstance(obj, dict) and OmegaConf.is_config(obj.get("cfg")):
            return call(obj={**obj, "cfg": OmegaConf.to_container(obj["cfg"], enum_to_str=True)})
        return call()

    yield around(distributed, "broadcast_object", with_plain_config)
    torch.serialization.add_safe_globals([distributed._TensorPlaceholder])


@repair("fairseq.file_io")
def atomic_checkpoints(file_io: Any) -> Patches:
    """Replace `checkpoint_last.pt` in one step, so that a job killed while saving can still resume.

    fairseq writes one checkpoint atomically, and then copies it over `checkpoint_last.pt` and `checkpoint_best.pt`.
    """
    can_rename, rename = file_io.PathManager.supports_rename, file_io.PathManager.rename

    def copy_then_rename(call: Call, dst_path: str, overwrite: bool) -> Any:
        if not (overwrite and str(dst_path).endswith(".pt") and can_rename(dst_path)):
            return call()
        if copied := call(dst_path=f"{dst_path}.tmp"):
            rename(f"{dst_path}.tmp", dst_path)
        return copied

    yield around(file_io.PathManager, "copy", copy_then_rename)
