"""Which plan a projection of each size takes."""

import pytest
import torch

import xentw
from xentw.losses.modules import describe

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


@pytest.mark.parametrize(
    ("rows", "dtype", "trained", "options", "plan"),
    [
        (512, BF16, "both", {}, "keep"),
        (8192, BF16, "both", {}, "keep"),
        (10240, BF16, "both", {}, "accumulate"),
        (8192, BF16, "both", {"reduction": "none"}, "keep"),
        (32768, BF16, "both", {"reduction": "none"}, "recompute"),
        (8192, FP16, "both", {}, "keep"),
        (10240, FP16, "both", {}, "recompute"),
        (512, BF16, "both", {"recompute": True}, "recompute"),
        (512, BF16, "both", {"gradient_samples": 64}, "sample"),
        (512, BF16, "both", {"gradient_samples": 128256}, "keep"),
        # With no sum to cast, and with no sum at all, more than one chunk is not worth keeping.
        (1024, FP32, "both", {}, "keep"),
        (2048, FP32, "both", {}, "accumulate"),
        (2048, BF16, "hidden", {}, "accumulate"),
        (2048, BF16, "neither", {}, None),
    ],
)
def test_the_plan_follows_the_sizes(rows, dtype, trained, options, plan):
    hidden = torch.empty(rows, 4096, dtype=dtype, device="meta", requires_grad=trained != "neither")
    weight = torch.empty(128256, 4096, dtype=dtype, device="meta", requires_grad=trained == "both")
    target = torch.empty(rows, dtype=torch.int64, device="meta")
    found = describe(xentw.CrossEntropyLoss(**options), xentw.Projection(hidden, weight), target)
    assert found == "on the lean backend" + (f', by the plan "{plan}"' if plan else "")
