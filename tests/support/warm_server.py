"""What the server that commands are forked from does after its imports, so that no command has to."""

import gc

from numba.core.registry import cpu_target

cpu_target.target_context.refresh()  # a second of imports before the first kernel
gc.freeze()  # a collection would make a child copy every page that holds an object
