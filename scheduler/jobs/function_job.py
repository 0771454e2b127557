"""The job of a plain function: one call on a host executor."""

from typing import Any

from ...runtime.completion import drive
from ..leaves import ATOMS
from ..options import Options
from ..services import Services
from .arguments import resolve
from .calling import (
    FunctionCall,
    call_with_arrays,
    call_with_handles,
    held_by,
)
from .state import JobState


class FunctionJob(JobState):
    """It is claimed only when a worker takes it, so it can be cancelled or promoted until then."""

    __slots__ = ("_arguments", "_call", "_is_queued")

    def __init__(
        self, core: Services, name: str, options: Options, call: FunctionCall, is_named: bool
    ) -> None:
        """`is_named` says that the caller gets a `Job`, which later jobs may depend on."""
        JobState.__init__(self, core, name, options.priority)
        self._call: FunctionCall | None = call
        self._is_queued = False
        self.keeps_locals = not is_named  # a `Job` would be in a cycle with them
        #: The call drops its own too soon for `locate`: before its writes are back on a device.
        self._arguments = arguments = call.arguments
        if arguments is None:
            self.is_in_log = is_named
        else:
            self.needs, self.exports = arguments.needs, arguments.exports
            self.out, self.out_at_submit = options.out, arguments.out
            self.is_writer = bool(arguments.written or arguments.outs)

    def begin(self) -> None:
        if (call := self._call) is None:
            return
        if (self.needs or self.poisoned) and self.obstacle():
            self.start()
        else:
            self._is_queued = True
            call.executor.workers.push(self.start, self.priority)

    def locate(self) -> None:
        if (arguments := self._arguments) is not None:
            self.reads, self.writes = arguments.regions()

    def promoted(self) -> None:
        if self._is_queued:
            self.begin()
        super().promoted()

    def let_go(self) -> None:
        if self._is_queued and self._call is not None:
            self._call.executor.workers.withdraw(self.start, self.priority)
        self._call = self._arguments = None

    def run(self) -> None:
        self._is_queued = False
        value = error = None
        try:
            value = self._invoke()
        except BaseException as raised:
            error = raised
        if value is not _LATER:
            self.conclude(value, error)
        del error  # its traceback holds this frame

    def _invoke(self) -> Any:
        """A frame of its own, so that the arguments have been let go when the job settles."""
        call = self._call
        assert call is not None
        args = call.args
        if self.needs:
            args = [resolve(each) if type(each) not in ATOMS else each for each in args]
        if call.arguments is None or (
            not call.kwargs and self.out is None and ATOMS.issuperset(map(type, args))
        ):
            return call.executor.invoke(self, call.context, call.function, args, call.kwargs, ())
        if held_by(call):
            self.keeps_locals = False  # the owner of imported memory may want to close it at once
            drive(call_with_handles(self, call), self.conclude)
            return _LATER
        return call_with_arrays(self, call, {})


_LATER = object()
