# @package _global_
# What distillation.yaml changes in translation.yaml.

criterion:
  _name: label_smoothed_xent_w_with_distillation
  teacher: null
  distillation_alpha: 0.5
  distillation_temperature: 1.0
  distillation_divergence: forward_kl
