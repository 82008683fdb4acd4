import codecs

import numpy as np
import pytest

import word2vec
from helpers.text import python_source, read_text, split_words

TOPICS = [["cat", "dog", "émeu", "fox"], ["one", "two", "six", "ten"]]
TEXT = "".join(" ".join(np.random.default_rng(i).choice(TOPICS[i % 2], 1000)) + "\n" for i in range(12))


@pytest.fixture
def run(tmp_path):
    def run(data, flags=""):
        (tmp_path / "text").write_bytes(data)
        files = [str(tmp_path / "text"), "--vectors", str(tmp_path / "vectors")]
        return word2vec.main([*files, "--dimensions", "8", "--batch-size", "64", *flags.split()])

    return run


def test_words_of_one_topic_become_neighbours(run, capsys, tmp_path):
    vectors = run(TEXT.encode(), "--show Cat,six")
    saved = np.loadtxt(tmp_path / "vectors", skiprows=1, usecols=range(1, 9), encoding="utf-8")
    np.testing.assert_allclose(saved, vectors, rtol=1e-5)
    *_, speed, cat, six, _ = capsys.readouterr().out.splitlines()
    assert speed.endswith("words a second")
    assert (sorted(split_words(cat)[:4]), sorted(split_words(six)[:4])) == tuple(map(sorted, TOPICS))


def test_sparse_and_dense_adagrad_and_a_windows_file_give_the_same_vectors(run):
    vectors = run(TEXT.encode())
    np.testing.assert_array_equal(run(codecs.BOM_UTF8 + TEXT.replace("\n", "\r\n").encode()), vectors)
    np.testing.assert_allclose(run(TEXT.encode(), "--dense"), vectors, atol=1e-3)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_marks_line_endings_and_decomposed_letters_change_nothing(tmp_path, encoding):
    (tmp_path / "text").write_bytes("\ufeffe\u0301\r\nb\rc\n".encode(encoding))
    assert read_text(tmp_path / "text") == "é\nb\nc\n"


def test_words_are_runs_of_letters_in_any_script():
    assert split_words("Été_2x, हिन्दी!") == ["été", "x", "हिन्दी"]
    assert split_words(python_source()).count("import") > 100


@pytest.mark.parametrize(
    ("data", "flags", "message"),
    [
        (b"", "", "is empty"),
        (codecs.BOM_UTF8 + b" \r\n", "", "is empty"),
        (b"caf\xe9 noir", "", "not UTF-8 text: see byte 3"),
        (b"a b a b\0", "", "holds NUL bytes"),
        (b"all words differ", "", "lower --min-count"),
        (b"a b a b", "--show c", "--show c: not in the text"),
    ],
)
def test_bad_input_is_named(run, data, flags, message):
    with pytest.raises(SystemExit, match=message):
        run(data, flags)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(SystemExit, match="nowhere cannot be read"):
        word2vec.main([str(tmp_path / "nowhere")])


def test_invisible_marks_do_not_split_a_word():
    assert split_words("hy\u00adphen می\u200cروم a\u200bb") == ["hyphen", "میروم", "a", "b"]


@pytest.mark.parametrize(
    ("vectors", "message"), [("text", "is also an input"), (".", "is a folder"), ("text/x", "is a file")]
)
def test_an_output_path_that_cannot_serve_is_refused_before_any_work(tmp_path, capsys, vectors, message):
    (tmp_path / "text").write_text(TEXT, "utf-8")
    with pytest.raises(SystemExit, match=message):
        word2vec.main([str(tmp_path / "text"), "--vectors", str(tmp_path / vectors)])
    assert (capsys.readouterr().out, (tmp_path / "text").read_text("utf-8")) == ("", TEXT)


def test_a_memory_budget_that_nothing_fits(run):
    with pytest.raises(SystemExit, match="--memory-budget 1kB: Nothing fits"):
        run(TEXT.encode(), "--memory-budget 1kB")
