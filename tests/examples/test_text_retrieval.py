import json

import huggingface_hub
import numpy as np
import pytest
import safetensors.numpy
from tokenizers import Tokenizer
from tokenizers.models import BPE

import text_retrieval
from helpers.pairs import Pair, python_functions, split_pairs
from helpers.pretrained import load_bert
from tests.helpers import ROOT

LETTERS = "abcdefgh"
CONFIG = {"num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": 16, "layer_norm_eps": 1e-12}
WORDS = ["".join(LETTERS[i] for i in sorted(set(np.random.default_rng(i).integers(0, 8, 4)))) for i in range(200)]
PAIRS = "".join(json.dumps({"query": word, "document": 2 * word[::-1]}) + "\n" for word in WORDS)


def write_model(folder):
    """A random BERT of width 8, whose tokens are eight letters."""
    block = {f"attention.self.{name}": (8, 8) for name in ("query", "key", "value")} | {
        "attention.output.dense": (8, 8)
    }
    block |= {"intermediate.dense": (16, 8), "output.dense": (8, 16)}
    block |= {"attention.output.LayerNorm": (8,), "output.LayerNorm": (8,)}
    layers = {f"encoder.layer.{i}.{name}": x for i in range(2) for name, x in block.items()} | {
        "embeddings.LayerNorm": (8,)
    }
    shapes = {f"{name}.weight": x for name, x in layers.items()} | {f"{name}.bias": x[:1] for name, x in layers.items()}
    shapes |= {
        f"embeddings.{x}_embeddings.weight": (n, 8) for x, n in {"word": 8, "position": 16, "token_type": 2}.items()
    }
    rng = np.random.RandomState(0)  # NumPy keeps this stream fixed.
    tensors = {name: np.float32(rng.normal(0, 0.7, shape)) for name, shape in sorted(shapes.items())}
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIG))
    Tokenizer(BPE({letter: i for i, letter in enumerate(LETTERS)}, [])).save(str(folder / "tokenizer.json"))
    return str(folder)


def run(folder, pairs, flags=""):
    (folder / "pairs").write_bytes(pairs.encode())
    files = [str(folder / "pairs"), "--model", write_model(folder), "--weights", str(folder / "weights")]
    return text_retrieval.main([*files, "--max-length", "12", *flags.split()])


def test_the_forward_pass_gives_the_embedding_of_transformers_whatever_the_padding(tmp_path):
    # The normalised mean of BertModel's last hidden states, recorded from transformers 5.27.1 on these weights.
    recorded = [0.3975, -0.21034, 0.37643, 0.24618, 0.09125, -0.65771, -0.33136, 0.21149]
    config, _, weights = load_bert(write_model(tmp_path))
    np.testing.assert_allclose(
        text_retrieval.bert(config, weights, np.array([[3, 1, 4, 1, 5, -1]]))[0], recorded, atol=1e-4
    )


def test_the_real_model_gives_the_recorded_embeddings(monkeypatch):
    name, files = "sentence-transformers/all-MiniLM-L6-v2", ("config.json", "tokenizer.json", "model.safetensors")
    if not all(isinstance(huggingface_hub.try_to_load_from_cache(name, file), str) for file in files):
        pytest.skip("examples/text_retrieval.py has not downloaded the model")
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", huggingface_hub.try_to_load_from_cache)
    config, encode, weights = load_bert(name)
    recorded = json.loads((ROOT / "tests" / "reference" / "all_minilm_l6_v2.json").read_text())
    tokens = np.array([(encode(text) + [-1] * 20)[:20] for text in recorded["texts"]])
    np.testing.assert_allclose(text_retrieval.bert(config, weights, tokens)[:, :16], recorded["embeddings"], atol=2e-5)


def test_both_runs_beat_the_untrained_model_on_a_file_from_windows(tmp_path):
    before, *trained = run(
        tmp_path, "\ufeff" + PAIRS.replace("\n", "\r\n\r\n"), "--learning-rate 0.02 --updates 150"
    ).values()
    assert min(result.mrr for result in trained) > before.mrr + 15
    assert len(safetensors.numpy.load_file(tmp_path / "weights")) == 37


def test_no_docstring_is_left_in_a_document_and_no_text_is_on_both_sides():
    pairs = list(python_functions())
    assert len(pairs) > 1000
    assert sum(pair.query in pair.document for pair in pairs) < 10
    train, held_out = split_pairs(pairs, lambda text: list(text.encode()), 64)
    assert set(map(bytes, train.documents)).isdisjoint(map(bytes, held_out.documents))


def test_questions_that_share_an_answer_are_all_used_and_it_is_not_their_negative():
    pairs = [Pair(f"q{i} {j}", f"answer {i}", f"answer {i}") for i in range(16) for j in range(5)]
    splits = split_pairs(pairs, lambda text: list(text.encode()), 16)
    text = lambda tokens: bytes(x for x in tokens.tolist() if x >= 0).decode()
    found = [(text(q), text(x.documents[i])) for x in splits for q, i in zip(x.queries, x.answers, strict=True)]
    assert sorted(found) == sorted(pair[:2] for pair in pairs)
    assert sum(len(x.documents) for x in splits) == 16
    # Three questions have one answer, which leaves each of them nothing to tell it from.
    batch = {"queries": np.eye(3), "documents": np.ones((3, 1, 3)), "ids": np.full((3, 1), 7)}
    assert not text_retrieval.info_nce(lambda _, x: x, {}, batch).any()


@pytest.mark.parametrize(
    ("pairs", "message"),
    [
        (PAIRS + "{oops}", "line 201, is not JSON"),
        ('\n{"query": "a"}', 'line 2, has no text under "document"'),
        ('["a", "b"]', 'line 1, has no text under "query"'),
        ('{"query": "a", "document": "b"}', "too few .* Give 10 or more"),
        ("".join(json.dumps({"query": x, "document": 12 * "a" + x + "h"}) + "\n" for x in WORDS), "--max-length 12"),
        ('{"query": "a", "document": "b\\ud83d"}', r"line 1, has half a surrogate pair, '\\ud83d'"),
    ],
    ids=["syntax", "field", "list", "few", "a common header", "surrogate"],
)
def test_a_bad_line_is_named_by_its_number(tmp_path, pairs, message):
    with pytest.raises(SystemExit, match=message):
        run(tmp_path, pairs)
