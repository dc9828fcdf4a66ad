import random

import numpy as np
import pytest

from tests.support.fuzzing import damaged
from xentw.weights.data_file import read_data_weights

LENGTHS = (3, 2, 4)
TOKEN_LINES = "0.5 2\n3 0.25\n1e-3 0 1.001\n"
TOKEN_WEIGHTS = [[0.5, 2, 1], [3, 0.25], [0.001, 0, 1.001, 1]]


@pytest.fixture
def read(tmp_path):
    def read(contents, kind, lengths=LENGTHS):
        (tmp_path / "train.w").write_bytes(contents if isinstance(contents, bytes) else contents.encode())
        weights = read_data_weights(tmp_path / "train.w", kind, np.array(lengths))
        return [weights[index].tolist() for index in range(len(weights))]

    return read


FORMS = {
    "clean": lambda text: text,
    "no final line break": str.rstrip,
    "bom and crlf": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "tabs and stray spaces": lambda text: " " + text.replace(" ", "\t").replace("\n", " \n "),
    "blank lines": lambda text: "\n" + text.replace("\n", "\n\n"),
    "title and header": lambda text: "# Run 7, cleaned\n\nWeight\n" + text,
    "decimal commas and semicolons": lambda text: text.replace(".", ",").replace(" ", ";").replace("\n", ";;\n"),
    "commas after numbers": lambda text: text.replace(" ", ", ").replace("\n", ",,\n"),
    "quoted": lambda text: "".join(f'"{line}"\n' for line in text.upper().splitlines()),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_weights(read, form):
    assert read(FORMS[form](TOKEN_LINES), "token") == TOKEN_WEIGHTS
    assert read(FORMS[form]("0.5\n2\n1.001\n"), "sentence") == [[0.5], [2], [1.001]]


def test_an_empty_sentence_has_an_empty_line(read):
    assert read("\n2\n\n\n", "token", lengths=(1, 2, 1)) == [[1], [2, 1], [1]]


def test_numbers_are_read_as_python_reads_them(read):
    generator = random.Random(0)
    values = [generator.random() * 10 ** generator.randint(-6, 6) for _ in range(2000)]
    short = [format(value, style) for value in values for style in (".3f", ".6g", "+.10E")] + [
        "-0.0",
        ".5",
        "5.",
        "007",
    ]
    assert read(" ".join(short), "token", [len(short)]) == [list(map(float, short))]
    long = [format(value, style) for value in values for style in ("", ".18e", ".40f")] + ["9" * 30, "1e-30"]
    assert read(" ".join(long), "token", [len(long)])[0] == pytest.approx(list(map(float, long)), rel=1e-15, abs=0)


@pytest.mark.parametrize(
    ("contents", "kind", "message"),
    [
        ("1\n1\n1 1 1\n", "token", "line 1: expected 2 weights .* sentence 1 .3 with </s>., got 1"),
        ("1 1 1 1\n1\n1 1 1\n", "token", "line 1: expected 2 weights .* got 4"),
        ("weights\n1 1\n\n1\n1 1 1 1 1 1 1 1 1\n", "token", "line 5: expected 3 weights .* sentence 3 .* got 9"),
        ("1,1.5\n1\n1,1,1\n", "token", "line 1: '1,1.5' is not a number; .* with spaces between"),
        (TOKEN_LINES, "sentence", "line 1: expected 1 weight .*--data-weights-type token.* got 2"),
        ("1\n2\n", "sentence", "line 3: .* each of 3 target sentences, got 2"),
        ("1\n2\n3\n4\n5\n", "sentence", "line 4: .* each of 3 target sentences, got 5"),
        ("", "sentence", "line 1: .* each of 3 target sentences, got 0"),
        ("1\n\n3\n", "sentence", "line 2: expected 1 weight, got 0"),
        ("heavy\n2\n3\n", "sentence", "got 2; line 1, 'heavy', is not a number"),
        ("1\nheavy\n3\n", "sentence", "line 2: .*'heavy' is not a number"),
        ("1\n2e\n3\n", "sentence", "line 2: .*'2e' is not a number"),
        ("1\r\n2\r\n-0.5\r\n", "sentence", "line 3: .* negative, got '-0.5'"),
        ("NaN\n2\n3\n", "sentence", "line 1: .* finite .* 'NaN'"),
        ("1\n1e999\n3\n", "sentence", "line 2: .* finite .* '1e999'"),
        ("1\n1,250\n3\n", "sentence", "line 2: .*'1,250' is ambiguous"),
        ("0.5\n1,5\n3\n", "sentence", "line 2: '1,5' has a comma, but other weights have a decimal point"),
        ("id,weight\n0,1\n1,2\n2,1\n", "sentence", "line 1: a header of several columns"),
        ("0\n0\n0\n", "sentence", "all weights are zero"),
        ("1\n2\n3\n".encode("utf-16"), "sentence", "line 1: not UTF-8"),
        pytest.param("1\n" * 2**20, "sentence", "far too large", id="huge"),
    ],
)
def test_bad_files(read, contents, kind, message):
    with pytest.raises(ValueError, match=rf"train\.w.*{message}"):
        read(contents, kind)


@pytest.mark.parametrize(
    ("original", "kind"), [(TOKEN_LINES, "token"), ("weight\n0,5\n2\n1e2\n", "sentence")], ids=["token", "sentence"]
)
def test_fuzzing_finds_only_clear_errors(read, tmp_path, original, kind):
    messages = []
    for contents in damaged(original.encode(), 600):
        try:
            weights = read(contents, kind)
        except ValueError as error:
            messages.append(str(error))
            continue
        assert tuple(map(len, weights)) == (LENGTHS if kind == "token" else (1, 1, 1))
        assert all(0 <= weight < 1e39 for sentence in weights for weight in sentence)
    assert 0 < len(messages) < 600
    assert [text for text in messages if not text.startswith(str(tmp_path / "train.w")) or len(text) > 900] == []
