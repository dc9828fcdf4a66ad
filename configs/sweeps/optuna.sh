#!/bin/sh
# An Optuna search over the smoothing and the temperature of the exponential scheme. It needs the extra [sweep].
# Further overrides may follow, such as task.data=DIR or hydra.sweeper.n_trials=4.
exec xentw sweep --config-dir "$(dirname "$0")/.." --config-name translation --multirun \
    hydra/sweeper=optuna hydra.sweeper.n_jobs=1 hydra.sweeper.sampler.seed=1 \
    criterion.class_weight_scheme=exponential \
    'criterion.class_weight_param=tag(log,interval(0.1,4.0))' \
    'criterion.label_smoothing=interval(0.0,0.3)' \
    "$@"
