"""Repairs of datasets and tasks, with the worker processes that fairseq has by default."""

import re
import shutil

import pytest
import torch
from fairseq.data import AddTargetDataset, Dictionary, FairseqDataset
from fairseq.models.wav2vec.wav2vec2_asr import TransformerDecoder, Wav2Vec2Seq2SeqConfig
from fairseq.tasks.masked_lm import MaskedLMConfig, MaskedLMTask
from omegaconf import OmegaConf

from tests.support.commands import run
from tests.support.comparing import assert_same_parameters, logged
from tests.support.ranks import call_in_fork
from tests.support.training import STOCK, TRANSFORMER, train

MASKED_LM = "--task masked_lm --sample-break-mode eos --mask-prob 0.5".split()
ROBERTA = "--arch roberta --encoder-layers 1 --encoder-embed-dim 16 --encoder-ffn-embed-dim 32".split()
ROBERTA += "--encoder-attention-heads 2".split()
ANNOUNCEMENT = "XENTW_SKIP_REPAIRS=epoch_noise"


def masked_task(data, split):
    task = MaskedLMTask.setup_task(MaskedLMConfig(data=str(data), sample_break_mode="eos", mask_prob=0.5, seed=1))
    task.load_dataset(split)
    return task


def masked_rows(task, split, workers, **epoch_options):
    """For each of three epochs, every row's input and target, read in the order of the trainer's calls."""
    epochs = []
    for _ in range(3):
        batches = task.get_batch_iterator(task.dataset(split), max_sentences=8, num_workers=workers)
        assert batches.first_batch
        rows = {}
        for batch in batches.next_epoch_itr(**epoch_options):
            for row, source, target in zip(batch["id"], batch["net_input"]["src_tokens"], batch["target"], strict=True):
                rows[row.item()] = (source.tolist(), target.tolist())
        epochs.append(rows)
    batches.dataloader = None  # Left to the garbage collector, its workers would take seconds to end.
    return epochs


def _read_in_every_way(data):
    return {
        "workers": masked_rows(masked_task(data, "train"), "train", workers=1),
        "none": masked_rows(masked_task(data, "train"), "train", workers=0),
        "validation": masked_rows(masked_task(data, "valid"), "valid", workers=1, set_dataset_epoch=False),
    }


@pytest.mark.host
def test_each_epoch_has_new_masks_as_with_no_workers(monolingual_data):
    read = call_in_fork(_read_in_every_way, monolingual_data)
    assert read["workers"] == read["none"]
    first, second, third = read["workers"]
    for before, after in ((first, second), (second, third)):
        assert sum(before[row] != after[row] for row in before) > 40  # of 64
    first, second, third = read["validation"]
    assert first == second == third


def test_no_row_is_served_from_an_earlier_epochs_cache(monolingual_data):
    task = masked_task(monolingual_data, "train")
    batches = task.get_batch_iterator(task.dataset("train"), max_sentences=1)
    list(batches.next_epoch_itr(shuffle=False))
    assert batches.first_batch  # The trainer reads this before each epoch, which leaves its row in the cache.
    served = next(batches.next_epoch_itr(shuffle=False))

    task = masked_task(monolingual_data, "train")
    fresh = task.get_batch_iterator(task.dataset("train"), max_sentences=1, epoch=2)
    assert served["target"].tolist() == next(fresh.next_epoch_itr(shuffle=False))["target"].tolist()


@pytest.mark.slow
def test_a_masked_lm_trains_alike_with_and_without_workers(monolingual_data, tmp_path):
    def train_with(workers):
        flags = [*MASKED_LM, "--max-epoch", 3, "--batch-size", 32, "--num-workers", workers, "--no-epoch-checkpoints"]
        return train(monolingual_data, tmp_path / str(workers), *flags, criterion="masked_lm", model=ROBERTA)

    default, none = train_with(1), train_with(0)
    assert logged(default) == logged(none) != []
    assert_same_parameters(tmp_path / "1", tmp_path / "0")
    assert default.output.count(ANNOUNCEMENT) == 1


@pytest.mark.slow
def test_mbart_trains_and_generates(data, tmp_path):
    task = "--task translation_from_pretrained_bart --langs src,tgt -s src -t tgt".split()
    assert train(data, tmp_path, *task, "--max-update", 2).series("num_updates") == [1, 2]
    flags = "--cpu --batch-size 20 --beam 1 --max-len-b 3 --num-workers 0".split()
    output = run("fairseq-generate", data, *task, "--path", tmp_path / "checkpoint_last.pt", *flags).output
    assert len(re.findall("^H-", output, re.MULTILINE)) == 20


@pytest.mark.slow
@pytest.mark.host
def test_denoising_trains(monolingual_data, tmp_path):
    task = "--task denoising --tokens-per-sample 16 --sample-break-mode eos --mask 0.3 --replace-length 1 --rotate 0"
    model = [*TRANSFORMER, "--arch", "bart_base", "--max-source-positions", 32]
    result = train(monolingual_data, tmp_path, *task.split(), "--max-update", 2, "--no-save", model=model)
    assert result.series("num_updates") == [1, 2]
    assert "(embed_positions): LearnedPositionalEmbedding(34, 16" in result.output


def test_a_second_corpus_is_read(data, tmp_path):
    folder = shutil.copytree(data, tmp_path / "data")
    for file in list(folder.glob("test.*")):
        file.rename(folder / file.name.replace("test", "train1"))
    result = train(folder, tmp_path, "--batch-size", 80, "--max-epoch", 1, "--no-save", criterion=STOCK)
    assert sum(result.series("bsz")) == 64 + 20


class Audio(FairseqDataset):
    def __getitem__(self, index):
        return {"id": index}

    def collater(self, samples):
        return {"id": torch.tensor([sample["id"] for sample in samples]), "net_input": {}}


@pytest.mark.host
def test_wav2vecs_decoder_takes_the_batch_of_its_task():
    letters = Dictionary()
    for letter in "abc":
        letters.add_symbol(letter)
    dataset = AddTargetDataset(
        Audio(),
        [b"a b c", b"b"],
        pad=letters.pad(),
        eos=letters.eos(),
        batch_targets=True,
        process_label=lambda line: letters.encode_line(line, append_eos=False).long(),
        add_to_input=True,
    )
    batch = dataset.collater([dataset[0], dataset[1]])
    assert batch["net_input"]["prev_output_tokens"].tolist() == [[2, 4, 5, 6], [2, 5, 1, 1]]

    small = Wav2Vec2Seq2SeqConfig(w2v_path="", decoder_layers=1, decoder_embed_dim=8, decoder_ffn_embed_dim=8)
    cfg = OmegaConf.structured(small)
    cfg.data, cfg.normalize, cfg.autoregressive = "", False, True
    decoder = TransformerDecoder(cfg, letters, torch.nn.Embedding(len(letters), 8, letters.pad()), no_encoder_attn=True)
    logits, _ = decoder(**batch["net_input"])
    assert logits.shape == (*batch["target"].shape, len(letters))
