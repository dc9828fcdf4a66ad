"""Which form of a model's output the criterion takes, and that each gives stock's loss and gradients."""

import copy
import importlib.util
import logging
from pathlib import Path

import fairseq
import pytest
import torch
from fairseq.criterions.adaptive_loss import AdaptiveLoss
from fairseq.distributed import DistributedTimeoutWrapper
from fairseq.models.transformer import TransformerDecoder, TransformerDecoderBase, TransformerModel
from fairseq.modules.quant_noise import quant_noise
from fairseq.nan_detector import NanDetector
from omegaconf import OmegaConf
from torch import nn

from tests.support.building import (
    BART,
    LANGUAGE_MODEL,
    LSTM,
    assert_same_step,
    build,
    criterion_for,
    step,
    with_speech_model,
)
from tests.support.training import TRANSFORMER, binarise

FUSED = "loss from the fused projection"
TIED = "--share-decoder-input-output-embed"
ALIGN = [*TRANSFORMER, "--arch", "transformer_align", "--alignment-layer", "0", "--full-context-alignment"]


@pytest.fixture(scope="module")
def transformer(data):
    return build(data)


@pytest.fixture
def path_of(caplog):
    """Check a criterion against stock's, and return its first log line."""

    def check(built, model=None, **flags):
        model = model or built.model
        state = copy.deepcopy(model.state_dict())
        expected = step(built.stock, model, built.sample)
        model.load_state_dict(state)  # quantisation noise changes the weights
        caplog.clear()
        with caplog.at_level(logging.INFO, "xentw"):
            found = step(criterion_for(built.task, report_accuracy=True, **flags), model, built.sample)
        assert_same_step(found, expected)
        assert (
            "n_correct" not in expected.logging_output
            or found.logging_output["n_correct"] == expected.logging_output["n_correct"]
        )
        assert "output_layer" not in vars(model.decoder)
        return caplog.messages[0]

    return check


@pytest.mark.host
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("kind", ["transformer", "transformer_align", "transformer_lm", "lstm", "speech"])
def test_covered_models_fuse(data, monolingual_data, transformer, path_of, kind, tied):
    if kind == "speech":
        built = with_speech_model(transformer, tied)
    else:
        model = {"transformer": TRANSFORMER, "transformer_align": ALIGN, "transformer_lm": LANGUAGE_MODEL, "lstm": LSTM}
        flags = ["--dropout", "0.2", TIED] if tied else ["--dropout", "0.2"]
        built = build(monolingual_data if kind == "transformer_lm" else data, *flags, model=model[kind])
    assert path_of(built).startswith(f"{FUSED}, on the cpu backend")
    assert path_of(built, fuse_projection="off").startswith("loss from logits")
    options = {"class_weight_scheme": "inverse_sqrt", "smoothing_convention": "nonpad", "smoothing_prior": "unigram"}
    options |= {"loss_temperature": 1.5, "focal_gamma": 2.0, "z_loss": 0.01, "ignore_prefix_size": 1}
    criterions = [criterion_for(built.task, fuse_projection=mode, **options) for mode in ("on", "off")]
    assert_same_step(*(step(criterion, built.model, built.sample) for criterion in criterions))


@pytest.fixture(scope="module")
def joined(text, tmp_path_factory):
    return binarise(text, tmp_path_factory.mktemp("joined"), "--joined-dictionary")


@pytest.mark.host
@pytest.mark.parametrize("arch", ["bart_base", "mbart_base"])
def test_bart_fuses(joined, path_of, arch):
    built = build(joined, "--arch", arch, "--dropout", "0.2", model=BART)
    assert path_of(built).startswith(f"{FUSED}, on the cpu backend")


def assert_refused(path_of, built, model, path, reason, **flags):
    line = path_of(built, model, **flags)
    assert line.startswith(f"loss from {path} (not fused: ")
    assert reason in line
    with pytest.raises(RuntimeError, match=f"--fuse-projection on is not possible: .*{reason}"):
        criterion_for(built.task, fuse_projection="on")(model, built.sample)


def test_quantisation_noise(data, path_of):
    built = build(data, "--quant-noise-pq", "0.1", "--quant-noise-pq-block-size", "4")
    assert_refused(path_of, built, built.model, "logits", "quantisation noise")


@pytest.mark.host
def test_adaptive_softmax(data, path_of):
    built = build(data, "--adaptive-softmax-cutoff", "10,20")
    with torch.no_grad():  # the stock criterion's backward pass fails on this model
        losses = [criterion(built.model, built.sample)[0] for criterion in (criterion_for(built.task), built.stock)]
    torch.testing.assert_close(*losses, rtol=2e-6, atol=0)
    # adaptive_loss is the oracle for the gradient. It mistakes the second word of each tail for padding.
    built.sample["target"][torch.isin(built.sample["target"], torch.tensor([11, 21]))] += 1
    built.stock = AdaptiveLoss(built.task, sentence_avg=False)
    assert_refused(path_of, built, built.model, "log-probabilities", "adaptive softmax", label_smoothing=0.0)


@pytest.mark.parametrize(("field", "named"), [("z_loss", "--z-loss"), ("loss_softcap", "--loss-softcap")])
def test_options_of_the_logits_are_refused_under_their_flags_names(transformer, field, named):
    model = change(copy.deepcopy(transformer.model), SharpModel)
    with pytest.raises(RuntimeError, match=f"{named} needs logits, but the loss is from log-probabilities"):
        criterion_for(transformer.task, **{field: 0.1})(model, transformer.sample)


def test_a_convolutional_model_gives_logits(data, path_of):
    layers = ["--encoder-layers", "[(16, 3)]", "--decoder-layers", "[(16, 3)]"]
    built = build(data, *layers, model=[*LSTM, "--arch", "fconv"])
    assert_refused(path_of, built, built.model, "logits", "FConvDecoder.forward")


def test_pointer_generator(joined, path_of):
    source = Path(fairseq.__file__).parent / "examples/pointer_generator/pointer_generator_src/transformer_pg.py"
    spec = importlib.util.spec_from_file_location("transformer_pg", source)
    spec.loader.exec_module(importlib.util.module_from_spec(spec))
    flags = "--arch transformer_pointer_generator --source-position-markers 1 --alignment-layer 0 --alignment-heads 1"
    built = build(joined, *flags.split(), "--share-all-embeddings")
    assert_refused(path_of, built, built.model, "log-probabilities", "PointerGeneratorDecoder.forward")


class HalvedDecoder(TransformerDecoder):
    def output_layer(self, features):
        return super().output_layer(features) / 2


class HalvedLinear(nn.Linear):
    def forward(self, x):
        return super().forward(x) / 2


class Shard(nn.Parameter):
    pass


class SharpModel(TransformerModel):
    def get_normalized_probs(self, net_output, log_probs, sample=None):
        return (net_output[0] * 2).log_softmax(-1)


class TimeSoftmaxModel(TransformerModel):
    def get_normalized_probs(self, net_output, log_probs, sample=None):
        return net_output[0].log_softmax(1)


class Wrapper(nn.Module):
    """Like FSDP: it passes attributes on, and may do anything around the call."""

    def __init__(self, module):
        super().__init__()
        self.module = module

    def __getattr__(self, name):
        return super().__getattr__(name) if name == "module" else getattr(self.module, name)

    def forward(self, **inputs):
        return self.module(**inputs)


def change(model, name):
    decoder, projection = model.decoder, model.decoder.output_projection
    if name == "projection hook":
        projection.register_forward_hook(lambda module, inputs, output: output / 2)
    elif name == "backward hook":
        projection.register_full_backward_hook(lambda module, inputs, outputs: (inputs[0] / 2,))
    elif name == "decoder hook":
        decoder.register_forward_hook(lambda module, inputs, output: (output[0] / 2, output[1]))
    elif name == "noise":
        quant_noise(projection, 0.2, 4)
    elif name == "parametrised":
        nn.utils.parametrizations.weight_norm(projection)
    elif name == "sharded":
        projection.weight = Shard(projection.weight.data)
    elif name == "wrapped":
        return Wrapper(model)
    else:
        owner = {HalvedDecoder: decoder, HalvedLinear: projection}.get(name, model)
        owner.__class__ = name
    return model


@pytest.mark.parametrize(
    ("name", "path", "reason"),
    [
        ("projection hook", "logits", "Linear has forward hooks"),
        ("backward hook", "logits", "Linear has backward hooks"),
        ("decoder hook", "logits", "has forward hooks"),
        ("noise", "logits", "Linear has forward pre hooks"),
        ("parametrised", "logits", "not a plain Linear"),
        ("sharded", "logits", "may be sharded"),
        ("wrapped", "logits", "Wrapper.forward"),
        (HalvedDecoder, "logits", "HalvedDecoder.output_layer"),
        (HalvedLinear, "logits", "not a plain Linear"),
        (SharpModel, "log-probabilities", "not a plain softmax"),
        (TimeSoftmaxModel, "log-probabilities", "not a plain softmax"),
    ],
)
def test_refused_models(transformer, path_of, name, path, reason):
    assert_refused(path_of, transformer, change(copy.deepcopy(transformer.model), name), path, reason)


@pytest.mark.parametrize(("method", "reason"), [("output_layer", "not one linear map"), ("forward", "uses the logits")])
def test_a_checkout_edited_in_place(transformer, path_of, monkeypatch, method, reason):
    original = getattr(TransformerDecoderBase, method)

    def edited(*arguments, **keywords):
        result = original(*arguments, **keywords)
        return result / 2 if method == "output_layer" else (result[0] / 2, result[1])

    edited.__module__ = original.__module__
    monkeypatch.setattr(TransformerDecoderBase, method, edited)
    assert_refused(path_of, transformer, transformer.model, "logits", reason)


def test_auto_fuses_on_any_backend(transformer, path_of):
    assert path_of(transformer, loss_backend="reference").startswith(f"{FUSED}, on the reference backend")


@pytest.mark.parametrize(("word", "path"), [("on", "the fused projection"), ("off", "logits")])
def test_yamls_bare_on_and_off(transformer, path_of, word, path):
    value = OmegaConf.create(f"key: {word}").key
    assert isinstance(value, bool)
    assert path_of(transformer, fuse_projection=value).startswith(f"loss from {path}")


def test_the_heartbeat_wrapper_is_fused_through(transformer, path_of):
    wrapped = DistributedTimeoutWrapper(transformer.model, timeout=0)
    assert path_of(transformer, wrapped, fuse_projection="on").startswith("loss from the fused projection")


@pytest.mark.host
def test_the_nan_detector_sees_the_logits_even_when_fusing_is_on(transformer, caplog):
    model = copy.deepcopy(transformer.model)
    model.decoder.output_projection.weight.data[5] = torch.nan
    with NanDetector(model, backward=False):
        loss = criterion_for(transformer.task, fuse_projection="on")(model, transformer.sample).loss
    assert loss.isnan()  # outside the block, which swallows errors
    assert "NaN detected in output of decoder.output_projection" in caplog.text


def test_an_exception_leaves_the_model_as_it_was(transformer):
    sample = copy.deepcopy(transformer.sample)
    sample["net_input"]["prev_output_tokens"] += 1000
    before = set(vars(transformer.model.decoder))
    with pytest.raises(IndexError):
        criterion_for(transformer.task)(transformer.model, sample)
    assert set(vars(transformer.model.decoder)) == before
    assert torch.is_tensor(transformer.model(**transformer.sample["net_input"])[0])
