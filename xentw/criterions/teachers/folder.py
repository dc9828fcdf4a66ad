"""The folder of a saved teacher.

| file | holds |
|---|---|
| `teacher.json` | the version of the format, a `Recipe`, the parts that are written, and each file's SHA-256 |
| `PART.entries.npy` | target tokens x K x 5 bytes, as `packing` writes them, one sentence after another |
| `keys.npy` | the sorted keys of all sentence pairs |
| `places.npy` | for each key, the number of its part and its first row there |
| `teacher.lock` | nothing. The process that writes the folder holds a lock on it |

A pair's key is a digest of its source and its target. So a batch finds its rows however the task has shuffled,
filtered, repeated or padded its sentences. Until the last part is written, each part has its keys and lengths in
`PART.pairs.npy`. `teacher.json` is always written last, so it names only files that are whole.

Format 1 had each file's size in place of its digest, and no speech.
"""

import contextlib
import dataclasses
import hashlib
import json
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock
import numpy as np
from numpy.typing import NDArray

from xentw.criterions.teachers.corpora import files_digest
from xentw.criterions.teachers.inputs import Inputs
from xentw.files import atomic_write, write_text

logger = logging.getLogger("xentw")

VERSION = 2
MANIFEST = "teacher.json"

# What a teacher reads as its source, and so what stands for that in a key.
TOKENS = "tokens"
SRC_TEXT = "src_text"
AUDIO = "audio"  # by its id and its number of frames
UTTERANCES = "utterances"  # in a batch of speech: for each row, its name by the last two

_LOCK = "teacher.lock"
_KEYS = "keys.npy"
_PLACES = "places.npy"
_KEY_BYTES = 16
_KEY = np.dtype(f"S{_KEY_BYTES}")
_PAIR = np.dtype([("key", _KEY), ("length", "<u4")])
_PLACE = np.dtype([("part", "<u4"), ("start", "<u4")])
_PART = re.compile(r"\d+-[0-9a-f]{8}")
_DRAFT = re.compile(r"\.xentw-draft-\w+")
_COPY_AGAIN = "copy the folder again, or save the teacher anew"
_MOST_OPEN_PARTS = 128  # Each takes a file descriptor, of which a process often has 1,024.


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """All that decides what a folder holds."""

    teacher: str  # a digest of its models
    reads: str  # TOKENS, SRC_TEXT or AUDIO
    top_k: int
    temperature: float
    class_count: int
    dictionaries: dict[str, str]  # digests by side
    inputs: Inputs
    data: list[str]  # digests of the corpora, in the order in which they are saved
    max_positions: list[int]  # the longest source and target that are saved
    truncated_at: int | None  # the length to which --truncate-source cut the sources


@dataclass(kw_only=True)
class Manifest:
    recipe: Recipe
    parts: list[str] = dataclasses.field(default_factory=list)
    pairs: int = 0  # how many the parts hold
    digests: dict[str, str] = dataclasses.field(default_factory=dict)  # of the files, by name
    is_complete: bool = False
    has_exact_rest: bool = True  # Format 1 took the rest as 1 less a float32 sum, so a small one is noise.


def pair_keys(sample: Mapping[str, Any], pad: int, reads: str) -> NDArray[np.bytes_]:
    """A key for each sentence of a collated batch, from all that the teacher reads of it, less the padding."""

    def rows(tensor: Any) -> list[bytes]:
        return [row[row != pad].tobytes() for row in tensor.cpu().numpy().astype("<i4")]

    if reads == TOKENS:
        sources = rows(sample["net_input"]["src_tokens"])
    else:
        sources = [names[reads].encode() for names in sample[UTTERANCES]]
    # The decoder's first input may be a language tag. Its other inputs repeat the target.
    firsts = [row[:4] for row in rows(sample["net_input"]["prev_output_tokens"])]
    divider = pad.to_bytes(4, "little")
    keys = []
    for first, source, target in zip(firsts, sources, rows(sample["target"]), strict=True):
        keys.append(hashlib.blake2b(first + source + divider + target, digest_size=_KEY_BYTES).digest())
    return np.array(keys, _KEY)


def read_manifest(folder: Path) -> Manifest:
    """Raise ValueError if `folder` is no saved teacher, or if one of its files is not as it was written."""
    if not (folder / MANIFEST).is_file():
        raise ValueError(f"it has no {MANIFEST}: name a checkpoint, or a folder that `xentw teach` wrote")
    try:
        fields = json.loads((folder / MANIFEST).read_bytes())
        version = fields.pop("version")
        if version == 1:
            sizes = fields.pop("sizes")
            fields["digests"] = dict.fromkeys(sizes)
            fields["has_exact_rest"] = False
            fields["recipe"]["reads"] = TOKENS
        manifest = _manifest(fields) if version <= VERSION else None
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise ValueError(f"its {MANIFEST} is damaged: {_COPY_AGAIN}") from error
    if manifest is None:
        raise ValueError(f"it has format {version}, and {VERSION} is known here: upgrade xentw")

    with ThreadPoolExecutor() as pool:
        digests = pool.map(files_digest, ([folder / name] for name in manifest.digests))
    found = dict(zip(manifest.digests, digests, strict=True))
    if version == 1:
        damaged = _damaged_in_format_1(folder, sizes)
    else:
        damaged = [name for name in found if found[name] != manifest.digests[name]]
    if damaged:
        raise ValueError(f"{damaged[0]} is missing, cut short or changed: {_COPY_AGAIN}")
    return dataclasses.replace(manifest, digests=found)


def _manifest(fields: dict[str, Any]) -> Manifest:
    recipe = fields.pop("recipe")
    inputs = Inputs(**recipe.pop("inputs"))
    manifest = Manifest(recipe=Recipe(inputs=inputs, **recipe), **fields)
    if not all(map(_PART.fullmatch, manifest.parts)):
        raise ValueError("a part has an odd name")
    return manifest


def _damaged_in_format_1(folder: Path, sizes: Mapping[str, int]) -> list[str]:
    """What shows without digests: a file of another size, keys out of order, or two sentences in one place."""
    damaged = [name for name in sizes if not (folder / name).is_file() or (folder / name).stat().st_size != sizes[name]]
    if damaged or _KEYS not in sizes:
        return damaged
    keys = np.load(folder / _KEYS)
    places = np.load(folder / _PLACES).view("<u8")
    if (keys[1:] < keys[:-1]).any():
        return [_KEYS]
    return [_PLACES] if len(np.unique(places)) < len(places) else []


class Reader:
    """Finds the entries of sentence pairs. It maps the files when first asked, so it pickles into a data worker."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self.folder = folder.absolute()
        self.manifest = manifest
        self._open: dict[str, NDArray[Any]] = {}

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_open": {}}

    def holds(self, keys: NDArray[np.bytes_]) -> NDArray[np.bool_]:
        known = self._array(_KEYS)
        return known.take(np.searchsorted(known, keys), mode="clip") == keys

    def entries(self, keys: NDArray[np.bytes_], lengths: Sequence[int]) -> NDArray[np.uint8]:
        """The rows of the pairs with these `keys`, which the folder holds, and target `lengths`, end to end."""
        places = self._array(_PLACES)[np.searchsorted(self._array(_KEYS), keys)]
        rows = []
        for part, start, length in zip(places["part"].tolist(), places["start"].tolist(), lengths, strict=True):
            entries = self._array(_entries_file(self.manifest.parts[part]))
            rows.append(entries[start : start + length].copy())
        return np.concatenate(rows)

    def _array(self, name: str) -> NDArray[Any]:
        """The dictionary is kept in the order of use, so that the file used longest ago is closed first."""
        array = self._open.pop(name, None)
        if array is None:
            array = np.asarray(np.load(self.folder / name, mmap_mode="r"))
        if len(self._open) >= _MOST_OPEN_PARTS:
            del self._open[next(iter(self._open))]
        self._open[name] = array
        return array


@contextlib.contextmanager
def writing(folder: Path, recipe: Recipe) -> Iterator["Writer"]:
    """Lock `folder`, once no other process writes it. Begin it for `recipe`, or take it up where that one stopped."""
    folder.mkdir(parents=True, exist_ok=True)
    names = [file.name for file in folder.iterdir()]
    if MANIFEST not in names and not all(name == _LOCK or _DRAFT.fullmatch(name) for name in names):
        raise ValueError(f"-o {folder} holds other files: name a new or an empty folder")
    lock = filelock.FileLock(folder / _LOCK)
    try:
        held = lock.acquire(timeout=0)
    except filelock.Timeout:
        logger.warning("waiting for another `xentw teach`, which is writing %s", folder)
        held = lock.acquire()
    with held:
        try:
            manifest = read_manifest(folder) if (folder / MANIFEST).exists() else Manifest(recipe=recipe)
            _check_same(manifest.recipe, recipe)
        except ValueError as error:
            raise ValueError(f"-o {folder}: {error}") from error
        yield Writer(folder, manifest)


class Writer:
    """Adds parts to a locked folder, which so far holds what `manifest` says."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self._folder = folder
        self._manifest = manifest
        self._entries: list[NDArray[np.uint8]] = []
        self._pairs: list[NDArray[np.void]] = []
        self.waiting_bytes = 0  # added since the last part
        if not (folder / MANIFEST).exists():
            self._write_manifest()

    @property
    def pairs(self) -> int:
        """How many are on the disk."""
        return self._manifest.pairs

    def add(self, keys: NDArray[np.bytes_], lengths: Sequence[int], entries: NDArray[np.uint8]) -> None:
        """Take pairs, as `Reader.entries` will give them back. They are held in memory until `write_part`."""
        pairs = np.empty(len(keys), _PAIR)
        pairs["key"] = keys
        pairs["length"] = lengths
        self._pairs.append(pairs)
        self._entries.append(entries)
        self.waiting_bytes += entries.nbytes

    def write_part(self) -> None:
        if not self._pairs:
            return
        pairs = np.concatenate(self._pairs)
        entries = np.concatenate(self._entries)
        # Named by its content, so that a run never reads the part of a teacher that has since taken this one's place.
        part = f"{len(self._manifest.parts):05}-{hashlib.sha256(entries.data).hexdigest()[:8]}"
        self._write_array(_entries_file(part), entries)
        self._write_array(_pairs_file(part), pairs)
        self._manifest.parts.append(part)
        self._manifest.pairs += len(pairs)
        self._write_manifest()
        self._entries = []
        self._pairs = []
        self.waiting_bytes = 0

    def finish(self) -> None:
        """Write the last part and the index, and delete what only an unfinished folder needs."""
        if not self._manifest.is_complete:
            self.write_part()
            self._write_index()
            for part in self._manifest.parts:
                del self._manifest.digests[_pairs_file(part)]
            self._manifest.is_complete = True
            self._write_manifest()
        for file in self._folder.iterdir():
            stem, _, ending = file.name.partition(".")
            is_of_a_part = _PART.fullmatch(stem) and ending in ("entries.npy", "pairs.npy")
            if (is_of_a_part or _DRAFT.fullmatch(file.name)) and file.name not in self._manifest.digests:
                file.unlink()

    def _write_index(self) -> None:
        keys = np.empty(self._manifest.pairs, _KEY)
        places = np.empty(self._manifest.pairs, _PLACE)
        done = 0
        for number, part in enumerate(self._manifest.parts):
            pairs = np.load(self._folder / _pairs_file(part))
            span = slice(done, done + len(pairs))
            keys[span] = pairs["key"]
            places["part"][span] = number
            places["start"][span] = pairs["length"].cumsum() - pairs["length"]
            done += len(pairs)
        order = keys.argsort(kind="stable")
        self._write_array(_KEYS, keys[order])
        self._write_array(_PLACES, places[order])

    def _write_array(self, name: str, array: NDArray[Any]) -> None:
        with atomic_write(self._folder / name) as stream:
            # Not `np.save`, whose error for a full disk has no number and names no file.
            np.lib.format.write_array_header_1_0(stream, np.lib.format.header_data_from_array_1_0(array))
            stream.write(array.reshape(-1).view(np.uint8).data)
        self._manifest.digests[name] = files_digest([self._folder / name])

    def _write_manifest(self) -> None:
        fields = {"version": VERSION, **dataclasses.asdict(self._manifest)}
        write_text(self._folder / MANIFEST, json.dumps(fields, indent=1) + "\n")


def _check_same(before: Recipe, now: Recipe) -> None:
    names = [field.name for field in dataclasses.fields(Recipe)]
    if changed := [name for name in names if getattr(before, name) != getattr(now, name)]:
        raise ValueError(
            f"it holds a teacher that was saved with other settings ({', '.join(changed)}): "
            "name another folder, or delete this one"
        )


def _entries_file(part: str) -> str:
    return f"{part}.entries.npy"


def _pairs_file(part: str) -> str:
    return f"{part}.pairs.npy"
