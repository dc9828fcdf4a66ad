"""The one loader of checkpoints: `weights_only` on every torch, and older formats upgraded.

fairseq leaves `weights_only` to torch's default, which is off before torch 2.6, and refuses fairseq's own files from
then on. So each function of fairseq's that reads a checkpoint is given this loader in the place of `torch.load`.
"""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, BinaryIO

import torch
from fairseq import checkpoint_utils
from fairseq.data import Dictionary
from fairseq.logging.meters import AverageMeter, StopwatchMeter, TimeMeter
from omegaconf import OmegaConf

from xentw.checkpoints.format import Record, State, upgrade
from xentw.checkpoints.unpickling import PLAIN_TYPES, allow, load_weights_only
from xentw.repairs.patching import Call, Patches, around, repair, swapped

# In a config that was read from a checkpoint of an xentw criterion, for whoever is handed the config alone.
STORED_DIGEST_KEY = "xentw_stored_weights_digest"

_SWAPPING = threading.RLock()  # A server may load models in several threads, and each load swaps a global name.


def _under_its_old_name(meter: type) -> type:
    """A class that an old pickle finds in `fairseq.meters`, and that makes an instance of `meter`."""
    return type(meter.__name__, (), {"__module__": "fairseq.meters", "__new__": lambda _: object.__new__(meter)})


# A speech task keeps its dictionary in its state. Early releases of fairseq saved the meters themselves.
_METERS = (AverageMeter, StopwatchMeter, TimeMeter)
_FAIRSEQ_TYPES = (Dictionary, *_METERS, *map(_under_its_old_name, _METERS))


def read_checkpoint(path: str | os.PathLike[str]) -> State:
    """The checkpoint at `path`, as `fairseq.checkpoint_utils.load_model_ensemble` takes it in `state`.

    Nothing that the file names is run. `Record.of(state)` gives what xentw stored.

    Raises:
        ValueError: the file is damaged, unsafe, or no checkpoint of `fairseq-train`. The message begins with `path`.
    """
    with _SWAPPING, swapped(torch, "load", _in_place_of_torch_load):
        try:
            return checkpoint_utils.load_checkpoint_to_cpu(os.fspath(path))
        except (AttributeError, LookupError, TypeError, RuntimeError) as error:
            raise ValueError(f"{path} is not a checkpoint of fairseq-train") from error


def read_plain(source: str | os.PathLike[str] | BinaryIO, *, mmap: bool = False) -> Any:
    """What was saved in `source`, upgraded, but with none of fairseq's conversions: the config is a dictionary.

    With `mmap`, tensors stay on disk until they are used, which makes it cheap to look at the config.

    >>> import io
    >>> file = io.BytesIO()
    >>> torch.save({"task_state": {"target_dictionary": Dictionary()}}, file)
    >>> read_plain(io.BytesIO(file.getvalue()))["task_state"]["target_dictionary"].symbols
    ['<s>', '<pad>', '</s>', '<unk>']
    """
    allow(_FAIRSEQ_TYPES)
    content = load_weights_only(source, mmap=mmap)
    if isinstance(content, dict):
        upgrade(content)
    return content


@contextlib.contextmanager
def on_reading(visit: Callable[[State], None], filename: str) -> Iterator[None]:
    """Within the block, let `visit` see and change the checkpoint `filename` whenever fairseq reads it.

    In training, rank 0 alone may read the file. It then sends the state on, with these changes.
    """
    with _SWAPPING:
        read = checkpoint_utils.load_checkpoint_to_cpu

        def read_and_visit(path: str, *arguments: object, **options: object) -> State:
            state = read(path, *arguments, **options)
            if path == filename:
                visit(state)
            return state

        with swapped(checkpoint_utils, "load_checkpoint_to_cpu", read_and_visit):
            yield


def _in_place_of_torch_load(f: str | BinaryIO, map_location: object = None, **_: object) -> Any:
    """fairseq reads onto the CPU, or copies what it has read into a model."""
    content = read_plain(f)
    if isinstance(content, dict) and (digest := Record.of(content).weights_digest) is not None:
        content["cfg"][STORED_DIGEST_KEY] = digest
    return content


def _load_safely(call: Call) -> Any:
    with _SWAPPING, swapped(torch, "load", _in_place_of_torch_load):
        return call()


@repair("fairseq.checkpoint_utils", is_feature=True)
def safe_loading(module: ModuleType) -> Patches:
    """Read every checkpoint with `weights_only`, whatever torch's default, and upgrade those of older xentw."""
    from fairseq.models.speech_to_text.xm_transformer import XMTransformerModel
    from fairseq.models.text_to_speech.vocoder import CodeHiFiGANVocoder, HiFiGANVocoder

    yield around(module, "load_checkpoint_to_cpu", _load_safely)
    yield around(module, "load_ema_from_checkpoint", _load_safely)
    yield around(XMTransformerModel, "build_model", _load_safely)
    yield around(HiFiGANVocoder, "__init__", _load_safely)
    yield around(CodeHiFiGANVocoder, "__init__", _load_safely)
    allow([*PLAIN_TYPES, *_FAIRSEQ_TYPES])  # for a script's own `torch.load`, such as fairseq's average_checkpoints.py


@repair("fairseq.distributed.utils")
def resume_broadcast(distributed: ModuleType) -> Patches:
    """Resume on several ranks under torch's `weights_only` default, which stays on.

    Rank 0 reads the checkpoint and sends it on with its config as an OmegaConf object and its tensors as placeholders.
    The other ranks may unpickle neither.
    """
    placeholder = distributed._TensorPlaceholder

    def with_plain_config(call: Call, obj: object) -> object:
        allow([placeholder, *PLAIN_TYPES, *_FAIRSEQ_TYPES])
        if isinstance(obj, dict) and OmegaConf.is_config(obj.get("cfg")):
            return call(obj={**obj, "cfg": OmegaConf.to_container(obj["cfg"], enum_to_str=True)})
        return call()

    yield around(distributed, "broadcast_object", with_plain_config)
