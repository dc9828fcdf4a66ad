"""Real fairseq tasks, models and criterions, built in this process from command-line flags."""

import copy
import logging
from argparse import Namespace
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import torch
from fairseq import options, tasks
from fairseq.dataclass.utils import convert_namespace_to_omegaconf
from fairseq.logging import metrics

from tests.support.training import CRITERION, STOCK, TRANSFORMER
from xentw.criterions import LabelSmoothedXentWConfig, LabelSmoothedXentWCriterion

OWN_MODELS = str(Path(__file__).with_name("own_models"))  # a --user-dir
JOINT = [*TRANSFORMER, "--user-dir", OWN_MODELS, "--arch", "joint", "--load-alignments"]  # serves every term
LSTM = "--arch lstm --encoder-embed-dim 16 --decoder-embed-dim 16 --decoder-out-embed-dim 16 --dropout 0".split()
LANGUAGE_MODEL = (
    "--task language_modeling --arch transformer_lm --tokens-per-sample 12 --decoder-layers 1 --decoder-embed-dim 16"
    " --decoder-ffn-embed-dim 32 --decoder-attention-heads 2 --dropout 0"
).split()
BART = (
    "--arch bart_base --encoder-layers 1 --decoder-layers 1 --encoder-embed-dim 16 --encoder-ffn-embed-dim 32"
    " --encoder-attention-heads 2 --decoder-attention-heads 2 --dropout 0"
).split()
MASKED_LM = (
    "--task masked_lm --arch roberta --tokens-per-sample 12 --encoder-layers 1 --encoder-embed-dim 16"
    " --encoder-ffn-embed-dim 32 --encoder-attention-heads 2 --dropout 0 --attention-dropout 0"
).split()
SMOOTHED = ["--criterion", STOCK, "--label-smoothing", "0.1", "--report-accuracy"]


def build(data, *flags, model=TRANSFORMER, stock=SMOOTHED):
    """A task, a model, a stock criterion, and a batch with padding."""
    arguments = [str(data), *model, *stock, *flags]
    level = logging.root.level
    cfg = convert_namespace_to_omegaconf(options.parse_args_and_arch(options.get_training_parser(), arguments))
    logging.root.setLevel(level)
    task = tasks.setup_task(cfg.task)
    task.load_dataset("valid")
    dataset = task.dataset("valid")
    torch.manual_seed(0)
    return SimpleNamespace(
        cfg=cfg,
        task=task,
        model=task.build_model(cfg.model),
        stock=task.build_criterion(cfg.criterion),
        sample=dataset.collater([dataset[index] for index in range(len(dataset))]),
    )


def with_speech_model(built, tied):
    """`built` with a speech-to-text model, and filter banks in place of the source tokens."""
    from fairseq.models.speech_to_text import S2TTransformerModel

    sizes = {"encoder_layers": 1, "decoder_layers": 1, "encoder_embed_dim": 16, "max_target_positions": 99}
    features = {"input_feat_per_channel": 8, "input_channels": 1, "conv_channels": 8, "max_source_positions": 99}
    model = S2TTransformerModel.build_model(
        Namespace(share_decoder_input_output_embed=tied, **sizes, **features), built.task
    )
    sample, count = copy.deepcopy(built.sample), len(built.sample["target"])
    sample["net_input"] |= {"src_tokens": torch.randn(count, 20, 8), "src_lengths": torch.full((count,), 20)}
    return SimpleNamespace(**vars(built) | {"model": model, "sample": sample})


def criterion_for(task, **flags):
    flags = {"sentence_avg": False, "label_smoothing": 0.1, "smoothing_convention": "fairseq"} | flags
    return LabelSmoothedXentWCriterion(LabelSmoothedXentWConfig(_name=CRITERION, **flags), task)


class Stepped(NamedTuple):
    loss: torch.Tensor
    gradients: dict
    logging_output: dict


def step(criterion, model, sample):
    """The loss, each parameter's gradient and the logging output, with the same dropout on every call."""
    torch.manual_seed(1)
    model.zero_grad()
    loss, _, logging_output = criterion(model, sample)
    loss.backward()
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    return Stepped(loss.detach().sum(), gradients, logging_output)


def assert_same_step(found, expected):
    torch.testing.assert_close(found.loss, expected.loss, rtol=2e-6, atol=0)
    largest = max(float(gradient.abs().max()) for gradient in expected.gradients.values() if gradient is not None)
    torch.testing.assert_close(found.gradients, expected.gradients, rtol=0, atol=1e-5 * largest)


def numbers(logging_output):
    return {key: float(value) for key, value in logging_output.items()}


def logged(criterion, *updates):
    """What fairseq prints after these updates, each a list of logging outputs."""
    with metrics.aggregate(new_root=True) as meters:
        for logging_outputs in updates:
            type(criterion).reduce_metrics(logging_outputs)
    return dict(meters.get_smoothed_values())
