"""Measure what a text teacher, CTC and R-Drop give a small speech translation model.

espeak-ng speaks the short source sentences. The teacher is a translation model of all the text, and is saved with
`xentw teach`. Every student makes the same number of updates. Finished steps are kept, so the same command picks up
where an interrupted one stopped.
"""

import argparse
import csv
import functools
import json
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import sentencepiece
from experimenting import (
    Scores,
    claim_output,
    digest,
    make_parser,
    markdown,
    mean_and_spread,
    measured_once,
    positive,
    run_script,
    unfinished,
    write_results,
)
from scipy import signal
from scipy.io import wavfile

from xentw import files
from xentw.demo import pipeline
from xentw.sweeps import logs

SPLITS = ("train", "valid")
STUDENTS = ("plain", "teacher", "all-terms")
MEL_BINS = 40
# Where the data lies and which runs there are changes no run.
_FREE_OPTIONS = ("data", "output", "seeds", "students")
_TRAINING = """
    --criterion label_smoothed_xent_w --label-smoothing 0.1 --optimizer adam --adam-betas (0.9,0.98) --clip-norm 1
    --lr-scheduler polynomial_decay --warmup-updates 150 --dropout 0.1 --attention-dropout 0 --activation-dropout 0
    --required-batch-size-multiple 1 --no-epoch-checkpoints --log-format json --num-workers 0 --cpu
""".split()
_STUDENT = """
    --task speech_to_text --arch s2t_transformer --share-decoder-input-output-embed --conv-channels 128
    --encoder-layers 2 --encoder-embed-dim 80 --encoder-ffn-embed-dim 240 --encoder-attention-heads 2
    --decoder-layers 1 --decoder-attention-heads 2 --max-tokens 4000 --lr 0.005
""".split()


def lines(sentences: list[str]) -> str:
    return "".join(f"{sentence}\n" for sentence in sentences)


def filter_banks(sentence: str) -> np.ndarray:
    """The normalised log-mel features of the spoken sentence, a frame every 20 ms."""
    with tempfile.NamedTemporaryFile(suffix=".wav") as recording:
        subprocess.run(["espeak-ng", "-w", recording.name], input=sentence.encode(), check=True)
        rate, samples = wavfile.read(recording.name)
    hertz, _, power = signal.spectrogram(samples, rate, "hann", nperseg=rate // 32, noverlap=rate // 32 - rate // 50)
    mels = np.log1p(hertz / 700)
    centres, width = np.linspace(0, np.log1p(8000 / 700), MEL_BINS + 2, retstep=True)
    triangles = (1 - abs(mels - centres[1:-1, None]) / width).clip(min=0)
    features = np.log1p(triangles @ power).T
    return ((features - features.mean(0)) / features.std(0)).astype(np.float32)


class SpeechExperiment:
    """A folder with the subword models, the teacher's text, the students' speech, and a folder for each run."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.output: Path = options.output.resolve()
        self.subwords = self.output / "subwords"
        self.text = self.output / "mt-data"
        self.speech = self.output / "st-data"
        corpus = pipeline.Corpus.find(options.data, options.source, options.target)
        self.sentences = {split: corpus.sentences(split) for split in SPLITS}

        settings = {name: value for name, value in vars(options).items() if name not in _FREE_OPTIONS}
        claim_output(self.output, settings | {"text": digest(self.sentences)})
        steps = {self.subwords: self._learn_subwords, self.text: self._binarise, self.speech: self._speak}
        for folder, fill in steps.items():
            if not folder.exists():
                with unfinished(folder) as draft:
                    fill(draft)

    def _short_pairs(self, split: str) -> list[tuple[str, str]]:
        pairs = zip(*self.sentences[split], strict=True)
        short = [(source, target) for source, target in pairs if len(source.split()) <= self.options.max_words]
        return short[: self.options.utterances]

    def _subword_model(self, language: str) -> Path:
        return self.subwords / f"{language}.model"

    def _learn_subwords(self, folder: Path) -> None:
        for language, sentences in zip(
            (self.options.source, self.options.target), self.sentences["train"], strict=True
        ):
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=iter(sentences),
                model_prefix=folder / language,
                vocab_size=self.options.subwords,
                character_coverage=1.0,
                num_threads=1,
                minloglevel=2,
            )

    def _binarise(self, folder: Path) -> None:
        """The teacher trains on all the text, and is validated on the students' sentences."""
        source, target = self.options.source, self.options.target
        corpus = pipeline.Corpus({split: folder / split for split in SPLITS}, source, target)
        text = {"train": self.sentences["train"], "valid": zip(*self._short_pairs("valid"), strict=True)}
        for split, sides in text.items():
            for language, sentences in zip((source, target), sides, strict=True):
                model = sentencepiece.SentencePieceProcessor(model_file=str(self._subword_model(language)))
                pieces = model.encode(list(sentences), out_type=str)
                files.write_text(corpus.path(split, language), lines([" ".join(sentence) for sentence in pieces]))
        pipeline.run(pipeline.preprocess_command(corpus, folder), self.output / "preprocess.log")

    def _speak(self, folder: Path) -> None:
        """Write the features, the manifests and the config of a speech_to_text data folder."""
        shutil.copy(self.text / f"dict.{self.options.target}.txt", folder / "dict.txt")
        config = {
            "audio_root": str(self.speech),
            "vocab_filename": "dict.txt",
            "input_feat_per_channel": MEL_BINS,
            "bpe_tokenizer": {
                "bpe": "sentencepiece",
                "sentencepiece_model": str(self._subword_model(self.options.target)),
            },
        }
        files.write_text(folder / "config.yaml", json.dumps(config))
        for split in SPLITS:
            (folder / split).mkdir()
            rows = [("id", "audio", "n_frames", "src_text", "tgt_text")]
            for number, (source, target) in enumerate(self._short_pairs(split)):
                features = filter_banks(source)
                np.save(folder / split / f"{number}.npy", features)
                rows.append((number, f"{split}/{number}.npy", len(features), source, target))
            with (folder / f"{split}.tsv").open("w", encoding="utf-8", newline="") as manifest:
                csv.writer(manifest, delimiter="\t", quoting=csv.QUOTE_NONE, quotechar=None).writerows(rows)

    def _train(self, name: str, data: Path, updates: int, flags: pipeline.Command) -> Scores:
        """The lowest dev `nll_loss` of the run `name`, which is trained unless it has been."""
        folder = self.output / name
        length = ["--max-update", updates, "--total-num-update", updates]

        def train() -> Scores:
            folder.mkdir(exist_ok=True)
            command = ["fairseq-train", data, *_TRAINING, *length, *flags, "--save-dir", folder]
            pipeline.run(command, folder / "train.log", threads=1)
            validations = logs.read_records(folder / "train.log", "valid")
            return {"nll_loss": min(validation["nll_loss"] for validation in validations)}

        return measured_once(folder / "trained.json", train)

    def train_teacher(self) -> Scores:
        flags = [*pipeline.transformer_flags(128, 2), "--max-tokens", 2048, "--lr", 0.004]
        return self._train("mt", self.text, self.options.teacher_updates, flags)

    @functools.cached_property
    def _saved_teacher(self) -> Path:
        """`xentw teach` carries on where it stopped, and does nothing to a finished folder."""
        folder = self.output / "top8"
        command = ["xentw", "teach", self.speech, "--task", "speech_to_text"]
        command += ["--teacher", self.output / "mt" / "checkpoint_best.pt"]
        command += ["--bpe", "sentencepiece", "--sentencepiece-model", self._subword_model(self.options.source)]
        pipeline.run([*command, "--top-k", 8, "-o", folder, "--cpu"], self.output / "teach.log", threads=1)
        return folder

    def train_student(self, kind: str, seed: int) -> Scores:
        flags: pipeline.Command = [*_STUDENT, "--seed", seed]
        if kind != "plain":
            flags += ["--teacher", self._saved_teacher]
        if kind == "all-terms":
            flags += ["--ctc-weight", 0.3, "--rdrop-alpha", 1]
        return self._train(f"{kind}-seed{seed}", self.speech, self.options.updates, flags)


def markdown_table(results: dict[str, list[Scores]]) -> str:
    rows = []
    for kind, runs in results.items():
        losses = [run["nll_loss"] for run in runs]
        rows.append([kind, mean_and_spread(losses, ".3f"), ", ".join(f"{loss:.3f}" for loss in losses)])
    return markdown(["run", "dev `nll_loss`", "by seed"], rows)


def parse_options() -> argparse.Namespace:
    parser = make_parser(__doc__, "xentw-speech-translation")
    parser.add_argument("--seeds", type=positive, default=3, help="runs of each kind of student")
    parser.add_argument("--students", nargs="+", choices=STUDENTS, default=STUDENTS, help="the kinds to train")
    parser.add_argument("--max-words", type=positive, default=10, help="longer sentences are not spoken")
    parser.add_argument("--utterances", type=positive, default=5000, help="the most that a split has")
    parser.add_argument("--subwords", type=positive, default=1500, help="of each language")
    parser.add_argument("--teacher-updates", type=positive, default=2000, help="of the text model")
    parser.add_argument("--updates", type=positive, default=1000, help="of every student")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    experiment = SpeechExperiment(options)
    results = {"text teacher": [experiment.train_teacher()]} | {kind: [] for kind in options.students}
    for seed in range(1, options.seeds + 1):
        for kind in options.students:
            results[kind].append(experiment.train_student(kind, seed))
    write_results(options.output, results, markdown_table(results))


if __name__ == "__main__":
    run_script(main)
