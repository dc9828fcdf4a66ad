"""The folder of a saved teacher.

| file | holds |
|---|---|
| `teacher.json` | the version of the format, a `Recipe`, the parts that are written, and each file's size |
| `PART.entries.npy` | target tokens x K x 5 bytes, as `packing` writes them, one sentence after another |
| `keys.npy` | the sorted keys of all sentence pairs |
| `places.npy` | for each key, the number of its part and its first row there |

A pair's key is a digest of its tokens. So a batch finds its rows however the task has shuffled, filtered, repeated or
padded its sentences, and can never find another sentence's. Until the last part is written, each part has its keys and
lengths in `PART.pairs.npy`. `teacher.json` is always written last, so it names only files that are whole.
"""

import dataclasses
import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xentw.criterions.teachers.inputs import Inputs
from xentw.files import atomic_write, write_text

VERSION = 1
MANIFEST = "teacher.json"

_KEYS = "keys.npy"
_PLACES = "places.npy"
_KEY_BYTES = 16
_KEY = np.dtype(f"S{_KEY_BYTES}")
_PAIR = np.dtype([("key", _KEY), ("length", "<u4")])
_PLACE = np.dtype([("part", "<u4"), ("start", "<u4")])
_PART = re.compile(r"\d+-[0-9a-f]{8}")
_DRAFT = re.compile(r"\.xentw-draft-\w+")
_MOST_OPEN_PARTS = 128  # Each takes a file descriptor, of which a process often has 1,024.


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """All that decides what a folder holds."""

    teacher: str  # a digest of its models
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
    sizes: dict[str, int] = dataclasses.field(default_factory=dict)  # of the files, in bytes
    is_complete: bool = False


def pair_keys(sample: Mapping[str, Any], pad: int) -> NDArray[np.bytes_]:
    """A key for each sentence of a collated batch, from all that the teacher reads of it, less the padding."""
    tensors = (sample["net_input"]["src_tokens"], sample["net_input"]["prev_output_tokens"], sample["target"])
    arrays = [tensor.cpu().numpy().astype("<i4") for tensor in tensors]
    keys = []
    for source, previous, target in zip(*arrays, strict=True):
        first = previous[previous != pad][:1]  # It may be a language tag. The other inputs repeat the target.
        tokens = np.concatenate([first, source[source != pad], [pad], target[target != pad]], dtype="<i4")
        keys.append(hashlib.blake2b(tokens.tobytes(), digest_size=_KEY_BYTES).digest())
    return np.array(keys, _KEY)


def read_manifest(folder: Path) -> Manifest:
    """Raise ValueError if `folder` is no saved teacher, or if one of its files is missing or has another size."""
    if not (folder / MANIFEST).is_file():
        raise ValueError(f"it has no {MANIFEST}: name a checkpoint, or a folder that `xentw teach` wrote")
    try:
        fields = json.loads((folder / MANIFEST).read_bytes())
        version = fields.pop("version")
        manifest = _manifest(fields) if version == VERSION else None
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise ValueError(f"its {MANIFEST} is damaged: copy the folder again, or save the teacher anew") from error
    if manifest is None:
        raise ValueError(f"it has format {version}, and only {VERSION} is known here: upgrade xentw")

    for name, expected in manifest.sizes.items():
        file = folder / name
        found = file.stat().st_size if file.is_file() else 0
        if found != expected:
            raise ValueError(
                f"{name} is missing or cut short, with {found:,} of {expected:,} bytes: "
                "copy the folder again, or save the teacher anew"
            )
    return manifest


def _manifest(fields: dict[str, Any]) -> Manifest:
    recipe = fields.pop("recipe")
    inputs = Inputs(**recipe.pop("inputs"))
    manifest = Manifest(recipe=Recipe(inputs=inputs, **recipe), **fields)
    if not all(map(_PART.fullmatch, manifest.parts)):
        raise ValueError("a part has an odd name")
    return manifest


class Reader:
    """Finds the entries of sentence pairs. It maps the files when first asked, so it pickles into a data worker."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self._folder = folder.absolute()
        self._parts = manifest.parts
        self._open: dict[str, NDArray[Any]] = {}

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_open": {}}

    def entries(self, keys: NDArray[np.bytes_], lengths: Sequence[int]) -> NDArray[np.uint8]:
        """The rows of the pairs with these `keys` and target `lengths`, end to end. Raise KeyError if one is absent."""
        known = self._array(_KEYS)
        found = np.searchsorted(known, keys).clip(max=len(known) - 1)
        if (known[found] != keys).any():
            raise KeyError
        places = self._array(_PLACES)[found]
        rows = []
        for part, start, length in zip(places["part"].tolist(), places["start"].tolist(), lengths, strict=True):
            rows.append(self._array(_entries_file(self._parts[part]))[start : start + length].copy())
        return np.concatenate(rows)

    def _array(self, name: str) -> NDArray[Any]:
        """The dictionary is kept in the order of use, so that the file used longest ago is closed first."""
        array = self._open.pop(name, None)
        if array is None:
            array = np.asarray(np.load(self._folder / name, mmap_mode="r"))
        if len(self._open) >= _MOST_OPEN_PARTS:
            del self._open[next(iter(self._open))]
        self._open[name] = array
        return array


class Writer:
    """Begins a folder for `recipe`, or takes up one that an earlier run left unfinished."""

    def __init__(self, folder: Path, recipe: Recipe) -> None:
        self._folder = folder
        self._entries: list[NDArray[np.uint8]] = []
        self._pairs: list[NDArray[np.void]] = []
        self.waiting_bytes = 0  # added since the last part
        if (folder / MANIFEST).exists():
            self.manifest = read_manifest(folder)
            _check_same(self.manifest.recipe, recipe)
            return
        folder.mkdir(parents=True, exist_ok=True)
        if not all(_DRAFT.fullmatch(file.name) for file in folder.iterdir()):
            raise ValueError("it holds other files: name a new or an empty folder")
        self.manifest = Manifest(recipe=recipe)
        self._write_manifest()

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
        # Named by its content, so that two runs into one folder cannot mix one's entries with the other's keys.
        part = f"{len(self.manifest.parts):05}-{hashlib.sha256(pairs.tobytes()).hexdigest()[:8]}"
        self._write_array(_entries_file(part), np.concatenate(self._entries))
        self._write_array(_pairs_file(part), pairs)
        self.manifest.parts.append(part)
        self.manifest.pairs += len(pairs)
        self._write_manifest()
        self._entries = []
        self._pairs = []
        self.waiting_bytes = 0

    def finish(self) -> None:
        """Write the last part and the index, and delete what only an unfinished folder needs."""
        if not self.manifest.is_complete:
            self.write_part()
            self._write_index()
            for part in self.manifest.parts:
                del self.manifest.sizes[_pairs_file(part)]
            self.manifest.is_complete = True
            self._write_manifest()
        for file in self._folder.iterdir():
            stem, _, ending = file.name.partition(".")
            is_of_a_part = _PART.fullmatch(stem) and ending in ("entries.npy", "pairs.npy")
            if (is_of_a_part or _DRAFT.fullmatch(file.name)) and file.name not in self.manifest.sizes:
                file.unlink()

    def _write_index(self) -> None:
        keys = np.empty(self.manifest.pairs, _KEY)
        places = np.empty(self.manifest.pairs, _PLACE)
        done = 0
        for number, part in enumerate(self.manifest.parts):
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
            self.manifest.sizes[name] = stream.tell()

    def _write_manifest(self) -> None:
        fields = {"version": VERSION, **dataclasses.asdict(self.manifest)}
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
