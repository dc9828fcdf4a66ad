"""`model_loss` against each family's own loss, and against plain torch."""

import peft
import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import xentw
from tests.transformers.models import (
    CLASSES,
    FAMILIES,
    assert_same,
    batch_for,
    build,
    class_weight,
    outcome,
    plain_loss,
    rows_of,
    scored,
    token_weight,
)
from xentw.transformers import model_loss


@pytest.mark.parametrize("name", FAMILIES)
def test_with_no_options_it_is_the_models_own(name, said):
    model, batch = build(name), batch_for(name)
    assert_same(outcome(model, model_loss(model, batch)), outcome(model, model(**batch).loss))
    with torch.inference_mode():
        assert_same(model_loss(model, batch), model(**batch).loss)
    (message,) = said()
    assert ("is fused" in message) == FAMILIES[name].fused, message


@pytest.mark.parametrize("name", FAMILIES)
def test_weights_and_smoothing_are_plain_torchs(name):
    model, batch = build(name), batch_for(name)
    loss = xentw.CrossEntropyLoss(class_weight(), label_smoothing=0.1, convention="torch")
    logits, target, _, added = scored(name, model, batch)
    expected = F.cross_entropy(logits, target, class_weight(), label_smoothing=0.1) + added
    assert_same(outcome(model, model_loss(model, batch, loss)), outcome(model, expected))

    loss.convention = "nonpad"
    for position_weight in (token_weight(batch), torch.tensor([0.5, 2.0, 0.0, 1.0])):
        batch["position_weight"] = position_weight
        expected = plain_loss(name, model, batch, class_weight(), 0.1)
        assert_same(outcome(model, model_loss(model, batch, loss)), outcome(model, expected))


def test_smoothing_keeps_the_causal_shift():
    model = build("gpt2", vocab_size=3, n_embd=4, tie_word_embeddings=False)
    model.lm_head.weight.data = torch.eye(3, 4)
    rows = F.pad(torch.tensor([[[2.0, 0, 0], [0, 1, 0], [0, 0, 3]]]), (0, 1))
    model.transformer.ln_f.register_forward_hook(lambda *_: rows)
    batch = dict.fromkeys(("input_ids", "labels"), torch.tensor([[0, 1, 2]]))
    assert model_loss(model, batch, xentw.CrossEntropyLoss(label_smoothing=0.1)).item() == pytest.approx(1.845495)


def test_an_adapter_on_the_head_gets_its_gradients():
    model, batch = build("lora-on-head"), batch_for("lora-on-head")
    found = outcome(model, model_loss(model, batch))
    for matrix in "AB":
        assert found[f"base_model.model.lm_head.lora_{matrix}.default.weight"].abs().max() > 1e-3


@pytest.mark.parametrize("name", ["gpt2", "gemma2", "bart"])
def test_a_fused_head_never_makes_the_batchs_logits(name):
    shapes = set()

    class Shapes(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and any(result.stride()):
                shapes.add(tuple(result.shape))
            return result

    model, batch = build(name), batch_for(name)
    with Shapes():
        model_loss(model, batch).backward()
    assert (4, 6, CLASSES) not in shapes
    with Shapes():
        model(**batch)
    assert (4, 6, CLASSES) in shapes


@pytest.mark.parametrize("name", ["gemma2", "granite"])
@pytest.mark.parametrize("softcap", [None, 0.8])
def test_the_losss_cap_and_temperature_follow_the_models(name, softcap):
    def transform(logits):
        return (logits if softcap is None else softcap * torch.tanh(logits / softcap)) / 2

    model, batch = build(name), batch_for(name)
    loss = xentw.CrossEntropyLoss(softcap=softcap, temperature=2.0)
    before = repr(loss)
    expected = plain_loss(name, model, batch, transform=transform)
    assert_same(outcome(model, model_loss(model, batch, loss)), outcome(model, expected))
    assert repr(loss) == before


@pytest.mark.parametrize("ignore_index", [None, 0, 5])
def test_minus_100_is_ignored_beside_the_losss_own_index(ignore_index):
    model, batch = build("t5"), batch_for("t5")
    batch["labels"][0, 1] = 5
    logits, target, _, _ = scored("t5", model, batch)
    kept = (target != -100) & (target != (-1 if ignore_index is None else ignore_index))
    found = model_loss(model, batch, xentw.CrossEntropyLoss(ignore_index=ignore_index))
    assert_same(found, F.cross_entropy(logits[kept], target[kept]))


def test_prompt_tuning_scores_the_first_label():
    model = peft.get_peft_model(build("llama"), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    batch = batch_for("llama")
    weight = token_weight(batch) * (batch["labels"] != -100)
    losses = F.cross_entropy(model(**batch).logits[:, 1:-1].transpose(1, 2), batch["labels"], reduction="none")
    found = model_loss(model, {**batch, "position_weight": weight})
    assert_same(outcome(model, found), outcome(model, (weight * losses).sum() / weight.sum()))


def test_labels_that_come_shifted():
    model, batch = build("llama"), batch_for("llama")
    batch["position_weight"] = token_weight(batch)
    shifted = {**batch, "shift_labels": F.pad(batch["labels"][:, 1:], (0, 1), value=-100)}
    assert_same(outcome(model, model_loss(model, shifted)), outcome(model, plain_loss("llama", model, batch)))


@pytest.mark.parametrize("logits_to_keep", [3, torch.tensor([0, 3, 4])])
def test_logits_to_keep_with_shorter_shift_labels(logits_to_keep):
    model, batch = build("llama"), batch_for("llama")
    kept = slice(-3, None) if isinstance(logits_to_keep, int) else logits_to_keep
    batch["shift_labels"] = F.pad(batch["labels"][:, 1:], (0, 1), value=-100)[:, kept].contiguous()
    batch["logits_to_keep"] = logits_to_keep
    output = model(**batch)
    weight = token_weight(batch)
    kept_weight = weight.roll(-1, 1)[:, kept] * (batch["shift_labels"] != -100)
    losses = F.cross_entropy(output.logits.transpose(1, 2), batch["shift_labels"], reduction="none")
    assert_same(model_loss(model, batch), output.loss)
    expected = outcome(model, (kept_weight * losses).sum() / kept_weight.sum())
    assert_same(outcome(model, model_loss(model, {**batch, "position_weight": weight})), expected)


def test_a_count_in_the_batch_does_not_scale_the_loss_again():
    model, batch = build("llama"), batch_for("llama")
    batch["num_items_in_batch"] = 40
    expected = outcome(model, model(**batch).loss)
    assert_same(outcome(model, model_loss(model, batch)), expected)
    assert_same(outcome(model, model_loss(model, batch, denominator=40)), expected)


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("lora-on-head", "they are needed by add"),
        ("bert-sequence", "it has no vocabulary head"),
        ("mobilebert", "no plain Linear head is called"),
    ],
)
def test_a_gradient_is_never_sampled_without_fusing(name, reason):
    model, batch, loss = build(name), batch_for(name), xentw.CrossEntropyLoss(gradient_samples=4)
    with pytest.raises(ValueError, match=f"gradient_samples needs .* since {reason}"):
        model_loss(model, batch, loss)
    with torch.no_grad():
        assert_same(model_loss(model, batch, loss), model(**batch).loss)


@pytest.mark.parametrize("convention", ["nonpad", "torch"])
def test_a_denominator_makes_the_parts_add_up(convention):
    """The second part weighs nothing, yet under torch's convention it has a loss."""
    model, batch, weight = build("t5"), batch_for("t5"), class_weight()
    weight[batch["labels"][3, :2]] = 0
    loss = xentw.CrossEntropyLoss(weight, label_smoothing=0.2, convention=convention)
    whole = weight[batch["labels"][batch["labels"] != -100]].sum()
    parts = [model_loss(model, rows_of(batch, rows), loss, denominator=whole) for rows in (slice(3), slice(3, 4))]
    assert_same(outcome(model, sum(parts)), outcome(model, model_loss(model, batch, loss)))


def test_an_auxiliary_loss_is_scaled_by_the_batchs_share():
    model, batch = build("mixtral"), batch_for("mixtral")
    count = (batch["labels"][:, 1:] != -100).sum().item()
    found = model_loss(model, batch, denominator=4 * count)
    assert_same(outcome(model, found), outcome(model, model(**batch).loss / 4))


@pytest.mark.parametrize("denominator", [None, 0, 7])
def test_no_labels_give_zero(denominator):
    model, batch = build("gpt2"), batch_for("gpt2")
    batch["labels"].fill_(-100)
    assert not any(value.any() for value in outcome(model, model_loss(model, batch, denominator=denominator)).values())


@pytest.mark.parametrize("name", ["gemma2", "bart"])
@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16(name, autocast, said):
    model, batch = build(name), batch_for(name)
    exact = outcome(model, model(**batch).loss)
    model = model if autocast else model.bfloat16()
    errors = []
    for compute in (lambda: model_loss(model, batch), lambda: model(**batch).loss):
        with torch.autocast("cpu", torch.bfloat16, autocast):
            value = compute()
        errors.append(torch.cat([(tensor - exact[key]).flatten() for key, tensor in outcome(model, value).items()]))
    assert errors[0].norm() < 1.5 * errors[1].norm()
    assert "is fused" in said()[0]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma2", "bart"])
def test_a_compiled_model_is_fused_and_not_compiled_again(name, said):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    model, batch = build(name), batch_for(name)
    batch["position_weight"] = token_weight(batch)
    expected = outcome(model, plain_loss(name, model, batch))
    torch.compiler.reset()
    compiled, counts = torch.compile(model, backend=backend), []
    for _ in range(3):
        assert_same(outcome(model, model_loss(compiled, batch)), expected)
        counts.append(len(graphs))
    assert 0 < counts[0] == counts[2]
    assert said() == [f"{type(model).__name__}: its head is fused with the loss"]
    del batch["position_weight"]
    assert isinstance(compiled(**batch).logits, torch.Tensor)


@pytest.mark.parametrize(
    ("changes", "options", "error", "message"),
    [
        ({"labels": None}, {}, ValueError, "needs 'labels'"),
        ({"labels": torch.rand(4, 6)}, {"loss": xentw.CrossEntropyLoss()}, ValueError, "has torch.float32"),
        ({"labels": torch.full((4, 6), 99)}, {}, ValueError, "target 99"),
        ({"position_weight": torch.ones(6)}, {}, ValueError, "one number an example or one a label"),
        ({}, {"loss": torch.nn.CrossEntropyLoss()}, TypeError, "must be a xentw.CrossEntropyLoss, not torch"),
        ({}, {"loss": xentw.CrossEntropyLoss(reduction="none")}, ValueError, "needs the reduction 'mean'"),
        ({}, {"loss": xentw.CrossEntropyLoss(torch.ones(5))}, ValueError, "23 classes"),
        ({}, {"denominator": -1}, ValueError, "denominator"),
        ({}, {"normalize_by": "sentences"}, ValueError, "normalize_by must be one of weights, tokens"),
    ],
)
def test_bad_input(changes, options, error, message):
    model = build("gpt2")
    with pytest.raises(error, match=message):
        model_loss(model, batch_for("gpt2") | changes, **options)
    assert "forward" not in vars(model.lm_head)


def test_a_model_without_cross_entropy_is_refused():
    model = build("bert-sequence", num_labels=1)
    batch = batch_for("bert-sequence")
    with torch.no_grad(), pytest.raises(ValueError, match="no loss to replace"):
        model_loss(model, batch)
