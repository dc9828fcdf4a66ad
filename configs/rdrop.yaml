# @package _global_
# The transformer of translation.yaml with R-Drop, which runs each batch twice over.
#   fairseq-hydra-train --config-dir configs --config-name rdrop task.data=data-bin

# Later files win, and Hydra 1.0 always takes this one first. So change a setting in the last file, not here.
defaults:
  - _self_
  - translation
  - parts/rdrop
