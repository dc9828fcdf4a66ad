"""What a call computes from a block of scores, and its gradient. An objective never knows where the block came from."""

from xentw.engine.call import Call
from xentw.engine.objectives.block_divergence import BlockDivergence
from xentw.engine.objectives.entry_kernels import KernelChosenClasses, KernelSavedTeacher
from xentw.engine.objectives.kernel_divergence import KernelDivergence
from xentw.engine.objectives.objective import Objective
from xentw.engine.objectives.saved_teacher import SavedTeacher
from xentw.engine.objectives.teaching import is_a_sum_of_kls, kernel_shares
from xentw.engine.objectives.token_scores import ChosenClasses
from xentw.kernels.interface import MOST_ENTRIES


def objective_class(call: Call) -> type[Objective]:
    """A tracer asks before the backend is known. So classes that differ only by it give statistics of one shape."""
    comparison, is_triton = call.comparison, call.backend == "triton"
    if call.chosen is not None:
        return KernelChosenClasses if is_triton and call.chosen.shape[1] <= MOST_ENTRIES else ChosenClasses
    if comparison is None:
        return Objective
    has_kernels = is_triton and kernel_shares(comparison) is not None
    if call.top_classes is not None:
        return KernelSavedTeacher if has_kernels and call.top_classes.shape[1] <= MOST_ENTRIES else SavedTeacher
    # The CPU's pair kernels take no other case, and the lean ones would hold more copies of the block than slabs do.
    if has_kernels or (is_a_sum_of_kls(comparison) and call.compared_classes == call.classes):
        return KernelDivergence
    return BlockDivergence
