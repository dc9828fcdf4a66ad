# @package _global_
# The model of translation.yaml on the eight devices of one TPU host. It needs the extra [xla].
#   fairseq-hydra-train --config-dir configs --config-name translation_tpu task.data=data-bin

# Later files win, and Hydra 1.0 always takes this one first. So change a setting in the last file, not here.
defaults:
  - _self_
  - translation
  - parts/tpu
