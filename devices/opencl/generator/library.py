"""The C functions that kernels call, each included only where it is used.

In the `.cl` files, a paragraph is one function. `name_float` is for one type and `name_T` for all
the others. In either, and in a row of the elementwise table, a call of `name` means the version
for the same type if there is one, and otherwise OpenCL's own.
"""

import functools
import re
from pathlib import Path

import attrs

from ....workloads import erf

_BITS = {"char": 8, "short": 16, "int": 32, "long": 64, "float": 32, "double": 64}
_TYPED_NAME = re.compile(r"(\w+)_(u?(?:char|short|int|long)|float|double)")
_CALL = re.compile(r"(?<![\w.])([a-z]\w*)\(")
_PLACEHOLDER = re.compile(r"\b(?:T|U|BITS|VECTOR|ERF_SINGLE|ERF_DOUBLE)\b")
_OPEN_LOOP = re.compile(r"(?<!UNROLL )\bfor \(")


@attrs.frozen
class Function:
    name: str
    source: str
    callees: tuple["Function", ...]
    #: Whether a compiler can vectorise a loop that calls it.
    vectorises: bool


@functools.cache
def read(filename: str) -> str:
    return Path(__file__).with_name(filename).read_text(encoding="utf-8")


class Library:
    """The functions of some `.cl` files, later ones replacing earlier ones."""

    def __init__(self, *filenames: str) -> None:
        self._templates: dict[str, str] = {}
        for filename in filenames:
            for paragraph in read(filename).split("\n\n"):
                if found := re.search(r"^INLINE \w+ (\w+)\(.*", paragraph, re.M | re.S):
                    self._templates[found[1]] = found[0].rstrip()
        # Any thread may fill this in: the worst outcome is an equal function made twice.
        self._made: dict[tuple[str, str | None], Function] = {}

    def find(self, name: str) -> Function | None:
        """The function of this full name, such as `exp_float`."""
        template = self._templates.get(name)
        if template is None and (typed := _TYPED_NAME.fullmatch(name)):
            template = self._templates.get(f"{typed[1]}_T")
        return None if template is None else self.make(name, template)

    def make(self, name: str, template: str) -> Function:
        """A function from a definition like those in the files."""
        if (name, template) not in self._made:
            self._made[name, template] = self._instantiate(name, template)
        return self._made[name, template]

    def _instantiate(self, name: str, template: str) -> Function:
        typed = _TYPED_NAME.fullmatch(name)
        ctype = typed[2] if typed else "float"
        signature, body = _specialise(template, ctype).split("{", 1)
        callees: list[Function] = []
        foreign: list[str] = []

        def resolve(call: re.Match[str]) -> str:
            callee = self.find(f"{call[1]}_{ctype}") or self.find(call[1])
            if callee:
                callees.append(callee)
                return f"{callee.name}("
            if not call[1].startswith(("as_", "vload", "vstore")):
                foreign.append(call[1])
            return call[0]

        body = _CALL.sub(resolve, body)
        vectorises = not (foreign or _OPEN_LOOP.search(body)) and all(
            callee.vectorises for callee in callees
        )
        source = signature.replace("_T(", f"_{ctype}(") + "{" + body
        return Function(name, source, tuple(callees), vectorises)


def _specialise(template: str, ctype: str) -> str:
    bits = _BITS[ctype.removeprefix("u")]
    suffix = "f" if ctype == "float" else ""
    meanings = {
        "T": ctype,
        "U": "ulong" if bits == 64 else "uint",
        "BITS": str(bits),
        "VECTOR": f"{ctype}16",
        "ERF_SINGLE": ", ".join(map(str, erf.SINGLE)),
        "ERF_DOUBLE": ", ".join(map(str, erf.DOUBLE)),
    }

    def horner(found: re.Match[str]) -> str:
        x, *coefficients = (word.strip() for word in found[1].split(","))
        literals = [coefficient + suffix for coefficient in coefficients]
        return functools.reduce(lambda total, literal: f"fma({total}, {x}, {literal})", literals)

    source = _PLACEHOLDER.sub(lambda found: meanings[found[0]], template)
    source = re.sub(r"BUILTIN\((\w+)\)", rf"__builtin_\1{suffix}", source)
    return re.sub(r"HORNER\(([^)]*)\)", horner, source)


@functools.cache
def library(for_cpu: bool) -> Library:
    for_cpus = ["cpu_functions.cl", "cpu_angles.cl", "cpu_transposes.cl"]
    return Library("functions.cl", *for_cpus * for_cpu)
