"""What fairseq's own functions read, through the one loader."""

import pickle
import random
import wave
from fractions import Fraction
from pathlib import Path

import pytest
import torch
from fairseq import checkpoint_utils
from fairseq.data import Dictionary
from fairseq.dataclass.utils import omegaconf_no_object_check
from fairseq.logging.meters import AverageMeter
from omegaconf import OmegaConf

from tests.support.commands import run
from tests.support.released_runs import released_checkpoint
from tests.support.training import COMMON
from xentw.checkpoints.loading import read_checkpoint, read_plain

READERS = [read_checkpoint, checkpoint_utils.load_checkpoint_to_cpu, checkpoint_utils.load_ema_from_checkpoint]


@pytest.mark.parametrize("read", READERS)
@pytest.mark.host
def test_weights_only_is_on_whatever_torchs_default(tmp_path, monkeypatch, read):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")  # the default of torch 2.4 and 2.5
    torch.save({"model": Fraction(1, 2)}, tmp_path / "c.pt")
    with pytest.raises(ValueError, match=r"holds a fractions\.Fraction"):
        read(str(tmp_path / "c.pt"))


def test_a_file_of_tensors_alone_is_no_checkpoint(tmp_path):
    torch.save({"weight": torch.ones(2)}, tmp_path / "c.pt")
    with pytest.raises(ValueError, match="not a checkpoint of fairseq-train"):
        read_checkpoint(tmp_path / "c.pt")


def test_a_later_format_is_refused(tmp_path):
    state = read_plain(released_checkpoint("v3", "plain"))
    state["extra_state"]["xentw"]["version"] += 1
    torch.save(state, tmp_path / "c.pt")
    with pytest.raises(ValueError, match=r"has xentw's format .*upgrade xentw"):
        read_checkpoint(tmp_path / "c.pt")


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.host
def test_a_config_that_was_saved_as_an_omegaconf_object_loads(tmp_path, is_zip):
    def save(state):
        with omegaconf_no_object_check():
            cfg = OmegaConf.create(state["cfg"])
        torch.save(state | {"cfg": cfg}, tmp_path / "c.pt", _use_new_zipfile_serialization=is_zip)

    state = read_plain(released_checkpoint("v3", "plain"))
    del state["extra_state"]["xentw"]
    save(state)
    torch.serialization.clear_safe_globals()
    assert read_plain(tmp_path / "c.pt")["cfg"] == state["cfg"]
    assert read_checkpoint(tmp_path / "c.pt")["cfg"].optimization.lr == [0.01]

    state["cfg"]["model"].adaptive_softmax_cutoff = "len('a')"
    save(state)
    with pytest.raises(ValueError, match="which fairseq would run"):
        read_checkpoint(tmp_path / "c.pt")


@pytest.mark.host
def test_a_dictionary_and_the_meters_of_early_fairseq_load(tmp_path):
    dictionary, meter = Dictionary(), AverageMeter()
    dictionary.add_symbol("A")
    meter.update(3.0)
    torch.save({"dictionary": dictionary, "meter": meter}, tmp_path / "c.pt", _use_new_zipfile_serialization=False)
    (tmp_path / "c.pt").write_bytes((tmp_path / "c.pt").read_bytes().replace(b"fairseq.logging.", b"fairseq."))
    found = pickle.loads(pickle.dumps(read_plain(tmp_path / "c.pt")))  # as rank 0 sends it on
    assert found["dictionary"] == dictionary
    assert found["meter"].avg == 3


@pytest.mark.slow
def test_fine_tuning_wav2vec_resumes(tmp_path):
    for index in range(4):
        with wave.open(str(tmp_path / f"{index}.wav"), "wb") as file:
            file.setparams((1, 2, 16000, 0, "NONE", ""))
            file.writeframes(random.Random(index).randbytes(2 * 800))
    for split in ("train", "valid"):
        (tmp_path / f"{split}.tsv").write_text(f"{tmp_path}\n" + "".join(f"{index}.wav\t800\n" for index in range(4)))
        (tmp_path / f"{split}.ltr").write_text("A B |\n" * 4)
    (tmp_path / "dict.ltr.txt").write_text("A 1\nB 1\n| 1\n")
    shared = [tmp_path, *COMMON, "--user-dir", Path(__file__).parents[1] / "support/wave_as_soundfile"]
    shared += "--disable-validation --batch-size 2 --max-update 1".split()
    pretraining = (
        "--task audio_pretraining --arch wav2vec2 --criterion wav2vec --encoder-layers 1 --encoder-embed-dim 16"
        " --encoder-ffn-embed-dim 16 --encoder-attention-heads 2 --conv-feature-layers [(8,10,10)] --conv-pos 4"
        " --conv-pos-groups 2 --num-negatives 2 --infonce"
    )
    run("fairseq-train", *shared, *pretraining.split(), "--save-dir", tmp_path / "pretrained")
    tuning = [*shared, *"--task audio_finetuning --labels ltr --arch wav2vec_ctc --criterion ctc".split()]
    tuning += ["--w2v-path", tmp_path / "pretrained/checkpoint_last.pt", "--save-dir", tmp_path / "tuned"]
    run("fairseq-train", *tuning)
    assert read_plain(tmp_path / "tuned/checkpoint_last.pt")["task_state"]["target_dictionary"].index("B") == 5
    assert run("fairseq-train", *tuning, "--max-update", 2).series("num_updates") == [2]
