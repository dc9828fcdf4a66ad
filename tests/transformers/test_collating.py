import math

import pytest
import torch
import transformers

from tests.transformers.models import tokenizer
from xentw.transformers.collating import ColumnCollator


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
    assert ColumnCollator(collate=collator)(examples)["position_weight"].tolist() == expected


def test_ones_own_collator_may_drop_the_column_or_return_it():
    examples = [{"label": 1, "position_weight": 0.5}, {"label": 0, "position_weight": 2}]
    dropping = ColumnCollator(collate=lambda rows: {"labels": torch.tensor([1, 0])})
    returning = ColumnCollator(collate=lambda rows: {"position_weight": [2 * row["position_weight"] for row in rows]})
    assert dropping(examples)["position_weight"].tolist() == [0.5, 2]
    assert returning(examples)["position_weight"] == [1, 4]


@pytest.mark.parametrize(
    ("weight", "message"),
    [(-1, "at least 0, not -1"), (float("nan"), "finite"), (None, "not None"), ([1, 1], "3 labels, but .* shape .2,.")],
)
def test_bad_weights(weight, message):
    collator = ColumnCollator(collate=transformers.DataCollatorForLanguageModeling(tokenizer(), mlm=False))
    with pytest.raises(ValueError, match=message):
        collator([{"input_ids": [5, 6, 7], "position_weight": weight}])


class EmptySubclass(transformers.DataCollatorForSeq2Seq):
    pass


class CallingItsBase(transformers.DataCollatorForSeq2Seq):
    def __call__(self, examples):
        return super().__call__(examples)


@pytest.mark.parametrize("cls", [EmptySubclass, CallingItsBase])
def test_case_93_a_subclass_of_transformers_collator(cls):
    examples = [
        {"input_ids": [5], "labels": [5, 6, 7], "position_weight": [1, 2, 3]},
        {"input_ids": [8, 9], "labels": [9], "position_weight": [4]},
    ]
    assert ColumnCollator(collate=cls(tokenizer()))(examples)["position_weight"].tolist() == [[1, 2, 3], [4, 0, 0]]


def test_a_saved_teachers_lists_may_be_ragged():
    examples = [
        {"input_ids": [5, 6], "teacher_classes": [None, [4, 7]], "teacher_log_probs": [None, [-1.0, -2.0]]},
        {"input_ids": [8], "teacher_classes": [[9]], "teacher_log_probs": [[-3]]},
    ]
    collator = ColumnCollator(collate=transformers.DataCollatorForLanguageModeling(tokenizer("left"), mlm=False))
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
    collator = ColumnCollator(collate=transformers.DataCollatorForLanguageModeling(tokenizer(), mlm=False))
    with pytest.raises(ValueError, match=message):
        collator([{"input_ids": [5, 6], "teacher_classes": classes, "teacher_log_probs": log_probs}])
