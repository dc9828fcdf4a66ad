"""What a speech_to_text task reads that its flags do not say, since it lies in its YAML config and its manifests."""

import functools
from pathlib import Path

from fairseq.data.audio.speech_to_text_dataset import SpeechToTextDatasetCreator
from fairseq.tasks import FairseqTask
from fairseq.tasks.speech_to_text import SpeechToTextTask

_TAG_OPTIONS = ("prepend_tgt_lang_tag", "prepend_bos_and_append_tgt_lang_tag")


def speech_inputs(task: FairseqTask) -> dict[str, list[str]]:
    """The "tags" that the config turns on, and the "directions" of the training manifests. Empty for other tasks.

    A direction is "en-de", or "*-de" without a `src_lang` column. Without `tgt_lang` there is none.
    """
    if not isinstance(task, SpeechToTextTask):
        return {}
    tags = [f"{name}: true" for name in _TAG_OPTIONS if getattr(task.data_cfg, name)]
    return {"tags": tags, "directions": sorted(_directions(task))}


@functools.lru_cache(maxsize=1)  # Each checkpoint of a run asks again.
def _directions(task: SpeechToTextTask) -> set[str]:
    directions = set()
    for split in getattr(task.args, "train_subset", "train").split(","):
        if Path(task.args.data, f"{split}.tsv").is_file():
            rows = SpeechToTextDatasetCreator._load_samples_from_tsv(task.args.data, split)
            directions |= {f"{row.get('src_lang') or '*'}-{row['tgt_lang']}" for row in rows if row.get("tgt_lang")}
    return directions
