import io
import json
import multiprocessing
import operator
import pickle
import random
import tracemalloc

import numpy as np
import pytest

from tests.support.fuzzing import damaged
from xentw.weights import data_file
from xentw.weights.data_file import read_data_weights

LENGTHS = (3, 2, 4)
TOKEN_LINES = "0.5 2\n0.25\n1e-3 0 1.001\n"
TOKEN_WEIGHTS = [[0.5, 2, 1], [0.25, 1], [0.001, 0, 1.001, 1]]


@pytest.fixture
def read(tmp_path):
    def read(contents, kind, lengths=LENGTHS):
        (tmp_path / "train.w").write_bytes(contents if isinstance(contents, bytes) else contents.encode())
        weights = read_data_weights(tmp_path / "train.w", kind, np.array(lengths))
        return [weights[index].tolist() for index in range(len(weights))]

    return read


def saved_array(values):
    file = io.BytesIO()
    np.save(file, np.array(values))
    return file.getvalue()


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
@pytest.mark.parametrize("block", [1, 256])
def test_every_form_gives_the_same_weights(read, form, block, monkeypatch):
    monkeypatch.setattr(data_file, "_ROWS_AT_ONCE", block)
    assert read(FORMS[form](TOKEN_LINES), "token") == TOKEN_WEIGHTS
    assert read(FORMS[form]("0.5\n2\n1.001\n"), "sentence") == [[0.5], [2], [1.001]]


SENTENCE_FILES = {
    "pandas": ",0\n0,0.5\n1,2.0\n2,1.0\n",
    "pandas, filtered": ",weight\n3,0.5\n7,2.0\n8,1.0\n",
    "pandas without the header": "0,0.5\n1,2.0\n2,1.0\n",
    "pandas with the text": ',text,weight\n0,"a, b",0.5\n1,"c\nd",2\n2,7,1\n',
    "pandas' json": '{"0":0.5,"1":2.0,"2":1.0}',
    "pandas' json of a frame": '{"text":{"0":"a","1":"b","2":"c"},"weight":{"0":0.5,"1":2.0,"2":1.0}}',
    "R's write.csv": '"","x"\n"1",0.5\n"2",2\n"3",1\n',
    "R's write.csv2": '"";"x"\n"1";0,5\n"2";2\n"3";1\n',
    "R's write.table": '"x"\n"1" 0.5\n"2" 2\n"3" 1\n',
    "numpy's savetxt": "5.000000000000000000e-01\n2.000000000000000000e+00\n1.000000000000000000e+00\n",
    "numpy's save": saved_array([0.5, 2, 1]),
    "json": "[0.5, 2, 1]",
    "json records": '[{"id": 1, "weight": 0.5}, {"id": 2, "weight": 2}, {"id": 3, "weight": 1}]',
    "title and columns": "Report,\n,\ntext,Weight\na,0.5\n  \nb,2\nc,1\n",
    "the only numbers": "id,text,quality\n1,a b,0.5\n2,c 3,2\n3,d,1\n",
    "a quote in tabbed text": 'text\tweight\n"a" b\t0.5\nc\t2\nd\t1\n',
    "a quotation over several sentences": 'text\tweight\n"a b\t0.5\nc\t2\nd"\t1\n',
}
TOKEN_FILES = {
    "commas": "0.5,2\n3\n4,5,6\n",
    "quoted decimal commas": '"0,5",2,\n3,,\n4,5,6\n',
    "pandas": ",0,1,2\n0,0.5,2.0,\n1,3.0,,\n2,4.0,5.0,6.0\n",
    "pandas' lists": ',0\n0,"[0.5, 2]"\n1,[3]\n2,"[4, 5, 6]"\n',
    "R's write.csv": '"","V1","V2","V3"\n"1",0.5,2,NA\n"2",3,NA,NA\n"3",4,5,6\n',
    "json": "[[0.5, 2], [3], [4, 5, 6]]",
    "pandas' json": '{"0":[0.5,2],"1":[3],"2":[4,5,6]}',
}


@pytest.mark.parametrize("form", SENTENCE_FILES)
def test_sentence_weights_as_other_programs_write_them(read, form):
    assert read(SENTENCE_FILES[form], "sentence") == [[0.5], [2], [1]]


@pytest.mark.parametrize("form", TOKEN_FILES)
def test_token_weights_as_other_programs_write_them(read, form, caplog):
    assert read(TOKEN_FILES[form], "token") == [[0.5, 2, 1], [3, 1], [4, 5, 6, 1]]
    assert "</s>" not in caplog.text


def test_a_plain_column_is_not_read_row_by_row(read, monkeypatch):
    monkeypatch.delattr(data_file, "_of_table")
    assert read("\ufeff0.5\r\n1.250\r\n1e-3\r\n\r\n", "sentence") == [[0.5], [1.25], [0.001]]


def test_a_header_says_whether_a_comma_is_decimal(read):
    assert read("weight\n0,1\n1,2\n2,5", "sentence") == [[0.1], [1.2], [2.5]]
    assert read("id,weight\n0,1\n1,2\n2,5", "sentence") == [[1], [2], [5]]


def test_a_shuffled_index_is_not_read_as_weights(read):
    index = random.Random(0).sample(range(100), 30)
    with pytest.raises(ValueError, match="or an index"):
        read("".join(f"{number},1\n" for number in index), "sentence", [2] * 30)
    with pytest.raises(ValueError, match="start with an index"):
        read("".join(f"{number} 1\n" for number in index), "token", [2] * 30)


@pytest.mark.parametrize(
    "contents",
    [
        "score,weights\n0.9,0.5 2",
        "weights,score\n0.5 2,0.9",
        "score;weights\n0,9;0,5 2",
        "score\tweights\n0.9\t0.5 2",
        "score, weights\n0.9, 0.5 2",
        'confidence,weights\n0.9,"[0.5, 2]"',
        '[{"score": 0.9, "weights": [0.5, 2]}]',
        "first,second,id\n0.5,2,0",
    ],
)
def test_another_column_is_no_token_weight(read, contents):
    assert read(contents, "token", [3]) == [[0.5, 2, 1]]


@pytest.mark.parametrize(
    "contents", ["confidence;gains\n0.9;0.5 2", "old_weight,new_weights\n0.9,0.5 2", "score weights\n0.9 0.5 2"]
)
def test_another_column_stops_without_a_heading_that_settles_it(read, contents):
    with pytest.raises(ValueError, match=r"'0.5 2' is not a number|Head just one `weight`|another column"):
        read(contents, "token", [3])


@pytest.mark.parametrize(
    "layout",
    [
        "weight,id\n0.3,{}\n0.1,{}\n0.2,{}",
        "weight, id\n0.3, {}\n0.1, {}\n0.2, {}",
        "text;line;weight\na;{};0,3\nb;{};0,1\nc;{};0,2",
        ",weight,sentence_id\n0,0.3,{}.0\n1,0.1,{}.0\n2,0.2,{}.0",
        '[{{"weight": 0.3, "id": {}}}, {{"weight": 0.1, "id": {}}}, {{"weight": 0.2, "id": {}}}]',
    ],
)
def test_an_index_in_any_column_must_be_in_order(read, layout):
    assert read(layout.format(0, 1, 2), "sentence") == [[0.3], [0.1], [0.2]]
    with pytest.raises(ValueError, match="the index is out of order"):
        read(layout.format(2, 0, 1), "sentence")


def test_the_end_of_every_sentence_is_weighed_or_of_none(read):
    assert read("0.5 2 3\n\n4 5\n", "token", [3, 1, 2]) == [[0.5, 2, 3], [1], [4, 5]]
    with pytest.raises(ValueError, match=r"line 1 has a weight for </s>, but sentence 3 has none.* other tokens"):
        read("0.5 2 3\n\n4\n", "token", [3, 1, 2])


@pytest.mark.parametrize("form", ["plain", "table", "json"])
def test_loading_takes_under_60_bytes_of_memory_a_number(tmp_path, form, monkeypatch):
    monkeypatch.setattr(data_file, "_ROWS_AT_ONCE", 16)
    rows = np.random.default_rng(0).uniform(0, 2, (2000, 20)).round(4).tolist()
    lines = [" ".join(map(str, row)) for row in rows]
    text = {
        "plain": "\n".join(lines),
        "table": "id,weights\n" + "\n".join(f"{index},{line}" for index, line in enumerate(lines)),
        "json": json.dumps(rows),
    }[form]
    (tmp_path / "train.w").write_text(text)
    tracemalloc.start()
    try:
        weights = read_data_weights(tmp_path / "train.w", "token", np.full(len(rows), 21))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert weights[1999].tolist() == [*rows[-1], 1]
    assert peak / (20 * len(rows)) < 60


@pytest.mark.slow
def test_another_process_maps_the_weights_and_gets_no_copy(tmp_path):
    (tmp_path / "train.w").write_text("0.5 2\n" * 9999 + "3 4\n")
    weights = read_data_weights(tmp_path / "train.w", "token", np.full(10000, 3))
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply(operator.getitem, (weights, 9999)).tolist() == [3, 4, 1]


def test_pickled_weights_hold_no_copy(tmp_path):
    (tmp_path / "train.w").write_text("0.5 2\n" * 999 + "3 4\n")
    pickled = pickle.dumps(read_data_weights(tmp_path / "train.w", "token", np.full(1000, 3)))
    assert len(pickled) < 2000
    assert pickle.loads(pickled)[999].tolist() == [3, 4, 1]


def test_an_empty_sentence_has_an_empty_line(read):
    assert read("\n2\n\n\n", "token", lengths=(1, 2, 1)) == [[1], [2, 1], [1]]


def test_numbers_are_read_as_python_reads_them(read):
    generator = random.Random(0)
    values = [generator.random() * 10 ** generator.randint(-6, 6) for _ in range(300)]
    short = [format(value, style) for value in values for style in (".3f", ".6g", "+.10E")] + [
        "-0.0",
        ".5",
        "5.",
        "007",
    ]
    assert read(" ".join(short), "token", [len(short)]) == [list(map(float, short))]
    long = [format(value, style) for value in values for style in ("", ".18e", ".40f")] + ["9" * 30, "1e-30"]
    assert read(" ".join(long), "token", [len(long)])[0] == list(map(float, long))


@pytest.mark.parametrize(
    ("contents", "kind", "message"),
    [
        ("1\n1\n1 1 1\n", "token", "line 1: expected 2 weights .* sentence 1 .3 with </s>., got 1"),
        ("1 1 1 1\n1\n1 1 1\n", "token", "line 1: expected 2 weights .* got 4"),
        ("weights\n1 1\n\n1\n1 1 1 1 1 1 1 1 1\n", "token", "line 5: expected 3 weights .* sentence 3 .* got 9"),
        ("1.5,1,5\n1\n1,1,1\n", "token", "line 1 has a weight for </s>, but sentence 2 has none"),
        ("0 0.5 2\n1 3\n2 4 5 6", "token", "line 1: each line seems to start with an index"),
        ("0,1\n1,2\n2,5", "sentence", "line 1: a decimal comma, or an index"),
        ("My export\n1,1\n2,2\n3,5", "sentence", "line 2: a decimal comma, or an index"),
        ("id\n0\n1\n2", "sentence", "which of the columns 'id' holds the weights"),
        ("id,count,quality\n0,9,0.5\n1,7,2\n2,8,1", "sentence", "columns 'id', 'count', 'quality' holds the weights"),
        ("id,count,quality\n0,9,50%\n1,7,20%\n2,8,10%", "sentence", "columns 'id', 'count', 'quality' holds"),
        ('[{"count": 9}, {"count": 7, "weight": 2}, {"count": 8}]', "sentence", "entry 1: .*'null' is not a number"),
        ("Weights, cleaned\n0,5\n2,0\n1,0\n", "sentence", "line 2: '0,5' may be one number or two"),
        ('0\n0.5\n""\n2.0\n', "sentence", "line 3: the weight '\"\"' is not a number"),
        ("0\n0.5\n2.0\n1.0\n", "sentence", "got 4; is the first line a header without a name"),
        (",0\n0,0.5\n1,\n2,1.0", "sentence", "line 3: expected a weight"),
        ("id,weight\n0,1\n1,0,5\n2,1", "sentence", "line 3: .* no more cells than headings"),
        ("id,weight\n0,0,5\n1,2\n2,1", "sentence", "line 2: expected 1 weight, got 3"),
        (",0\n2,0.5\n0,1.0\n1,2.0", "sentence", "line 3: the index is out of order"),
        ("satz,gewicht\n7,1\n9,2\n11,1", "sentence", "columns 'satz', 'gewicht' holds"),
        ("[0.5, null, 1]", "sentence", "entry 2: .*'null' is not a number"),
        ("[0.5, 2,\n1", "sentence", "not valid JSON.*line 2"),
        (saved_array([1, -1, 1]), "sentence", "index 1: .* negative"),
        (saved_array([1, 1]), "sentence", "each of 3 target sentences, got 2"),
        (TOKEN_LINES, "sentence", "line 1: expected 1 weight, got 2.*--data-weights-type token"),
        ("1\n2\n", "sentence", "each of 3 target sentences, got 2"),
        ("1\n2\n3\n4\n5\n", "sentence", "each of 3 target sentences, got 5"),
        ("", "sentence", "each of 3 target sentences, got 0"),
        ("1\n\n3\n", "sentence", "line 2: expected 1 weight, got 0"),
        ("heavy\n2\n3\n", "sentence", "got 2; 'heavy' is not a number"),
        ("1\nheavy\n3\n", "sentence", "line 2: .*'heavy' is not a number"),
        ("1\n2e\n3\n", "sentence", "line 2: .*'2e' is not a number"),
        ("1\r\n2\r\n-0.5\r\n", "sentence", "line 3: .* negative, got '-0.5'"),
        ("NaN\n2\n3\n", "sentence", "line 1: .* finite .* 'NaN'"),
        ("1\n1e999\n3\n", "sentence", "line 2: .* finite .* '1e999'"),
        ("1\n1e39\n3\n", "sentence", "line 2: .* finite .* '1e39'"),
        ("0\n1e-39\n3\n", "sentence", "line 2: .*'1e-39' is too small for fp32"),
        (saved_array([0, 1e-50, 1]), "sentence", "index 1: .* too small for fp32"),
        ("1\n1_0\n3\n", "sentence", "line 2: .*'1_0' is not a number"),
        pytest.param("1\n" * 999 + "x", "sentence", "line 1000: .*'x' is not a number", id="a later block"),
        ("1\n1,250\n3\n", "sentence", "line 2: .*'1,250' is ambiguous"),
        ("0.5\n1.250\n1,5\n", "sentence", "line 2: .*'1.250' is ambiguous"),
        ("0\n0\n0\n", "sentence", "all weights are zero"),
        ("1\n2\n3\n".encode("utf-16"), "sentence", "not UTF-8"),
        pytest.param("1\n" * 2**20, "sentence", "far too large", id="huge"),
    ],
)
def test_bad_files(read, contents, kind, message):
    with pytest.raises(ValueError, match=rf"train\.w.*{message}"):
        read(contents, kind)


@pytest.mark.parametrize(
    ("original", "kind"),
    [
        (TOKEN_LINES, "token"),
        ("weight\n0,5\n2\n1e2\n", "sentence"),
        (SENTENCE_FILES["pandas with the text"], "sentence"),
        (SENTENCE_FILES["pandas' json of a frame"], "sentence"),
        (TOKEN_FILES["R's write.csv"], "token"),
    ],
    ids=["token", "sentence", "csv", "json", "R"],
)
def test_fuzzing_finds_only_clear_errors(read, tmp_path, original, kind):
    messages = []
    for contents in damaged(original.encode(), 100):
        try:
            weights = read(contents, kind)
        except ValueError as error:
            messages.append(str(error))
            continue
        assert tuple(map(len, weights)) == (LENGTHS if kind == "token" else (1, 1, 1))
        assert all(0 <= weight < 1e39 for sentence in weights for weight in sentence)
    assert 0 < len(messages) < 100
    assert [text for text in messages if not text.startswith(str(tmp_path / "train.w")) or len(text) > 900] == []
