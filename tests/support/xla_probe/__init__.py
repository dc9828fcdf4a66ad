"""A `--user-dir` that logs what each step cost on the XLA device, as "xla_train_step" and "xla_valid_step"."""

import functools
import json
import logging

import torch_xla.debug.metrics as metrics
from fairseq.trainer import Trainer


def totals():
    compiles, transfers = (metrics.metric_data(name) for name in ("CompileTime", "TransferFromDeviceTime"))
    return {
        "compiles": compiles[0] if compiles else 0,
        "transfers": transfers[0] if transfers else 0,
        **{name: metrics.counter_value(name) for name in metrics.counter_names() if name.startswith("aten::")},
    }


def _measured(step):
    @functools.wraps(step)
    def measure(*args, **kwargs):
        before = totals()
        result = step(*args, **kwargs)
        cost = {name: count - before.get(name, 0) for name, count in totals().items()}
        logging.getLogger(f"xla_{step.__name__}").info(json.dumps(cost))
        return result

    return measure


Trainer.train_step, Trainer.valid_step = _measured(Trainer.train_step), _measured(Trainer.valid_step)
