"""Run each kind of loss on XLA. It needs its own process: autograd must not have run before the device exists."""

import torch_xla
from torch_xla.debug import metrics

from tests.support.family import FAMILY, inputs, results
from tests.support.oracle import assert_near
from tests.support.plans import small_budget
from xentw.engine.projection import plans

plans.DEVICE_BUDGET = small_budget(5)  # several chunks

for name, function in FAMILY.items():
    on_device = inputs(6, torch_xla.device())
    metrics.clear_all()
    found = results(function, on_device)
    torch_xla.sync()
    fallbacks = [counter for counter in metrics.counter_names() if counter.startswith("aten::")]
    assert not fallbacks, (name, fallbacks)
    assert metrics.metric_data("TransferFromDeviceTime") is None, name
    for value, expected in zip(found, results(function, inputs(6)), strict=True):
        assert_near(value, expected, floor=1)
    print(name, "matches")
