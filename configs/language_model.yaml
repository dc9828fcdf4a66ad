# @package _global_
# A small transformer language model, for text binarised with `fairseq-preprocess --only-source`.
#   fairseq-hydra-train --config-dir configs --config-name language_model task.data=data-bin

common:
  log_format: json
  log_interval: 50

task:
  _name: language_modeling
  data: data-bin
  tokens_per_sample: 256
  sample_break_mode: none

dataset:
  max_tokens: 4096

model:
  _name: transformer_lm
  dropout: 0.2
  share_decoder_input_output_embed: true
  decoder_layers: 4
  decoder_embed_dim: 256
  decoder_input_dim: ${model.decoder_embed_dim}
  decoder_output_dim: ${model.decoder_embed_dim}
  decoder_ffn_embed_dim: 1024
  decoder_attention_heads: 4

# Hydra overrides only the keys that a config lists, so every option is here. null leaves one off.
criterion:
  _name: label_smoothed_xent_w
  label_smoothing: 0.0
  smoothing_convention: nonpad
  smoothing_prior: null
  class_weights: null
  class_weight_scheme: null
  class_weight_param: null
  class_counts: null
  corpus_weights: null
  normalize_by: tokens
  ignore_prefix_size: 0
  loss_temperature: 1.0
  loss_softcap: null
  focal_gamma: 0.0
  z_loss: 0.0
  report_accuracy: false
  report_frequency_bands: true
  report_median_ppl: false
  fuse_projection: auto
  recompute_logits: false
  gradient_samples: null
  loss_backend: auto
  teacher: null
  teacher_data: null
  distillation_alpha: 0.5
  distillation_temperature: 1.0
  distillation_divergence: forward_kl
  distillation_jsd_beta: 0.5
  rdrop_alpha: 0.0
  ctc_weight: 0.0
  alignment_lambda: 0.0

optimizer:
  _name: adam
  adam_betas: (0.9, 0.98)
  weight_decay: 0.0001

lr_scheduler:
  _name: inverse_sqrt
  warmup_updates: 1000

optimization:
  lr: [0.001]
  clip_norm: 1.0
  max_epoch: 20

checkpoint:
  # Unlike loss, nll_loss means the same whatever the weights and smoothing.
  best_checkpoint_metric: nll_loss
  no_epoch_checkpoints: true
  patience: 5
