import json
import re

import jax
import numpy as np
import pytest
import safetensors.numpy
from tokenizers import Tokenizer
from tokenizers.models import BPE

import finetune_lora
from helpers.pretrained import load_gpt2, token_sequences
from helpers.text import python_manual, split_sections

LETTERS = "abcdefgh"
CONFIG = {"model_type": "gpt2", "n_layer": 2, "n_head": 2, "n_positions": 32, "layer_norm_epsilon": 1e-5}
TEXT = "\n\n\n".join((LETTERS * 6)[start:stop] for start in range(8) for stop in range(10, 46, 5))


def write_model(folder, **config):
    """A random GPT-2 of width 8, whose tokens are eight letters."""
    block = {"ln_1": (8,), "attn.c_attn": (8, 24), "attn.c_proj": (8, 8), "ln_2": (8,)}
    block |= {"mlp.c_fc": (8, 32), "mlp.c_proj": (32, 8)}
    layers = {f"h.{i}.{name}": shape for i in range(2) for name, shape in block.items()} | {"ln_f": (8,)}
    shapes = {f"{name}.weight": shape for name, shape in (layers | {"wte": (8, 8), "wpe": (32, 8)}).items()}
    shapes |= {f"{name}.bias": shape[-1:] for name, shape in layers.items()}
    rng = np.random.RandomState(0)  # NumPy keeps this stream fixed.
    tensors = {f"transformer.{name}": np.float32(rng.normal(0, 0.7, shape)) for name, shape in shapes.items()}
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIG | config))
    Tokenizer(BPE({letter: i for i, letter in enumerate(LETTERS)}, [])).save(str(folder / "tokenizer.json"))
    return str(folder)


def run(folder, text=TEXT, flags="", **config):
    (folder / "text").write_text(text)
    model = ["--model", write_model(folder, **config), "--max-length", "32", "--adapters", str(folder / "adapters")]
    return finetune_lora.main([str(folder / "text"), *model, *flags.split()])


def test_the_forward_pass_gives_the_logits_of_transformers(tmp_path):
    # The last position of GPT2LMHeadModel, recorded from transformers 5.27.1 on these weights.
    recorded = [0.59114, -1.17297, -1.35789, 2.3046, -3.09248, -2.32172, 1.78475, -1.53442]
    config, _, weights = load_gpt2(write_model(tmp_path))
    adapters = finetune_lora.init_adapters(jax.random.key(0), weights, 2, rank=2)
    hidden = jax.jit(lambda *args: finetune_lora.gpt2(config, *args))(weights, adapters, np.array([[3, 1, 4, 1, 5]]))
    np.testing.assert_allclose(hidden[0, -1] @ weights["wte.weight"].T, recorded, atol=1e-4)


def test_perplexity_falls_alike_packed_and_split_or_neither(tmp_path):
    before, after = run(tmp_path, flags="--learning-rate 0.02 --updates 30")
    assert after < 0.7 * before
    saved = safetensors.numpy.load_file(tmp_path / "adapters")
    assert len(saved) == 16
    assert all(x.any() for x in saved.values())
    assert run(tmp_path, flags="--learning-rate 0.02 --updates 30 --no-pack --no-split") == pytest.approx(
        (before, after), rel=1e-2
    )


def test_every_token_but_the_first_of_a_section_is_a_target_once(tmp_path):
    tokens, targets, mask = token_sequences(TEXT, load_gpt2(write_model(tmp_path)).encode, 32)
    assert "".join(LETTERS[i] for i in targets[mask]) == "".join(part[1:] for part in TEXT.split())
    assert "".join(LETTERS[i] for i in tokens[mask]) == "".join(part[:-1] for part in TEXT.split())


def test_the_default_text_has_no_paragraph_twice():
    paragraphs = "\n".join(split_sections(python_manual())).splitlines()
    assert len(set(paragraphs)) == len(paragraphs) > 1000


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"text": "abc"}, "one batch to train on and one to hold out"),
        ({"flags": "--max-length 33"}, "Use 32 or less"),
        ({"flags": "--memory-budget 1KiB"}, "step does not fit in memory=1 KiB"),
        ({"activation_function": "relu"}, "Use a plain GPT-2"),
        ({"flags": "--model ."}, "cannot be loaded .*config.json"),
    ],
)
def test_bad_input_is_named(tmp_path, options, message):
    with pytest.raises(SystemExit, match=message):
        run(tmp_path, **options)


def test_all_weights_can_be_trained_in_little_memory_and_beside_plain_optax(tmp_path, capfd):
    flags = "--learning-rate 0.02 --updates 15 --full small --memory-budget 1GiB --no-split --compare"
    before, after = run(tmp_path, flags=flags)
    assert after < 0.7 * before
    assert len(safetensors.numpy.load_file(tmp_path / "adapters")) == 28
    report = r"(plain Optax|accumax) +held-out perplexity ([\d.]+), [\d,]+ tokens a second, [\d,]+ MB"
    perplexities = dict(re.findall(report, printed := capfd.readouterr().out))
    assert re.search(r"(?s)step fits in .* of 1 GiB.* at the peak, with a budget of 1,074 MB", printed)
    assert float(perplexities["plain Optax"]) == pytest.approx(float(perplexities["accumax"]), rel=0.15)
