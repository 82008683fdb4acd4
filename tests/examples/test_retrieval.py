import gzip
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import accumax
import retrieval
from helpers.images import Images, load_images
from helpers.ranking import class_sampler, quality, triplet_sampler
from tests.helpers import ROOT, SCRIPT_ENVIRONMENT


@pytest.fixture
def run(tmp_path):
    return lambda flags: retrieval.main([*flags.split(), "--picture", str(tmp_path / "new" / "picture.png")])


def test_mining_beats_random_triplets_and_raw_pixels(run, tmp_path, capsys):
    mined, plain = (run(f"--mining {mining} --pool 2000 --updates 100") for mining in ("hardest", "none"))
    assert mined.map_at_r > max(85, plain.map_at_r)
    assert plain.map_at_r > quality(*load_images(None)[1]).map_at_r
    assert (tmp_path / "new" / "picture.png").read_bytes().startswith(b"\x89PNG")
    assert "collapsed" not in capsys.readouterr().err


def test_the_two_ways_to_size_a_window_agree(run):
    flags = "--mining random-hard --pool 200 --k 20 --piece-size 8 --updates 30"
    result = run(f"{flags} --accumulate-grad-batches 3")
    assert result == run(f"{flags} --simulated-batch-size 60")
    assert result.map_at_r > 55


@pytest.mark.parametrize("brightness", [0.0, 1.0])
def test_an_anchor_that_equals_its_positive_has_a_finite_gradient(brightness):
    params = accumax.pack(retrieval.init_model(jax.random.key(0), 4))
    images = brightness * jnp.array([[[1, 2], [3, 4]], [[1, 2], [3, 4.1]]])
    grads, info = jax.jit(accumax.batch_grad(retrieval.triplet_loss))(params, jnp.array([[0, 0, 1]]), images)
    assert info.loss > 0
    assert jnp.isfinite(accumax.global_norm(grads))


def write_idx(folder, pixels, labels, suffix=".gz", encode=gzip.compress):
    for split in ("train", "t10k"):
        for kind, x in (("images", np.uint8(pixels)), ("labels", np.uint8(labels))):
            data = bytes([0, 0, 8, x.ndim]) + np.array(x.shape, ">u4").tobytes() + x.tobytes()
            (folder / f"{split}-{kind}-idx{x.ndim}-ubyte{suffix}").write_bytes(encode(data))


def test_a_collapsed_embedding_gets_a_warning_that_suggests_semi_hard(run, tmp_path, capsys):
    write_idx(tmp_path, np.full((6, 2, 2), 9), [0, 1] * 3)
    run(f"--data {tmp_path} --pool 20 --k 4 --updates 2")
    assert "--mining semi-hard" in capsys.readouterr().err


@pytest.mark.parametrize(("suffix", "encode"), [(".gz", gzip.compress), ("", bytes), (".gz", bytes)])
def test_idx_files_are_read_packed_or_not(tmp_path, suffix, encode):
    write_idx(tmp_path, [[[0, 255, 51]], [[255, 0, 0]]], [3, 1], suffix, encode)
    for images in load_images(tmp_path):
        np.testing.assert_allclose(images.pixels, [[[0, 1, 0.2]], [[1, 0, 0]]])
        assert images.labels.tolist() == [3, 1]


@pytest.mark.parametrize(
    ("labels", "encode", "message"),
    [
        ([0, 1], lambda data: data[:-1], "not a whole IDX file"),
        ([0, 1], lambda data: b"", "not a whole IDX file"),
        ([0, 1], lambda data: gzip.compress(data)[:-9], "cannot be read"),
        ([0, 1, 1], bytes, "2 train images but 3 labels"),
        ([1, 1], bytes, "no triplet"),
    ],
)
def test_damaged_data_is_named(run, tmp_path, labels, encode, message):
    write_idx(tmp_path, np.zeros((2, 2, 2)), labels, "", encode)
    with pytest.raises(SystemExit, match=message):
        run(f"--data {tmp_path}")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--simulated-batch-size 250", "Use 200 or 300"),
        ("--simulated-batch-size 200 --accumulate-grad-batches 2", "not allowed with"),
        ("--pool 50", "--k 100 is more than --pool 50"),
        ("--all-triplets-of 40 --mining none", "mines from embeddings"),
        ("--memory 100", "Give --all-triplets-of 100 or less"),
        ("--memory-budget lots", "is not an amount of memory"),
        ("--k 0", "--k: 0 is not allowed"),
        ("--learning-rate nan", "--learning-rate: nan is not allowed"),
        ("--data .", "has no train-images-idx3-ubyte"),
    ],
)
def test_bad_flags_are_named(run, flags, message):
    with pytest.raises(SystemExit, match=message):
        run(flags)


def test_a_missing_folder_gets_one_line(tmp_path):
    command = [sys.executable, ROOT / "examples" / "retrieval.py", "--data", "nowhere"]
    done = subprocess.run(command, cwd=tmp_path, env=SCRIPT_ENVIRONMENT, capture_output=True, text=True, timeout=120)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1
    assert line.startswith("error: --data nowhere is not a folder")


def test_the_measures_on_points_ranked_by_hand():
    # The two nearest of each point: hit miss, miss hit, miss miss, (R = 1) miss, miss miss.
    result = quality(np.array([[0.0], [2.0], [3.0], [7.0], [7.5]]), np.array([0, 0, 1, 1, 0]))
    assert result == pytest.approx((100 / 5, 100 * (1 / 2 + 1 / 4) / 5))


def test_every_valid_triplet_is_drawn_and_no_other():
    labels = np.array([2, 0, 2, 5, 0, 2])
    valid = {(a, p, n) for a, p, n in np.ndindex(6, 6, 6) if a != p and labels[a] == labels[p] != labels[n]}
    assert set(map(tuple, triplet_sampler(labels, 0)(2000).tolist())) == valid


def test_embedding_each_image_once_chooses_the_triplets_that_scoring_each_would(run):
    for flags in ("--pool 500 --updates 3", "--pool 100 --k 10 --updates 3"):  # More ids than images, and fewer.
        assert run(flags) == pytest.approx(run(f"{flags} --score-each-triplet"), abs=0.2)


def test_mining_among_all_triplets_within_a_memory_budget(run, capsys):
    assert run("--all-triplets-of 60 --mining semi-hard --updates 60 --memory-budget 1GiB").map_at_r > 75
    assert "Size 100 fits" in capsys.readouterr().out


def test_a_memory_offers_the_images_of_earlier_batches_and_no_empty_place():
    flags = retrieval.parse_flags(["--all-triplets-of", "2", "--memory", "6", "--k", "8"])
    train = Images(jax.random.uniform(jax.random.key(0), (4, 2, 2)), jnp.array([0, 1, 0, 1]))
    params, memory = accumax.pack(retrieval.init_model(jax.random.key(0), 4)), retrieval.Memory.empty(6)
    mine = jax.jit(
        lambda memory, drawn: retrieval.mined_triplets(flags, params, memory, drawn, train, jax.random.key(0))
    )
    triplets, is_real, memory = mine(mine(memory, jnp.array([0, 1]))[2], jnp.array([2, 3]))
    assert memory.rows.tolist() == [2, 3, 0, 1, -1, -1]
    anchors, positives, negatives = np.asarray(triplets[is_real]).T
    assert set(anchors) <= {2, 3}
    assert {0, 1} & set(positives)
    assert (anchors % 2 == positives % 2).all()
    assert (anchors % 2 != negatives % 2).all()


def test_a_run_that_diverges_stops(run):
    with pytest.raises(SystemExit, match=r"diverged.*Lower --learning-rate"):
        run("--learning-rate 1e30 --pool 200 --updates 5")


def test_a_class_balanced_batch():
    labels = np.repeat([0, 1, 2], [50, 5, 9])
    rows = class_sampler(labels, 0)(12)
    assert (np.bincount(labels[rows]).tolist(), len(set(rows))) == ([4, 4, 4], 12)
