"""The options of one job."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypedDict, cast

import attrs

from ..devices.device import Device
from ..errors import ValidationError
from ..runtime.priority import Priority
from .leaves import Promised
from .planning.planner import Choice, Planner


class JobOptions(TypedDict, total=False):
    #: Jobs that must succeed first.
    after: Sequence[Promised] | Promised | None
    #: An array or handle, or a tuple or dict of them, to put the results in. The job returns it.
    out: Any
    #: The array or handle arguments that the work changes.
    writes: Sequence[Any] | None
    priority: Priority
    #: If false, raise `Busy` instead of waiting for room.
    wait: bool
    #: A name, or "opencl" for any such device; or a list, in order of preference.
    device: str | Device | Sequence[str | Device] | None


@attrs.define(eq=False, on_setattr=attrs.setters.NO_OP)
class Options:
    """`JobOptions`, checked as far as they can be without the arguments."""

    choice: Choice
    priority: Priority = Priority.MEDIUM
    wait: bool = True
    after: Sequence[Any] = ()
    out: Any = None
    writes: Sequence[Any] = ()
    #: Whether any of the last three is given.
    names_others: bool = False

    def check_suits_many_jobs(self, call: str) -> None:
        if self.out is not None or self.writes:
            raise ValidationError(
                f"out and writes name one job's arrays, so they don't go with {call}"
            )


def parse_options(given: Mapping[str, Any], planner: Planner) -> Options:
    options = Options(planner.anywhere)
    for name, value in given.items():
        if name == "out":
            options.out = value
            options.names_others |= value is not None
        elif name == "device":
            options.choice = planner.choice(value)
        elif name == "priority":
            options.priority = check_priority(value)
        elif name in ("after", "writes"):
            setattr(options, name, several := _several(value))
            options.names_others |= bool(several)
        elif name != "wait":
            raise ValidationError(
                f"{name!r} is not an option; they are {', '.join(JobOptions.__annotations__)}."
                f" To pass a keyword to the work, use functools.partial(work, {name}=...)"
            )
        elif isinstance(value, bool):
            options.wait = value
        else:
            raise ValidationError(f"wait must be True or False, not {value!r}")
    return options


def check_priority(priority: Any) -> Priority:
    if not isinstance(priority, Priority):
        raise ValidationError(f"priority must be td.Priority.HIGH, MEDIUM or LOW, not {priority!r}")
    return priority


def _several(value: Any) -> Sequence[Any]:
    if isinstance(value, list | tuple | set | frozenset):
        return tuple(cast("Iterable[Any]", value))
    return () if value is None else (value,)
