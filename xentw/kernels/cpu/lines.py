"""The numbers of the tables' lines, as constants that Numba can read."""

from xentw.kernels.tables import ExtraGradientTable, LossTable, PairTable, RowTable, ShardTable, SoftmaxTable

LOSS = LossTable.loss.number

WEIGHT = RowTable.weight.number
NLL = RowTable.nll.number
MAXIMUM = RowTable.maximum.number
LOG_SUM = RowTable.log_sum.number
A = RowTable.a.number
B = RowTable.b.number
K = RowTable.k.number

# A shard's maximum and log of the sum lie where a row's do.
TARGET_DISTANCE = ShardTable.target_distance.number
MASS_DISTANCE = ShardTable.mass_distance.number
MASS = ShardTable.mass.number

# Of a pair's shard, the gaps lie where the two KLs do.
DIVERGENCE = PairTable.divergence.number
FORWARD = PairTable.forward_kl.number
REVERSE = PairTable.reverse_kl.number
FIRST_MAXIMUM = PairTable.first_maximum.number
FIRST_LOG_SUM = PairTable.first_log_sum.number
SECOND_MAXIMUM = PairTable.second_maximum.number
SECOND_LOG_SUM = PairTable.second_log_sum.number
PAIR_HEIGHT = PairTable.height

SOFTMAX_MAXIMUM = SoftmaxTable.maximum.number
SOFTMAX_LOG_SUM = SoftmaxTable.log_sum.number
ENTROPY = SoftmaxTable.entropy.number
SOFTMAX_HEIGHT = SoftmaxTable.height

EXTRA_MAXIMUM = ExtraGradientTable.maximum.number
EXTRA_LOG_SUM = ExtraGradientTable.log_sum.number
EXTRA_K = ExtraGradientTable.k.number
EXTRA_TILT = ExtraGradientTable.tilt.number
