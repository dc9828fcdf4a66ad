"""Supply the NumPy spellings that `--num-batch-buckets` needs: `np.compat.long` and `percentile(interpolation=)`.

Only the fairseq modules that use them see the difference. NumPy itself is left as it is.
"""

import inspect
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np

TARGET = "fairseq.data"


class _OldNumpy:
    compat = SimpleNamespace(long=int)

    @staticmethod
    def percentile(*args: Any, interpolation: str = "linear", **kwargs: Any) -> Any:
        return np.percentile(*args, **{"method": interpolation, **kwargs})

    def __getattr__(self, name: str) -> Any:
        return getattr(np, name)


def install(data: ModuleType) -> bool:
    if hasattr(np, "compat") and "interpolation" in inspect.signature(np.percentile).parameters:
        return False
    for module in (data.data_utils, data.language_pair_dataset, data.token_block_dataset):
        module.np = _OldNumpy()
    return True
