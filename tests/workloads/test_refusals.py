"""Bodies that can't be recorded, and bodies that are wrong."""

import hashlib
import inspect
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from support.oracle import evaluate, sample
from treadle.errors import ValidationError
from treadle.memory.info import Tensor
from treadle.workloads.pipeline import NotRecordable, pipeline

X = sample((3, 4))


def writes_into_an_ordinary_array(x):
    z = np.zeros(4)
    v = z[:1]
    z += x[0]  # here
    return v


def writes_into_a_broadcast(x):
    np.broadcast_to(x + 1, (2, 3, 4))[0] = 0  # here
    return x


def writes_through_a_reshape(x):
    y = x + 1
    y.reshape(-1)[0] = 0  # here
    return y


def reads_a_reshape_after_a_write(x):
    y = x + 1
    flat = y.ravel()
    y += 1
    return flat * 2  # here


def swallows_the_refusal(x):
    try:
        return x * float(x.max())  # here
    except Exception:
        return x


def raises_something_else(x):
    try:
        return np.asarray(x)  # here
    except Exception as error:
        raise KeyError from error


@pytest.mark.parametrize(
    "body",
    [
        writes_into_an_ordinary_array,
        writes_into_a_broadcast,
        writes_through_a_reshape,
        reads_a_reshape_after_a_write,
        swallows_the_refusal,
        raises_something_else,
        lambda x: x if x.sum() > 0 else -x,  # here
        lambda x: np.unique(x),  # here
        lambda x: np.nextafter(x, 1),  # here
        lambda x: x.sum(out=np.zeros(())),  # here
        lambda x: np.add(x, 1, order="F"),  # here
        lambda x: x.reshape(4, 3, order="A"),  # here
        lambda x: x.view("u4"),  # here
        lambda x: x.tolist(),  # here
        lambda x: x[x > 0],  # here
        lambda x: x[: x.argmax()],  # here
        lambda x: np.tanh(x * 1j),  # here
        lambda x: x.astype(">f4"),  # here
        lambda x: x + np.ma.masked_array(X),  # here
        lambda x: (f"{x.mean():.1f}", x)[1],  # here
        lambda x: (hashlib.sha256(x), x)[1],  # here
        lambda x: (memoryview(x), x)[1],  # here
        lambda x: pickle.loads(pickle.dumps(x)),  # here
        lambda x: (x, object()),  # here
    ],
)
def test_a_refusal_names_the_users_line(body):
    with pytest.raises(NotRecordable) as caught:
        evaluate(body, X)
    lines, first = inspect.getsourcelines(body)
    here = next(number for number, line in enumerate(lines, first) if "# here" in line)
    assert (caught.value.filename, caught.value.lineno) == (__file__, here)
    assert caught.value.reason


@pytest.mark.parametrize(
    "argument", [np.ma.masked_array(X), X.view(np.recarray), X.astype("O"), np.array(["a"])]
)
def test_arguments_with_rules_of_their_own_are_refused(argument):
    with pytest.raises(NotRecordable):
        evaluate(lambda x: x, argument)


def test_a_body_that_uses_threads_is_refused():
    with ThreadPoolExecutor(1) as pool, pytest.raises(NotRecordable, match="another thread"):
        evaluate(lambda x: pool.submit(np.sum, x).result(), X)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (lambda x: x + x.T, r"\(3, 4\) and \(4, 3\)"),
        (lambda x: x.reshape(5), "size 12"),
        (lambda x: x.sum(2), "axis 2"),
        (lambda x: x.sum((0, 0)), "repeated"),
        (lambda x: x.transpose(0), "axes"),
        (lambda x: x[:0].max(), "empty"),
        (lambda x: x[3], "index 3"),
        (lambda x: x[0, 0, 0], "too many"),
        (lambda x: x[1.5], "integer"),
        (lambda x: x[[0, 3]], "out of bounds"),
        (lambda x: x[np.ones(4, bool)], "mask"),
        (lambda x: x & 1, "bitwise_and"),
        (lambda x: x.astype("u1") + 300, "300"),
        (lambda x: x.astype("i4") ** -1, "negative"),
        (lambda x: x.astype("i4").__iadd__(0.5), "float64"),
        (lambda x: (x[0] + 1).__iadd__(x), "broadcast"),
        (lambda x: x.astype("nonsense"), "nonsense"),
        (lambda x: x @ x, "inner lengths"),
        (lambda x: np.concatenate([x, x.T]), "join"),
        (lambda x: np.tile(x, -1), "negative"),
        (lambda x: np.split(x, 2), "equal"),
    ],
)
def test_a_mistake_is_a_validation_error_of_numpys_type(body, words):
    with pytest.raises((ValueError, TypeError, IndexError, OverflowError)) as numpys:
        body(X)
    with pytest.raises(ValidationError, match=words) as ours:
        evaluate(body, X)
    for kind in (TypeError, IndexError, OverflowError, np.exceptions.AxisError):
        assert isinstance(ours.value, kind) or not isinstance(numpys.value, kind)


@pytest.mark.parametrize(
    ("body", "error"), [(lambda x, i: x[i], IndexError), (lambda x, i: i**i, ValueError)]
)
def test_mistakes_in_the_data_are_found_by_the_run(body, error):
    pipeline(body).record((X, np.array([0, -4])), {})
    with pytest.raises(error):
        evaluate(body, X, np.array([0, -4]))


@pytest.mark.parametrize("kind", [KeyError, TypeError, ValueError])
def test_the_users_own_exception_passes_through(kind):
    def body(x):
        raise kind("mine")

    with pytest.raises(kind) as caught:
        evaluate(body, X)
    assert type(caught.value) is kind


def test_a_captured_tensor_must_be_an_argument():
    with pytest.raises(ValidationError, match="pass it as an argument"):
        evaluate(lambda x: x + Tensor(), X)


@pytest.mark.parametrize(
    "use", [lambda t: t + 1, np.sum, np.asarray, lambda t: t[0], lambda t: evaluate(t.__add__, X)]
)
def test_a_leaked_tracer_says_so(use):
    kept = []
    evaluate(lambda x: kept.append(x + 1) or x, X)
    with pytest.raises(ValidationError, match="return it from the pipeline"):
        use(kept[0])


def test_rank_is_limited():
    with pytest.raises(ValidationError, match="at most 32 axes"):
        evaluate(lambda x: x + 1, np.ones((1,) * 33))


def test_a_runaway_body_is_stopped():
    def body(x):
        while True:
            x = +x.T

    with pytest.raises(ValidationError, match="100,000 operations"):
        evaluate(body, X)
