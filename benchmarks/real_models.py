"""Training steps of models from public packages, with no edit to a model. `make bench-models` has their packages.

Each function returns a step at the model's real size, whose arguments are only shapes; or at a tiny size, with dropout
wherever the model has any, and with arrays to run it on.
"""

import dataclasses
import importlib.util
import os
import sys
import types
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from benchmarks.harness import Tree

os.environ["KERAS_BACKEND"] = "jax"
Wrapper = Callable[[optax.GradientTransformation], optax.GradientTransformation]


class Job(NamedTuple):
    step: Callable[..., Tree]
    args: tuple[Tree, ...]
    batch: int  # The position of the batch among the arguments. Those before it are donated.


def optimizer(tiny: bool) -> optax.GradientTransformation:
    """Adam would turn the rounding of a gradient near 0 into a whole step, which leaves nothing to compare."""
    return optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(1.0) if tiny else optax.adamw(1e-4))


def floats(tiny: bool, *shape: int) -> Tree:
    return np.random.default_rng(0).normal(size=shape).astype(np.float32) if tiny else _shape(shape, jnp.float32)


def integers(tiny: bool, high: int, *shape: int) -> Tree:
    return np.random.default_rng(1).integers(high, size=shape, dtype=np.int32) if tiny else _shape(shape, jnp.int32)


def real_tokens(tiny: bool, examples: int, length: int, dtype: type = np.int32) -> Tree:
    lengths = np.linspace(length, length // 2, examples)[:, None]
    return (np.arange(length) < lengths).astype(dtype) if tiny else _shape((examples, length), dtype)


def _shape(shape: tuple[int, ...], dtype: type) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, dtype)


def random_like(shapes: Tree) -> Tree:
    rng = np.random.default_rng(2)
    return jax.tree.map(lambda x: jnp.asarray(0.1 * rng.normal(size=x.shape), x.dtype), shapes)


def next_token_loss(logits: Array, tokens: Array, mask: Array) -> Array:
    losses = optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1].astype(jnp.float32), tokens[:, 1:])
    return (losses * mask[:, 1:]).sum() / mask[:, 1:].sum()


def optax_job(tiny: bool, loss_fn: Callable[..., Array], shapes: Tree, batch: Tree, wrap: Wrapper | None = None) -> Job:
    tx = wrap(optimizer(tiny)) if wrap else optimizer(tiny)

    def step(params: Tree, opt_state: Tree, batch: Tree, key: Array) -> Tree:
        loss, grads = jax.value_and_grad(loss_fn)(params, batch, key)
        updates, opt_state = tx.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), opt_state, loss

    params = random_like(shapes) if tiny else shapes
    return Job(
        step, (params, tx.init(params) if tiny else jax.eval_shape(tx.init, params), batch, jax.random.key(0)), 2
    )


def keras_job(tiny: bool, build: Callable[[], Tree], data: Tree, logits: tuple[int, ...]) -> Job:
    """The step is Keras's own `train_step`. At the real size, the model is built under `eval_shape`."""
    import keras

    keras.mixed_precision.set_global_policy("float32" if tiny else "mixed_bfloat16")
    keras.utils.set_random_seed(0)
    models = []

    def built() -> None:
        models.append(model := build())
        model.compile(
            keras.optimizers.SGD(1.0, global_clipnorm=1.0)
            if tiny
            else keras.optimizers.AdamW(1e-4, global_clipnorm=1.0),
            keras.losses.SparseCategoricalCrossentropy(from_logits=True),
            weighted_metrics=[keras.metrics.SparseCategoricalAccuracy()],
        )
        model.optimizer.build(model.trainable_variables)
        for part in (model._compile_metrics, model._compile_loss):
            part.build(keras.KerasTensor(logits[:-1], "int32"), keras.KerasTensor(logits))

    built() if tiny else jax.eval_shape(built)
    (model,) = models
    groups = [model.trainable_variables, model.non_trainable_variables, model.optimizer.variables]
    groups.append(model.metrics_variables)
    state = tuple([x.value if tiny else _shape(x.shape, x.dtype) for x in group] for group in groups)
    return Job(model.train_step, (state, data), 1)


def llama_sizes(tiny: bool) -> tuple[int, tuple[int, int], int, int, int]:
    """Return the vocabulary, the shape of a batch, the layers, the heads and the width."""
    return (512, (4, 32), 2, 4, 32) if tiny else (128_256, (8, 4096), 16, 32, 2048)


def keras_llama(tiny: bool) -> Job:
    from keras_hub.models import Llama3Backbone, Llama3CausalLM

    vocabulary, shape, layers, heads, width = llama_sizes(tiny)

    def build() -> Tree:
        backbone = Llama3Backbone(
            vocabulary_size=vocabulary,
            num_layers=layers,
            num_query_heads=heads,
            num_key_value_heads=heads // 4,
            hidden_dim=width,
            intermediate_dim=4 * width,
            tie_word_embeddings=True,
            dropout=0.1 if tiny else 0,
        )
        return Llama3CausalLM(backbone, preprocessor=None)

    tokens = integers(tiny, vocabulary, *shape)
    inputs = {"token_ids": tokens, "padding_mask": real_tokens(tiny, *shape, bool)}
    return keras_job(tiny, build, (inputs, tokens, real_tokens(tiny, *shape, np.float32)), (*shape, vocabulary))


def keras_resnet(tiny: bool) -> Job:
    """Its BatchNorm is in training. It has no tiny form of its own, so there the images are."""
    import keras

    images, side, classes = (8, 64, 10) if tiny else (512, 224, 1000)

    def build() -> Tree:
        options = {"input_shape": (side, side, 3), "classes": classes, "classifier_activation": None}
        return keras.applications.ResNet50(weights=None, **options)

    return keras_job(
        tiny, build, (floats(tiny, images, side, side, 3), integers(tiny, classes, images)), (images, classes)
    )


def transformers_llama(tiny: bool, wrap: Wrapper | None = None) -> Job:
    from transformers import FlaxLlamaForCausalLM, LlamaConfig

    vocabulary, shape, layers, heads, width = llama_sizes(tiny)
    config = LlamaConfig(
        vocab_size=vocabulary,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=heads // 4,
        hidden_size=width,
        intermediate_size=4 * width,
        max_position_embeddings=shape[1],
        attention_dropout=0.1 if tiny else 0.0,
    )
    model = FlaxLlamaForCausalLM(config, _do_init=False, dtype=jnp.float32 if tiny else jnp.bfloat16)

    def loss_fn(params: Tree, batch: Tree, key: Array) -> Array:
        logits = model(batch[0], attention_mask=batch[1], params=params, dropout_rng=key, train=True).logits
        return next_token_loss(logits, *batch)

    batch = integers(tiny, vocabulary, *shape), real_tokens(tiny, *shape)
    return optax_job(tiny, loss_fn, model.params_shape_tree, batch, wrap)


def tunix_qwen(tiny: bool) -> Job:
    """Qwen3 in NNX, with LoRA on its projections."""
    spec = importlib.util.find_spec("tunix") if "tunix" not in sys.modules else None
    for package in ("", ".models", ".models.qwen3", ".generate", ".utils") if spec else ():
        # The packages' own `__init__` files import much that the model does not need.
        module = sys.modules[f"tunix{package}"] = types.ModuleType(f"tunix{package}")
        module.__path__ = [folder + package.replace(".", "/") for folder in spec.submodule_search_locations]
    import qwix
    from flax import nnx
    from tunix.models.qwen3 import model as qwen

    dtype, shape = (jnp.float32, (4, 32)) if tiny else (jnp.bfloat16, (8, 4096))
    remat = qwen.RematConfig.NONE
    config = dataclasses.replace(qwen.ModelConfig.qwen3_8b(), dtype=dtype, param_dtype=dtype, remat_config=remat)
    if tiny:
        sizes = {"embed_dim": 32, "hidden_dim": 96, "num_heads": 4, "num_kv_heads": 2, "head_dim": 8}
        config = dataclasses.replace(config, num_layers=2, vocab_size=512, **sizes)

    def build() -> Tree:
        model = qwen.Qwen3(config, rngs=nnx.Rngs(0))
        lora = qwix.LoraProvider(module_path=".*_proj", rank=16, alpha=16.0, dropout=0.1 if tiny else 0.0)
        model = qwix.apply_lora_to_model(model, lora, rngs=nnx.Rngs(1), **model.get_model_input())
        if tiny:
            model.set_attributes(qwix_rngs=nnx.Rngs(2), raise_if_not_found=False)
            nnx.update(model, random_like(nnx.state(model, nnx.LoRAParam)))
        return model, nnx.Optimizer(model, optimizer(tiny), wrt=nnx.LoRAParam)

    def loss_fn(model: Tree, tokens: Array, mask: Array) -> Array:
        seen = (mask[:, None] > 0) & jnp.tri(tokens.shape[1], dtype=bool)
        return next_token_loss(model(tokens, jnp.maximum(mask.cumsum(-1) - 1, 0), None, seen)[0], tokens, mask)

    def step(state: Tree, batch: Tree) -> Tree:
        model, trainer = nnx.merge(graph, state, copy=True)
        loss, grads = nnx.value_and_grad(loss_fn, argnums=nnx.DiffState(0, nnx.LoRAParam))(model, *batch)
        trainer.update(model, grads)
        return nnx.state((model, trainer)), loss

    graph, state = nnx.split(build() if tiny else nnx.eval_shape(build))
    return Job(step, (state, (integers(tiny, config.vocab_size, *shape), real_tokens(tiny, *shape))), 1)


def diffusers_unet(tiny: bool) -> Job:
    """The U-Net of Stable Diffusion, which learns to predict the noise in latents of 64 x 64."""
    from diffusers import FlaxUNet2DConditionModel

    images, side, text = (4, 8, (5, 16)) if tiny else (32, 64, (77, 768))
    sizes = {
        "block_out_channels": (32, 32),
        "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
        "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
        "layers_per_block": 1,
        "dropout": 0.1,
    }
    options = sizes if tiny else {"dtype": jnp.bfloat16}
    model = FlaxUNet2DConditionModel(sample_size=side, cross_attention_dim=text[1], **options)

    def loss_fn(params: Tree, batch: Tree, key: Array) -> Array:
        (latents, prompts), (for_noise, for_time, for_dropout) = batch, jax.random.split(key, 3)
        noise, times = jax.random.normal(for_noise, latents.shape), jax.random.randint(for_time, (images,), 0, 1000)
        signal = jnp.cumprod(1 - jnp.linspace(1e-4, 0.02, 1000))[times, None, None, None]
        noisy = jnp.sqrt(signal) * latents + jnp.sqrt(1 - signal) * noise
        found = model.apply({"params": params}, noisy, times, prompts, train=True, rngs={"dropout": for_dropout})
        return jnp.square(found.sample - noise).mean()

    batch = floats(tiny, images, 4, side, side), floats(tiny, images, *text)
    return optax_job(tiny, loss_fn, jax.eval_shape(model.init_weights, jax.random.PRNGKey(0)), batch)


def transformers_whisper(tiny: bool) -> Job:
    """Whisper of the medium size, on 30 seconds of speech and 448 tokens."""
    from transformers import FlaxWhisperForConditionalGeneration, WhisperConfig

    vocabulary, frames, shape = (512, 32, (4, 16)) if tiny else (51_865, 1500, (16, 448))
    layers, heads, width = (2, 4, 32) if tiny else (24, 16, 1024)
    sizes = {"layers": layers, "attention_heads": heads, "ffn_dim": 4 * width}
    config = WhisperConfig(
        vocab_size=vocabulary,
        d_model=width,
        max_source_positions=frames,
        max_target_positions=shape[1],
        dropout=0.1 if tiny else 0.0,
        **{f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()},
    )
    model = FlaxWhisperForConditionalGeneration(config, _do_init=False, dtype=jnp.float32 if tiny else jnp.bfloat16)

    def loss_fn(params: Tree, batch: Tree, key: Array) -> Array:
        sound, tokens, mask = batch
        found = model(sound, tokens, decoder_attention_mask=mask, params=params, dropout_rng=key, train=True)
        return next_token_loss(found.logits, tokens, mask)

    batch = floats(tiny, shape[0], 80, 2 * frames), integers(tiny, vocabulary, *shape), real_tokens(tiny, *shape)
    return optax_job(tiny, loss_fn, model.params_shape_tree, batch)
