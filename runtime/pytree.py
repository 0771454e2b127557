"""Pytrees: walking and rebuilding the nested containers in arguments and results.

A walk enters tuples, lists, deques, sets and dicts with their subclasses, dicts' views, and
partials. It enters dataclasses, attrs classes, namespaces, and mappings and sequences that are
written in Python through their attributes, so none of their own code runs. Anything else is a leaf.
"""

import contextlib
import dataclasses
import enum
import functools
import itertools
import operator
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, KeysView, Mapping, Sequence, ValuesView
from typing import Any, TypeAlias, cast

import attrs

from .cache import per_class

#: Atoms: the immutable types that contain nothing. A walk skips them.
ATOMS = frozenset([int, float, str, bytes, bool, complex, type(None)])
#: What a container holds, by position or by name.
Contents: TypeAlias = list[Any] | dict[Any, Any]
#: `type`, without the type checker's guesses about the value.
kind_of: Callable[[Any], Any] = cast(Any, type)

# Far beyond real arguments, and well within the interpreter's stack.
_MAX_DEPTH = 100
# A container with more rows of atoms than this is treated as data, and not walked row by row.
_MAX_ROWS = 1000
# These libraries' channels and scopes are dataclasses, but a copy of one wouldn't work.
_EVENT_LOOPS = ("trio", "anyio")


class Leaf:
    """The base of attrs classes that a walk doesn't enter."""

    __slots__ = ()


@per_class
def _slots_of(kind: Any) -> dict[str, Any]:
    return {
        name: slot
        for each in kind.__mro__
        if "__slots__" in each.__dict__
        for name, slot in each.__dict__.items()
        if isinstance(slot, types.MemberDescriptorType)
    }


@per_class
def _has_dict(kind: Any) -> bool:
    return any("__dict__" in each.__dict__ for each in kind.__mro__)


def attributes_of(owner: Any) -> dict[str, Any]:
    """An object's own attributes, in a new dict. None of its code runs."""
    kind = kind_of(owner)
    found: dict[str, Any] = dict(owner.__dict__) if _has_dict(kind) else {}
    for name, slot in _slots_of(kind).items():
        with contextlib.suppress(AttributeError):  # it is unset
            found[name] = slot.__get__(owner)
    return found


class ContainerType:
    """How to read and rebuild one type of container, without calling its constructor or setters."""

    #: Whether it can't be changed itself, but shows the changes to another container.
    is_view = False

    def __init__(self, kind: Any, base: Any, is_mutable: bool = True) -> None:
        self.kind, self.base, self.is_mutable = kind, base, is_mutable
        self._slots = _slots_of(kind)

    def contents(self, container: Any) -> Contents:
        """The container's members, in a new list or dict."""
        raise NotImplementedError

    def build(self, like: Any, contents: Any) -> Any:
        """A container like this one, with other contents."""
        raise NotImplementedError

    def put(self, container: Any, key: Any, member: Any) -> None:
        """Sets one member of a container whose contents are a dict."""
        raise NotImplementedError

    def drop(self, container: Any, key: Any) -> None:
        raise NotImplementedError

    def set_attribute(self, container: Any, name: str, value: Any) -> None:
        if name in self._slots:
            self._slots[name].__set__(container, value)
        else:
            container.__dict__[name] = value

    def _with_attributes_of(self, like: Any, built: Any) -> Any:
        if self.kind is not self.base:
            for name, value in attributes_of(like).items():
                self.set_attribute(built, name, value)
        return built


class _Items(ContainerType):
    def contents(self, container: Any) -> Contents:
        return list(self.base.__iter__(container))

    def build(self, like: Any, contents: Any) -> Any:
        if hasattr(self.kind, "n_fields"):  # a named tuple that is written in C
            return self.kind(contents)
        built = self.base.__new__(self.kind, contents)  # which only the immutable ones read
        if self.is_mutable:
            limit = (like.maxlen,) if hasattr(self.base, "maxlen") else ()
            self.base.__init__(built, contents, *limit)
        return self._with_attributes_of(like, built)


class _Dict(ContainerType):
    def contents(self, container: Any) -> Contents:
        return container.copy() if self.kind is dict else dict(self.base.items(container))

    def build(self, like: Any, contents: Any) -> Any:
        if self.base is types.MappingProxyType:
            return self.kind(dict(contents))
        built = self.base.__new__(self.kind)
        for key, member in contents.items():
            self.put(built, key, member)
        if hasattr(self.base, "default_factory"):
            built.default_factory = like.default_factory
        if self.kind.__dictoffset__ and like.__dict__ is like:  # it serves as its own attributes
            object.__setattr__(built, "__dict__", built)
        elif self.kind is not self.base:
            for name, value in attributes_of(like).items():
                is_mirror = name in contents and self.base.get(like, name) is value
                self.set_attribute(built, name, contents[name] if is_mirror else value)
        return built

    def put(self, container: Any, key: Any, member: Any) -> None:
        self.base.__setitem__(container, key, member)

    def drop(self, container: Any, key: Any) -> None:
        self.base.__delitem__(container, key)


class _Record(ContainerType):
    def contents(self, container: Any) -> Contents:
        return attributes_of(container)

    def build(self, like: Any, contents: Any) -> Any:
        built = self.base.__new__(self.kind)
        for name, member in contents.items():
            self.set_attribute(built, name, member)
        return built

    def put(self, container: Any, key: Any, member: Any) -> None:
        self.set_attribute(container, key, member)

    def drop(self, container: Any, key: Any) -> None:
        object.__delattr__(container, key)


class _DictView(ContainerType):
    is_view = True

    def contents(self, container: Any) -> Contents:
        return list(container)

    def build(self, like: Any, contents: Any) -> Any:
        mapping: Any = dict if self.kind is self.base else OrderedDict
        if issubclass(self.kind, KeysView):
            return mapping.fromkeys(contents).keys()
        is_values = issubclass(self.kind, ValuesView)
        return mapping(enumerate(contents)).values() if is_values else mapping(contents).items()


class _Partial(ContainerType):
    def contents(self, container: Any) -> Contents:
        return [container.func, container.args, container.keywords]

    def build(self, like: Any, contents: Any) -> Any:
        function, args, keywords = contents
        built = self.base.__new__(self.kind, function, *args, **keywords)
        built.__dict__.update(like.__dict__)
        return built


_BUILT_IN: dict[Any, tuple[type[ContainerType], bool]] = {
    **dict.fromkeys([tuple, frozenset], (_Items, False)),
    **dict.fromkeys([list, deque, set], (_Items, True)),
    **dict.fromkeys([dict, OrderedDict, defaultdict, types.MappingProxyType], (_Dict, True)),
    **{kind_of(getattr({}, view)()): (_DictView, False) for view in ("keys", "values", "items")},
    types.SimpleNamespace: (_Record, True),
    functools.partial: (_Partial, False),
}


@per_class
def node_for(kind: Any) -> ContainerType | None:
    """The `ContainerType` for a type of container, or `None` for a leaf.

    A type with a finalizer is a leaf, because a copy would run the finalizer too.
    """
    if issubclass(kind, Leaf | enum.Enum) or hasattr(kind, "__del__"):
        return None
    for base in kind.__mro__[:-1]:
        if base in _BUILT_IN:
            node, is_mutable = _BUILT_IN[base]
            return node(kind, base, is_mutable)
        if isinstance(base.__dict__.get("__new__"), types.BuiltinFunctionType):
            return None  # it keeps state that attributes don't show
    if str(kind.__module__).partition(".")[0] in _EVENT_LOOPS:
        return None
    if dataclasses.is_dataclass(kind):
        return _Record(kind, object, not cast(Any, kind).__dataclass_params__.frozen)
    if attrs.has(kind):
        return _Record(kind, object, kind.__setattr__ is not _Frozen.__setattr__)
    is_namespace = any(base.__name__ == "Namespace" for base in kind.__mro__)
    return _Record(kind, object) if is_namespace or issubclass(kind, Mapping | Sequence) else None


@attrs.frozen
class _Frozen:
    """A sample frozen class, whose `__setattr__` all of attrs' frozen classes share."""


def contents_of(value: Any) -> Contents | None:
    """A container's members, or `None` for a leaf."""
    node = node_for(kind_of(value))
    return None if node is None else node.contents(value)


def members_of(contents: Contents) -> Collection[Any]:
    return contents.values() if isinstance(contents, dict) else contents


class Walk:
    """Converts the leaves of trees, and copies the containers in which one changed."""

    __slots__ = ("_convert", "_must_copy", "_shares", "mapped")

    def __init__(
        self,
        convert: Callable[[Any], Any],
        must_copy: Callable[[Any], bool] | None = None,
        shares: bool = True,
    ) -> None:
        """`must_copy` is asked of each mutable container, before that is read.

        With `shares`, a container that is met again gives the same result without another visit.
        """
        self._convert, self._must_copy, self._shares = convert, must_copy, shares
        #: Each container visited and its result, by the container's id.
        self.mapped: dict[int, tuple[Any, Any]] = {}

    def map(self, tree: Any, depth: int = 0) -> Any:
        kind = kind_of(tree)
        if kind in ATOMS:
            return tree
        if (node := node_for(kind)) is None:
            return self._convert(tree)
        if (known := self.mapped.get(id(tree))) is not None:
            return known[1]
        if depth > _MAX_DEPTH:
            return tree
        self.mapped[id(tree)] = tree, tree  # for a container that holds itself
        must_copy = self._must_copy
        is_copied = must_copy is not None and (must_copy(tree) if node.is_mutable else node.is_view)
        contents = node.contents(tree)
        if not is_bare(members_of(contents)):
            for key, member in contents.items() if type(contents) is dict else enumerate(contents):
                if (mapped := self.map(member, depth + 1)) is not member:
                    contents[key], is_copied = mapped, True
        result = node.build(tree, contents) if is_copied else tree
        if self._shares:
            self.mapped[id(tree)] = tree, result
        else:
            del self.mapped[id(tree)]
        return result


def is_bare(members: Collection[Any]) -> bool:
    """Whether the members are all atoms, or a large table of atoms. It runs no loop in Python."""
    if ATOMS.issuperset(map(type, members)):
        return True
    if len(members) <= _MAX_ROWS:
        return False
    kinds = set(map(kind_of, members))
    if kinds != {dict} and not kinds <= {list, tuple}:
        return False
    rows = map(operator.methodcaller("values"), members) if dict in kinds else members
    return ATOMS.issuperset(map(type, itertools.chain.from_iterable(rows)))


def map_leaves(tree: Any, convert: Callable[[Any], Any]) -> Any:
    """The tree with its leaves converted. What doesn't change stays the same object."""
    return Walk(convert).map(tree)


def copy_tree(tree: Any, convert: Callable[[Any], Any] = lambda leaf: leaf) -> Any:
    """As `map_leaves`, but no mutable container is shared, with the tree or within the copy."""
    return Walk(convert, lambda _: True, shares=False).map(tree)


def leaves_of(tree: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(tree, lambda leaf: found.append(leaf) or leaf)
    return found


@attrs.frozen
class Slot(Leaf):
    """A placeholder in a `Template`, for the value at `index`."""

    index: int


@attrs.frozen
class Template:
    """A pytree of `Slot`s. Calling it returns a copy with a value in each."""

    layout: Any

    def __call__(self, values: Sequence[Any]) -> Any:
        return copy_tree(
            self.layout, lambda leaf: values[leaf.index] if type(leaf) is Slot else leaf
        )
