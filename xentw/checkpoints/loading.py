"""The one loader of checkpoints: `weights_only` on every torch, no code in the options, and older formats upgraded.

fairseq leaves `weights_only` to torch's default, which is off before torch 2.6, and refuses fairseq's own files from
then on. So each function of fairseq's that reads a checkpoint is given this loader in the place of `torch.load`.
"""

import collections
import contextlib
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import Any, BinaryIO

import torch
from fairseq import checkpoint_utils
from fairseq.data import Dictionary
from fairseq.logging.meters import AverageMeter, StopwatchMeter, TimeMeter
from omegaconf import DictConfig, ListConfig, OmegaConf, base, nodes

from xentw.checkpoints import distribution
from xentw.checkpoints.distribution import Distribution
from xentw.checkpoints.evaluated_options import check_options
from xentw.checkpoints.format import Record, State, upgrade
from xentw.checkpoints.hosts import later_task_options
from xentw.checkpoints.runs import Run
from xentw.checkpoints.unpickling import PLAIN_TYPES, allow, load_weights_only
from xentw.repairs.patching import Call, Patches, around, repair, swapped
from xentw.repairs.validating import validate_criterion

_SWAPPING = threading.RLock()  # A server may load models in several threads, and each load swaps a global name.


def _under_its_old_name(meter: type) -> type:
    """A class that an old pickle finds in `fairseq.meters`, and that makes an instance of `meter`."""
    return type(meter.__name__, (), {"__module__": "fairseq.meters", "__new__": lambda _: object.__new__(meter)})


# A speech task keeps its dictionary in its state. Early releases of fairseq saved the meters themselves.
_METERS = (AverageMeter, StopwatchMeter, TimeMeter)
_FAIRSEQ_TYPES = (Dictionary, *_METERS, *map(_under_its_old_name, _METERS))
# Around 2021 fairseq saved its config as an OmegaConf object, whose metadata names the types of its keys and values.
_OMEGACONF_TYPES: tuple[Any, ...] = (
    *(DictConfig, ListConfig, base.ContainerMetadata, base.Metadata),
    *(nodes.AnyNode, nodes.BooleanNode, nodes.FloatNode, nodes.IntegerNode, nodes.StringNode),
    *(Any, bool, collections.defaultdict, dict, float, int, list, str),
)


def read_checkpoint(path: str | os.PathLike[str]) -> State:
    """The checkpoint at `path`, as `fairseq.checkpoint_utils.load_model_ensemble` takes it in `state`.

    Nothing that the file names is run. `Record.of(state)` gives what xentw stored.

    Raises:
        ValueError: the file is damaged, unsafe, or no checkpoint of `fairseq-train`. The message begins with `path`.
    """
    try:
        return _load_safely(lambda: checkpoint_utils.load_checkpoint_to_cpu(os.fspath(path)))
    except (AttributeError, LookupError, TypeError, RuntimeError) as error:
        raise ValueError(f"{path} is not a checkpoint of fairseq-train") from error


def read_plain(source: str | os.PathLike[str] | BinaryIO) -> Any:
    """What was saved in `source`, checked and upgraded, without fairseq's conversions: the config is a dictionary.

    >>> import io
    >>> file = io.BytesIO()
    >>> torch.save({"task_state": {"target_dictionary": Dictionary()}}, file)
    >>> read_plain(io.BytesIO(file.getvalue()))["task_state"]["target_dictionary"].symbols
    ['<s>', '<pad>', '</s>', '<unk>']
    """
    allow([*_FAIRSEQ_TYPES, *_OMEGACONF_TYPES])
    content = load_weights_only(source)
    if isinstance(content, dict):
        if OmegaConf.is_config(content.get("cfg")):
            content["cfg"] = OmegaConf.to_container(content["cfg"], resolve=False, enum_to_str=True)
        _check(content, source if isinstance(source, str | os.PathLike) else getattr(source, "name", "the checkpoint"))
        upgrade(content)
    return content


@contextlib.contextmanager
def on_reading(visit: Callable[[str, State], None]) -> Iterator[None]:
    """Within the block, let `visit` see the path of each checkpoint that fairseq reads, and change its state.

    In training, rank 0 alone may read the file. It then sends the state on, with these changes.
    """
    with _SWAPPING:
        read = checkpoint_utils.load_checkpoint_to_cpu

        def read_and_visit(path: str, *arguments: object, **options: object) -> State:
            state = read(path, *arguments, **options)
            visit(path, state)
            return state

        with swapped(checkpoint_utils, "load_checkpoint_to_cpu", read_and_visit):
            yield


def _check(state: State, path: object) -> None:
    try:
        check_options([state.get("cfg"), state.get("args")])
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _load_safely(call: Callable[[], Any]) -> Any:
    """Call a function of fairseq's that reads onto the CPU, or copies what it has read into a model."""
    with _SWAPPING, swapped(torch, "load", lambda f, *_, **__: read_plain(f)):
        return call()


def _load_state(call: Call, path: str) -> State:
    state = _load_safely(call)
    if state.get("args") is not None:  # fairseq has just made a config of them, and parsed some strings to do so
        _check(state, path)
    later_task_options(state)
    return state


@repair("fairseq.checkpoint_utils", is_feature=True)
def safe_loading(module: ModuleType) -> Patches:
    """Read every checkpoint without running code of its own, and upgrade those of older xentw."""
    from fairseq.models.speech_to_text.xm_transformer import XMTransformerModel
    from fairseq.models.text_to_speech.vocoder import CodeHiFiGANVocoder, HiFiGANVocoder

    yield around(module, "load_checkpoint_to_cpu", _load_state)
    yield around(module, "load_ema_from_checkpoint", _load_safely)
    yield around(XMTransformerModel, "build_model", _load_safely)
    yield around(HiFiGANVocoder, "__init__", _load_safely)
    yield around(CodeHiFiGANVocoder, "__init__", _load_safely)
    allow([*PLAIN_TYPES, *_FAIRSEQ_TYPES])  # for a script's own `torch.load`, such as fairseq's average_checkpoints.py


@repair("fairseq.checkpoint_utils", is_feature=True)
def loaded_models(module: ModuleType) -> Patches:
    """Give each loaded model the `--loss-temperature` and `--loss-softcap` that it was trained with."""
    first_shard = module.get_maybe_sharded_checkpoint_filename

    def load(
        call: Call,
        filenames: list[str],
        arg_overrides: Mapping[str, object] | None,
        suffix: str,
        num_shards: int,
        state: State | None,
    ) -> object:
        # By path, since fairseq returns only the last model's config, and building a model may read further files.
        trained: dict[str, Distribution] = {}
        with on_reading(lambda path, read: trained.update({path: Distribution.of(read.get("cfg"))})):
            models, cfg, task = call()
        for name, model in zip(filenames, models, strict=True):
            path = first_shard(name, suffix, 0, num_shards)
            distribution.restore(model, trained[path] if state is None else Distribution.of(state.get("cfg")), path)
        validate_criterion(cfg, arg_overrides)
        return models, cfg, task

    yield around(module, "load_model_ensemble_and_task", load)


@repair("fairseq.distributed.utils")
def resume_broadcast(distributed: ModuleType) -> Patches:
    """Resume on several ranks under torch's `weights_only` default, which stays on.

    Rank 0 reads the checkpoint and sends it on with its config as an OmegaConf object and its tensors as placeholders.
    The other ranks may unpickle neither.
    """
    placeholder = distributed._TensorPlaceholder

    def with_plain_config(call: Call, obj: object) -> object:
        allow([placeholder, Record, Run, *PLAIN_TYPES, *_FAIRSEQ_TYPES, *_OMEGACONF_TYPES])
        if isinstance(obj, dict) and OmegaConf.is_config(obj.get("cfg")):
            return call(obj={**obj, "cfg": OmegaConf.to_container(obj["cfg"], enum_to_str=True)})
        return call()

    yield around(distributed, "broadcast_object", with_plain_config)
