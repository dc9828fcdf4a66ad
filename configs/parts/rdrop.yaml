# @package _global_
# What rdrop.yaml changes in translation.yaml.

criterion:
  _name: label_smoothed_xent_w_with_rdrop
  rdrop_alpha: 1.0
