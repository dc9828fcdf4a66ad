"""Checkpoints of untrained models that are far from uniform, written in this process."""

import torch
from fairseq import options, tasks
from fairseq.dataclass.utils import convert_namespace_to_omegaconf
from omegaconf import OmegaConf


def save_teacher(path, data, model, *flags, seed=7):
    """Write what a teacher needs of a checkpoint, and return the model."""
    arguments = options.parse_args_and_arch(options.get_training_parser(), [str(data), *model, *flags])
    cfg = convert_namespace_to_omegaconf(arguments)
    torch.manual_seed(seed)
    built = tasks.setup_task(cfg.task).build_model(cfg.model)
    for parameter in built.parameters():
        parameter.data.add_(0.3 * torch.randn_like(parameter))
    state = {
        "cfg": OmegaConf.to_container(cfg, resolve=True, enum_to_str=True),
        "model": built.state_dict(),
        "optimizer_history": [{"criterion_name": "CrossEntropyCriterion", "lr_scheduler_state": {}, "num_updates": 1}],
        "extra_state": {},
    }
    torch.save(state, path)
    return built.eval()
