"""Repairs of running a model."""

import inspect
from typing import Any

from xentw.repairs.patching import Call, Patches, around, logger, repair


@repair("fairseq.modules.transformer_layer")
def encoder_fast_path(layers: Any) -> Patches:
    """Keep a loaded transformer encoder off a fused path that fails with "Mask Type should be defined".

    fairseq 0.12.2 calls a private torch function with the arguments that it took in torch 1.12.
    """

    def turn_off(call: Call, self: Any) -> None:
        call()
        self.can_use_fastpath = False

    if "can_use_fastpath" in inspect.unwrap(layers.TransformerEncoderLayerBase.__init__).__code__.co_names:
        yield around(layers.TransformerEncoderLayerBase, "__init__", turn_off)


@repair("fairseq.nan_detector")
def nan_detector(detector: Any) -> Patches:
    """End a diverged run in its own error, and not in one of the rerun that looks for the first NaN."""

    def on_leaves(call: Call, self: Any, module: Any) -> None:
        call()
        # torch's backward hooks raise StopIteration on an encoder's output, a dictionary of lists.
        if self.backward and any(True for _ in module.children()):
            self.bhooks.pop().remove()

    def keep_the_first_error(call: Call, exc_value: BaseException | None) -> bool:
        call()
        if isinstance(exc_value, Exception):
            logger.warning("the search for the first NaN failed: %r", exc_value)
        return isinstance(exc_value, Exception)

    yield around(detector.NanDetector, "add_hooks", on_leaves)
    yield around(detector.NanDetector, "__exit__", keep_the_first_error)
