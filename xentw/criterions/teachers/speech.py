"""Saved teachers for speech: batches that name their utterances, and manifests as a text teacher reads them.

A student's audio may be augmented, so it cannot be part of a key as a source sentence is. A batch therefore gets
"utterances": for each of its rows, a name by each of `AUDIO` and `SRC_TEXT`, the two things that a teacher may read.
"""

import copy
import dataclasses
import hashlib
from argparse import Namespace
from collections.abc import Sequence
from types import ModuleType

import torch
from fairseq import utils
from fairseq.data import Dictionary, FairseqDataset, LanguagePairDataset
from fairseq.data.audio.speech_to_text_dataset import SpeechToTextDataset, SpeechToTextDatasetItem
from fairseq.tasks import FairseqTask
from fairseq.tasks.speech_to_text import SpeechToTextTask

from xentw.checkpoints.dictionaries import dictionary_digests
from xentw.corpora.settings import settings
from xentw.criterions.model_output.running import Sample
from xentw.criterions.teachers.checkpoint import ASK_FOR_DATA, naming, read_teacher, task_in_folder
from xentw.criterions.teachers.corpora import Corpus
from xentw.criterions.teachers.folder import AUDIO, SRC_TEXT, UTTERANCES
from xentw.criterions.teachers.inputs import SPEECH, Inputs, check_digests, check_inputs, option
from xentw.repairs.patching import Call, Patches, around, repair

_WANTS_NAMES = "xentw_utterances"  # in the config that a task shares with its datasets
_MOST_UNKNOWN = 0.25  # of a manifest's source tokens


@dataclasses.dataclass
class _NamedItem(SpeechToTextDatasetItem):
    names: dict[str, str] = dataclasses.field(default_factory=dict)


class _Transcripts(LanguagePairDataset):
    """A manifest as parallel text."""

    texts: Sequence[str]

    def collater(self, samples: Sequence[object]) -> Sample:
        batch = super().collater(samples)
        return batch | {UTTERANCES: [{SRC_TEXT: self.texts[index]} for index in batch["id"].tolist()]}


def name_utterances(task: FairseqTask) -> None:
    """From now on, have the batches of a speech task hold "utterances"."""
    if isinstance(task, SpeechToTextTask):
        task.data_cfg.config[_WANTS_NAMES] = True


def without_audio(dataset: FairseqDataset) -> FairseqDataset:
    """A corpus with the same targets and keys, which reads no audio."""
    if isinstance(dataset, SpeechToTextDataset):
        dataset = copy.copy(dataset)
        dataset._get_source_audio = lambda index: torch.zeros(1, 1)
    return dataset


def check_ids(corpora: Sequence[Corpus]) -> None:
    """Raise ValueError if two recordings would have the same key, so that one would get the other's entries."""
    paths: dict[tuple[str, int, str], str] = {}
    for corpus in corpora:
        manifest = corpus.load()
        rows = zip(manifest.ids, manifest.n_frames, manifest.tgt_texts, strict=True)
        for row, path in zip(rows, manifest.audio_paths, strict=True):
            if paths.setdefault(row, path) != path:
                raise ValueError(f"{paths[row]} and {path} have the same id, n_frames and tgt_text: change one id")


def text_task(path: str, student: SpeechToTextTask, teacher_data: str | None) -> FairseqTask:
    """The task of the translation model at `path`, or ValueError if that cannot teach `student`.

    Its dictionaries are read from `teacher_data`, or else from the folder that it names, if they have its digests.
    """
    state = read_teacher(path)
    options = state["cfg"].task
    folder = teacher_data or utils.split_paths(options.data)[0]
    with naming(path):
        task = task_in_folder(options, folder)
        digests = dictionary_digests(task)
        if state["dictionaries"] and digests != state["dictionaries"]:
            raise ValueError(f"{folder} holds other dictionaries than it was trained with. {ASK_FOR_DATA}")
        check_digests({"target": digests["target"]}, student)
        theirs = Inputs.of_task(task)
        ours = Inputs.of_task(student)
        if tags := theirs.tags + ours.tags:
            raise ValueError(f"a text model teaches speech only where neither has tags, but there is {tags[0]}")
        check_inputs(dataclasses.replace(theirs, kind=SPEECH), ours)
    return task


def transcribed(corpus: Corpus, teacher: FairseqTask, flags: Namespace) -> Corpus:
    """A manifest's `src_text` and targets. The `--tokenizer` and `--bpe` in `flags` split the text for `teacher`."""
    manifest = without_audio(corpus.load())
    splitters = (teacher.build_tokenizer(flags), teacher.build_bpe(flags))
    dictionary: Dictionary = teacher.source_dictionary
    sources = []
    for name, text, target in zip(manifest.ids, manifest.src_texts, manifest.tgt_texts, strict=True):
        if target and not text:
            raise ValueError(f"{corpus.name} has no src_text for the id {name}, and a text teacher reads that column")
        for splitter in filter(None, splitters):
            text = splitter.encode(text)
        sources.append(dictionary.encode_line(text, add_if_not_exist=False))

    tokens = torch.cat(sources)
    unknown = int((tokens == dictionary.unk()).sum()) / max(len(tokens) - len(sources), 1)
    if unknown > _MOST_UNKNOWN:
        raise ValueError(
            f"the teacher does not know {unknown:.0%} of the tokens of src_text in {corpus.name}: "
            "give the --tokenizer and --bpe flags that its own sources were split with"
        )
    targets = [manifest[index].target for index in range(len(manifest))]
    pairs = _Transcripts(
        src=[source.long() for source in sources],
        src_sizes=[len(source) for source in sources],
        src_dict=dictionary,
        tgt=targets,
        tgt_sizes=[len(target) for target in targets],
        left_pad_source=option(settings(teacher), "left_pad_source"),
    )
    pairs.texts = manifest.src_texts
    digest = hashlib.sha256(tokens.numpy().tobytes()).hexdigest()
    return Corpus(name=corpus.name, load=lambda: pairs, digests=lambda: [*corpus.digests(), digest])


def _named_item(call: Call, self: SpeechToTextDataset, index: int) -> SpeechToTextDatasetItem:
    item = call()
    if _WANTS_NAMES not in self.cfg.config:
        return item
    names = {AUDIO: f"{self.ids[index]}\t{self.n_frames[index]}", SRC_TEXT: self.src_texts[index] or ""}
    return _NamedItem(**vars(item), names=names)


def _named_batch(call: Call, samples: Sequence[_NamedItem], return_order: bool) -> Sample:
    if not (samples and isinstance(samples[0], _NamedItem)):
        return call()
    batch = call(return_order=True)
    order = batch["order"] if return_order else batch.pop("order")
    return batch | {UTTERANCES: [samples[row].names for row in order.tolist()]}


@repair("fairseq.data.audio.speech_to_text_dataset", is_feature=True)
def speech_teachers(module: ModuleType) -> Patches:
    """Under a saved teacher, have a batch of speech say which utterances it holds."""
    yield around(module.SpeechToTextDataset, "__getitem__", _named_item)
    yield around(module.SpeechToTextDataset, "collater", _named_batch)
