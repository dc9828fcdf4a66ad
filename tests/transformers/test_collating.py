import math

import pytest
import torch
import transformers

from tests.transformers.models import tokenizer
from xentw.transformers.collating import ColumnCollator


def with_columns(collate):
    return ColumnCollator(collate=collate, check_saved=lambda example: None)


@pytest.mark.parametrize(
    ("collator", "expected"),
    [
        (transformers.DataCollatorForLanguageModeling(tokenizer(), mlm=False), [[1, 2, 3], [4, 4, 0]]),
        (transformers.DataCollatorForLanguageModeling(tokenizer("left"), mlm=False), [[1, 2, 3], [0, 4, 4]]),
        (transformers.DataCollatorWithFlattening(), [[1, 2, 3, 4, 4]]),
    ],
)
def test_weights_are_laid_out_as_the_labels(collator, expected):
    examples = [{"input_ids": [5, 6, 7], "position_weight": [1, 2, 3]}, {"input_ids": [8, 9], "position_weight": 4}]
    assert with_columns(collator)(examples)["position_weight"].tolist() == expected


def test_ones_own_collator_may_drop_the_column_or_return_it():
    examples = [{"label": 1, "position_weight": 0.5}, {"label": 0, "position_weight": 2}]
    dropping = with_columns(lambda rows: {"labels": torch.tensor([1, 0])})
    returning = with_columns(lambda rows: {"position_weight": [2 * row["position_weight"] for row in rows]})
    assert dropping(examples)["position_weight"].tolist() == [0.5, 2]
    assert returning(examples)["position_weight"] == [1, 4]


@pytest.mark.parametrize(
    ("weight", "message"),
    [
        (-1, "at least 0, not -1"),
        (float("nan"), "finite"),
        ("heavy", "must be numbers"),
        ([1, None, 1], "must be numbers"),
        ([1, 1], "3 labels, but .* shape .2,."),
    ],
)
def test_bad_weights(weight, message):
    collator = with_columns(transformers.DataCollatorForLanguageModeling(tokenizer(), mlm=False))
    with pytest.raises(ValueError, match=message):
        collator([{"input_ids": [5, 6, 7], "position_weight": weight}])


class EmptySubclass(transformers.DataCollatorForSeq2Seq):
    pass


class CallingItsBase(transformers.DataCollatorForSeq2Seq):
    def __call__(self, examples):
        return super().__call__(examples)


@pytest.mark.parametrize("cls", [EmptySubclass, CallingItsBase])
def test_a_subclass_of_transformers_collator(cls):
    examples = [
        {"input_ids": [5], "labels": [5, 6, 7], "position_weight": [1, 2, 3]},
        {"input_ids": [8, 9], "labels": [9], "position_weight": [4]},
    ]
    assert with_columns(cls(tokenizer()))(examples)["position_weight"].tolist() == [[1, 2, 3], [4, 0, 0]]


def test_a_saved_teachers_lists_may_be_ragged():
    examples = [
        {"input_ids": [5, 6], "teacher_classes": [None, [4, 7]], "teacher_log_probs": [None, [-1.0, -2.0]]},
        {"input_ids": [8], "teacher_classes": [[9]], "teacher_log_probs": [[-3]]},
    ]
    collator = with_columns(transformers.DataCollatorForLanguageModeling(tokenizer("left"), mlm=False))
    batch = collator(examples)
    none = -math.inf
    assert batch["teacher_classes"].tolist() == [[[0, 0], [4, 7]], [[0, 0], [9, 0]]]
    assert batch["teacher_log_probs"].tolist() == [[[none, none], [-1, -2]], [[none, none], [-3, none]]]


@pytest.mark.parametrize(
    ("classes", "log_probs", "message"),
    [
        ([[4], [5]], None, "needs both"),
        ([[4]], [[-1.0]], "has 2 labels, so .* need as many lists"),
        ([[4, 5], [4]], [[-1.0], [-1.0, -2.0]], "lists of the same lengths"),
        ([[4.0], [5.0]], [[-1.0], [-1.0]], "must be integers"),
        ([[4], [5]], [[0.6], [0.3]], "not logits or probabilities"),
        ([[4], [5]], [[-1.0], [math.nan]], "probability of nan"),
    ],
)
def test_a_bad_saved_teacher(classes, log_probs, message):
    collator = with_columns(transformers.DataCollatorForLanguageModeling(tokenizer(), mlm=False))
    with pytest.raises(ValueError, match=message):
        collator([{"input_ids": [5, 6], "teacher_classes": classes, "teacher_log_probs": log_probs}])


def test_an_example_without_a_weight_weighs_one():
    collator = with_columns(transformers.DataCollatorForLanguageModeling(tokenizer(), mlm=False))
    examples = [{"input_ids": [5, 6], "position_weight": None}, {"input_ids": [7, 8]}, {"input_ids": [9, 9]}]
    for weight, expected in ((3, [1, 1, 3]), ([3, 2], [[1, 1], [1, 1], [3, 2]])):
        examples[2]["position_weight"] = weight
        assert collator(examples)["position_weight"].tolist() == expected


def pad(examples):
    tokens = tokenizer().pad([{"input_ids": example["input_ids"]} for example in examples], return_tensors="pt")
    return {**tokens, "labels": tokens["input_ids"]}


def tokenise(examples):
    tokens = tokenizer()([example["text"] for example in examples], padding=True, return_tensors="pt")
    return {**tokens, "labels": torch.tensor([example.get("label", 0) for example in examples])}


class Masking(transformers.DataCollatorForLanguageModeling):
    def __call__(self, examples):
        return super().__call__([{"input_ids": example["input_ids"]} for example in examples])


@pytest.mark.parametrize(
    ("collate", "rows"),
    [
        (pad, [{"input_ids": [5, 6]}, {"input_ids": [5, 6, 7]}]),
        (Masking(tokenizer(mask_token="w4"), mlm_probability=1.0), [{"input_ids": [5]}, {"input_ids": [6, 7]}]),
        (tokenise, [{"text": "w5", "label": 0}, {"text": "w6 w7", "label": 1}]),
    ],
)
def test_a_collator_that_reorders_its_batch_stops(collate, rows):
    examples = [{**row, "position_weight": weight} for row, weight in zip(rows, (0.5, 2), strict=True)]
    assert with_columns(collate)(examples)["position_weight"].tolist() == [0.5, 2]
    with pytest.raises(ValueError, match=r"in their order.*let it return position_weight"):
        with_columns(lambda examples: collate(examples[::-1]))(examples)


def test_a_collator_whose_order_cannot_be_seen_stops():
    with pytest.raises(ValueError, match="let it return position_weight"):
        with_columns(tokenise)([{"text": "w5", "position_weight": 1}, {"text": "w6", "position_weight": 2}])


@pytest.mark.parametrize(("log_rest", "is_used"), [(math.log(0.25), True), (math.log(0.1), False), (None, False)])
def test_a_saved_rest_is_used_only_if_it_completes_the_classes(log_rest, is_used):
    example = {"teacher_classes": [[4]], "teacher_log_probs": [[math.log(0.75)]], "teacher_log_rest": [log_rest]}
    batch = with_columns(transformers.default_data_collator)([{"label": 1, **example}])
    assert ("teacher_log_rest" in batch) == is_used
