"""Families that nobody has written yet: whatever they do to logits and labels, the gradient is their own."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers import PretrainedConfig, PreTrainedModel

import xentw
from tests.transformers.models import CLASSES, assert_same, batch_for, class_weight, outcome, token_weight
from xentw.transformers import model_loss


def flat_loss(logits, labels, loss=F.cross_entropy, **options):
    return loss(logits.reshape(-1, logits.shape[-1]), labels.reshape(-1), **options)


class Unseen(PreTrainedModel):
    def __init__(self, after=lambda logits, model: logits, score=flat_loss):
        super().__init__(PretrainedConfig())
        torch.manual_seed(0)
        self.embedding, self.head = nn.Embedding(CLASSES, 8), nn.Linear(8, CLASSES)
        self.offset, self.gain = nn.Parameter(torch.randn(CLASSES)), nn.Parameter(torch.tensor(0.7))
        self.after, self.score = after, score

    def get_output_embeddings(self):
        return self.head

    def forward(self, input_ids, attention_mask, labels):
        self.hidden = self.embedding(input_ids)
        return {"loss": self.score(self.after(self.head(self.hidden), self), labels)}


class ReverseGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits):
        return logits * 1

    @staticmethod
    def backward(ctx, upstream):
        return -upstream


def masked(logits, model):
    logits[..., 1] = -1e4
    return logits


def changed_through_an_alias(logits, model):
    halved, alias = logits / 2, logits.view(4, 6, -1)
    logits *= 3
    return halved + alias


def partly_constant(logits, model):
    with torch.no_grad():
        constant = logits * 2
    return logits + constant


def only_tensors(logits, model):
    if not isinstance(logits, torch.Tensor):
        raise TypeError("a tensor, please")
    return logits


FUSED = {
    "scale, then a trained bias": lambda z, model: 0.5 * z + model.offset,
    "bias, then scale": lambda z, model: (model.offset[None, None] + z).div(3).float(),
    "a cap of unequal factors": lambda z, model: (z * 0.3).tanh().mul(4).to(torch.float32).contiguous(),
    "sizes": lambda z, model: z.view(z.size(0), -1, z.shape[-1]).flatten(0, 1),
}
UNFUSED = {
    "a trained scale": lambda z, model: z * model.gain,
    "a negative scale": lambda z, model: z * -1,
    "a reciprocal": lambda z, model: 1 / (z.abs() + 1),
    "two caps": lambda z, model: torch.tanh(3 * torch.tanh(z)),
    "a bias after the cap": lambda z, model: torch.tanh(z) + model.offset,
    "a cap on a mask": lambda z, model: torch.tanh(z + F.pad(torch.zeros(CLASSES - 1), (1, 0), value=-torch.inf)),
    "a bias by position": lambda z, model: z + torch.arange(6.0)[:, None] * model.offset,
    "a multiple of a bias": lambda z, model: torch.add(z, model.offset, alpha=2),
    "a clamp far out": lambda z, model: z.clamp(max=1e6),
    "classes in another order": lambda z, model: z[..., torch.arange(CLASSES).flip(0)],
    "more classes": lambda z, model: torch.cat([z, model.hidden], -1),
    "rounding": lambda z, model: z.bfloat16().float(),
    "a mask in place": masked,
    "an alias": changed_through_an_alias,
    "a custom gradient": lambda z, model: ReverseGradient.apply(z),
    "a constant part": partly_constant,
    "a type check": only_tensors,
}


@pytest.mark.parametrize("name", FUSED | UNFUSED)
def test_what_follows_the_head(name, said):
    model, batch = Unseen((FUSED | UNFUSED)[name]), batch_for("gpt2")
    for _ in range(2):
        assert_same(outcome(model, model_loss(model, batch)), outcome(model, model(**batch)["loss"]))
    (message,) = said()
    assert ("is fused" in message) == (name in FUSED)


def test_logits_that_are_used_after_the_loss(said):
    model = Unseen(score=lambda z, y: flat_loss(z, y) + z.logsumexp(-1).square().mean())
    batch = batch_for("gpt2")
    assert_same(outcome(model, model_loss(model, batch)), outcome(model, model(**batch)["loss"]))
    assert "needed by logsumexp" in said()[0]


def test_a_subclass_of_linear_is_not_fused(said):
    class Doubling(nn.Linear):
        def forward(self, input):
            return super().forward(input) * 2

    model, batch = Unseen(), batch_for("gpt2")
    model.head = Doubling(8, CLASSES)
    assert_same(outcome(model, model_loss(model, batch)), outcome(model, model(**batch)["loss"]))
    assert "no plain Linear head is called" in said()[0]


def swap_weight(module, *_):
    module.weight.data = module.weight.data.flip(0)


# The hook before the head, the one after it, and whether the head stays fused.
HOOKS = {
    "watching": (lambda *_: None, lambda module, inputs, z: setattr(module, "seen", z.shape), True),
    "changing the input": (lambda module, inputs: inputs[0] * 2, lambda *_: None, True),
    "reading the values": (lambda *_: None, lambda module, inputs, z: setattr(module, "seen", z.max()), False),
    "changing tensors": (lambda *_: None, lambda _, inputs, z: z * 2 if isinstance(z, torch.Tensor) else z, False),
    "lending a weight": (swap_weight, swap_weight, False),
}


@pytest.mark.parametrize("name", HOOKS)
def test_hooks_on_the_head_act_as_they_do_on_logits(name, said):
    model, batch = Unseen(), batch_for("gpt2")
    before, after, is_fused = HOOKS[name]
    with model.head.register_forward_pre_hook(before), model.head.register_forward_hook(after):
        assert_same(outcome(model, model_loss(model, batch)), outcome(model, model(**batch)["loss"]))
    (message,) = said()
    assert ("is fused" in message) == is_fused
    model_loss(model, batch)
    assert "is fused" in said()[-1]


def test_a_backward_hook_on_the_head_gets_the_gradient_of_real_logits():
    model, batch, shapes = Unseen(), batch_for("gpt2"), []
    model.head.register_full_backward_hook(lambda module, inputs, outputs: shapes.append(outputs[0].shape))
    model_loss(model, batch).backward()
    assert shapes == [(4, 6, CLASSES)]


def written_shift(logits, labels):
    shifted = labels.new_full(labels.shape, -100)
    shifted[:, :-1] = labels[:, 1:].clone()
    return flat_loss(logits, shifted)


def rolled_shift(logits, labels):
    shifted = labels.roll(-1, 1)
    shifted[:, -1] = -100
    return flat_loss(logits, shifted)


SHIFTED = {
    "slices": lambda z, y: flat_loss(z[..., :-1, :].contiguous(), y[..., 1:].contiguous()),
    "a join": lambda z, y: flat_loss(z, torch.cat([y[:, 1:], torch.full((len(y), 1), -100)], dim=1)),
    "a write": written_shift,
    "a roll": rolled_shift,
}
UNSHIFTED = {
    "a selection": lambda z, y: F.cross_entropy(z[y != -100], y[y != -100]),
    "classes on axis 1": lambda z, y: nn.CrossEntropyLoss()(z.transpose(1, 2), y),
    "its own ignore_index": lambda z, y: flat_loss(z, torch.where(y < 0, 0, y), ignore_index=0),
    "log-probabilities": lambda z, y: flat_loss(z.log_softmax(-1), y, F.nll_loss),
    "a sum": lambda z, y: flat_loss(z, y, reduction="sum") / (y != -100).sum(),
    "no reduction": lambda z, y: flat_loss(z, y, reduction="none")[y.flatten() != -100].mean(),
}


@pytest.mark.parametrize("name", SHIFTED | UNSHIFTED)
def test_weights_follow_their_labels(name):
    model, batch = Unseen(score=(SHIFTED | UNSHIFTED)[name]), batch_for("gpt2")
    labels, position_weight = batch["labels"].clone(), token_weight(batch)
    loss = xentw.CrossEntropyLoss(class_weight(), label_smoothing=0.1)
    found = outcome(model, model_loss(model, {**batch, "position_weight": position_weight}, loss))
    assert torch.equal(batch["labels"], labels)

    logits = model.head(model.embedding(batch["input_ids"]))
    weight = position_weight * class_weight()[labels.clamp(min=0)] * (labels != -100)
    if name in SHIFTED:
        logits, labels, weight = logits[:, :-1], labels[:, 1:], weight[:, 1:]
    losses = flat_loss(logits, labels, label_smoothing=0.1, reduction="none")
    assert_same(found, outcome(model, losses @ weight.flatten() / weight.sum()))


@pytest.mark.parametrize(
    ("score", "message"),
    [
        (lambda z, y: flat_loss(z, y, label_smoothing=0.1), "own loss has class weights or smoothing"),
        (lambda z, y: sum(flat_loss(z[row], y[row], reduction="sum") for row in range(4)) / 16, "from pieces"),
        (lambda z, y: sum(flat_loss(z[row], y[row]) for row in range(4)) / 4, "from pieces"),
        (lambda z, y: flat_loss(z, F.pad(y[:, 1:], (0, 1), value=2)), "labels that are not in the batch"),
        (lambda z, y: flat_loss(z, y.clamp(min=0) // 2), "no loss to replace"),
    ],
)
def test_what_cannot_be_weighed_is_refused(score, message):
    with pytest.raises(ValueError, match=message):
        model_loss(Unseen(score=score), {**batch_for("gpt2"), "position_weight": torch.ones(4)})


@pytest.mark.parametrize("after", [FUSED["sizes"], UNFUSED["a trained scale"]])
def test_a_step_is_freed_without_the_garbage_collector(after):
    model = Unseen(after)
    model_loss(model, batch_for("gpt2"))  # A first call imports and compiles, which leaves cycles of its own.
    gc.disable()
    try:
        model_loss(model, batch_for("gpt2")).backward()
        hidden = weakref.ref(model.hidden)
        del model.hidden
        assert hidden() is None
    finally:
        gc.enable()
