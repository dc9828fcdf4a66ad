import random

import pytest
import torch
from fairseq import utils as fairseq_utils
from fairseq.data import Dictionary
from fairseq.models.lstm import LSTMEncoder

from xentw import utils

PAD, EOS = 1, 2


def random_batch(seed):
    """Pad and eos anywhere, sentences without words, and attention with ties."""
    generator = torch.Generator().manual_seed(seed)
    batch, target, source = torch.randint(1, 8, (3,), generator=generator).tolist()
    attention = torch.rand(batch, target, source, generator=generator)
    attention = attention.round(decimals=1) if seed % 2 else attention
    tokens = (torch.randint(1, 5, (batch, width), generator=generator) for width in (source, target))
    return attention.to(random.Random(seed).choice([torch.float32, torch.float16, torch.float64])), *tokens


def test_matches_fairseq():
    for seed in range(200):
        batch = random_batch(seed)
        before = batch[0].clone()
        expected = []
        for sentence in zip(*batch, strict=True):
            arguments = (*sentence, PAD, EOS)
            expected.append(fairseq_utils.extract_hard_alignment(*arguments))
            assert utils.extract_hard_alignment(*arguments) == expected[-1]
            assert utils.extract_soft_alignment(*arguments) == fairseq_utils.extract_soft_alignment(*arguments)
            mapping = fairseq_utils.get_token_to_word_mapping(sentence[1], [PAD, EOS])
            assert utils.get_token_to_word_mapping(sentence[1], [PAD, EOS]) == mapping
        assert utils.extract_hard_alignments(*batch, PAD, EOS) == expected
        assert torch.equal(batch[0], before)


@pytest.mark.parametrize(
    ("source", "attention", "side"),
    [
        ([PAD, 7, 8, EOS], [0, 0.1, 0.3, 0.6], None),
        ([PAD, 7, 8, EOS], [0, 0.1, 0.3, 0.6], "left"),
        ([PAD, 7, 8, EOS], [0.1, 0.3, 0.6, 0], "right"),
        ([7, 8, EOS, PAD], [0.1, 0.3, 0.6, 0], "right"),
        ([7, 8, EOS, PAD], [0, 0.1, 0.3, 0.6], "left"),
    ],
)
def test_alignments_do_not_shift_with_the_padding_side(source, attention, side):
    arguments = (torch.tensor([attention, attention]), torch.tensor(source), torch.tensor([9, EOS]), PAD, EOS)
    assert utils.extract_hard_alignment(*arguments, attention_padding=side) == [(1, 0)]
    assert utils.extract_soft_alignment(*arguments, attention_padding=side)[0] == ["0.100000", "0.300000", "0.600000"]


def test_an_lstm_really_moves_the_padding_to_the_right():
    encoder = LSTMEncoder(Dictionary(), embed_dim=4, hidden_size=4, left_pad=True)
    *_, padding = encoder(torch.tensor([[3, 3, 3, EOS], [PAD, 3, 3, EOS]]), torch.tensor([4, 3]))
    assert padding[:, 1].tolist() == [False, False, False, True]


def test_a_generator_gives_no_attention_rows_for_trailing_pads():
    arguments = (torch.eye(3)[:2], torch.tensor([7, 8, EOS]), torch.tensor([9, EOS, PAD, PAD]), PAD, EOS)
    assert utils.extract_hard_alignment(*arguments) == fairseq_utils.extract_hard_alignment(*arguments) == [(0, 0)]
    assert utils.extract_soft_alignment(*arguments) == fairseq_utils.extract_soft_alignment(*arguments)


def test_empty_axes():
    tokens = torch.ones(2, 0, dtype=torch.int64)
    assert utils.extract_hard_alignments(torch.ones(2, 0, 0), tokens, tokens, PAD, EOS) == [[], []]


def test_bad_arguments():
    source, target = torch.tensor([7, 8, EOS]), torch.tensor([9, EOS])
    with pytest.raises(ValueError, match=r"target x source, got \(3, 2\) for a target of shape \(2,\)"):
        utils.extract_hard_alignment(torch.ones(3, 2), source, target, PAD, EOS)
    with pytest.raises(ValueError, match="batch x target x source"):
        utils.extract_hard_alignments(torch.ones(2, 3), source, target, PAD, EOS)
    with pytest.raises(ValueError, match="'top'"):
        utils.extract_soft_alignment(torch.ones(2, 3), source, target, PAD, EOS, attention_padding="top")
