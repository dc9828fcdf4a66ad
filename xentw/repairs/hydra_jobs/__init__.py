"""Repairs of `fairseq-hydra-train`, on which `xentw sweep` builds.

`jobs` repairs a single job, `guard` keeps a sweep's job from resuming another, and `searches` steers Optuna. All come
with importing fairseq's command, so they also act where a launcher runs the jobs in other processes.
"""

from xentw.repairs.hydra_jobs import guard, jobs, searches  # noqa: F401
