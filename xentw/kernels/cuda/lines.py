"""The numbers of the tables' lines, as constants that Triton can read."""

import triton.language as tl

from xentw.kernels.tables import ExtraGradientTable, LossTable, PairTable, RowTable, ShardTable, SoftmaxTable, TopKTable

LOSS = tl.constexpr(LossTable.loss.number)

WEIGHT = tl.constexpr(RowTable.weight.number)
NLL = tl.constexpr(RowTable.nll.number)
MAXIMUM = tl.constexpr(RowTable.maximum.number)
LOG_SUM = tl.constexpr(RowTable.log_sum.number)
A = tl.constexpr(RowTable.a.number)
B = tl.constexpr(RowTable.b.number)
K = tl.constexpr(RowTable.k.number)
ROW_LINES = tl.constexpr(RowTable.height)

# A shard's maximum and log of the sum lie where a row's do.
TARGET_DISTANCE = tl.constexpr(ShardTable.target_distance.number)
MASS_DISTANCE = tl.constexpr(ShardTable.mass_distance.number)
MASS = tl.constexpr(ShardTable.mass.number)

# Of a pair's shard, the gaps lie where the two KLs do.
DIVERGENCE = tl.constexpr(PairTable.divergence.number)
FORWARD = tl.constexpr(PairTable.forward_kl.number)
REVERSE = tl.constexpr(PairTable.reverse_kl.number)
FIRST_MAXIMUM = tl.constexpr(PairTable.first_maximum.number)
FIRST_LOG_SUM = tl.constexpr(PairTable.first_log_sum.number)
SECOND_MAXIMUM = tl.constexpr(PairTable.second_maximum.number)
SECOND_LOG_SUM = tl.constexpr(PairTable.second_log_sum.number)

OTHERS_MAXIMUM = tl.constexpr(TopKTable.others_maximum.number)
OTHERS_LOG_SUM = tl.constexpr(TopKTable.others_log_sum.number)
OTHERS_SLOPE = tl.constexpr(TopKTable.others_slope.number)

SOFTMAX_MAXIMUM = tl.constexpr(SoftmaxTable.maximum.number)
SOFTMAX_LOG_SUM = tl.constexpr(SoftmaxTable.log_sum.number)
ENTROPY = tl.constexpr(SoftmaxTable.entropy.number)

EXTRA_MAXIMUM = tl.constexpr(ExtraGradientTable.maximum.number)
EXTRA_LOG_SUM = tl.constexpr(ExtraGradientTable.log_sum.number)
EXTRA_K = tl.constexpr(ExtraGradientTable.k.number)
EXTRA_TILT = tl.constexpr(ExtraGradientTable.tilt.number)
