"""What the server that commands are forked from does after its imports, so that no command has to."""

import gc
import multiprocessing.util

from numba.core.registry import cpu_target


def _fork_as_a_real_command_does(_):
    """A child of this server would start its data workers from a new server, which imports torch and fairseq again."""
    multiprocessing.set_start_method("fork", force=True)


multiprocessing.util.register_after_fork(gc, _fork_as_a_real_command_does)
cpu_target.target_context.refresh()  # a second of imports before the first kernel
gc.freeze()  # a collection would make a child copy every page that holds an object
