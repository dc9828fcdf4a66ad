# @package _global_
# What distillation.yaml changes in translation.yaml.

criterion:
  _name: label_smoothed_xent_w_with_distillation
