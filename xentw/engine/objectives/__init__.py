"""What a call computes from a block of scores, and its gradient. An objective never knows where the block came from."""

from xentw.engine.call import Call
from xentw.engine.objectives.block_divergence import BlockDivergence
from xentw.engine.objectives.kernel_divergence import KernelDivergence
from xentw.engine.objectives.objective import Objective
from xentw.engine.objectives.saved_teacher import SavedTeacher
from xentw.engine.objectives.token_scores import ChosenClasses
from xentw.engine.terms import make_divergence


def objective_class(call: Call) -> type[Objective]:
    comparison = call.comparison
    if call.chosen is not None:
        return ChosenClasses
    if comparison is None:
        return Objective
    if call.top_classes is not None:
        return SavedTeacher
    if comparison.symmetric:
        return KernelDivergence
    has_kernels = make_divergence(comparison.divergence, comparison.jsd_beta).kernel_shares is not None
    return KernelDivergence if has_kernels and call.compared_classes == call.classes else BlockDivergence
