"""Load checkpoints under torch's `weights_only` default, which stays on.

A checkpoint holds the model's options as an `argparse.Namespace` and, after `--eval-bleu`, NumPy counts in its meters.
"""

import argparse
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np
import torch

from xentw.repairs.patching import around

TARGET = "fairseq.checkpoint_utils"


def install(checkpoint_utils: ModuleType) -> bool:
    # NumPy names the functions that rebuild its arrays and scalars only in their pickles.
    rebuilders: list[Any] = [value.__reduce__()[0] for value in (np.zeros(0), np.float64(0))]
    dtypes = [type(np.dtype(name)) for name in ("int32", "int64", "float32", "float64")]
    allowed = [argparse.Namespace, np.ndarray, np.dtype, *rebuilders, *dtypes]
    torch.serialization.add_safe_globals(allowed)

    @around(checkpoint_utils, "load_checkpoint_to_cpu")
    def allow_again(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        torch.serialization.add_safe_globals(allowed)  # Leaving any `safe_globals` block takes its types off the list.
        return original(*args, **kwargs)

    return True
