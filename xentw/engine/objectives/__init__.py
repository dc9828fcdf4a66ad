"""What a call computes from a block of scores, and its gradient. An objective never knows where the block came from."""

from xentw.engine.call import Call
from xentw.engine.objectives.block_divergence import BlockDivergence
from xentw.engine.objectives.cross_entropy import CrossEntropy
from xentw.engine.objectives.kernel_divergence import KernelDivergence
from xentw.engine.objectives.objective import Objective
from xentw.engine.objectives.saved_teacher import SavedTeacher
from xentw.engine.objectives.token_scores import TokenScores
from xentw.engine.terms import make_divergence


def objective_class(call: Call) -> type[Objective]:
    comparison = call.comparison
    if call.chosen is not None:
        return TokenScores
    if comparison is None:
        return CrossEntropy
    if call.top_k is not None:
        return SavedTeacher
    if comparison.symmetric:
        return KernelDivergence
    has_kernels = make_divergence(comparison.divergence, comparison.divergence_parameter).kernel_shares is not None
    return KernelDivergence if has_kernels and comparison.compared_classes == call.classes else BlockDivergence
