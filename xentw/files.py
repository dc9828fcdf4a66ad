"""Write a file whole or not at all, and digest the contents of files."""

import contextlib
import hashlib
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO


@contextlib.contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Open a draft beside `path`, and put it in the place of `path` when the block ends without an error.

    A kill or a full disk leaves the old file as it was. A link is followed, and the old file's permissions are kept.
    A device or a pipe, such as `/dev/stdout`, holds nothing to lose, and is written directly.
    """
    given = Path(path)
    if given.exists() and not given.is_file():
        with given.open("wb") as stream:
            yield stream
        return

    destination = given.resolve()
    draft = destination.with_name(f".xentw-draft-{uuid.uuid4().hex}")
    try:
        with draft.open("xb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())  # Some file systems report a full disk only here.
        if destination.exists():
            shutil.copymode(destination, draft)
        draft.replace(destination)
    except OSError as error:
        if error.errno is not None and error.filename in (None, str(draft)):
            raise OSError(error.errno, error.strerror, str(given)) from error
        raise
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def write_bytes(path: str | os.PathLike[str], content: bytes) -> None:
    with atomic_write(path) as stream:
        stream.write(content)


def write_text(path: str | os.PathLike[str], text: str) -> None:
    write_bytes(path, text.encode("utf-8"))


def digest(paths: Iterable[Path]) -> str:
    """The SHA-256 of these files, end to end."""
    total = hashlib.sha256()
    for path in paths:
        with path.open("rb") as stream:
            while block := stream.read(2**20):
                total.update(block)
    return total.hexdigest()
