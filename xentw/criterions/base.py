"""What the criterions share: checked flags, class weights, and the attributes that the repairs look for."""

from typing import Any

import torch
from fairseq.criterions import FairseqCriterion
from torch import Tensor

import xentw
from xentw.criterions.config import NORMALIZERS, LossConfig
from xentw.criterions.weighting import Weighting
from xentw.kernels import BACKENDS
from xentw.losses.options import CONVENTIONS, check_choice, check_number

Sample = dict[str, Any]
Step = tuple[Tensor, int | Tensor, dict[str, Any]]  # the loss, the sample size and the logging output


class XentwCriterion(FairseqCriterion):
    is_xentw = True
    resumes_from: tuple[str, ...] = ()  # stock criterions whose checkpoints resume under this one, optimizer and all

    task: Any

    def __init__(self, cfg: LossConfig, task: Any, *, labels: bool = False) -> None:
        super().__init__(task)
        _check_flags(cfg)
        self.normalize_by = cfg.normalize_by
        self.weighting = Weighting(cfg, task, labels=labels)
        self.cross_entropy = xentw.CrossEntropyLoss(
            self.weighting.class_weight,
            dim=-1,
            ignore_index=None if labels else self.padding_idx,
            smoothing_prior=self.weighting.smoothing_prior,
            label_smoothing=cfg.label_smoothing,
            convention=cfg.smoothing_convention,
            temperature=cfg.loss_temperature,
            focal_gamma=cfg.focal_gamma,
            z_loss=cfg.z_loss,
            backend=cfg.loss_backend,
        )

    @property
    def class_weight(self) -> Tensor | None:
        return self.weighting.class_weight

    @property
    def weights_digest(self) -> str:
        return self.weighting.digest

    def loss_module(self, device: torch.device, reduce: bool, input_kind: Any = "logits") -> xentw.CrossEntropyLoss:
        # With several ranks, fairseq leaves a criterion that has no parameters on the CPU.
        if any(buffer.device != device for buffer in self.buffers()):
            self.to(device)
        self.cross_entropy.reduction = "sum" if reduce else "none"
        self.cross_entropy.input_kind = input_kind
        return self.cross_entropy

    @staticmethod
    def logging_outputs_can_be_summed() -> bool:
        return True


def for_trainer(sample_size: int | Tensor) -> int | Tensor:
    """A copy that the logging output does not share, because the trainer zeroes a dummy batch's size in place."""
    return sample_size.clone() if isinstance(sample_size, Tensor) else sample_size


def _check_flags(cfg: LossConfig) -> None:
    check_number("--label-smoothing", cfg.label_smoothing, most=1)
    check_number("--loss-temperature", cfg.loss_temperature, positive=True)
    check_number("--focal-gamma", cfg.focal_gamma)
    check_number("--z-loss", cfg.z_loss)
    check_choice("--smoothing-convention", cfg.smoothing_convention, CONVENTIONS)
    check_choice("--normalize-by", cfg.normalize_by, NORMALIZERS)
    check_choice("--loss-backend", cfg.loss_backend, BACKENDS)
    if cfg.smoothing_prior is not None and cfg.smoothing_convention != "nonpad":
        raise ValueError(f"--smoothing-prior needs --smoothing-convention nonpad, not {cfg.smoothing_convention}")
