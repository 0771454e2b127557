"""The kernel for a Python function and the forms of its arguments."""

import types
from collections.abc import Sequence
from contextvars import Context
from typing import NamedTuple

from .. import ir, operations
from ..printers.llvm import print_llvm
from ..target import Target
from .arrays import stored
from .expressions import Findings
from .forms import Form, dtypes_of, form_of, rebuilt, words_of
from .nest import DONE, Nest, Untranslatable, active
from .source import Guard
from .statements import Frame

_MOST_PASSES = 8
#: What Python and NumPy raise for a call, a dtype, an axis or a constant that is wrong.
_MISTAKES = (TypeError, ValueError, LookupError, AttributeError, ArithmeticError, SyntaxError)


class ArgumentForms(NamedTuple):
    #: Of the positional arguments, and then of the keywords.
    forms: tuple[Form, ...]
    keywords: tuple[str, ...]
    is_in_c_order: bool


class Translation(NamedTuple):
    source: str
    result: Form
    guards: Sequence[Guard]


def translate(
    function: types.FunctionType, signature: ArgumentForms, target: Target
) -> Translation:
    """Passes over the function until its variables' forms are settled."""
    findings = Findings(line=f"{function.__code__.co_filename}:{function.__code__.co_firstlineno}")
    for _ in range(_MOST_PASSES):
        nest = Nest(target)
        try:
            result = Context().run(_write, nest, Frame(function, findings, ()), signature)
            if not nest.is_stale:
                return Translation(print_llvm(nest), result, [*findings.guards.values()])
        except RecursionError:
            raise Untranslatable(f"{findings.line}: it is nested too deeply") from None
        except (Untranslatable, *_MISTAKES) as error:
            if not nest.is_stale:
                raise Untranslatable(f"{findings.line}: {error}") from error
    raise Untranslatable(f"{findings.line}: its variables keep changing their types")


def _write(nest: Nest, frame: Frame, signature: ArgumentForms) -> Form:
    active.set(nest)
    words = [nest.parameter(ir.Type(dtype)) for dtype in dtypes_of(signature.forms)]
    values, names = rebuilt(signature.forms, iter(words)), signature.keywords
    count = len(values) - len(names)
    result = stored(frame.run(values[:count], dict(zip(names, values[count:], strict=True))))
    if nest.reshapes and (nest.reorders or not signature.is_in_c_order):
        raise Untranslatable("whether a reshape is a view depends on NumPy's layouts")
    form = form_of(result)
    for place, word in enumerate(words_of(result, form), 1):
        bits = operations.to_store(word, word.dtype)
        nest.store((nest.words + place).bitcast(bits.dtype), bits)
    nest.finish(DONE)
    return form
