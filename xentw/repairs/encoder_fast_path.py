"""Keep a loaded transformer encoder off a fused path that fails with "Mask Type should be defined".

fairseq 0.12.2 calls a private torch function with the arguments that it took in torch 1.12.
"""

import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

from xentw.repairs.patching import around

TARGET = "fairseq.modules.transformer_layer"


def install(layers: ModuleType) -> bool:
    layer_class = layers.TransformerEncoderLayerBase
    if "can_use_fastpath" not in inspect.unwrap(layer_class.__init__).__code__.co_names:
        return False

    @around(layer_class, "__init__")
    def turn_off(original: Callable[..., None], layer: Any, *args: Any, **kwargs: Any) -> None:
        original(layer, *args, **kwargs)
        layer.can_use_fastpath = False

    return True
