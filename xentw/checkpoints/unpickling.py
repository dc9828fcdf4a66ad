"""`torch.load` with `weights_only`, for the few plain types beyond tensors that fairseq's checkpoints hold."""

import argparse
import codecs
import os
import re
import tarfile
import zipfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch

_NUMPY_DTYPES = "bool uint8 int8 int16 int32 int64 float16 float32 float64".split()


def load_weights_only(source: str | os.PathLike[str] | BinaryIO) -> Any:
    """Read a file of `torch.save` onto the CPU, without running anything that it names.

    `source` is a path, or a file that is open for reading bytes.

    Raises:
        ValueError: the file is damaged, or holds an object of a type that was not allowed.

    >>> import io
    >>> file = io.BytesIO()
    >>> torch.save(argparse.Namespace(counts=np.arange(3)), file)
    >>> load_weights_only(io.BytesIO(file.getvalue()))
    Namespace(counts=array([0, 1, 2]))
    """
    if isinstance(source, str | os.PathLike):
        with Path(source).open("rb") as stream:
            return load_weights_only(stream)

    name = getattr(source, "name", "the checkpoint")
    allow(PLAIN_TYPES)
    try:
        _check_container(source)
        return torch.serialization.load(source, map_location="cpu", weights_only=True)
    except Exception as error:  # A damaged file raises all kinds.
        raise ValueError(_explain(name, error)) from error


def allow(types: Iterable[Callable[..., object]]) -> None:
    """Let checkpoints hold `types`. Call it before each load: leaving a `safe_globals` block takes them off again."""
    allowed = torch.serialization.get_safe_globals()
    torch.serialization.add_safe_globals([each for each in types if each not in allowed])


def _under_name(function: Callable[..., object], module: str, name: str) -> Callable[..., object]:
    """`function`, as a pickle may name it. torch 2.4 knows an allowed function only by the name that it carries."""

    def renamed(*arguments: object) -> object:
        return function(*arguments)

    renamed.__module__ = module
    renamed.__name__ = renamed.__qualname__ = name
    return renamed


def _plain_types() -> list[Callable[..., object]]:
    """Options are a `Namespace`, and the meters of `--eval-bleu` hold NumPy's arrays and scalars, made from bytes."""
    types: list[Callable[..., object]] = [argparse.Namespace, np.ndarray, np.dtype, codecs.encode]
    types += [type(np.dtype(name)) for name in _NUMPY_DTYPES]
    for value in (np.zeros(0), np.float64(0)):
        recipe: Any = value.__reduce__()
        rebuild, *_ = recipe  # NumPy names this function nowhere else.
        for module in ("numpy.core.multiarray", "numpy._core.multiarray"):  # as NumPy 1 and NumPy 2 write it
            types.append(_under_name(rebuild, module, rebuild.__name__))
    return types


PLAIN_TYPES = _plain_types()


def _check_container(stream: BinaryIO) -> None:
    """Refuse the two kinds of file that older torch runs despite `weights_only`."""
    start = stream.tell()
    head = stream.read(tarfile.BLOCKSIZE)
    if head.startswith(b"PK\x03\x04"):
        with zipfile.ZipFile(stream) as archive:
            is_refused = any(name.endswith("/constants.pkl") for name in archive.namelist())  # TorchScript
    else:
        is_refused = _is_tar_header(head)
    if is_refused:
        raise ValueError("a TorchScript or tar archive is no checkpoint of fairseq's")
    stream.seek(start)


def _is_tar_header(block: bytes) -> bool:
    try:
        tarfile.TarInfo.frombuf(block, "utf-8", "surrogateescape")
    except tarfile.HeaderError:
        return False
    return True


def _explain(name: str, error: Exception) -> str:
    unknown = re.search(r"GLOBAL ([\w.]+)", str(error))
    if unknown is None:
        return f"{name} is not a checkpoint that loads safely: it is cut short, or is another kind of file"
    return (
        f"{name} is not a checkpoint that loads safely: it holds a {unknown[1]}. If you trust that type, pass it to "
        "torch.serialization.add_safe_globals in a package that --user-dir names"
    )
