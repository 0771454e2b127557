"""Nested blocks of C, in which each expression is computed once, as far out as it can be."""

import contextlib
import itertools
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import NamedTuple


class Scope:
    """A block. It joins its parent when closed, so what the parent gains meanwhile precedes it."""

    def __init__(self, parent: "Scope | None" = None) -> None:
        self.lines: list[str] = []
        self.depth: int = parent.depth + 1 if parent else 0
        self._numbers: Iterator[int] = parent._numbers if parent else itertools.count()
        self._defined: dict[tuple[str, str], Term] = {}

    def add(self, *lines: str) -> None:
        self.lines += lines

    def name(self, stem: str) -> str:
        return f"{stem}{next(self._numbers)}"

    def define(self, ctype: str, expression: str, stem: str = "v") -> "Term":
        """A constant that holds `expression`."""
        term = self._defined.get((ctype, expression))
        if term is None:
            term = self._defined[ctype, expression] = Term(self.name(stem), self)
            self.add(f"const {ctype} {term} = {expression};")
        return term

    def variable(self, ctype: str, initial: str, stem: str) -> str:
        name = self.name(stem)
        self.add(f"{ctype} {name} = {initial};")
        return name

    def array(self, ctype: str, length: int, stem: str) -> str:
        name = self.name(stem)
        self.add(f"{ctype} {name}[{length}] __attribute__((aligned(64)));")
        return name

    @contextlib.contextmanager
    def block(self, header: str) -> Generator["Scope"]:
        inner = Scope(self)
        yield inner
        self.add(f"{header} {{", *indented(inner.lines), "}")

    @contextlib.contextmanager
    def branches(self, condition: str) -> Generator[tuple["Scope", "Scope"]]:
        then, otherwise = Scope(self), Scope(self)
        yield then, otherwise
        self.add(f"if ({condition}) {{", *indented(then.lines))
        self.add("} else {", *indented(otherwise.lines), "}")

    @contextlib.contextmanager
    def loop(
        self, start: object, stop: object, step: object = 1, hint: str = ""
    ) -> Generator["Term"]:
        """A loop's counter, whose scope is the loop's body."""
        name = self.name("i")
        header = f"{hint} for (Index {name} = {start}; {name} < {stop}; {name} += {step})"
        with self.block(header.lstrip()) as body:
            yield Term(name, body)


class Term(NamedTuple):
    """A C expression, and the outermost block in which it means something."""

    text: str
    scope: Scope

    def __str__(self) -> str:
        return self.text


@contextlib.contextmanager
def blocks(scope: Scope, length: str, block: object) -> Generator[tuple[Term, Term]]:
    """A loop over `length` in blocks: the start and the count of each."""
    with scope.loop(0, length, block) as start:
        yield start, start.scope.define("Index", f"LESSER({block}, {length} - {start})", "count")


def indented(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def innermost(scopes: Iterable[Scope]) -> Scope:
    return max(scopes, key=lambda scope: scope.depth)


def unravel(flat: Term, lengths: Sequence[object]) -> list[Term]:
    """The coordinates of a position in C order."""
    coordinates: list[Term] = []
    for length in reversed(lengths[1:]):
        whole = flat.scope.define("Index", f"(Count){flat} / (Count){length}", "x")
        coordinates.append(flat.scope.define("Index", f"{flat} - {whole} * {length}", "x"))
        flat = whole
    return [flat, *reversed(coordinates)][: len(lengths)]


def power_of_two(least: int) -> int:
    """The smallest that is at least `least`."""
    return 1 << max(least - 1, 0).bit_length()
