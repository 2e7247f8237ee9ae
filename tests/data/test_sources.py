import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import jax.numpy as jnp
import numpy as np
import pytest

import jgraph as jg
from jgraph.data import batches
from jgraph.numerics import Quantization
from tests.data.models import taking

X = np.random.default_rng(0).normal(size=(37, 3, 4, 5))
Y = np.arange(37)
MODEL = taking(x=("N", 3, 4, 5))


class TorchLike:
    """Refuses NumPy until it is detached, like a tensor that requires a gradient."""

    def __init__(self, array):
        self.array, self.shape = array, array.shape

    def __getitem__(self, rows):
        return TorchLike(self.array[rows])

    def detach(self):
        return self

    def cpu(self):
        return self.array


def loader(size=10):
    return ([X[i : i + size], Y[i : i + size]] for i in range(0, len(X), size))


def saved(path, save, *arrays, **named):
    save(path, *arrays, **named)
    return path


def joined(data, name="x"):
    return np.concatenate([batch.inputs[name][: batch.size] for batch in data])


FORMS = {
    "array": lambda _: X,
    "jax": lambda _: jnp.asarray(X),
    "torch": lambda _: TorchLike(X),
    "dict with extras": lambda _: {"x": X, "ids": Y},
    "list": lambda _: [X[:20], X[20:]],
    "tuple of batches": lambda _: (X[:20], X[20:]),
    "generator of dicts": lambda _: ({"x": x} for x, _ in loader()),
    "npy": lambda folder: str(saved(folder / "é x.npy", np.save, X)),
    "npy in column order": lambda folder: saved(folder / "x.npy", np.save, np.asfortranarray(X)),
    "npy big-endian": lambda folder: saved(folder / "x.npy", np.save, X.astype(">f4")),
    "npz unnamed": lambda folder: saved(folder / "x.npz", np.savez, X),
}
LABELLED_FORMS = {
    "pair": lambda _: (X, Y),
    "loader": lambda _: loader(),
    "loader of dicts": lambda _: ({"x": x, "labels": y} for x, y in loader()),
    "loader of dict and labels": lambda _: (({"x": TorchLike(x)}, TorchLike(y)) for x, y in loader()),
    "npz": lambda folder: saved(folder / "x.npz", np.savez, x=X, y=Y),
    "npz compressed": lambda folder: saved(folder / "x.npz", np.savez_compressed, X, Y),
}


@pytest.mark.parametrize("fixed", ["N", 1, 8])
@pytest.mark.parametrize("form", [*FORMS, *LABELLED_FORMS])
def test_every_form_gives_the_same_samples_on_every_pass(form, fixed, tmp_path):
    model = taking(x=(fixed, 3, 4, 5))
    data = batches(model, (FORMS | LABELLED_FORMS)[form](tmp_path), labels=Y if form in FORMS else None)
    assert data.samples == 37
    assert batches(model, data) is data
    for batch_list in (list(data), list(data), list(data.resized(5)), list(data.once("Testing"))):
        np.testing.assert_array_equal(joined(batch_list), X.astype(np.float32), strict=True)
        np.testing.assert_array_equal(np.concatenate([batch.labels for batch in batch_list]), Y)
        assert [batch.start for batch in batch_list] == [batch.labels[0] for batch in batch_list]
        assert fixed == "N" or {len(batch.inputs["x"]) for batch in batch_list} == {fixed}
    assert len(data) == len(list(data))


def test_batch_sizes():
    assert [len(batches(MODEL, X, batch_size=size).at_least(64)) for size in (None, 8)] == [1, 5]
    assert [batch.size for batch in batches(MODEL, X)] == [16, 16, 5]
    assert [batch.size for batch in batches(MODEL, X, batch_size=30)] == [30, 7]
    assert [batch.size for batch in batches(MODEL, loader()).resized(3)] == [10, 10, 10, 7]
    assert len(batches(taking(x=("N", 3, 1024, 1024)), np.broadcast_to(0, (3, 3, 1024, 1024)))) == 3


def test_a_loader_that_shuffles_and_reuses_its_buffer_is_read_once():
    class Loader:
        def __iter__(self):
            buffer = np.empty((1, 3, 4, 5), np.float32)
            for row in np.random.default_rng().permutation(X):
                buffer[:] = row
                yield buffer

    data = batches(MODEL, Loader())
    np.testing.assert_array_equal(joined(data), joined(data))
    assert len(np.unique(joined(list(data)), axis=0)) == 37


def test_scalar_and_state_inputs(tmp_path):
    model = taking(audio=("N", "T"), state=(2, "N", 4), rate=((), "int64"))
    step = {"audio": np.ones((1, 9)), "state": np.zeros((2, 1, 4)), "rate": 16000}
    stacked = saved(tmp_path / "x.npz", np.savez, **{name: np.stack([value] * 3) for name, value in step.items()})
    for form, count in ((step, 1), (iter([step, step]), 2), (stacked, 3)):
        data = list(batches(model, form))
        assert len(data) == count
        assert data[-1].inputs["state"].shape == (2, 1, 4)
        np.testing.assert_array_equal(data[-1].inputs["rate"], np.array(16000), strict=True)


def poisoned(value, sample):
    x = X.copy()
    x[sample, -1, -1, -1] = value
    return x


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (X.transpose(0, 2, 3, 1), r"NHWC.*x\.transpose\(0, 3, 1, 2\)"),
        (X[0], "batch axis is missing"),
        (list(X), "batch axis is missing"),
        (X[:, :2], r"takes float32\[N,3,4,5\].*\[37, 2, 4, 5\]"),
        ({"image": X}, "no array for the input 'x'.*'image'"),
        (X[:0], "no samples"),
        ([], "no samples"),
        (iter([]), "no samples"),
        (None, "is None"),
        (X.astype(str), "not real numbers"),
        (X + 1j, "not real numbers"),
        (poisoned(np.nan, 0), "'x' has NaN in sample 0"),
        (poisoned(np.nan, 36), "'x' has NaN in sample 36"),
        ([X, poisoned(-np.inf, 2)], "infinity in sample 39"),
        (poisoned(1e300, 20), "float32 cannot hold, in sample 20"),
        ((X, Y[:-1]), "36 labels for 37 samples"),
        ("missing.npy", "no file or folder"),
    ],
)
def test_bad_data_says_what_is_wrong(data, message):
    with pytest.raises(jg.Error, match=message):
        list(batches(MODEL, data))


def test_several_inputs():
    model = taking(ids=(("N", "T"), "int32"), mask=(("N", "T"), "bool"))
    ones = np.ones((3, 2))
    (batch,) = batches(model, (ones * 7, ones))
    assert (batch.inputs["ids"].dtype, batch.inputs["mask"].dtype) == (np.int32, np.bool_)
    for data, message in [
        (ones, "Pass a dict"),
        ({"ids": ones, "mask": ones[:2]}, "3 for 'ids', 2 for 'mask'"),
        ({"ids": ones / 2, "mask": ones}, "0.5, which int32 cannot hold"),
        ({"ids": np.full((3, 2), 2**40), "mask": ones}, "which int32 cannot hold"),
    ]:
        with pytest.raises(jg.Error, match=message):
            list(batches(model, data))


@pytest.mark.parametrize(("name", "save"), [("x.npy", np.save), ("x.npz", np.savez), ("x.npz", np.savez_compressed)])
def test_damaged_files_raise_only_our_error(name, save, tmp_path):
    path = saved(tmp_path / name, save, X[:2])
    whole, rng = path.read_bytes(), np.random.default_rng(0)
    for length in (0, 5, 60, len(whole) // 2, len(whole) - 1):
        path.write_bytes(whole[:length])
        with pytest.raises(jg.Error, match=name):
            list(batches(MODEL, path))
    for _ in range(200):
        damaged = bytearray(whole)
        damaged[rng.integers(-100, 200)] = rng.integers(256)
        path.write_bytes(damaged)
        try:
            assert joined(batches(MODEL, path)).shape[1:] == (3, 4, 5)
        except jg.Error as error:
            assert str(error)


@pytest.mark.parametrize(("name", "save"), [("x.npy", np.save), ("x.npz", np.savez)])
def test_pickles_are_refused(name, save, tmp_path):
    with pytest.raises(jg.Error, match="pickled"):
        batches(MODEL, saved(tmp_path / name, save, {"x": X}))


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed, None])
def test_memory_does_not_grow_with_the_data(save, tmp_path):
    x = np.zeros((4096, 1024), np.float32)
    source = saved(tmp_path / "x.npz", save, x) if save else (rows.copy() for rows in np.split(x, 256))
    tracemalloc.start()
    data = batches(taking(x=("N", 1024)), source)
    assert sum(batch.size for _ in range(2) for batch in data) == 2 * 4096
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 10


@pytest.mark.parametrize("fixed", ["N", 8])
@pytest.mark.parametrize("form", [*FORMS, *LABELLED_FORMS])
def test_every_form_gives_the_samples_that_are_selected(form, fixed, tmp_path):
    source = (FORMS | LABELLED_FORMS)[form](tmp_path)
    data = batches(taking(x=(fixed, 3, 4, 5)), source, labels=Y if form in FORMS else None)
    for chosen, rows in ((data.select([36, 1, 2, 20]), [1, 2, 20, 36]), (data.spread(9).spread(3), [6, 18, 30])):
        assert chosen.samples == len(rows)
        np.testing.assert_array_equal(joined(chosen), X[rows].astype(np.float32))
        assert np.concatenate([batch.labels for batch in chosen]).tolist() == rows


def test_an_iterator_that_failed_never_gives_only_its_rest():
    data = batches(MODEL, iter([X, poisoned(np.nan, 2), X]))
    for _ in range(3):
        with pytest.raises(jg.Error, match="NaN in sample 39"):
            list(data)
    abandoned = batches(MODEL, loader())
    next(abandoned.once("Testing"))
    with pytest.raises(jg.Error, match="samples are missing"):
        list(abandoned)


def test_batches_that_the_user_holds_serve_several_calls():
    data = batches(MODEL, loader())
    assert [jg.evaluate(MODEL, data).samples for _ in range(2)] == [37, 37]


def test_threads_share_batches_from_their_first_pass_on():
    x = np.random.default_rng(0).normal(size=(512, 2048)).astype(np.float32)
    data = batches(taking(x=("N", 2048)), iter(np.split(x, 256)))
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda _: np.array_equal(joined(data), x), range(8)))


def test_an_input_of_codes_takes_real_values_or_codes():
    builder = jg.GraphBuilder()
    quantization = Quantization(np.array(0.5, np.float32), np.array(-128, np.int8))
    model = builder.build([builder.input("x", jg.Descriptor((1, 2), np.int8, (), quantization))])
    for data in (np.float32([[0.1, 64]]), np.uint8([[0, 64]]), np.int8([[-128, 0]]), np.int64([[-128, 0]])):
        np.testing.assert_array_equal(joined(batches(model, data)), np.int8([[-128, 0]]), strict=True)
    with pytest.raises(jg.Error, match=r"values from 0 to 127\.5"):
        list(batches(model, np.float32([[900, 2000]])))
