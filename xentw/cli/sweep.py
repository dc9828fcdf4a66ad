"""`xentw sweep`: fairseq-hydra-train, carrying on past jobs that fail."""

import sys

HELP = """\
usage: xentw sweep --config-dir DIR --config-name NAME --multirun [KEY=VALUES ...]

Takes the arguments of fairseq-hydra-train (--hydra-help lists them), and returns each job's best validation score to
Hydra's sweeper. The objective is checkpoint.best_checkpoint_metric: by default nll_loss, or macro_f1 for the
classifier. A job that fails gets no score, and the sweep goes on. A search needs the extra [sweep].

a grid:    criterion.label_smoothing=0.0,0.1 common.seed=1,2,3
a search:  hydra/sweeper=optuna hydra.sweeper.n_trials=20 'criterion.label_smoothing=interval(0.0,0.3)'
"""


def main(argv: list[str]) -> int:
    if argv in ([], ["-h"], ["--help"]):
        print(HELP, end="")
        return 0
    from xentw.sweeps.launching import run_sweep  # It imports fairseq, which the help need not wait for.

    unscored = run_sweep(argv)
    for folder in unscored:
        print(f"xentw sweep: the job in {folder} failed or gave no score", file=sys.stderr)
    return 1 if unscored else 0
