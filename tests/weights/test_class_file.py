import csv
import io
import json
import logging
import random
import unicodedata

import numpy as np
import pytest

from tests.support.fuzzing import damaged
from xentw.weights import Vocabulary, class_weights, smoothing_prior
from xentw.weights.class_file import LARGEST_FILE_BYTES, class_file_bytes

LISTED = {
    ",": 2.5,
    "#": 0.25,
    '"': 3,
    "=": 4,
    "nan": 5,
    ";": 6,
    "1,000": 7,
    "'s": 8,
    "The": 9,
    "weight": 0,
    "猫é": 1e-8,
}
UNLISTED = ("the", "token", "word", "Class", "1", "'=", "-", "@@", '"the"', "[", "{", "Total")
TOKENS = ("<pad>", "</s>", *LISTED, *UNLISTED)
VOCABULARY = Vocabulary(TOKENS, (1,) * len(TOKENS), pad=0, reserved=frozenset({0, 1}))
EXPECTED = [LISTED.get(token, 1) for token in TOKENS]


@pytest.fixture
def read(tmp_path):
    def read(contents, name="weights.txt", vocabulary=VOCABULARY):
        (tmp_path / name).write_bytes(contents if isinstance(contents, bytes) else contents.encode())
        return class_weights(vocabulary, file=str(tmp_path / name)).tolist()

    return read


def typed(separator=" ", line_end="\n"):
    return "".join(f"{token}{separator}{weight}{line_end}" for token, weight in LISTED.items())


def saved(delimiter, mark=".", above=(), row=lambda token, weight: [token, weight], **options):
    table = io.StringIO()
    rows = [row(token, str(weight).replace(".", mark)) for token, weight in LISTED.items()]
    csv.writer(table, delimiter=delimiter, **options).writerows([*above, *rows])
    return table.getvalue()


def records():
    return [{"token": token, "weight": weight} for token, weight in LISTED.items()]


def labels(*names):
    return Vocabulary(names, (1,) * len(names))


def vector(values, **options):
    file = io.BytesIO()
    np.save(file, values, **options)
    return file.getvalue()


FORMS = {
    "spaces": typed(),
    "tabs": typed("\t"),
    "aligned": typed(" \t\t ", "  \n"),
    "wide space": typed("\u3000"),
    "no final line break": typed().rstrip(),
    "bom and crlf": "\ufeff" + typed(line_end="\r\n"),
    "cr": typed(line_end="\r"),
    "separate accents": unicodedata.normalize("NFD", typed()),
    "blank lines": "\n \n" + typed(line_end="\n\t\n"),
    "decimal commas": typed().replace(".", ","),
    "header": "token weight\n" + typed(),
    "header in capitals": "WORD\tClass Weight\n" + typed("\t"),
    "title": "Class weights\n" + typed(),
    "title like an entry": "Run 7\n\nword weight\n" + typed(),
    "long title": "Weights for run 7\ntoken weight\n" + typed(),
    "joined files": 2 * ("token weight\n" + typed()),
    "unquoted commas": typed(","),
    "commas": saved(","),
    "commas and spaces": "".join('"{}", {}\n'.format(t.replace('"', '""'), w) for t, w in LISTED.items()),
    "quoted decimal commas": saved(",", mark=","),
    "semicolons": saved(";"),
    "semicolons and decimal commas": saved(";", mark=",", above=[["sep=;"], ["Wort", "Gewicht"]]),
    "bars": saved("|"),
    "tabs from a spreadsheet": saved("\t"),
    "all quoted": "\ufeff" + saved(",", quoting=csv.QUOTE_ALL, above=[["Token", "Weight"]]),
    "title and empty rows": saved(",", above=[["My weights, second try", ""], ["", ""], ["token", "weight"], ["", ""]]),
    "empty columns": saved(";", row=lambda token, weight: ["", token, weight, ""]),
    "more columns": saved(",", above=[["", "weight", "count", "token"]], row=lambda *cells: [3, cells[1], 8, cells[0]]),
    "weights first": saved(",", above=[["weight", "emotion"]], row=lambda token, weight: [weight, token]),
    "a column of notes": saved(",", above=[["emotion", "weight", "notes"]], row=lambda *cells: [*cells, "seen"]),
    "two weights": saved(",", above=[["token", "old_weight", "Weight"]], row=lambda t, w: [t, 7, w]),
    "the only numbers": saved(",", above=[["id", "token", "gain", "notes"]], row=lambda *cells: [7, *cells, "seen"]),
    "pandas' series": saved(",", above=[["", 0]]),
    "pandas' series under a title": saved(",", above=[["My export"], ["", 0]]),
    "pandas' series with tabs": saved("\t", above=[["", 0]]),
    "pandas' named series": saved(",", above=[["", "importance"]]),
    "pandas' frame": saved(",", above=[["", 0, 1]], row=lambda *cells: [1, *cells]),
    "pandas' named frame": saved(",", above=[["", "emotion", "count", "weight"]], row=lambda t, w: [1, t, 1, w]),
    "pandas' frame with other names": saved(",", above=[["", "emotion", "gain"]], row=lambda *cells: [1, *cells]),
    "R's write.csv": saved(",", above=[["", "x"]], quoting=csv.QUOTE_ALL),
    "R's write.csv2": saved(";", mark=",", above=[["", "x"]], quoting=csv.QUOTE_ALL),
    "R's write.table": saved(" ", above=[["token", "weight"]], row=lambda *cells: [1, *cells], quoting=csv.QUOTE_ALL),
    "json": json.dumps(LISTED),
    "json in lines": "\ufeff" + json.dumps(LISTED, indent=2, ensure_ascii=False),
    "json pairs": json.dumps(list(LISTED.items())),
    "json records": json.dumps(records()),
    "json column": json.dumps({"weight": LISTED}),
    "json columns": json.dumps({"token": dict(enumerate(LISTED)), "weight": dict(enumerate(LISTED.values()))}),
    "json from R": json.dumps({token: [weight] for token, weight in LISTED.items()}),
    "json vector": json.dumps(EXPECTED),
    "numpy's savetxt": "".join(f"{weight:.18e}\n" for weight in EXPECTED),
}


@pytest.mark.parametrize("name", ["weights.txt", "WEIGHTS.CSV"])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_weights(read, form, name, caplog):
    assert read(FORMS[form], name) == EXPECTED
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.mark.parametrize("token", TOKENS[2:])
def test_any_token_may_come_first_and_alone(read, token):
    assert read(f"{token} 2\n") == [2 if other == token else 1 for other in TOKENS]


def test_vectors(read):
    assert read(vector(np.array(EXPECTED)), "weights.npy") == EXPECTED
    assert read(vector(np.arange(len(TOKENS), dtype=">i2")[:, None]), "weights.npy") == list(range(len(TOKENS)))


def test_a_tenth_of_the_tokens_may_be_unknown_and_case_is_kept(read, caplog):
    lines = ["THE 3", *(f"{token} 2" for token in UNLISTED[:9]), "the 2.0"]
    assert read("\n".join(lines)) == [2 if token in UNLISTED[:9] else 1 for token in TOKENS]
    assert "1 of 10 tokens are not in the dictionary, and are left out: 'THE'" in caplog.text
    with pytest.raises(ValueError, match="1 of 9 tokens are not in the dictionary: 'THE'"):
        read("\n".join(lines[:9]))


@pytest.mark.parametrize(
    ("text", "weight"), [("the 1.250", 1.25), ("the;1,250", 1.25), ("the 1,250\n# 0,5", 1.25), ("the 0,125", 0.125)]
)
def test_three_decimals_where_the_mark_is_clear(read, text, weight):
    assert read(text)[TOKENS.index("the")] == weight


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ("", "found none"),
        ("token weight\n", "found none"),
        ("# weights for run 7\nthe 2\n", "line 1: .*a title or further columns need a header"),
        ("the -1\n", "line 1: .* negative, got '-1'"),
        ("# 1\n\nthe nan\n", "line 3: .* finite .* 'nan'"),
        ("the Inf\n", "line 1: .* finite .* 'Inf'"),
        ("the 1e39\n", "line 1: .* finite .* '1e39'"),
        ("the 1e-39\n", "line 1: .*'1e-39' is too small for fp32"),
        ("the heavy\n# 1\n", "line 1: .*'heavy' is not a number"),
        ('#,1\nthe,"1,250.5"\n', "line 2: .*without thousands separators"),
        ("the 1_0\n# 1\n", "line 1: .*'1_0' is not a number"),
        ("the\n# 1\n", "line 1: expected a token and a weight.*, got 'the'"),
        ("the 1 2\n# 1\n", "line 1: expected a token and a weight.*, got 'the 1 2'"),
        ("# 1\nthe\n", "line 2: expected a token and a weight.*, got 'the'"),
        ("token,weight\nthe,\n#,1\n", "line 2: expected a token and a weight"),
        ("#,1\nthe,1,5\n", "line 2: .*quote a cell that holds a comma"),
        ('the,"1,250"\n', "line 1: .*'1,250' is ambiguous .* 1.2500 or 1250"),
        ("#;0,5\nthe;1.250\n", "line 2: .*'1.250' is ambiguous"),
        ("the 2\n# 1\nthe 3\n", "line 3: 'the' is listed twice.* 3.0 here and 2.0 above"),
        ("chat 2\nchien 3\n", "2 of 2 tokens are not in the dictionary: 'chat', 'chien'"),
        ("".join(f"{token} 0\n" for token in TOKENS[2:]), "all weights are zero"),
        ('{"#": 1, "the": null}', "entry 2: .*'null' is not a number"),
        ('{"the": true}', "entry 1: .*'True' is not a number"),
        ('{"the": NaN}', "entry 1: .* finite .* 'nan'"),
        ("[0.5, 2]", f"a vector of {len(TOKENS)} numbers"),
        ("the 1\ncafé 2\n".encode("latin-1"), "not UTF-8"),
        ("the 1\n".encode("utf-16"), "not UTF-8"),
    ],
)
def test_bad_tables(read, contents, message):
    with pytest.raises(ValueError, match=rf"weights\.txt.*{message}"):
        read(contents)


@pytest.mark.parametrize(
    ("contents", "message"),
    [('{"the": 1,\n}', "line [12]"), ('{"the": 1, "the": 2}', "'the' is listed twice"), ("[" * 10**5, "recursion")],
    ids=["comma", "twice", "deep"],
)
def test_bad_json(read, contents, message):
    with pytest.raises(ValueError, match=rf"weights\.json: not valid JSON.*{message}"):
        read(contents, "weights.json")


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (vector(np.ones(3)), rf"a vector of {len(TOKENS)} numbers.*\(3,\)"),
        (vector(np.array(TOKENS)), "not a NumPy file of numbers"),
        (vector(np.array([1, -2, *EXPECTED[2:]])), "index 1: .* negative, got '-2"),
        (vector(np.array([1, 1e-50, *EXPECTED[2:]])), "index 1: .* too small for fp32"),
        (vector(np.array([{}] * len(TOKENS)), allow_pickle=True), "not a NumPy file of numbers"),
        (b"the 2\n", "not a NumPy file of numbers"),
    ],
    ids=["length", "strings", "negative", "tiny", "pickle", "text"],
)
def test_bad_vectors(read, contents, message):
    with pytest.raises(ValueError, match=rf"weights\.npy.*{message}"):
        read(contents, "weights.npy")


WORDS = labels("the", "cat", "run", "word", "4", "7")


@pytest.mark.parametrize(
    "contents",
    [",0\nthe,0.5", '"","x"\n"the",0.5', '"x"\n"the" 0.5', "word,score\nthe,0.5", '{"the": 0.5}', "id,w\nthe,0.5"],
)
def test_ordinary_files_are_read(read, contents):
    assert read(contents, vocabulary=WORDS) == [0.5, 1, 1, 1, 1, 1]


@pytest.mark.parametrize(
    "contents",
    [
        "weight,target\n2,0\n1,1",
        "weight emotion x label\n2 a b 0",
        "class_id,weight\n0,2\n1,1",  # each label is its own index
        "Class weights\n0 2\n1 1",
        ";Class weights;\n;0;2\n;1;1",
        "# Source: run\nlabel, w\n0, 2\n1, 1",
        ",1,1\n,0,2",
        ",0,2\n,1,1",
    ],
)
def test_labels_that_are_numbers_are_not_taken_for_weights(read, contents):
    assert read(contents, vocabulary=labels("0", "1", "2")) == [2, 1, 1]


@pytest.mark.parametrize(
    ("contents", "vocabulary", "message"),
    [
        ("token_id,weight\n4,0.5\n7,2", WORDS, "seem to be indices"),
        (",0\n3,0.5\n4,2", WORDS, "seem to be indices"),
        ("index,weight\n0,0.5\n1,2", labels("1", "0"), "seem to be indices"),
        ("token,count,weight\nthe,90,0.5\ncat,40", WORDS, "line 3: expected a token and a weight"),
        ("token count weight\ncat 40", WORDS, "line 2: expected a token and a weight"),
        ("token,count,weight\nthe,90,0,5", WORDS, "line 2: .*quote a cell"),
        ("token,old_weight,new_weight\nthe,1,2", WORDS, "'old_weight', 'new_weight' holds the weights"),
        ("token,probability,gain\nthe,0.9,2", WORDS, "columns 'token', 'probability', 'gain' holds the weights"),
        ("the,90,0.5\ncat,40,2", WORDS, "line 1: .*further columns need a header"),
        (",emotion,weight\n0,1,0.5\n1,0,2", labels("0", "1"), "holds the tokens"),
        ("My weights, second try\n0,2\n1,1", labels("0", "1"), "line 2: '0,2' may be one number"),
        ("weight\n0,6\n1,8", labels("0", "1"), "line 2: '0,6' may be one number"),
        ("weight emotion\n1 0\n0 1", labels("0", "1"), "'weight', 'emotion' holds the tokens"),
        *(
            (f"{mistyped}\ncat,2\nrun,3", WORDS, "line 1: ")
            for mistyped in ("the 0.5", "the;0.5", "the:0.5", "the0.5", "the O.5", "the,O.5", "word,NA")
        ),
        *((f"{mistyped}\ncat 2", WORDS, "line 1: ") for mistyped in ("the O.5", "the about 2", "the = 0.5", "0.5 the")),
    ],
)
def test_a_file_without_one_plain_reading_is_refused(read, contents, vocabulary, message):
    with pytest.raises(ValueError, match=message):
        read(contents, vocabulary=vocabulary)


def test_a_repeated_token_is_read_and_written_at_the_index_that_the_data_uses(tmp_path):
    from fairseq.data import Dictionary

    dictionary = Dictionary.load(io.StringIO("a 1\n</s> 5 #fairseq:overwrite\na 2 #fairseq:overwrite\n"))
    word, end = dictionary.encode_line("a", add_if_not_exist=False).tolist()
    vocabulary = Vocabulary.from_dictionary(dictionary)
    (tmp_path / "prior").write_text("</s> 5 #fairseq:overwrite\na 2\n")
    prior = smoothing_prior(vocabulary, tmp_path / "prior")
    assert {index: mass for index, mass in enumerate(prior.tolist()) if mass} == {end: 5 / 7, word: 2 / 7}
    written = class_file_bytes(vocabulary, np.arange(7.0), ".txt").decode().splitlines()
    assert {f"</s> {end}.0", f"a {word}.0"} < set(written)


def test_missing_and_huge_files(tmp_path):
    path = tmp_path / "weights.txt"
    with pytest.raises(FileNotFoundError, match=r"weights\.txt: no such"):
        class_weights(VOCABULARY, file=path)
    with pytest.raises(ValueError, match="got a folder"):
        class_weights(VOCABULARY, file=tmp_path)
    with path.open("wb") as file:
        file.truncate(LARGEST_FILE_BYTES + 1)
    with pytest.raises(ValueError, match=f"may have {LARGEST_FILE_BYTES}"):
        class_weights(VOCABULARY, file=path)


@pytest.mark.parametrize("suffix", [".txt", ".csv", ".npy"])
def test_written_files_read_back_exactly_whatever_the_tokens(read, suffix):
    generator = random.Random(0)
    for _ in range(40):
        pieces = [*",;|\"'=+-@#1.a", "weight", "token"]
        tokens = list({"".join(generator.choices(pieces, k=generator.randint(1, 3))): None for _ in range(20)})
        vocabulary = Vocabulary(tokens, (1,) * len(tokens))
        weights = [round(generator.expovariate(0.1), generator.choice([3, 20])) for _ in tokens]
        contents = class_file_bytes(vocabulary, np.array(weights), suffix)
        assert read(contents, f"weights{suffix}", vocabulary) == weights


@pytest.mark.parametrize("tokens", [("[1,2]", "a", "b"), ('{"a":', "b", "c"), ("[", ",", "]"), ("[{", "}]", "a")])
def test_tokens_that_open_like_json_are_tokens(read, tokens):
    vocabulary = Vocabulary(tokens, (1, 1, 1))
    typed = "".join(f"{token} {weight}\n" for weight, token in enumerate(tokens, 2))
    assert read(typed, vocabulary=vocabulary) == [2, 3, 4]
    assert read("[ 5, 6, 7 ]\n", vocabulary=vocabulary) == [5, 6, 7]


def test_a_written_csv_has_no_formulas():
    tokens = ("=1+1", "+a", "-", "@@", "'=", "a;=1", "'s")
    contents = class_file_bytes(Vocabulary(tokens, (1,) * 7), np.ones(7), ".csv").decode("utf-8-sig")
    cells = [row[0] for row in csv.reader(contents.splitlines())]
    assert cells == ["token", "'=1+1", "'+a", "'-", "'@@", "''=", "a;=1", "'s"]
    assert '"a;=1"' in contents


@pytest.mark.parametrize(
    ("name", "original"),
    [
        ("weights.txt", FORMS["header"].encode()),
        ("weights.csv", FORMS["quoted decimal commas"].encode()),
        ("weights.csv", FORMS["more columns"].encode()),
        ("weights.npy", vector(np.array(EXPECTED))),
        ("weights.json", FORMS["json records"].encode()),
    ],
    ids=["text", "csv", "columns", "npy", "json"],
)
@pytest.mark.filterwarnings("ignore")  # NumPy and Python warn about some damaged headers before they refuse them
def test_fuzzing_finds_only_clear_errors(read, tmp_path, name, original):
    messages = []
    for contents in damaged(original, 100):
        try:
            assert all(0 <= weight < 1e39 for weight in read(contents, name))
        except ValueError as error:
            messages.append(str(error))
    assert 0 < len(messages) < 100
    assert [text for text in messages if not text.startswith(str(tmp_path / name)) or len(text) > 900] == []
