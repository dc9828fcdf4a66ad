# @package _global_
# What translation_tpu.yaml changes in translation.yaml.

common:
  tpu: true

distributed_training:
  distributed_world_size: 8

task:
  # XLA compiles once for each shape, so batches are padded to a few.
  num_batch_buckets: 4
