"""Keep the last batch when its size is not a multiple of `--required-batch-size-multiple`.

Some fairseq versions drop it without a word, so that `fairseq-generate` scores only part of the test set.
"""

from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

import numpy as np

from xentw.repairs import training
from xentw.repairs.patching import around

TARGET = "fairseq.data.data_utils"


def install(data_utils: ModuleType) -> bool:
    try:
        probe = data_utils.batch_by_size(np.arange(3), lambda _: 1, max_sentences=2, required_batch_size_multiple=2)
    except ImportError:  # A checkout without its compiled parts makes no batches at all.
        return False
    if sum(map(len, probe)) == 3:
        return False

    @around(data_utils, "batch_by_size")
    def keep_last(original: Callable[..., Any], indices: Iterable[int], *args: Any, **kwargs: Any) -> Any:
        ordered = indices if isinstance(indices, np.ndarray) else np.fromiter(indices, dtype=np.int64)
        batches = original(ordered, *args, **kwargs)
        dropped = ordered[sum(map(len, batches)) :]  # Batches are consecutive runs of the indices.
        trainer = training.current_trainer()
        if len(dropped) and (trainer is None or training.applies(trainer, "the last, smaller batch is kept")):
            return [*batches, dropped]
        return batches

    return True
