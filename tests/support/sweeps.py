"""A folder to launch tiny Hydra jobs from, and an independent reading of their logs."""

import json
import shutil
from pathlib import Path

CONFIGS = Path(__file__).parents[2] / "configs"

# It names neither `base_layers` nor an objective.
_TINY_CONFIG = """\
# @package _global_
common: {cpu: true, log_format: json, log_interval: 2}
task: {_name: translation, data: data-bin}
dataset: {batch_size: 16, required_batch_size_multiple: 1, num_workers: 0}
model:
  _name: transformer
  dropout: 0.0
  encoder: {layers: 1, embed_dim: 16, ffn_embed_dim: 32, attention_heads: 2}
  decoder: {layers: 1, embed_dim: 16, ffn_embed_dim: 32, attention_heads: 2}
criterion: {_name: label_smoothed_xent_w, label_smoothing: 0.1}
optimizer: {_name: adam}
lr_scheduler: {_name: fixed}
optimization: {lr: [0.01], max_epoch: 3}
"""
TINY_SWEEP = ["--config-dir", "conf", "--config-name", "tiny", "--multirun", "hydra.sweep.dir=sweep"]
# Shrinks the translation configs of `configs/`.
SMALL_MODEL = [
    *(
        f"model.{side}.{size}"
        for side in ("encoder", "decoder")
        for size in ("layers=1", "embed_dim=16", "ffn_embed_dim=32")
    ),
    "lr_scheduler.warmup_updates=1",
    "optimization.max_epoch=2",
    "dataset.num_workers=0",
]


def launch_folder(folder, data):
    """Holds `data-bin`, the project's `configs`, and `conf/tiny.yaml`, so that every path can be relative."""
    shutil.copytree(data, folder / "data-bin")
    shutil.copytree(CONFIGS, folder / "configs")
    (folder / "conf").mkdir()
    (folder / "conf" / "tiny.yaml").write_text(_TINY_CONFIG)
    return folder


def job_log(job):
    return (job / "hydra_train.log").read_text(encoding="utf-8")


def validations(job, key="nll_loss"):
    lines = [line.partition("[valid][INFO] - ")[2] for line in job_log(job).splitlines()]
    return [float(json.loads(line)[f"valid_{key}"]) for line in lines if line]
