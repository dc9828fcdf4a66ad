"""What the criterions share: checked flags, class weights, and the attributes that the repairs look for."""

import hashlib
from collections.abc import Callable
from typing import Any

import torch
from fairseq.criterions import FairseqCriterion
from torch import Tensor

from xentw import weights
from xentw.criterions.config import NORMALIZERS, LossConfig
from xentw.kernels import BACKENDS
from xentw.losses.modules import ExactBuffers
from xentw.losses.options import CONVENTIONS, LossOptions, check_choice, check_number

Sample = dict[str, Any]
Step = tuple[Tensor, int | Tensor, dict[str, Any]]  # the loss, the sample size and the logging output


class XentwCriterion(ExactBuffers, FairseqCriterion):
    is_xentw = True
    resumes_from: tuple[str, ...] = ()  # stock criterions whose checkpoints resume under this one, optimizer and all

    class_weight: Tensor | None
    smoothing_prior: Tensor | None
    task: Any

    def __init__(self, cfg: LossConfig, task: Any, vocabulary: Callable[[], weights.Vocabulary]) -> None:
        """`vocabulary` is called only if a flag needs it, since some tasks have no dictionary of their targets."""
        FairseqCriterion.__init__(self, task)
        _check_flags(cfg)
        self.normalize_by = cfg.normalize_by
        self._settings: dict[str, Any] = {
            "label_smoothing": cfg.label_smoothing,
            "convention": cfg.smoothing_convention,
            "temperature": cfg.loss_temperature,
            "focal_gamma": cfg.focal_gamma,
            "z_loss": cfg.z_loss,
            "backend": cfg.loss_backend,
        }
        file, scheme, param = cfg.class_weights, cfg.class_weight_scheme, cfg.class_weight_param
        class_weight = prior = None
        if (file, scheme, param) != (None, None, None):
            class_weight = weights.class_weights(vocabulary(), file=file, scheme=scheme, param=param)
        if cfg.smoothing_prior is not None:
            prior = weights.smoothing_prior(vocabulary(), cfg.smoothing_prior)

        digest = hashlib.sha256()
        for name, vector in (("class_weight", class_weight), ("smoothing_prior", prior)):
            # Rounding to float32 first also hides last-bit differences between two machines' maths libraries.
            vector = None if vector is None else vector.float()
            self.register_buffer(name, vector, persistent=False)
            digest.update(name.encode() + (b"" if vector is None else vector.numpy().tobytes()))
        self.weights_digest = digest.hexdigest()

    def loss_options(self, device: torch.device, **others: Any) -> LossOptions:
        """The flags as options for a batch on `device`."""
        # With several ranks, fairseq leaves a criterion that has no parameters on the CPU.
        if any(buffer.device != device for buffer in self.buffers()):
            self.to(device)
        return LossOptions(weight=self.class_weight, smoothing_prior=self.smoothing_prior, **self._settings, **others)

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
