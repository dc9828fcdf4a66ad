"""Tiny speech models whose `forward` is not the transformer's, each with a batch of noise for given targets."""

from argparse import Namespace
from types import SimpleNamespace

import torch
from fairseq.models.speech_to_speech.s2s_transformer import S2UTTransformerModel, s2ut_architecture_base
from fairseq.models.wav2vec import Wav2Vec2Config, Wav2Vec2Seq2SeqConfig, Wav2Vec2Seq2SeqModel
from fairseq.tasks.audio_pretraining import AudioPretrainingConfig
from omegaconf import OmegaConf, open_dict

WIDTHS = {"encoder_layers": 1, "encoder_embed_dim": 16, "encoder_ffn_embed_dim": 16, "encoder_attention_heads": 2}
DECODER = {"decoder_layers": 1, "decoder_embed_dim": 16, "decoder_ffn_embed_dim": 16, "decoder_attention_heads": 2}


def speech_model(kind, task, sample):
    """`kind` is "wav2vec", "units", or "stacked units", whose decoder predicts two targets a step."""
    torch.manual_seed(0)
    if kind == "wav2vec":
        return _wav2vec(task, sample)
    return _speech_to_unit(task, sample, stacked=2 if kind == "stacked units" else 1)


def _wav2vec(task, sample):
    convolutions = {"conv_feature_layers": "[(8, 4, 2)] * 2", "conv_pos": 4, "conv_pos_groups": 2}
    pretraining = {
        "model": Wav2Vec2Config(_name="wav2vec2", **WIDTHS, **convolutions),
        "task": AudioPretrainingConfig(_name="audio_pretraining", data="unused"),
    }
    fields = {"autoregressive": True, "normalize": False, "data": "unused", "ddp_backend": "legacy_ddp"}
    cfg = OmegaConf.structured(Wav2Vec2Seq2SeqConfig(**DECODER, **fields))
    with open_dict(cfg):  # The fork's config lacks the key, though its decoder reads it.
        cfg.encoder_embed_dim = 16
    cfg.w2v_args = {name: _resolved(config) for name, config in pretraining.items()}
    model = Wav2Vec2Seq2SeqModel.build_model(cfg, task)
    previous = sample["net_input"]["prev_output_tokens"]
    audio = {"source": torch.randn(len(previous), 60), "padding_mask": None}
    return model, sample | {"net_input": audio | {"prev_output_tokens": previous}}


def _resolved(config):
    """Without its references to the rest of a run's config."""
    run = OmegaConf.create({"part": config, "common": {"tpu": False, "seed": 1}})
    return OmegaConf.to_container(run.part, resolve=True, enum_to_str=True)


def _speech_to_unit(task, sample, stacked):
    features = {"input_feat_per_channel": 8, "input_channels": 1, "conv_channels": 8, "target_speaker_embed": False}
    positions = {"max_source_positions": 99, "max_target_positions": 99, "n_frames_per_step": stacked}
    flags = Namespace(**WIDTHS, **DECODER, **features, **positions)
    s2ut_architecture_base(flags)
    units = SimpleNamespace(
        target_dictionary=task.target_dictionary, args=Namespace(target_is_code=True), multitask_tasks={}
    )
    model = S2UTTransformerModel.build_model(flags, units)
    steps = (sample["target"].shape[1] + stacked - 1) // stacked
    previous = sample["net_input"]["prev_output_tokens"][:, :steps]
    target = sample["target"][:, : stacked * (steps - 1) + 1].contiguous()
    audio = {"src_tokens": torch.randn(len(target), 20, 8), "src_lengths": torch.full((len(target),), 20)}
    return model, sample | {"net_input": audio | {"prev_output_tokens": previous}, "target": target}
