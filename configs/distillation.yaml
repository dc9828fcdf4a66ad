# @package _global_
# The transformer of translation.yaml, taught by a larger model with the same dictionaries.
#   fairseq-hydra-train --config-dir configs --config-name distillation criterion.teacher=big/checkpoint_best.pt

# Later files win, and Hydra 1.0 always takes this one first. So change a setting in the last file, not here.
defaults:
  - _self_
  - translation
  - parts/distillation
