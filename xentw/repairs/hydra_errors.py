"""Show a failed Hydra job's own error, where Hydra 1.0 fails while it prints it.

It calls `traceback.print_exception(etype=...)`, a keyword that Python 3.10 removed.
"""

import traceback
from types import ModuleType
from typing import Any

TARGET = "fairseq_cli.hydra_train"


def install(_: ModuleType) -> bool:
    import hydra
    from hydra._internal import utils

    if not hydra.__version__.startswith("1.0."):
        return False

    def print_exception(etype: Any, value: BaseException, tb: Any) -> None:
        traceback.print_exception(value)

    utils.print_exception = print_exception
    return True
