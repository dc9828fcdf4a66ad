"""Which form of a model's output the criterion takes, and that each gives stock's loss and gradients."""

import copy
import functools
import gc
import importlib.util
import inspect
import logging
import pickle
import weakref
from pathlib import Path
from types import SimpleNamespace

import fairseq
import pytest
import torch
import torch.nn.functional as F
from fairseq.criterions.adaptive_loss import AdaptiveLoss
from fairseq.distributed import DistributedTimeoutWrapper
from fairseq.models import DistributedFairseqModel, FairseqDecoder
from fairseq.models.transformer import TransformerDecoder, TransformerModel
from fairseq.modules.quant_noise import quant_noise
from fairseq.nan_detector import NanDetector
from omegaconf import OmegaConf
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.support.building import (
    BART,
    LANGUAGE_MODEL,
    LSTM,
    OWN_MODELS,
    assert_same_step,
    build,
    criterion_for,
    step,
    with_speech_model,
)
from tests.support.ranks import call_on_ranks
from tests.support.speech_models import speech_model
from tests.support.training import TRANSFORMER, binarise
from xentw.criterions.model_output.deferred import defer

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
        state, own_output_layer = copy.deepcopy(model.state_dict()), vars(model.decoder).get("output_layer")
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
        assert vars(model.decoder).get("output_layer") is own_output_layer
        return caplog.messages[0]

    return check


@pytest.mark.parametrize(
    ("kind", "tied"),
    [("transformer_align", False), ("transformer_lm", True), ("lstm", False), ("lstm", True), ("speech", True)],
)
def test_covered_models_fuse(data, monolingual_data, transformer, path_of, kind, tied):
    if kind == "speech":
        built = with_speech_model(transformer, tied)
    else:
        model = {"transformer_align": ALIGN, "transformer_lm": LANGUAGE_MODEL, "lstm": LSTM}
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
def test_bart_fuses(joined, path_of):
    built = build(joined, "--dropout", "0.2", model=BART)
    assert path_of(built).startswith(f"{FUSED}, on the cpu backend")


def assert_refused(path_of, built, model, path, reason, **flags):
    line = path_of(built, model, **flags)
    assert line.startswith(f"loss from {path} (not fused: ")
    assert reason in line
    with pytest.raises(RuntimeError, match=f"--fuse-projection on needs the fused projection, but .*{reason}"):
        criterion_for(built.task, fuse_projection="on")(model, built.sample)


def test_quantisation_noise_fuses(data, path_of):
    assert path_of(build(data, "--quant-noise-pq", "0.1", "--quant-noise-pq-block-size", "4")).startswith(FUSED)


@pytest.mark.host
@pytest.mark.parametrize("kind", ["wav2vec", "units", "stacked units"])
def test_speech_models_with_a_forward_of_their_own_fuse(transformer, path_of, kind):
    built = SimpleNamespace(**vars(transformer))
    built.model, built.sample = speech_model(kind, built.task, built.sample)
    assert path_of(built, fuse_projection="on").startswith(FUSED)


def gradients_on_a_rank(data, backend, rank):
    """For each model, the step of a fused criterion and of stock's, inside fairseq's data-parallel wrapper."""
    built = build(data, "--user-dir", OWN_MODELS, "--arch", "with_a_spare_head")
    settings = [speech_model(kind, built.task, built.sample) for kind in ("wav2vec", "units", "stacked units")]
    cfg = built.cfg.distributed_training
    cfg.ddp_backend, cfg.find_unused_parameters = backend, True
    steps = []
    for model, sample in [*settings, (built.model, built.sample)]:
        target = sample["target"]
        sample = sample | {"target": torch.where(target > 4, target - rank, target)}
        wrapped = DistributedFairseqModel(cfg, model, torch.distributed.group.WORLD, torch.device("cpu"))
        for criterion in (criterion_for(built.task, fuse_projection="on"), built.stock):
            step(criterion, wrapped, sample)  # DDP reports a gradient that never came at the next step
            stepped = step(criterion, wrapped, sample)
            if backend == "legacy_ddp":
                wrapped.all_reduce_grads()
            steps.append(copy.deepcopy(stepped._replace(logging_output=None)))
    return pickle.dumps(steps)


@pytest.mark.host
@pytest.mark.parametrize("backend", ["pytorch_ddp", pytest.param("legacy_ddp", marks=pytest.mark.slow)])
def test_models_with_a_forward_of_their_own_have_stocks_gradient_on_two_ranks(data, backend):
    first, second = map(pickle.loads, call_on_ranks(functools.partial(gradients_on_a_rank, data, backend)))
    assert len(first) == 8
    for fused, stock, of_other_rank in zip(first[0::2], first[1::2], second[0::2], strict=True):
        assert_same_step(fused, stock)
        assert fused.loss != of_other_rank.loss
        torch.testing.assert_close(fused.gradients, of_other_rank.gradients)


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


def test_adaptive_softmax_drops_out_what_adaptive_loss_does(data):
    built = build(data, "--adaptive-softmax-cutoff", "10,20", "--adaptive-softmax-dropout", "0.9")
    built.sample["target"].clamp_(max=9)  # The tails draw their own masks, for other rows.
    criterions = criterion_for(built.task, label_smoothing=0.0), AdaptiveLoss(built.task, sentence_avg=False)
    found, expected = (step(criterion, built.model, built.sample) for criterion in criterions)
    torch.testing.assert_close(found.loss, expected.loss)


@pytest.mark.parametrize(("field", "named"), [("z_loss", "--z-loss"), ("loss_softcap", "--loss-softcap")])
def test_options_of_the_logits_are_refused_under_their_flags_names(transformer, field, named):
    model = change(copy.deepcopy(transformer.model), SharpModel)
    with pytest.raises(RuntimeError, match=f"{named} needs logits, but the loss is from log-probabilities"):
        criterion_for(transformer.task, **{field: 0.1})(model, transformer.sample)


def test_a_convolutional_model_gives_logits(data, path_of):
    layers = ["--encoder-layers", "[(16, 3)]", "--decoder-layers", "[(16, 3)]"]
    built = build(data, *layers, model=[*LSTM, "--arch", "fconv"])
    assert_refused(path_of, built, built.model, "logits", "not from a plain linear map")


def test_pointer_generator(joined, path_of):
    source = Path(fairseq.__file__).parent / "examples/pointer_generator/pointer_generator_src/transformer_pg.py"
    spec = importlib.util.spec_from_file_location("transformer_pg", source)
    spec.loader.exec_module(importlib.util.module_from_spec(spec))
    flags = "--arch transformer_pointer_generator --source-position-markers 1 --alignment-layer 0 --alignment-heads 1"
    built = build(joined, *flags.split(), "--share-all-embeddings")
    assert_refused(path_of, built, built.model, "log-probabilities", "not a plain softmax")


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


class Halve(torch.autograd.Function):
    """Halves the gradient alone."""

    @staticmethod
    def forward(ctx, logits):
        return logits.view_as(logits)

    @staticmethod
    def backward(ctx, gradient):
        return gradient / 2


def with_a_hook(logits):
    logits.register_hook(lambda gradient: gradient / 2)
    return logits


def with_a_column_set(logits):
    logits[:, :, 5] = 3.0
    return logits


def changed_through_a_view(logits):
    view = logits.view(-1, logits.shape[-1])
    logits.mul_(2)
    view[1:].add_(torch.arange(logits.shape[-1]))
    return view.view_as(logits)


def doubled_in_torchscript(logits):
    return torch.jit.CompilationUnit("def double(x):\n    return x * 2\n").double(logits)


def after_a_look(logits):
    assert len(logits.tolist()) == len(logits)
    return logits


def change(model, name):
    decoder, projection = model.decoder, model.decoder.output_projection
    if name == "projection hook":
        projection.register_forward_hook(lambda module, inputs, output: output / 2)
    elif name == "backward hook":
        projection.register_full_backward_hook(lambda module, inputs, outputs: (inputs[0] / 2,))
    elif name == "watching hook":
        decoder.register_forward_hook(lambda module, inputs, output: None)
    elif name == "noise":
        quant_noise(projection, 0.2, 4)
    elif name == "parametrised":
        nn.utils.parametrizations.weight_norm(projection)
    elif name == "sharded":
        projection.weight = Shard(projection.weight.data)
    elif name == "wrapped":
        return Wrapper(model)
    elif name in ("checkpointed", "checkpointed and capped"):
        is_plain = name == "checkpointed"
        decoder.forward = lambda tokens, **named: (
            checkpoint(
                lambda features: decoder.output_layer(features) if is_plain else decoder.output_layer(features).tanh(),
                decoder.extract_features(tokens, named["encoder_out"])[0],
                use_reentrant=is_plain,
            ),
            None,
        )
    elif name == "product and bias":
        decoder.bias = nn.Parameter(torch.randn(len(projection.weight)))
        decoder.output_layer = lambda features: features @ projection.weight.t() + decoder.bias
    elif name == "submodule":
        decoder.__class__ = type("Decoder", (nn.Module,), {"forward": forward_of_a_submodule} | NORMALISING)
        decoder.output_layer = projection
    elif inspect.isfunction(name) or inspect.ismethod(name):
        decoder.register_forward_hook(lambda module, inputs, output: (name(output[0]), output[1]))
    else:
        owner = {HalvedDecoder: decoder, HalvedLinear: projection}.get(name, model)
        owner.__class__ = name
    return model


def forward_of_a_submodule(decoder, tokens, **_):
    return decoder.output_layer(decoder.embed_tokens(tokens) * decoder.output_layer.in_features), None


NORMALISING = {"get_normalized_probs_scriptable": FairseqDecoder.get_normalized_probs_scriptable}
NORMALISING["get_normalized_probs"] = FairseqDecoder.get_normalized_probs


@pytest.mark.host
@pytest.mark.parametrize(
    "name",
    [
        *("watching hook", "noise", "parametrised", "product and bias", "submodule"),
        lambda logits: logits.float().contiguous(),
        lambda logits: logits.transpose(0, 1).transpose(0, 1).unsqueeze(0)[0],
        lambda logits: logits.flatten(0, 1),
    ],
)
def test_code_that_needs_no_values_of_the_logits_is_fused(transformer, path_of, name):
    assert path_of(transformer, change(copy.deepcopy(transformer.model), name), fuse_projection="on").startswith(FUSED)


@pytest.mark.host
@pytest.mark.parametrize(
    ("name", "path", "reason"),
    [
        ("projection hook", "logits", "the model uses the logits, in div"),
        ("backward hook", "logits", "the model uses the logits"),
        (HalvedDecoder, "logits", "the model uses the logits, in div"),
        (HalvedLinear, "logits", "the model uses the logits, in div"),
        (Halve.apply, "logits", "the model uses the logits, in view"),
        (with_a_hook, "logits", "the model uses the logits, in a backward hook"),
        (with_a_column_set, "logits", "the model uses the logits"),
        (changed_through_a_view, "logits", "the model uses the logits, in mul_"),
        (doubled_in_torchscript, "logits", "the model uses the logits, in mul"),
        (after_a_look, "logits", "the model uses the logits, in tolist"),
        (lambda logits: logits.detach() + logits, "logits", "the model uses the logits, in detach"),
        ("sharded", "logits", "not from a plain linear map"),
        ("checkpointed", "logits", "not from a plain linear map"),
        ("checkpointed and capped", "logits", "not from a plain linear map"),
        ("wrapped", "logits", "inside a Wrapper"),
        (SharpModel, "log-probabilities", "not a plain softmax"),
        (TimeSoftmaxModel, "log-probabilities", "not a plain softmax"),
    ],
)
def test_other_code_gets_real_logits_and_the_log_says_why(transformer, path_of, name, path, reason):
    assert_refused(path_of, transformer, change(copy.deepcopy(transformer.model), name), path, reason)


def test_a_view_of_some_positions_is_the_projection_of_those():
    hidden, weight, bias = torch.randn(4, 5, 3), torch.randn(7, 3), torch.randn(7)
    views = [lambda x: x[1:, ::2], lambda x: x.transpose(0, 1), lambda x: x[2], lambda x: x[:1].expand(3, 5, 7)]
    for view in views:
        projection = view(defer(hidden, weight, bias)).scores()
        torch.testing.assert_close(projection.logits(), view(F.linear(hidden, weight, bias)))
    for view in (lambda x: x[..., 1:], lambda x: x.view(-1)[3:73].view(10, 7), lambda x: x.transpose(1, 2)):
        torch.testing.assert_close(view(defer(hidden, weight, bias)).clone(), view(F.linear(hidden, weight, bias)))


def test_the_values_can_be_read_without_an_operator():
    hidden, weight = torch.randn(4, 5, 3), torch.randn(7, 3)
    expected = F.linear(hidden, weight)
    assert (defer(hidden, weight, None).numpy() == expected.numpy()).all()
    assert torch.equal(defer(hidden, weight, None).data, expected)
    logits = defer(hidden, weight, None)
    assert logits.data_ptr() == logits.scores().data_ptr() != 0


@pytest.mark.parametrize("name", ["watching hook", "projection hook"], ids=["fused", "not fused"])
def test_a_step_leaves_no_hidden_states_for_the_garbage_collector(transformer, request, name):
    model, states = change(copy.deepcopy(transformer.model), name), []
    model.decoder.output_projection.register_forward_pre_hook(lambda _, inputs: states.append(weakref.ref(inputs[0])))
    criterion = criterion_for(transformer.task)
    step(criterion, model, transformer.sample)
    gc.disable()
    request.addfinalizer(gc.enable)
    step(criterion, model, transformer.sample)
    assert states[-1]() is None


def test_reading_the_memory_as_an_extension_does_raises():
    logits = defer(torch.randn(4, 4, 3), torch.randn(7, 3), None)
    for deferred in (logits, logits[1:]):
        with pytest.raises(RuntimeError, match="Cannot access data pointer"):
            torch.Tensor.data_ptr(deferred)


def test_reshaping_the_logits_in_place_names_the_flag():
    with pytest.raises(RuntimeError, match="by transpose_, so train with --fuse-projection off"):
        defer(torch.randn(4, 4, 3), torch.randn(7, 3), None).transpose_(0, 1)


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
