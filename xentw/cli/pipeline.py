"""The steps from parallel text to scored translations, as fairseq's own commands."""

import os
import shlex
import shutil
import sysconfig
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from subprocess import PIPE, STDOUT, Popen

Command = Sequence[str | int | float | Path]

_FILE_STEMS = {"train": ("train",), "valid": ("valid", "dev"), "test": ("test",)}


def read_sentences(path: Path) -> list[str]:
    """A file's lines, with tokens divided as fairseq divides them."""
    try:
        with path.open(encoding="utf-8-sig") as lines:
            return [" ".join(line.split()) for line in lines]
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text: {error}") from None


@dataclass(frozen=True)
class Corpus:
    """Tokenised parallel text, one sentence a line, in the files PREFIX.SOURCE and PREFIX.TARGET."""

    prefixes: dict[str, Path]
    source: str
    target: str

    @classmethod
    def find(cls, folder: Path, source: str, target: str) -> "Corpus":
        if source == target:
            raise ValueError(f"the source and target languages must differ, but both are {source!r}")
        prefixes = {}
        for split, stems in _FILE_STEMS.items():
            present = [stem for stem in stems if (folder / f"{stem}.{source}").is_file()]
            if not present:
                raise FileNotFoundError(f"{folder} has no {' or '.join(f'{stem}.{source}' for stem in stems)}")
            prefixes[split] = folder / present[0]
        corpus = cls(prefixes, source, target)
        for split in prefixes:
            corpus.sentences(split)
        return corpus

    def path(self, split: str, language: str) -> Path:
        return Path(f"{self.prefixes[split]}.{language}")

    def sentences(self, split: str) -> tuple[list[str], list[str]]:
        source, target = self.path(split, self.source), self.path(split, self.target)
        sources, targets = read_sentences(source), read_sentences(target)
        if len(sources) != len(targets) or not sources:
            counts = f"has {len(sources)} lines, but {target} has {len(targets)}"
            raise ValueError(f"{source} {counts if sources else 'is empty'}")
        return sources, targets


def preprocess_command(corpus: Corpus, destination: Path) -> Command:
    splits = [word for split, prefix in corpus.prefixes.items() for word in (f"--{split}pref", prefix)]
    return ["fairseq-preprocess", "-s", corpus.source, "-t", corpus.target, *splits, "--destdir", destination]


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
    with (results / "generate-test.txt").open(encoding="utf-8") as lines:
        rows = [line.rstrip("\n").split("\t") for line in lines if line.startswith("H-")]
    return [text for _, text in sorted((int(label[2:]), text) for label, _, text in rows)]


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
    words = [shutil.which(name, path=sysconfig.get_path("scripts")) or name, *arguments]
    env = os.environ | {"PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8"}
    env |= {"OMP_NUM_THREADS": str(threads)} if threads else {}
    return Popen(words, env=env, stdout=PIPE, stderr=STDOUT, encoding="utf-8", errors="replace")


def run(command: Command, log: Path, threads: int | None = None, on_line: Callable = lambda line: None) -> None:
    """Run a console script to its end, and append its output to `log`."""
    last_lines: deque[str] = deque(maxlen=8)
    with log.open("a", encoding="utf-8", buffering=1) as file, start(command, threads) as process:
        file.write(f"$ {as_typed(command)}\n")
        for line in process.stdout or ():
            file.write(line)
            last_lines.append(f"  {line.rstrip()[:300]}\n")
            on_line(line)
    if process.returncode:
        failure = f"{command[0]} failed with status {process.returncode}"
        raise ChildProcessError(f"{failure}:\n{''.join(last_lines)}The whole output is in {log}")
