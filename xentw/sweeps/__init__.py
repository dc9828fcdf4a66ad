"""What `xentw sweep` and `xentw report` do.

`launching` runs a sweep. A report goes from `logs` through `runs` and `ranking` to `summary`, which the `terminal` and
the `page` both show. The guards that `fairseq-hydra-train` shares are in `xentw.repairs.hydra_jobs`.
"""
