import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen
from jax import lax

import accumax
from accumax import RowSparse, batch_grad
from tests.helpers import assert_close, dense, needs_nnx, nnx, normal, scratch

TABLE = normal(0, 7, 3)
IDS = jnp.array([[0, 6], [2, 2], [-1, 9], [-9, 7], [3, 0]])


def scanned(table, ids, **options):
    def step(carry, i):
        return jnp.sin(carry) + table[i], table[i + 1]

    last, each = lax.scan(step, jnp.zeros((len(ids), 3)), ids.T, **options)
    return last + each[0]


def with_rule(fn, tangent):
    fn = jax.custom_jvp(fn)
    fn.defjvp(lambda x, t: (fn(*x), tangent(*x, *t)))
    return fn


LOOKUPS = {
    "index": lambda t, i: t[i],
    "take": lambda t, i: jnp.take(t, i, axis=0, fill_value=0),
    "clip": lambda t, i: jnp.take(t, i, axis=0, mode="clip"),
    "wrap": lambda t, i: jnp.take(t, i, axis=0, mode="wrap"),
    "uint8": lambda t, i: t.at[i.astype(jnp.uint8)].get(mode="clip"),
    "along axis": lambda t, i: jnp.take_along_axis(t, i[:, :1], axis=0, mode="clip"),
    "vmap": lambda t, i: jax.vmap(lambda j: t[j])(i[:, 0]),
    "vmap out_axes": lambda t, i: jax.vmap(lambda j: t[j], in_axes=1, out_axes=2)(i),
    "vmap dynamic_slice": lambda t, i: jax.vmap(lambda j: lax.dynamic_index_in_dim(t, j))(i[:, 1]),
    "map": lambda t, i: lax.map(lambda j: t[j], i[:, 1]),
    "twice": lambda t, i: t[i[:, 0]] * t[i[:, 1]],
    "bag": lambda t, i: (t[i] * (i > 0)[..., None]).mean(1),
    "cast": lambda t, i: t.astype(jnp.complex64)[i].real,
    "jit": jax.jit(lambda t, i: jax.jit(jnp.copy)(t)[i]),
    "remat": jax.checkpoint(lambda t, i: jnp.sin(t[i])),
    "scan": scanned,
    "reverse scan under remat": jax.checkpoint(lambda t, i: scanned(t, i, reverse=True)),
    "carried": lambda t, i: lax.scan(lambda t, j: (t, t[j]), t, i)[1],
    "stop_gradient": lambda t, i: t[i] * lax.stop_gradient(t).sum(),
    "unused": lambda t, i: jnp.ones(i.shape),
    "scaled": lambda t, i: (t * 8**0.5)[i],
    "normalised": lambda t, i: jnp.take(t / jnp.linalg.norm(t, axis=1, keepdims=True), i, axis=0, fill_value=3),
    "some columns": lambda t, i: t[i, :2] + t[:, 1:][i] + t[i, 2][..., None] + t[2:4, 1],
    "a column for each id": lambda t, i: t[i, i % 3],
    "a padding row": lambda t, i: t.at[0].set(0)[i] + t.at[jnp.array([2, 6])].set(jnp.eye(2, 3))[i],
    "a mask of rows": lambda t, i: jnp.where(jnp.arange(7)[:, None] > 2, jnp.tanh(t), t > 0)[i],
    "rearranged": lambda t, i: jnp.concatenate([t[:, ::-1], jnp.pad(t, [(0, 0), (1, 0)])], axis=1).reshape(7, 1, 7)[i],
    "scaled outside a scan": lambda t, i: scanned(jax.checkpoint(jnp.exp)(t), i),
    "activations": lambda t, i: jax.nn.relu(t.at[0].set(0))[i] + scanned(jax.nn.softplus(t), i)[:, None],
    "a straight-through rule": lambda t, i: with_rule(jnp.floor, lambda x, t: t * (x < 1))(t)[i],
    "a comparison of all rows": lambda t, i: t[i] * (t > 0).sum(),
}


@pytest.mark.parametrize("name", LOOKUPS)
def test_any_lookup_gives_the_dense_gradient(name):
    def loss_fn(params, ids):
        return jnp.sin(params["gain"] * LOOKUPS[name](params["table"], ids)).reshape(len(ids), -1).sum(1)

    params = {"table": TABLE, "gain": 0.7}
    grads, info = jax.jit(batch_grad(loss_fn, sparse="table"))(params, IDS)
    assert isinstance(grads["table"], RowSparse)
    expected = jax.jit(jax.value_and_grad(lambda p: loss_fn(p, IDS).mean()))(params)
    assert_close((info.loss, dense(grads)), expected, atol=1e-5)


def test_a_lookup_that_clips_gives_the_last_row_its_gradient():
    grads, _ = batch_grad(lambda t, i: jnp.take(t, i, mode="clip"), sparse=True)(jnp.zeros(3), jnp.array([7]))
    assert grads.to_dense().tolist() == [0, 0, 1]


def test_half_precision_rows_add_up_in_float32():
    grads, _ = batch_grad(lambda t, i: t[i], sparse=True)(jnp.zeros(2, jnp.bfloat16), jnp.ones(1024, int))
    assert (grads.values.dtype, grads.to_dense().tolist()) == (jnp.float32, [0, 1])


@pytest.mark.parametrize("select", [None, accumax.hardest(3)])
def test_pieces_weights_and_selection_touch_only_rows_that_count(select):
    loss_fn = lambda p, i: jnp.square(p["a"][i] * p["b"][i][:, None]).sum(-1)
    params, ids, weights = {"a": TABLE, "b": normal(1, 7)}, jnp.arange(7), jnp.array([1, 0, 0, 0, 2, 3, 1])
    grads, info = batch_grad(loss_fn, sparse="a|b", microbatch_size=2, select=select)(params, ids, weights=weights)
    assert_close(dense(grads), batch_grad(loss_fn, select=select)(params, ids, weights=weights)[0])
    assert set(grads["a"].ids.tolist()) - {-1} == (
        {0, 4, 5, 6} if select is None else set(info.selection.indices.tolist())
    )


class Tower(linen.Module):
    tied: bool = False

    @linen.compact
    def __call__(self, ids):
        embed = linen.remat(linen.Embed, methods=["__call__"])(7, 3, name="words")
        step = linen.scan(
            lambda module, carry, i: (jnp.tanh(carry + module(i)), None),
            variable_broadcast="params",
            split_rngs={"params": False},
            in_axes=1,
        )
        x, _ = step(linen.Embed(7, 3, name="history"), embed(ids).sum(1), ids)
        return (embed.attend(x) if self.tied else linen.Dense(1)(x)).sum(-1)


def test_an_unmodified_linen_model():
    ids = IDS % 7
    params = Tower().init(jax.random.key(0), ids)
    grads, _ = jax.jit(batch_grad(Tower().apply, sparse="embedding$", microbatch_size=2))(params, ids)
    assert all(isinstance(grads["params"][name]["embedding"], RowSparse) for name in ("words", "history"))
    assert_close(dense(grads), jax.grad(lambda p: Tower().apply(p, ids).mean())(params))
    with pytest.raises(TypeError, match=r"\['words'\]\['embedding'\] is marked sparse.*tied weights"):
        batch_grad(Tower(tied=True).apply, sparse="embedding")(params, ids)


@needs_nnx
def test_an_unmodified_nnx_model():
    model = nnx.Sequential(nnx.Embed(7, 3, rngs=nnx.Rngs(0)), nnx.Linear(3, 1, rngs=nnx.Rngs(1)))
    graph, params = nnx.split(model)
    loss_fn = lambda p, ids: nnx.remat(lambda m, ids: m(ids) ** 2)(nnx.merge(graph, p), ids)
    grads, _ = jax.jit(batch_grad(loss_fn, sparse="embedding$"))(params, IDS % 7)
    assert_close(dense(grads), jax.grad(lambda p: loss_fn(p, IDS % 7).mean())(params))


def test_what_a_table_is_combined_with_gets_its_gradient_too():
    def loss(p, ids):
        table = (p["a"] * p["gain"] + p["b"][:, None] * p["each"][:, None]).at[2].set(p["padding"])
        return jnp.sin(table[ids]).sum(axis=(1, 2))

    params = {"a": TABLE, "b": normal(1, 7), "each": normal(2, 7), "gain": normal(3, 3), "padding": normal(4, 3)}
    grads, _ = jax.jit(batch_grad(loss, sparse="^[ab]$"))(params, IDS)
    assert (grads["a"].ids.size, grads["b"].ids.size) == (IDS.size, IDS.size)
    assert_close(dense(grads), jax.grad(lambda p: loss(p, IDS).mean())(params), atol=1e-5)


@pytest.mark.counts
def test_a_function_before_a_lookup_makes_nothing_of_the_size_of_the_table():
    def loss(p, ids):
        table = p["gain"] * p["table"] / jnp.linalg.norm(p["table"], axis=1, keepdims=True)
        return jax.nn.softplus(table).at[0].set(0)[ids, :4]

    params = {"table": jax.ShapeDtypeStruct((10**6, 16), jnp.float32), "gain": jnp.ones(16)}
    assert scratch(batch_grad(loss, sparse="table", microbatch_size=4), params, jnp.arange(8)) < 10**5


@pytest.mark.parametrize(
    ("use", "remedy"),
    [
        (lambda t, i: t.reshape(-1, 1)[i], "Store it in the shape that it is looked up in"),
        (lambda t, i: t[:, i].T, "Store it transposed"),
        (lambda t, i: t[i] @ t.T, "tied weights"),
        (lambda t, i: t[i] + jnp.square(t).sum(), "For an L2 term"),
        (lambda t, i: t[i] + jnp.linalg.norm(t), r"For a metric.*stop_gradient"),
        (
            lambda t, i: t[i] * jnp.linalg.norm(t),
            r"For a metric.*stop_gradient",
        ),  # JAX has traced this function before.
        (lambda t, i: lax.pad(t, 0.0, [(1, -1, 0), (0, 0, 0)])[i], "Look the rows up first"),
        (lambda t, i: t[::-1][i], "Look the rows up first"),
        (lambda t, i: t[i] + lax.scan(lambda c, row: (c + row, None), jnp.zeros(3), t)[0], "Close over the table"),
        (lambda t, i: lax.cond(i[0] > 0, lambda: t[i], lambda: -t[i]), "outside"),
        (lambda t, i: with_rule(lambda x: x - x.mean(0), lambda _, t: t)(t)[i], "Look the rows up first"),
    ],
)
def test_any_other_use_of_a_table_is_refused_with_its_line_and_its_remedy(use, remedy):
    line = rf"test_lookups\.py:{use.__code__.co_firstlineno} "
    with pytest.raises(TypeError, match=rf"params\['table'\] is marked sparse, but .*{line}.*{remedy}"):
        batch_grad(lambda p, i: use(p["table"], i), sparse="table")({"table": TABLE}, jnp.arange(5))


@pytest.mark.parametrize("tangent", [lambda _, t: t - t.mean(0), lambda _, t: t * jnp.arange(7.0)[:, None]])
def test_a_custom_rule_that_tells_rows_apart_is_refused(tangent):
    with pytest.raises(TypeError, match=r"test_lookups\.py:\d+ gives.*custom_jvp rule.*Look the rows up first"):
        batch_grad(lambda t, i: with_rule(jnp.sin, tangent)(t)[i], sparse=True)(TABLE, jnp.arange(5))


def test_custom_rules_before_a_lookup_hold_for_second_derivatives():
    loss = lambda p, i: (jnp.logaddexp(jax.nn.relu(p["table"]), p["floor"])[i] ** 2).sum(1)
    params, ids = {"table": TABLE.at[2].set(0), "floor": normal(1, 3)}, jnp.array([2, 2, 5])
    sparse = lambda p: dense(batch_grad(loss, sparse="table")(p, ids)[0])
    plain = jax.grad(lambda p: loss(p, ids).mean())
    assert_close(
        *(jax.jit(lambda p, fn=fn: jax.jvp(fn, [p], [p | {"table": TABLE}]))(params) for fn in (sparse, plain))
    )


def test_losses_that_are_the_table_itself_are_refused():
    with pytest.raises(TypeError, match="with no lookup"):
        batch_grad(lambda t, x: t * x, sparse=True)(TABLE, TABLE)


@pytest.mark.parametrize(
    ("shape", "use", "remedy"),
    [
        ((16, 131_072, 2), lambda t, i: t[3][i], r"table\[level \* rows \+ ids\]"),
        ((131_072, 2), lambda t, i: jnp.concatenate([jnp.zeros((1, 2)), t[1:]])[i], r"table\.at\[0\]\.set\(0\)"),
    ],
)
def test_a_lookup_that_takes_most_of_a_table_gets_a_warning(shape, use, remedy):
    with pytest.warns(UserWarning, match=f"slower than a dense gradient.*{remedy}"):
        jax.eval_shape(batch_grad(use, sparse=True), jax.ShapeDtypeStruct(shape, jnp.float32), jnp.arange(4))


@pytest.mark.parametrize(
    ("sparse", "message"),
    [
        ("nothing", "matches no parameter"),
        (False, "matches no parameter"),
        ("(", "regular expression"),
        ("gain", "not a table"),
        ("inside", "a buffer has no rows"),
        ({"gain": False}, r"no entry for params\['packed'\]\['inside'\]"),
    ],
)
def test_bad_sparse_is_refused(sparse, message):
    params = {"gain": 1.0, "packed": accumax.pack({"inside": TABLE})}
    with pytest.raises(ValueError, match=message):
        batch_grad(lambda p, x: x, sparse=sparse)(params, jnp.ones(2))


def recommender(tower, table, clip, params):
    labels = {"tower": "tower", "users": "table", "items": "table"}
    assert set(labels) == set(params)
    return optax.chain(clip, optax.partition({"tower": tower, "table": table}, labels))


def rating_loss(params, batch):
    users, items = (params[name].astype(jnp.float32)[batch[name]] for name in ("users", "items"))
    return jnp.square((jnp.tanh(users @ params["tower"]) * items.mean(1)).sum(-1) - 1)


def sparse_step(params):
    lift = accumax.sparse_rows
    inner = accumax.adamw(0.1), lift(accumax.adagrad(0.1, rowwise=True)), lift(optax.clip_by_global_norm(0.5))
    tx = accumax.accumulate(recommender(*inner, params), 2, max_rows={"users|items": 32})
    grad_fn = batch_grad(rating_loss, sparse="users|items", microbatch_size=3)

    def step(params, state, batch):
        grads, info = grad_fn(params, batch)
        updates, state = tx.update(grads, state, params, weight=info.weight)
        return optax.apply_updates(params, updates), state

    return tx, step


def ratings(seed):
    rng = np.random.default_rng(seed)
    return {"users": rng.integers(20, size=8), "items": rng.integers(30, size=(8, 2))}


def test_a_recommender_equals_its_dense_twin():
    params = twin = {"tower": normal(0, 4, 4), "users": normal(1, 20, 4), "items": normal(2, 30, 4)}
    tx, step = sparse_step(params)

    def rowwise(grads, sums, params):
        sums = jax.tree.map(lambda g, s: s + jnp.mean(g**2, 1, keepdims=True), grads, sums)
        return jax.tree.map(lambda g, s: -0.1 * g / jnp.sqrt(s + 1e-7), grads, sums), sums

    table = optax.GradientTransformation(lambda p: jax.tree.map(lambda x: jnp.full((len(x), 1), 0.1), p), rowwise)
    twin_tx = optax.MultiSteps(recommender(optax.adamw(0.1), table, optax.clip_by_global_norm(0.5), params), 2)
    state, twin_state, step, twin_update = tx.init(params), twin_tx.init(twin), jax.jit(step), jax.jit(twin_tx.update)
    for batch in map(ratings, range(6)):
        params, state = step(params, state, batch)
        updates, twin_state = twin_update(
            jax.grad(lambda p, b: rating_loss(p, b).mean())(twin, batch), twin_state, twin
        )
        twin = optax.apply_updates(twin, updates)
    assert_close(params, twin, atol=1e-5)


@pytest.mark.counts
def test_a_whole_step_on_five_million_rows_has_no_table_sized_scratch():
    table = jax.ShapeDtypeStruct((5_000_000, 16), jnp.float32)
    params = {"tower": jnp.ones((16, 16)), "users": table, "items": table}
    tx, step = sparse_step(params)
    assert scratch(step, params, jax.eval_shape(tx.init, params), ratings(0), donate=(0, 1)) < 200_000


@pytest.mark.parametrize("join", [jnp.add, lambda a, b: b * jnp.tanh(a), lambda a, b: jnp.where(b > 2, a, b)])
def test_a_table_of_one_row_beside_another(join):
    params, ids = {"t1": jnp.array([[1.0, 2.0]]), "t2": jnp.arange(8.0).reshape(4, 2)}, jnp.array([3, 1, 3])
    loss = lambda p, ids: join(p["t1"], p["t2"])[ids].sum(axis=1)
    grads, info = accumax.batch_grad(loss, sparse="t")(params, ids)
    assert_close((info.loss, dense(grads)), jax.value_and_grad(lambda p: loss(p, ids).mean())(params))
