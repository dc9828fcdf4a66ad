"""What a call computes from a block of scores, and its gradient. An objective never knows where the block came from."""

from xentw.engine.call import Call
from xentw.engine.objectives.block_divergence import BlockDivergence
from xentw.engine.objectives.kernel_divergence import KernelDivergence
from xentw.engine.objectives.objective import Objective
from xentw.engine.objectives.saved_teacher import SavedTeacher
from xentw.engine.objectives.teaching import is_a_sum_of_kls, kernel_shares
from xentw.engine.objectives.token_scores import ChosenClasses


def objective_class(call: Call) -> type[Objective]:
    comparison = call.comparison
    if call.chosen is not None:
        return ChosenClasses
    if comparison is None:
        return Objective
    if call.top_classes is not None:
        return SavedTeacher
    if call.backend == "triton":
        has_kernels = kernel_shares(comparison) is not None
    else:  # For the other cases the CPU has no kernels, and the lean ones would hold more copies of the block.
        has_kernels = is_a_sum_of_kls(comparison) and call.compared_classes == call.classes
    return KernelDivergence if has_kernels else BlockDivergence
