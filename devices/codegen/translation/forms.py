"""Forms: what is known of a value before the kernel runs. The rest of it is a few words.

Values pass as words between Python and the kernel, and wherever paths through the function meet.
"""

import types
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np

from ....memory.info import DType
from ....runtime.pytree import kind_of
from ..ir import I64, Value, Variable
from . import numbers
from .arrays import ArrayView, stored
from .nest import Untranslatable, active, is_tuple
from .numbers import KINDS, Kinds, Number

#: A variable that has no value here, or has values of forms that nothing joins.
UNBOUND = object()


def _identity(value: object) -> Hashable:
    return value if type(value) is str else id(value)


@attrs.frozen
class Fixed:
    """A value that takes no words, such as `None`, a dtype or a function."""

    value: Any = attrs.field(eq=_identity)  # pyright: ignore[reportUnknownVariableType]


@attrs.frozen
class ArrayForm:
    dtype: DType
    #: For each length and then each stride, whether it is certainly 1.
    ones: tuple[bool, ...]
    owner: Hashable
    is_writable: bool


Form: TypeAlias = "Kinds | ArrayForm | Fixed | tuple[Form, ...]"


def form_of(value: Any) -> Form:
    if isinstance(value, Number):
        return value.kinds
    if isinstance(value, ArrayView):
        ones = tuple(each.known == 1 for each in (*value.shape, *value.strides))
        return ArrayForm(value.dtype, ones, value.owner, value.is_writable)
    return tuple(map(form_of, value)) if is_tuple(value) else Fixed(value)


def _joined(a: Form, b: Form) -> Form:
    if isinstance(a, frozenset) and isinstance(b, frozenset):
        return a | b
    if isinstance(a, tuple) and isinstance(b, tuple) and len(a) == len(b):
        return tuple(map(_joined, a, b))
    if (
        isinstance(a, ArrayForm)
        and isinstance(b, ArrayForm)
        and (a.dtype, len(a.ones)) == (b.dtype, len(b.ones))
    ):
        ones, owner = tuple(map(min, a.ones, b.ones)), a.owner if a.owner == b.owner else None
        return ArrayForm(a.dtype, ones, owner, a.is_writable and b.is_writable)
    return a if a == b else Fixed(UNBOUND)


def dtypes_of(form: Form) -> list[DType]:
    """Those of its words."""
    if isinstance(form, frozenset):
        return [numbers.holder(form), I64]
    if isinstance(form, ArrayForm):
        return [I64] * (2 + len(form.ones))
    return [x for each in form for x in dtypes_of(each)] if isinstance(form, tuple) else []


def words_of(value: Any, form: Form) -> list[Value]:
    if isinstance(form, frozenset):
        return [numbers.widened(value, form).value, value.tag]
    if isinstance(form, ArrayForm):
        return [value.address, value.buffer, *value.shape, *value.strides]
    pairs = zip(value, form, strict=True) if isinstance(form, tuple) else ()
    return [word for pair in pairs for word in words_of(*pair)]


def rebuilt(form: Form, words: Iterator[Value]) -> Any:
    if isinstance(form, frozenset):
        value, tag = next(words), next(words)
        return Number(value, form, tag) if len(form) > 1 else numbers.number(value, *form)
    if isinstance(form, ArrayForm):
        address, buffer, one = next(words), next(words), active.get().as_index(1)
        sizes = tuple(one if is_one else x for is_one, x in zip(form.ones, words, strict=False))
        shape, strides = sizes[: len(sizes) // 2], sizes[len(sizes) // 2 :]
        return ArrayView(form.dtype, shape, strides, address, buffer, form.owner, form.is_writable)
    return tuple([rebuilt(each, words) for each in form]) if isinstance(form, tuple) else form.value


class Meeting:
    """A place where paths meet. Each stores its variables, which are loaded after."""

    def __init__(self, names: Sequence[str], forms: dict[str, Form]) -> None:
        """`forms` outlasts this pass over the function, so the next one starts from them."""
        self._names, self._forms = names, forms
        self._variables: dict[tuple[str, Form], list[Variable]] = {}
        self.is_reached = False

    def store(self, values: Mapping[str, Any]) -> None:
        for name in self._names:
            new = form_of(value := stored(values.get(name, UNBOUND)))
            form = _joined(old := self._forms.get(name, new), new)
            active.get().is_stale |= self.is_reached and form != old
            self._forms[name] = form
            for variable, word in zip(self._places(name), words_of(value, form), strict=True):
                variable.set(word)
        self.is_reached = True

    def load(self) -> dict[str, Any]:
        return {
            name: rebuilt(self._forms[name], iter([each.get() for each in self._places(name)]))
            for name in self._names
        }

    def _places(self, name: str) -> list[Variable]:
        if (key := (name, self._forms[name])) not in self._variables:
            self._variables[key] = list(map(active.get().lasting, dtypes_of(key[1])))
        return self._variables[key]


def packed(value: Any, words: list[bytes], arrays: list[Any]) -> Form:
    """The form of an argument. It adds its words, and its arrays, to the lists."""
    if numbers.is_number(value):
        words += [np.array(value).tobytes().ljust(8), bytes(8)]
        return frozenset([kind_of(value)])
    if is_tuple(value):
        return tuple([packed(each, words, arrays) for each in value])
    if value is None or issubclass(kind_of(value), str | type | np.dtype):
        return Fixed(value)
    x: Any = value
    if kind_of(value) is not np.ndarray or x.dtype.type not in KINDS or not x.ndim:
        raise Untranslatable("an argument is neither a number nor an array of real ones")
    if not (x.dtype.isnative and x.flags.aligned and (x.flags.forc or not x.flags.writeable)):
        raise Untranslatable("an argument has an unusual layout")
    sizes = (*x.shape, *(stride // x.itemsize for stride in x.strides))
    words.append(np.array([x.ctypes.data, -1, *sizes], I64).tobytes())
    arrays.append(x)
    return ArrayForm(x.dtype, tuple(each == 1 for each in sizes), -len(arrays), x.flags.writeable)


def unpacked(form: Form, words: Iterator[Any], memory: object) -> Any:
    """A result, from words that are int64. Its arrays keep `memory` alive."""
    if isinstance(form, frozenset):
        value = np.frombuffer(next(words).tobytes(), numbers.holder(form))[0]
        kind: Any = KINDS[int(next(words))]
        return kind(value)
    if isinstance(form, ArrayForm):
        address, _, *sizes = (int(next(words)) for _ in dtypes_of(form))
        rank = len(sizes) // 2
        interface = {
            "version": 3,
            "data": (address, False),
            "typestr": form.dtype.str,
            "shape": tuple(sizes[:rank]),
            "strides": tuple(each * form.dtype.itemsize for each in sizes[rank:]),
        }
        return np.asarray(types.SimpleNamespace(__array_interface__=interface, memory=memory))
    if isinstance(form, tuple):
        return tuple([unpacked(each, words, memory) for each in form])
    return form.value
