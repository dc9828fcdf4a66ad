"""Report a diverged run as such: torch's backward hooks raise StopIteration on an encoder's dictionary of lists."""

from types import ModuleType
from typing import Any

from xentw.repairs.patching import around

TARGET = "fairseq.nan_detector"


def install(module: ModuleType) -> bool:
    @around(module.NanDetector, "add_hooks")
    def on_leaves(original: Any, detector: Any, layer: Any, *args: Any, **kwargs: Any) -> None:
        original(detector, layer, *args, **kwargs)
        if detector.backward and any(True for _ in layer.children()):
            detector.bhooks.pop().remove()

    @around(module.NanDetector, "__exit__")
    def keep_the_first_error(original: Any, detector: Any, kind: Any, error: Any, trace: Any) -> bool:
        original(detector, kind, error, trace)
        if isinstance(error, Exception):
            module.logger.warning("the search for the first NaN failed: %r", error)
        return isinstance(error, Exception)

    return True
