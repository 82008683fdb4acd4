"""Losses as people write them. Each returns `(loss_fn, params, batch)` for a batch of `n` examples."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

KEY = jax.random.key(0)
cross_entropy = optax.softmax_cross_entropy_with_integer_labels


def normal(seed, *shape):
    return jnp.asarray(np.random.default_rng(seed).normal(size=shape), jnp.float32)


def integers(seed, high, *shape):
    return jnp.asarray(np.random.default_rng(seed).integers(0, high, shape), jnp.int32)


def initial(model, *args):
    """Random parameters, which `model.init` would take long to compile."""
    leaves, treedef = jax.tree.flatten(jax.eval_shape(lambda: model.init(KEY, *args))["params"])
    return treedef.unflatten([normal(i, *x.shape) * 0.5 * x.shape[0] ** -0.5 for i, x in enumerate(leaves)])


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        mask = nn.make_causal_mask(x[..., 0])
        attention = nn.MultiHeadDotProductAttention(2, dropout_rate=0.1, broadcast_dropout=False, deterministic=False)
        x += attention(nn.LayerNorm()(x), mask=mask)
        hidden = nn.gelu(nn.Dense(4 * x.shape[-1])(nn.LayerNorm()(x)))
        return x + nn.Dropout(0.1, deterministic=False)(nn.Dense(x.shape[-1])(hidden)), None


class Transformer(nn.Module):
    form: str = "unrolled"
    layers: int = 2

    @nn.compact
    def __call__(self, tokens):
        embed = nn.Embed(96, 16)
        x = embed(tokens) + self.param("positions", nn.initializers.zeros, (tokens.shape[1], 16))
        if self.form == "unrolled":
            for _ in range(self.layers):
                x, _ = Block()(x)
        else:
            block = nn.remat(Block, prevent_cse=False) if self.form == "remat" else Block
            rngs = {"params": True, "dropout": True}
            x, _ = nn.scan(block, variable_axes={"params": 0}, split_rngs=rngs, length=self.layers)()(x, None)
        return embed.attend(nn.LayerNorm()(x))


class Encoder(nn.Module):
    """An MLP on each of a few tokens, and then their mean."""

    out: int = 8

    @nn.compact
    def __call__(self, x):
        return nn.Dense(self.out)(nn.tanh(nn.Dense(64)(nn.gelu(nn.Dense(64)(x)))).mean(axis=1))


def padded(seed, n, length=24):
    return {"tokens": integers(seed, 96, n, length + 1), "mask": jnp.arange(length) <= integers(seed, length, n, 1)}


def transformer(n, form="unrolled", layers=2):
    model, batch = Transformer(form, layers), padded(0, n)

    def loss_fn(params, batch):
        logits = model.apply({"params": params}, batch["tokens"][:, :-1], rngs={"dropout": KEY})
        mean = lambda x: (x * batch["mask"]).sum() / batch["mask"].sum()
        losses, z = cross_entropy(logits, batch["tokens"][:, 1:]), jax.nn.logsumexp(logits, axis=-1)
        metrics = {"accuracy": mean(logits.argmax(-1) == batch["tokens"][:, 1:]), "largest": logits.max()}
        decay = sum(jnp.square(x).sum() for x in jax.tree.leaves(params))
        return mean(losses) + 1e-2 * mean(z**2) + 1e-3 * decay, metrics | {"spread": losses.std()}

    return loss_fn, initial(model, batch["tokens"][:, :-1]), batch


def dpo(n):
    model = Transformer(layers=1)
    batch = {"chosen": padded(0, n), "rejected": padded(1, n), "reference": normal(0, n)}

    def loss_fn(params, batch):
        both = jax.tree.map(lambda *x: jnp.concatenate(x), batch["chosen"], batch["rejected"])
        logits = model.apply({"params": params}, both["tokens"][:, :-1], rngs={"dropout": KEY})
        flat = jax.nn.log_softmax(logits.reshape(-1, logits.shape[-1]))
        picked = flat[jnp.arange(len(flat)), both["tokens"][:, 1:].ravel()].reshape(2 * n, -1)
        scores = (picked * both["mask"]).sum(axis=1)
        margins = scores[:n] - scores[n:] - batch["reference"]
        return -jax.nn.log_sigmoid(0.1 * margins).mean(), (margins > 0).mean()

    return loss_fn, initial(model, batch["chosen"]["tokens"][:, :-1]), batch


def ppo(n):
    model = Encoder(5)
    batch = {"x": normal(0, n, 16, 4), "action": integers(0, 4, n), "old": normal(1, n) - 1, "gain": normal(2, n)}

    def loss_fn(params, batch):
        out = model.apply({"params": params}, batch["x"])
        log_p = jax.nn.log_softmax(out[:, :4])[np.arange(n), batch["action"]]
        advantage = (batch["gain"] - batch["gain"].mean()) / (batch["gain"].std() + 1e-8)
        ratio = jnp.exp(log_p - batch["old"])
        policy = -jnp.minimum(ratio * advantage, jnp.clip(ratio, 0.8, 1.2) * advantage).mean()
        return policy + jnp.mean((out[:, 4] - batch["gain"]) ** 2), 1 - jnp.var(out[:, 4] - batch["gain"])

    return loss_fn, initial(model, batch["x"]), batch


def of_two_views(loss):
    def make(n):
        model, batch = Encoder(), (normal(0, n, 16, 4), normal(1, n, 16, 4))
        loss_fn = lambda params, batch: (loss(*(model.apply({"params": params}, x) for x in batch)), None)
        return loss_fn, initial(model, batch[0]), batch

    return make


def similarities(a, b):
    return 5 * (a / jnp.linalg.norm(a, axis=1, keepdims=True)) @ (b / jnp.linalg.norm(b, axis=1, keepdims=True)).T


@of_two_views
def clip(a, b):
    logits, labels = similarities(a, b), jnp.arange(len(a))
    return (cross_entropy(logits, labels).mean() + cross_entropy(logits.T, labels).mean()) / 2


@of_two_views
def siglip(a, b):
    return -jax.nn.log_sigmoid((2 * jnp.eye(len(a)) - 1) * (similarities(a, b) - 2)).sum() / len(a)


@of_two_views
def barlow_twins(a, b):
    a, b = ((x - x.mean(axis=0)) / (x.std(axis=0) + 0.1) for x in (a, b))
    return jnp.square(a.T @ b / len(a) - jnp.eye(a.shape[1])).sum()


def of_scores(loss):
    def make(n):
        model, batch = Encoder(1), (normal(0, n, 16, 4), normal(1, n))
        loss_fn = lambda params, batch: (loss(model.apply({"params": params}, batch[0])[:, 0], batch[1]), None)
        return loss_fn, initial(model, batch[0]), batch

    return make


@of_scores
def cox(risks, times):
    risks = risks[jnp.argsort(-times)]
    return -(risks - jax.lax.cumlogsumexp(risks)).mean()


@of_scores
def top_k(predictions, targets):
    return jax.lax.top_k((predictions - targets) ** 2, len(targets) // 3)[0].mean()


def dice(n):
    class Segmenter(nn.Module):
        @nn.compact
        def __call__(self, x):
            skip = nn.relu(nn.Conv(16, (3, 3))(x))
            x = nn.relu(nn.Conv(16, (3, 3), feature_group_count=4)(nn.max_pool(skip, (2, 2), (2, 2))))
            x = nn.ConvTranspose(8, (2, 2), (2, 2))(nn.avg_pool(x, (2, 2), padding="SAME"))
            return nn.Conv(1, (1, 1))(jnp.concatenate([x, skip], axis=-1))[..., 0]

    model, batch = Segmenter(), (normal(0, n, 16, 16, 1), normal(1, n, 16, 16) > 0.5)

    def loss_fn(params, batch):
        p = nn.sigmoid(model.apply({"params": params}, batch[0]))
        return 1 - 2 * (p * batch[1]).sum() / (p.sum() + batch[1].sum()), None

    return loss_fn, initial(model, batch[0]), batch


def experts(n):
    params = {"router": normal(0, 3, 8, 4), "up": normal(1, 3, 4, 8, 32) / 3, "down": normal(2, 3, 4, 32, 8) / 6}

    def layer(carry, weights):
        x, balance = carry
        probabilities = nn.softmax(x @ weights["router"])
        top, chosen = jax.lax.top_k(probabilities, 2)
        picks = nn.one_hot(chosen, 4)
        hidden = nn.gelu(jnp.einsum("td,edh->teh", x, weights["up"]))
        x += jnp.einsum("teh,ehd,te->td", hidden, weights["down"], (picks * top[..., None]).sum(axis=1))
        return (x, balance + 4 * picks.mean(axis=(0, 1)) @ probabilities.mean(axis=0)), None

    def loss_fn(params, x):
        (x, balance), _ = jax.lax.scan(layer, (x.reshape(-1, 8), 0.0), params)
        return jnp.square(x).mean() + balance, balance

    return loss_fn, params, normal(0, n, 16, 8)


def diffusion(n):
    model, x = Encoder(64), normal(0, n, 16, 4)

    def loss_fn(params, x):
        first, second = jax.random.split(KEY)
        t, noise = jax.random.randint(first, (n, 1, 1), 0, 100), jax.random.normal(second, x.shape)
        alpha = jnp.cumprod(1 - jnp.linspace(1e-4, 0.05, 100))[t]
        predicted = model.apply({"params": params}, jnp.sqrt(alpha) * x + jnp.sqrt(1 - alpha) * noise)
        return jnp.mean((predicted.reshape(x.shape) - noise) ** 2), None

    return loss_fn, initial(model, x), x


def mixup(n):
    model, batch = Encoder(), (normal(0, n, 16, 4), integers(0, 8, n))

    def loss_fn(params, batch):
        order, share = jax.random.permutation(KEY, n), jax.random.uniform(KEY, (n, 1))
        x, y = batch[0], nn.one_hot(batch[1], 8)
        logits = model.apply({"params": params}, share[..., None] * x + (1 - share[..., None]) * x[order])
        return optax.softmax_cross_entropy(logits, share * y + (1 - share) * y[order]).mean(), None

    return loss_fn, initial(model, batch[0]), batch


def time_major_rnn(n):
    model, x = nn.RNN(nn.GRUCell(16), time_major=True), normal(0, 24, n, 2)
    loss_fn = lambda params, x: (jnp.mean((model.apply({"params": params}, x)[:-1, :, :2] - x[1:]) ** 2), None)
    return loss_fn, initial(model, x), x


def pinn(n):
    model, x = nn.Sequential([nn.Dense(16), nn.tanh, nn.Dense(16), nn.tanh, nn.Dense(1)]), normal(0, n, 8, 2)

    def loss_fn(params, x):
        u = lambda point: model.apply({"params": params}, point)[0]
        laplacians = jax.vmap(lambda point: jnp.trace(jax.hessian(u)(point)))(x.reshape(-1, 2))
        return jnp.mean((laplacians - 1) ** 2) + u(jnp.zeros(2)) ** 2, None

    return loss_fn, initial(model, x), x


def gradient_penalty(n):
    model, batch = Encoder(1), (normal(0, n, 16, 4), normal(1, n, 16, 4))

    def loss_fn(params, batch):
        critic, share = lambda x: model.apply({"params": params}, x), jax.random.uniform(KEY, (n, 1, 1))
        slopes = jax.grad(lambda x: critic(x).sum())(share * batch[0] + (1 - share) * batch[1])
        penalty = jnp.mean((jnp.linalg.norm(slopes.reshape(n, -1), axis=1) - 1) ** 2)
        return critic(batch[0]).mean() - critic(batch[1]).mean() + 10 * penalty, None

    return loss_fn, initial(model, batch[0]), batch


def batch_norm(n, layers=1):
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            for _ in range(layers):
                x = nn.tanh(nn.BatchNorm(use_running_average=False)(nn.Dense(64, use_bias=False)(x)))
            return Encoder()(x)

    model, batch = Model(), (normal(0, n, 32, 4), integers(0, 8, n))
    statistics = optax.tree.zeros_like(jax.eval_shape(model.init, KEY, batch[0])["batch_stats"])

    def loss_fn(params, batch):
        logits, new = model.apply({"params": params, "batch_stats": statistics}, batch[0], mutable="batch_stats")
        return cross_entropy(logits, batch[1]).mean(), new

    return loss_fn, initial(model, batch[0]), batch


MEANS = {
    "unrolled": transformer,
    "scanned": lambda n: transformer(n, "scanned"),
    "remat": lambda n: transformer(n, "remat"),
    **{x.__name__: x for x in (dpo, ppo, diffusion, mixup, pinn, time_major_rnn, gradient_penalty)},
}
"""The outputs of these models meet only in means."""

COUPLED = {"clip": clip, "siglip": siglip, "barlow_twins": barlow_twins, "cox": cox, "top_k": top_k}
COUPLED |= {x.__name__: x for x in (dice, experts, batch_norm)}


def axis_of(name):
    return 1 if name == "time_major_rnn" else 0
