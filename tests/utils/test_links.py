import random

import pytest
from fairseq.utils import parse_alignment

from tests.support.fuzzing import damaged
from xentw import utils

SENTENCES = [[(0, 0), (12, 1)], [], [(1, 0)]]


def test_files_read_back_and_are_not_overwritten(tmp_path):
    path = tmp_path / "links"
    utils.write_links(path, SENTENCES)
    with pytest.raises(FileExistsError):
        utils.write_links(path, [])
    assert path.read_text() == "0-0 12-1\n\n1-0\n"
    assert utils.read_links(path) == SENTENCES
    utils.write_links(path, [[]], overwrite=True)
    assert utils.read_links(path) == [[]]


def test_lines_mean_what_they_do_to_fairseq():
    generator = random.Random(0)
    for count in range(20):
        links = [(generator.randrange(200), generator.randrange(200)) for _ in range(count)]
        line = utils.format_links(links)
        assert list(map(tuple, parse_alignment(line).view(-1, 2).tolist())) == utils.parse_links(line) == links


@pytest.mark.parametrize("text", ["\ufeff0-0 12-1\r\n\r\n1-0", " 0-0\t12-1 \n \n1-0 \n", '"0-0, 12-1"\n;\n1-0;\n'])
def test_files_as_people_save_them(tmp_path, text):
    (tmp_path / "links").write_bytes(text.encode())
    assert utils.read_links(tmp_path / "links") == SENTENCES


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"0-0\n1-2-3\n", "line 2: .*'1-2-3'"),
        (b"-1-2\n", "line 1: .*'-1-2'"),
        (b"0-0 1\n", "line 1: .*'1'"),
        ("0-0\n".encode("utf-16"), "line 1: not UTF-8"),
    ],
)
def test_bad_files(tmp_path, data, message):
    (tmp_path / "links").write_bytes(data)
    with pytest.raises(ValueError, match=f"links, {message}"):
        utils.read_links(tmp_path / "links")


def test_fuzzing_finds_only_clear_errors(tmp_path):
    path = tmp_path / "links"
    messages = []
    for data in damaged(b"0-0 1-2 3?1\n\n10-4 2p2\n", 200):
        path.write_bytes(data)
        try:
            assert all(min(link) >= 0 for links in utils.read_links(path, possible=True) for link in links)
        except ValueError as error:
            messages.append(str(error))
    assert 0 < len(messages) < 200
    assert all(message.startswith(f"{path}, line ") and len(message) < 600 for message in messages)


def test_error_rate_pools_the_corpus_and_forgives_possible_links():
    reference = ["0-0 1-1 2?2 3p3", "0-0"]
    sure = [utils.parse_links(line) for line in reference]
    possible = [utils.parse_links(line, possible=True) for line in reference]
    predicted = [[(0, 0), (0, 0), (2, 2), (4, 4)], []]
    assert utils.alignment_error_rate(predicted, sure, possible) == pytest.approx(1 - (1 + 2) / (3 + 3))
    assert utils.alignment_error_rate(predicted, sure, [[(2, 2)], []]) == pytest.approx(1 - (1 + 2) / (3 + 3))
    assert utils.alignment_error_rate(predicted, sure) == pytest.approx(1 - 2 / 6)
    assert utils.alignment_error_rate(sure, sure) == utils.alignment_error_rate([[]], [[]]) == 0
    with pytest.raises(ValueError, match="2 sentences, but sure for 1"):
        utils.alignment_error_rate(predicted, sure[:1])
