"""What a speech_to_text task reads that its flags do not say, since it lies in its YAML config and its manifests."""

from collections.abc import Iterator

from fairseq.data import FairseqDataset
from fairseq.data.audio.speech_to_text_dataset import SpeechToTextDataset
from fairseq.tasks import FairseqTask
from fairseq.tasks.speech_to_text import SpeechToTextTask

_TAG_OPTIONS = ("prepend_tgt_lang_tag", "prepend_bos_and_append_tgt_lang_tag")


def speech_inputs(task: FairseqTask) -> dict[str, list[str]]:
    """The "tags" that the config turns on, and the "directions" of the loaded training manifests.

    A direction is "en-de", or "*-de" without a `src_lang` column. Without `tgt_lang` there is none. The result is
    empty for a task of another kind.
    """
    if not isinstance(task, SpeechToTextTask):
        return {}
    pairs = set()
    for split, dataset in task.datasets.items():
        if split.startswith("train"):
            for manifest in _manifests_in(dataset):
                pairs.update(zip(manifest.src_langs or (), manifest.tgt_langs or (), strict=False))
    return {
        "tags": [f"{name}: true" for name in _TAG_OPTIONS if getattr(task.data_cfg, name)],
        "directions": sorted(f"{source or '*'}-{target}" for source, target in pairs if target),
    }


def _manifests_in(dataset: FairseqDataset) -> Iterator[SpeechToTextDataset]:
    if isinstance(dataset, SpeechToTextDataset):
        yield dataset
    elif hasattr(dataset, "datasets"):
        for part in dataset.datasets:
            yield from _manifests_in(part)
    elif hasattr(dataset, "dataset"):
        yield from _manifests_in(dataset.dataset)
