"""Saving a teacher's likeliest classes as columns of a data set.

`datasets` is imported only when `teach` is called, so that the trainers work without it.
"""

import hashlib
import json
import os
import uuid
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedTokenizerBase

from xentw.checks import check_count, check_number
from xentw.transformers.batches import (
    TEACHER_CLASSES,
    TEACHER_INPUT_IDS,
    TEACHER_LOG_PROBS,
    TEACHER_LOG_REST,
    TEACHER_TEMPERATURE,
)
from xentw.transformers.collating import LABEL_COLUMNS, Example
from xentw.transformers.labels import IGNORED
from xentw.transformers.models import PLAIN_TENSORS, config_of, head_of, named_arguments, pretrained_of
from xentw.transformers.scores import top_k_of_lesson
from xentw.transformers.teachers import matching
from xentw.transformers.teachers.adapters import active_layers
from xentw.transformers.teachers.live import lesson_of
from xentw.transformers.teachers.loading import ModelOrName, check_is_loaded, loaded_teacher, tokenizer_beside

_FORMAT = 1  # of the columns. It is part of the cache's key.
Columns = dict[str, list[Any]]  # of some rows of a data set


def teach(
    dataset: Any,
    teacher: ModelOrName,
    k: int,
    *,
    temperature: float = 1.0,
    tokenizer: PreTrainedTokenizerBase | None = None,
    batch_size: int = 8,
) -> Any:
    """Run a teacher once over a data set, and add its `k` likeliest classes for each label as columns.

    The result is kept in the cache of `datasets`, under a digest of the data, the teacher's weights and the options.

    Args:
        dataset: a `Dataset`, a `DatasetDict` or a list of examples. It has the teacher's inputs, and labels unless the
            teacher is causal. For a causal one it may have `messages`, `prompt` and `completion`, or `text` instead,
            which are tokenised as `SFTTrainer` does.
        teacher: a model, which runs where it is; or its name, and then it runs in float32, on a GPU if there is one.
        k: how many classes to keep for each label.
        temperature: the `distillation_temperature` that the student will be trained at.
        tokenizer: the student's. By default, the one beside the teacher. Classes beyond its tokens are left out.
        batch_size: how many examples the teacher reads at once.

    Returns:
        The data set with `teacher_classes`, `teacher_log_probs` and `teacher_log_rest`, which is the log of the mass
        left out. `teacher_temperature`, `teacher_vocabulary` and a classifier's `teacher_label_names` say what they
        were made with. Each has an entry for each label. Text gains `input_ids`, and a copy in `teacher_input_ids`.

    >>> import datasets, tempfile
    >>> from transformers import GPT2Config, GPT2LMHeadModel
    >>> teacher = GPT2LMHeadModel(GPT2Config(n_layer=1, n_head=1, n_embd=4))
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     datasets.Dataset.from_dict({"input_ids": [[5, 6, 7]]}).save_to_disk(folder)
    ...     (example,) = teach(datasets.load_from_disk(folder), teacher, 8)
    >>> [len(classes) for classes in example["teacher_classes"]]  # Nothing predicts the first token.
    [0, 8, 8]
    """
    import datasets

    check_count("k", k)
    check_count("batch_size", batch_size)
    check_number("temperature", temperature, positive=True)
    if isinstance(dataset, list):
        names = dict.fromkeys(name for example in dataset for name in example)  # `from_list` takes the first's alone.
        dataset = datasets.Dataset.from_dict({name: [example.get(name) for example in dataset] for name in names})
    splits = dataset if isinstance(dataset, Mapping) else {"": dataset}
    for split in splits.values():
        if not isinstance(split, datasets.Dataset) or split.format["type"] == "custom":
            raise TypeError(f"teach needs a Dataset that is not streamed and has no transform, not {split!r}")

    model = loaded_teacher(teacher)
    if model is not teacher and torch.cuda.is_available():
        model.to(torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))))
    check_is_loaded(model)
    own_tokenizer = tokenizer_beside(config_of(model), download=True)
    if tokenizer is None:
        tokenizer = own_tokenizer
    elif own_tokenizer is not None:
        matching.check_tokenizers(tokenizer, own_tokenizer, "save the student's tokenizer beside it")
    if tokenizer is not None:
        matching.check_reads_every_token(model, tokenizer)

    saver = _Saver(model, tokenizer, k, temperature)
    taught = {name: saver.taught(split, batch_size) for name, split in splits.items()}
    return datasets.DatasetDict(taught) if splits is dataset else taught[""]


class _Saver:
    """One call of `teach`."""

    def __init__(self, model: nn.Module, tokenizer: PreTrainedTokenizerBase | None, k: int, temperature: float) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.arguments = named_arguments(model)
        pretrained = pretrained_of(model)
        self.config = None if pretrained is None else pretrained.config.get_text_config()
        task = None if pretrained is None else matching.task_of(pretrained)
        self.reads_text = task in (matching.CAUSAL, None)
        self.label_columns = ("labels",) if task == matching.CAUSAL else LABEL_COLUMNS  # "label" is a text's class.
        self.made_with = matching.made_with(model, tokenizer, temperature)
        has_tokens = tokenizer is not None and head_of(model) is not None
        size = len(matching.tokens_of(tokenizer)) if has_tokens else None
        self.top_k = partial(top_k_of_lesson, k=k, temperature=temperature, vocabulary_size=size)
        self.digest = _digest_of_model(model, [_FORMAT, k, self.made_with])

    def taught(self, dataset: Any, batch_size: int) -> Any:
        """The data set with the teacher's columns, from the cache if it is there."""
        import datasets

        rows = dataset.with_format(None)
        if not any(name in self.arguments for name in rows.column_names if name != "labels"):
            if not self.reads_text or self.tokenizer is None:
                raise ValueError(
                    f"the data set has no input of the teacher, only {rows.column_names}: tokenise it first, "
                    "or, for a causal model, pass tokenizer="
                )
            rows = rows.map(partial(_tokenised, tokenizer=self.tokenizer), desc="Tokenising")
        self._check_lengths(rows)

        digest = self.digest.copy()
        for table in rows.with_format("arrow").iter(1000):
            digest.update(str(table.column_names).encode())
            for part in table.combine_chunks().to_batches():
                digest.update(part.serialize())
        fingerprint = digest.hexdigest()[:32]
        cache_file = None
        if not rows.cache_files and datasets.is_caching_enabled():  # `map` caches only beside a data set's own files.
            cache_file = str(Path(datasets.config.HF_DATASETS_CACHE, "xentw", f"cache-{fingerprint}.arrow"))

        integer, number = datasets.Value("int32"), datasets.Value("float32")
        added = {TEACHER_CLASSES: [[integer]], TEACHER_LOG_PROBS: [[number]], TEACHER_LOG_REST: [number]}
        added |= {name: [datasets.Value("int64")] for name in self.made_with}
        added[TEACHER_TEMPERATURE] = [number]
        taught = rows.map(
            self._columns,
            batched=True,
            batch_size=batch_size,
            features=datasets.Features({**rows.features, **added}),
            new_fingerprint=fingerprint,
            cache_file_name=cache_file,
            desc="Teaching",
        )
        return taught.with_format(dataset.format["type"], **dataset.format["format_kwargs"])

    def _check_lengths(self, rows: Any) -> None:
        """Raise now for an example that is too long, not when the teacher reaches it."""
        most = getattr(self.config, "max_position_embeddings", None)
        if most is None or "input_ids" not in rows.column_names or "seq_lengths" in rows.column_names:
            return
        for part in rows.select_columns("input_ids").with_format("arrow").iter(1000):
            longest = max(part["input_ids"].combine_chunks().value_lengths().to_pylist())
            if 0 < most < longest:
                raise ValueError(f"an example has {longest} tokens, but the teacher reads {most}: cut it, or drop it")

    def _columns(self, rows: Columns) -> Columns:
        examples = [dict(zip(rows.keys(), values, strict=True)) for values in zip(*rows.values(), strict=True)]
        sequences = [self._sequences(example) for example in examples]
        batch = self._padded([sequence for of_example in sequences for sequence in of_example])
        lesson = lesson_of(self.model, batch)
        if not any(name in rows for name in self.label_columns) and lesson.sees_its_labels:
            raise ValueError("the data set has no labels, and the teacher does not predict the next token: add them")
        top = self.top_k(lesson, batch["labels"])
        assert top.log_rest is not None
        padded_rows = zip(top.classes.int().cpu(), top.log_probs.float().cpu(), top.log_rest.cpu(), strict=True)

        columns: Columns = {name: [] for name in (TEACHER_CLASSES, TEACHER_LOG_PROBS, TEACHER_LOG_REST)}
        for of_example in sequences:
            for column in columns.values():
                column.append([])
            for sequence in of_example:
                classes, log_probs, log_rest = next(padded_rows)
                count, k = sequence["labels"].numel(), classes.shape[-1]
                classes, log_probs = classes.view(-1, k)[:count].numpy(), log_probs.view(-1, k)[:count].numpy()
                lengths = (log_probs != -torch.inf).sum(1)  # The likeliest come first.
                columns[TEACHER_CLASSES][-1] += [row[:n] for row, n in zip(classes, lengths, strict=True)]
                columns[TEACHER_LOG_PROBS][-1] += [row[:n] for row, n in zip(log_probs, lengths, strict=True)]
                columns[TEACHER_LOG_REST][-1] += log_rest.view(-1)[:count].tolist()
        for name, value in self.made_with.items():
            columns[name] = [[value] * len(entries) for entries in columns[TEACHER_LOG_REST]]
        return columns

    def _sequences(self, example: Example) -> list[dict[str, Tensor]]:
        """The teacher's inputs: one set, or one for each sequence of a row that TRL has packed."""
        inputs = {name: torch.as_tensor(example[name]) for name in self.arguments if example.get(name) is not None}
        if "input_ids" in inputs and "position_ids" not in inputs and "attention_mask" in self.arguments:
            inputs.setdefault("attention_mask", torch.ones_like(inputs["input_ids"]))
        labels = next((example[name] for name in self.label_columns if name in example), None)
        if labels is not None:
            inputs["labels"] = torch.as_tensor(labels)
        elif "input_ids" in inputs:
            inputs["labels"] = inputs["input_ids"]
        else:
            raise ValueError(f"the data set needs labels or input_ids, but it has {list(example)}")
        if example.get("seq_lengths") is None:
            return [inputs]
        pieces = zip(*(values.split(example["seq_lengths"]) for values in inputs.values()), strict=True)
        return [dict(zip(inputs, piece, strict=True)) for piece in pieces]

    def _padded(self, sequences: list[dict[str, Tensor]]) -> dict[str, Tensor]:
        """One batch on the teacher's device, padded on the right."""
        device = next(self.model.parameters()).device
        # A causal classifier finds a row's last token by its padding.
        blanks = {"labels": IGNORED, "input_ids": max(getattr(self.config, "pad_token_id", None) or 0, 0)}
        batch = {}
        for name, first in sequences[0].items():
            values = [sequence[name] for sequence in sequences]
            stacked = pad_sequence(values, True, blanks.get(name, 0)) if first.dim() else torch.stack(values)
            batch[name] = stacked.to(device)
        return batch


def _tokenised(example: Example, tokenizer: PreTrainedTokenizerBase) -> dict[str, list[int]]:
    """The tokens that TRL's `SFTTrainer` makes of an example by default. Ours checks that they are its own."""
    if "prompt" in example and "completion" in example:
        content = example["prompt"] + example["completion"]
    elif "messages" in example or "text" in example:
        content = example["messages" if "messages" in example else "text"]
    else:
        raise ValueError(f"teach needs input_ids, messages, prompt and completion, or text, not {list(example)}")
    if isinstance(content, str):
        end = tokenizer.eos_token or ""
        tokens = tokenizer(content.removesuffix(end) + end)
    else:
        tools = example.get("tools")
        options = {"tools": (json.loads(tools) if isinstance(tools, str) else tools) or None}
        options |= example.get("chat_template_kwargs") or {}
        tokens = tokenizer.apply_chat_template(content, tokenize=True, return_dict=True, **options)
    return {"input_ids": tokens["input_ids"], TEACHER_INPUT_IDS: tokens["input_ids"]}


def _digest_of_model(model: nn.Module, options: list[object]) -> Any:
    """A SHA-256 of the options, and of the model's class, config, weights and active adapters."""
    adapters = [(layer.active_adapters, getattr(layer, "scaling", None)) for layer in active_layers(model)]
    digest = hashlib.sha256(repr([options, type(model).__name__, config_of(model), adapters]).encode())
    for name, value in model.state_dict().items():
        digest.update(name.encode())
        if type(value) in PLAIN_TENSORS and not value.is_meta:
            digest.update(value.cpu().contiguous().view(-1).view(torch.uint8).numpy())
        else:  # A weight that cannot be read may have changed, so the cache must miss.
            digest.update(uuid.uuid4().bytes)
    return digest
