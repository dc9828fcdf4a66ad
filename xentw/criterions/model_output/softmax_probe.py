"""Whether a model's probabilities are the softmax of its output, shown by a tensor that records what is done to it.

Names prove nothing here: many models override `get_normalized_probs` only to call the original, pointer-generator's
output looks just like logits, and a user's fairseq checkout may have been edited in place.
"""

from collections.abc import Callable, Mapping, Sequence

import torch
import torch.nn.functional as F
from fairseq.models import BaseFairseqModel
from torch import Tensor


class _Probe(Tensor):
    """Has no values. It allows a cast to float32, and one log-softmax over the last axis. Any other use raises."""

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., object],
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> "_Probe":
        probe, *others = args
        if isinstance(probe, _Probe) and func is Tensor.float:
            return probe
        if probe is _LOGITS and func in (F.log_softmax, torch.log_softmax, Tensor.log_softmax):
            given = {**dict(zip(("dim", "dtype"), others, strict=False)), **(kwargs or {})}
            if given["dim"] == -1 and given.get("dtype") in (None, torch.float32):
                return _LOG_PROBS
        raise NotImplementedError(func)


_LOGITS = torch.empty(0).as_subclass(_Probe)
_LOG_PROBS = torch.empty(0).as_subclass(_Probe)


def normalises_by_softmax(model: BaseFairseqModel, net_output: Sequence[object]) -> bool:
    """Whether the model's log-probabilities are the log-softmax of `net_output[0]`, and nothing else."""
    if type(net_output) not in (tuple, list):
        return False
    try:
        return model.get_normalized_probs((_LOGITS, *net_output[1:]), log_probs=True) is _LOG_PROBS
    except torch.cuda.OutOfMemoryError:  # the trainer recovers from this one
        raise
    except Exception:  # whatever went wrong, nothing is proven
        return False
