"""Load checkpoints under torch's `weights_only` default, which stays on.

A checkpoint holds the model's options as an `argparse.Namespace` and, after `--eval-bleu`, NumPy counts in its meters.
"""

import argparse
from types import ModuleType
from typing import Any

import numpy as np
import torch

TARGET = "fairseq.checkpoint_utils"


def install(_: ModuleType) -> bool:
    # NumPy names the functions that rebuild its arrays and scalars only in their pickles.
    rebuilders: list[Any] = [value.__reduce__()[0] for value in (np.zeros(0), np.float64(0))]
    dtypes = [type(np.dtype(name)) for name in ("int32", "int64", "float32", "float64")]
    torch.serialization.add_safe_globals([argparse.Namespace, np.ndarray, np.dtype, *rebuilders, *dtypes])
    return True
