#!/bin/sh
# Every pair of two smoothings and two weight schemes. Further overrides may follow, such as task.data=DIR.
exec xentw sweep --config-dir "$(dirname "$0")/.." --config-name translation --multirun \
    criterion.label_smoothing=0.0,0.1 \
    criterion.class_weight_scheme=inverse_sqrt,exponential \
    "$@"
