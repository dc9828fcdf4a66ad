# @package _global_
# What distillation.yaml changes in translation.yaml.

criterion:
  _name: label_smoothed_xent_w_with_distillation
  teacher: null
  teacher_data: null
  distillation_alpha: 0.5
  distillation_temperature: 1.0
  distillation_divergence: forward_kl
  distillation_jsd_beta: 0.5
