"""A `--user-dir` that logs what each step cost on the XLA device, as "xla_train_step" and "xla_valid_step"."""

import json
import logging

import torch_xla.debug.metrics as metrics
from fairseq.criterions.label_smoothed_cross_entropy import LabelSmoothedCrossEntropyCriterion as Stock
from fairseq.trainer import Trainer

from xentw.repairs.patching import around


def totals():
    compiles, transfers = (metrics.metric_data(name) for name in ("CompileTime", "TransferFromDeviceTime"))
    return {
        "compiles": compiles[0] if compiles else 0,
        "transfers": transfers[0] if transfers else 0,
        **{name: metrics.counter_value(name) for name in metrics.counter_names() if name.startswith("aten::")},
    }


def _measure(original, *args, **kwargs):
    before = totals()
    result = original(*args, **kwargs)
    cost = {name: count - before.get(name, 0) for name, count in totals().items()}
    logging.getLogger(f"xla_{original.__name__}").info(json.dumps(cost))
    return result


# Lets the repairs act on the stock criterion too: without them it would see only some of the batches.
Stock.is_xentw, Stock.weights_digest = True, ""
around(Trainer, "train_step")(_measure)
around(Trainer, "valid_step")(_measure)
