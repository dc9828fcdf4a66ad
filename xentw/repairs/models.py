"""Repairs of running a model."""

import inspect
from types import ModuleType
from typing import TYPE_CHECKING

import torch

from xentw.repairs.patching import Call, Patches, around, logger, repair

if TYPE_CHECKING:
    from fairseq.modules.transformer_layer import TransformerEncoderLayerBase
    from fairseq.nan_detector import NanDetector


@repair("fairseq.modules.transformer_layer")
def encoder_fast_path(layers: ModuleType) -> Patches:
    """Keep a loaded transformer encoder off a fused path that fails with "Mask Type should be defined".

    fairseq 0.12.2 calls a private torch function with the arguments that it took in torch 1.12.
    """

    def turn_off(call: Call, self: "TransformerEncoderLayerBase") -> None:
        call()
        self.can_use_fastpath = False

    if "can_use_fastpath" in inspect.unwrap(layers.TransformerEncoderLayerBase.__init__).__code__.co_names:
        yield around(layers.TransformerEncoderLayerBase, "__init__", turn_off)


@repair("fairseq.nan_detector")
def nan_detector(detector: ModuleType) -> Patches:
    """End a diverged run in its own error, and not in one of the rerun that looks for the first NaN."""

    def on_leaves(call: Call, self: "NanDetector", module: torch.nn.Module) -> None:
        call()
        # torch's backward hooks raise StopIteration on an encoder's output, a dictionary of lists.
        if self.backward and list(module.children()):
            self.bhooks.pop().remove()

    def keep_the_first_error(call: Call, exc_value: BaseException | None) -> bool:
        call()
        if not isinstance(exc_value, Exception):
            return False
        logger.error("the search for the first NaN failed: %r", exc_value)
        return True

    yield around(detector.NanDetector, "add_hooks", on_leaves)
    yield around(detector.NanDetector, "__exit__", keep_the_first_error)
