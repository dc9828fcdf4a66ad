"""Tiny random models of many families, batches for them, and their loss in plain torch."""

from dataclasses import dataclass, field

import peft
import torch
import torch.nn.functional as F
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.nn.utils.rnn import pad_sequence

CLASSES = 23
TOKENS = {"vocab_size": CLASSES, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
BERT = {**TOKENS, "hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 1, "num_attention_heads": 2}
BERT["initializer_range"] = 0.5  # far enough from uniform for a wrong shift, scale or cap to show
LLAMA = {**BERT, "num_key_value_heads": 2}
GPT2 = {**TOKENS, "n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 64, "initializer_range": 0.5}
T5 = {**TOKENS, "d_model": 8, "d_kv": 4, "d_ff": 12, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}
BART = {**TOKENS, "d_model": 8, "decoder_start_token_id": 1, "init_std": 0.5}
for _side in ("encoder", "decoder"):
    BART |= {f"{_side}_layers": 1, f"{_side}_attention_heads": 2, f"{_side}_ffn_dim": 12}
WHISPER = {**BART, "num_mel_bins": 4, "max_source_positions": 3, "begin_suppress_tokens": None}
EXPERTS = {"num_local_experts": 3, "output_router_logits": True, "router_aux_loss_coef": 0.3}


@dataclass
class Family:
    name: str
    config: dict
    task: str  # causal, tokens, seq2seq, speech or sequence
    fused: bool = True
    adapter: dict = field(default_factory=dict)


FAMILIES = {
    "gpt2": Family("GPT2LMHeadModel", GPT2, "causal"),
    "llama": Family("LlamaForCausalLM", LLAMA, "causal"),
    "gemma2": Family("Gemma2ForCausalLM", {**LLAMA, "head_dim": 4, "final_logit_softcapping": 1.5}, "causal"),
    "granite": Family("GraniteForCausalLM", {**LLAMA, "logits_scaling": 3.0}, "causal"),
    "cohere": Family("CohereForCausalLM", {**LLAMA, "logit_scale": 0.4}, "causal"),
    "mixtral": Family("MixtralForCausalLM", LLAMA | EXPERTS, "causal"),
    "t5": Family("T5ForConditionalGeneration", T5, "seq2seq"),
    "bart": Family("BartForConditionalGeneration", BART, "seq2seq"),
    "marian": Family("MarianMTModel", BART, "seq2seq"),
    "whisper": Family("WhisperForConditionalGeneration", WHISPER, "speech"),
    "bart-causal": Family("BartForCausalLM", BART, "tokens"),
    "bert-masked": Family("BertForMaskedLM", BERT, "tokens"),
    "bert-sequence": Family("BertForSequenceClassification", {**BERT, "num_labels": CLASSES}, "sequence", False),
    "bert-token": Family("BertForTokenClassification", {**BERT, "num_labels": CLASSES}, "tokens", False),
    "lora-on-head": Family("LlamaForCausalLM", LLAMA, "causal", False, {"target_modules": ["lm_head", "q_proj"]}),
    "lora": Family("LlamaForCausalLM", LLAMA, "causal", True, {"target_modules": ["q_proj"]}),
    "lora-saving-head": Family(
        "LlamaForCausalLM", LLAMA, "causal", True, {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}
    ),
    "lora-saving-tied-head": Family(
        "LlamaForCausalLM",
        LLAMA | {"tie_word_embeddings": True},
        "causal",
        True,
        {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    ),
    "mobilebert": Family(
        "MobileBertForMaskedLM", {**BERT, "embedding_size": 4, "intra_bottleneck_size": 4}, "tokens", False
    ),
    "esm": Family("EsmForMaskedLM", {**BERT, "mask_token_id": 1}, "tokens"),
    "deberta-sequence": Family(
        "DebertaV2ForSequenceClassification",
        {**BERT, "num_labels": CLASSES, "pooler_hidden_size": 8},
        "sequence",
        False,
    ),
    "deberta": Family("DebertaV2ForMaskedLM", {**BERT, "legacy": False}, "tokens", False),
}


def build(name, seed=0, **changes):
    """Without dropout, and with no bias left at 0."""
    family = FAMILIES[name]
    cls = getattr(transformers, family.name)
    config = cls.config_class(**family.config | changes)
    for key, value in config.to_dict().items():
        if ("dropout" in key or "pdrop" in key) and isinstance(value, float):
            setattr(config, key, 0.0)
    torch.manual_seed(seed)
    model = cls(config)
    if family.adapter:
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, task_type="CAUSAL_LM", **family.adapter))
    with torch.no_grad():
        for key, tensor in model.state_dict().items():
            if tensor.is_floating_point() and (key.endswith("bias") or "lora_B" in key):
                tensor.normal_(std=0.3)
    return model.train()


def tokenizer(side="right", ids=range(CLASSES), **special):
    words = models.WordLevel({f"w{word}": index for word, index in enumerate(ids)}, unk_token="w3")
    special |= {"pad_token": "w0", "bos_token": "w1", "eos_token": "w2"}
    splitting = Tokenizer(words)
    splitting.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=splitting, padding_side=side, **special)


def batch_for(name, rows=4, length=6):
    """Rows with different numbers of labels, whose first label is never ignored."""
    task, generator = FAMILIES[name].task, torch.Generator().manual_seed(1)
    tokens, labels = torch.randint(3, CLASSES, (2, rows, length), generator=generator)
    mask = torch.arange(length) < length - torch.arange(rows)[:, None] * 3 % (length - 1)
    labels = labels[:, 0] if task == "sequence" else labels.masked_fill(~mask, -100)
    if task == "speech":
        return {"input_features": torch.randn(rows, 4, 6, generator=generator), "labels": labels}
    return {"input_ids": tokens * mask, "attention_mask": mask.long(), "labels": labels.contiguous()}


def rows_of(batch, rows):
    return {key: value[rows] for key, value in batch.items()}


def class_weight():
    return torch.linspace(0.2, 3.0, CLASSES)


def token_weight(batch):
    return torch.rand(batch["labels"].shape, generator=torch.Generator().manual_seed(2)) + 0.1


def scored(name, model, batch):
    """Logits, targets and position weights, one row a position; and what the model adds to its cross entropy."""
    output = model(**{key: value for key, value in batch.items() if key != "position_weight"})
    logits, labels = output.logits, batch["labels"]
    weight = batch.get("position_weight", torch.ones(len(labels)))
    weight = (weight if weight.dim() == labels.dim() else weight[:, None]).expand(labels.shape)
    if FAMILIES[name].task == "causal":
        logits, labels, weight = logits[:, :-1], labels[:, 1:], weight[:, 1:]
    added = EXPERTS["router_aux_loss_coef"] * output.aux_loss if name == "mixtral" else 0
    return logits.flatten(0, -2).float(), labels.flatten(), weight.flatten(), added


def plain_loss(name, model, batch, weight=None, smoothing=0.0, transform=lambda logits: logits):
    """The default convention: a class weight multiplies its position's whole loss."""
    logits, target, position_weight, added = scored(name, model, batch)
    losses = F.cross_entropy(transform(logits), target, label_smoothing=smoothing, reduction="none")
    weights = position_weight * (target != -100) * (1 if weight is None else weight[target.clamp(min=0)])
    return (weights * losses).sum() / weights.sum() + added


def outcome(model, loss):
    """The loss and every gradient."""
    model.zero_grad()
    loss.backward()
    return {"loss": loss.detach(), **gradients(model)}


def gradients(model):
    return {name: tensor.grad.clone() for name, tensor in model.named_parameters() if tensor.grad is not None}


def assert_same(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def with_fixed_logits(row):
    """A causal model whose every position has these logits."""
    model = build("gpt2", vocab_size=len(row), n_embd=4, tie_word_embeddings=False)
    model.lm_head.weight.data = torch.eye(len(row), 4)
    hidden = F.pad(torch.tensor(row, dtype=torch.float32), (0, 4 - len(row)))
    model.transformer.ln_f.register_forward_hook(lambda _module, _inputs, output: hidden.expand_as(output))
    return model


def ragged_examples(rows=6):
    """Tokenised examples of a causal model with 3 to 8 tokens, of which the first two are a prompt."""
    generator = torch.Generator().manual_seed(3)
    examples = []
    for row in range(rows):
        tokens = torch.randint(3, CLASSES, (3 + row * 5 % 6,), generator=generator).tolist()
        examples.append({"input_ids": tokens, "labels": [-100, -100, *tokens[2:]]})
    return examples


def padded(examples):
    """The same examples as one batch."""
    blanks = {"input_ids": 0, "labels": -100, "position_weight": 0.0}
    batch = {
        name: pad_sequence([torch.tensor(example[name]) for example in examples], True, blank)
        for name, blank in blanks.items()
        if name in examples[0]
    }
    return batch | {"attention_mask": (batch["input_ids"] != 0).long()}
