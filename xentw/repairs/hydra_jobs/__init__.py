"""Repairs of `fairseq-hydra-train`, on which `xentw sweep` builds.

A launcher may run jobs in other processes. So the guards of a sweep (`launches`, `searches`) all run where the command
was typed, before the jobs are handed over. What a job needs (`jobs`, `scores`) comes with importing fairseq's command.
"""

from xentw.repairs.hydra_jobs import jobs, launches, scores, searches  # noqa: F401
