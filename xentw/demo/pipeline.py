"""The steps from parallel text to scored translations, as fairseq's own commands."""

import os
import shlex
import shutil
import sysconfig
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from subprocess import PIPE, STDOUT, Popen
from typing import NamedTuple

from xentw import files

Command = Sequence[str | int | float | Path]

_FILE_STEMS = {"train": ("train",), "valid": ("valid", "dev"), "test": ("test",)}
_SECONDS_BETWEEN_LOG_WRITES = 5
_LINES_QUOTED = 8
_CHARACTERS_QUOTED = 300


def read_sentences(path: Path) -> list[str]:
    """A file's lines, with tokens divided as fairseq divides them."""
    try:
        with path.open(encoding="utf-8-sig") as lines:
            return [" ".join(line.split()) for line in lines]
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text: {error}") from None


class Sentences(NamedTuple):
    sources: list[str]
    targets: list[str]


@dataclass(frozen=True)
class Corpus:
    """Tokenised parallel text, one sentence a line, in the files PREFIX.SOURCE and PREFIX.TARGET."""

    prefixes: dict[str, Path]  # of "train", "valid" and "test"
    source: str
    target: str

    @classmethod
    def find(cls, folder: Path, source: str, target: str) -> "Corpus":
        """The corpus in `folder`, once all its files have been read and found sound."""
        if source == target:
            raise ValueError(f"the source and target languages must differ, but both are {source!r}")
        prefixes = {split: _find_prefix(folder, stems, source) for split, stems in _FILE_STEMS.items()}
        corpus = cls(prefixes, source, target)
        for split in prefixes:
            corpus.sentences(split)
        return corpus

    def path(self, split: str, language: str) -> Path:
        return Path(f"{self.prefixes[split]}.{language}")

    def sentences(self, split: str) -> Sentences:
        source_file = self.path(split, self.source)
        target_file = self.path(split, self.target)
        sources = read_sentences(source_file)
        targets = read_sentences(target_file)
        if not sources:
            raise ValueError(f"{source_file} is empty")
        if len(sources) != len(targets):
            raise ValueError(f"{source_file} has {len(sources)} lines, but {target_file} has {len(targets)}")
        return Sentences(sources, targets)


def _find_prefix(folder: Path, stems: Sequence[str], language: str) -> Path:
    for stem in stems:
        if (folder / f"{stem}.{language}").is_file():
            return folder / stem
    names = " or ".join(f"{stem}.{language}" for stem in stems)
    raise FileNotFoundError(f"{folder} has no {names}")


def preprocess_command(corpus: Corpus, destination: Path) -> Command:
    command: list[str | Path] = ["fairseq-preprocess", "-s", corpus.source, "-t", corpus.target]
    for split, prefix in corpus.prefixes.items():
        command += [f"--{split}pref", prefix]
    return [*command, "--destdir", destination]


def transformer_flags(width: int, layers: int) -> list[str]:
    """A small pre-norm transformer, which bears the high learning rates that a short run needs."""
    flags = "--arch transformer --share-decoder-input-output-embed"
    for side in ("encoder", "decoder"):
        flags += f" --{side}-layers {layers} --{side}-embed-dim {width} --{side}-ffn-embed-dim {4 * width}"
        flags += f" --{side}-attention-heads 4 --{side}-normalize-before"
    return flags.split()


def generate_command(data: Path, checkpoint: Path, results: Path, beam: int) -> Command:
    # The length limit keeps a model that has not yet learnt to stop from taking minutes.
    search = f"--beam {beam} --max-len-a 2 --max-len-b 10 --batch-size 128 --num-workers 0"
    return ["fairseq-generate", data, "--path", checkpoint, "--results-path", results, *search.split()]


def read_translations(results: Path) -> list[str]:
    """The hypotheses that `generate_command` wrote, in the order of the test file."""
    by_number = {}
    with (results / "generate-test.txt").open(encoding="utf-8") as lines:
        for line in lines:
            if line.startswith("H-"):
                label, _score, text = line.rstrip("\n").split("\t")
                by_number[int(label.removeprefix("H-"))] = text
    return [by_number[number] for number in sorted(by_number)]


def bleu(translations: list[str], references: list[str]) -> float:
    """Corpus BLEU on the tokens as they stand."""
    from sacrebleu.metrics import BLEU

    if len(translations) != len(references):
        raise ValueError(f"fairseq-generate translated {len(translations)} of {len(references)} sentences")
    return BLEU(tokenize="none", force=True).corpus_score(translations, [references]).score


def as_typed(command: Command) -> str:
    return shlex.join(map(str, command))


def start(command: Command, threads: int | None = None) -> Popen[str]:
    """Start a console script, preferring this environment's. Its `stdout` gives all its output, line by line."""
    name, *arguments = map(str, command)
    program = shutil.which(name, path=sysconfig.get_path("scripts")) or name
    env = os.environ | {"PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8"}
    if threads:
        env["OMP_NUM_THREADS"] = str(threads)
    return Popen([program, *arguments], env=env, stdout=PIPE, stderr=STDOUT, encoding="utf-8", errors="replace")


def run(
    command: Command, log: Path, threads: int | None = None, on_line: Callable[[str], None] = lambda line: None
) -> None:
    """Run a console script to its end, and add its output to `log`, which is kept up to date while it runs."""
    earlier = log.read_text(encoding="utf-8", errors="replace") if log.exists() else ""
    lines: list[str] = []

    def write_log() -> None:
        files.write_text(log, f"{earlier}$ {as_typed(command)}\n{''.join(lines)}")

    write_log()
    written_at = time.monotonic()
    with start(command, threads) as process:
        try:
            for line in process.stdout or ():
                lines.append(line)
                on_line(line)
                if time.monotonic() - written_at > _SECONDS_BETWEEN_LOG_WRITES:
                    write_log()
                    written_at = time.monotonic()
        finally:
            write_log()
    if process.returncode:
        name, *_ = command
        last_words = "".join(f"  {line.rstrip()[:_CHARACTERS_QUOTED]}\n" for line in lines[-_LINES_QUOTED:])
        raise ChildProcessError(
            f"{name} failed with status {process.returncode}:\n{last_words}The whole output is in {log}"
        )
