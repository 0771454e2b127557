"""Jobs, as users see them."""

from typing import Any, Generic, NoReturn, TypeVar

from ...memory.info import is_array
from ...memory.sources.producers import copy_of, is_producer
from ...runtime.completion import spawn
from ...runtime.pytree import Walk
from ..leaves import ATOMS, Promised, leaves_of, map_leaves
from ..tensors import Held
from .state import JobState

T = TypeVar("T", covariant=True)


class BaseJob(Promised):
    """All of a job but the spelling of its waits."""

    __slots__ = ("_path", "_state")

    def __init__(self, job_state: JobState, path: tuple[Any, ...] = ()) -> None:
        self._state = job_state
        self._path = path

    @property
    def done(self) -> bool:
        """Whether it has ended, in any way. If so, it touches no memory any more."""
        return self._state.is_done

    def cancel(self) -> None:
        """Stops it, and the jobs that depend on it, unless it is done.

        A running function finishes first, and a built-in workload its current tile.
        """
        self._state.cancel()

    def __iter__(self) -> NoReturn:
        raise TypeError("a job can't be unpacked: use job[0], job[1], or unpack its result")

    def __repr__(self) -> str:
        job_state = self._state
        state = "pending" if not self.done else "done" if job_state.failure is None else "failed"
        return f"<Job {job_state.name}{''.join(f'[{key!r}]' for key in self._path)}, {state}>"

    async def _wait(self) -> None:
        job_state = self._state
        core = job_state.core
        if (device := job_state.culprit) and not (job_state.is_done or core.system.is_forked):
            device.poll(job_state)
        if job_state.is_done:
            await core.frontend.raise_if_cancelled()
            if core.frontend.is_pause_due():
                await core.frontend.pause()
        else:
            if core.system.is_forked:
                core.system.check_open()
            core.check_caller()
            core.system.check_can_wait_for(job_state)
            await core.frontend.wait(job_state.completion)

    async def _result(self) -> Any:
        await self._wait()
        return follow(await _deliver(self._state), self._path)


class Job(BaseJob, Generic[T]):
    """Submitted work. As an argument of another job, it stands for its result."""

    __slots__ = ()

    async def wait(self) -> None:
        """Waits until it is done, without raising its error. Cancelling only stops the waiting."""
        await self._wait()

    async def result(self) -> T:
        """Its result, or its error. Cancelling only stops the waiting."""
        return await self._result()

    def __getitem__(self, key: Any) -> "Job[Any]":
        """The same job, standing for one of its outputs."""
        return Job(self._state, (*self._path, key))


def state_of(job: BaseJob) -> tuple[JobState, tuple[Any, ...]]:
    return job._state, job._path  # pyright: ignore[reportPrivateUsage]


def follow(value: Any, path: tuple[Any, ...]) -> Any:
    for key in path:
        value = value[key]
    return value


async def _deliver(job_state: JobState) -> Any:
    """Hands a settled job's result to the user, who may change it from now on."""
    if job_state.failure is not None:
        job_state.failure.raise_()
    if job_state.out is not None:
        return job_state.out
    if job_state.is_delivered:
        return job_state.received
    core, value = job_state.core, job_state.value
    if job_state.has_held:
        held = [leaf for leaf in leaves_of(value) if type(leaf) is Held]
        for fetch in [spawn(each.extent.storage.settle_on_host()) for each in held]:
            await core.frontend.wait(fetch)
            fetch.unwrap()
        value = map_leaves(value, _as_array)
    if job_state.dependents and type(value) not in ATOMS:  # they must not see those changes
        await core.frontend.wait(copying := core.system.background.call(_copy, value))
        value = copying.unwrap()
    if not job_state.is_delivered:
        job_state.received, job_state.is_delivered = value, True
        if not job_state.dependents:
            job_state.value = value
    return job_state.received


def _copy(value: Any) -> Any:
    return Walk(_copied, must_copy=lambda _: True).map(value)


def _copied(leaf: Any) -> Any:
    if is_array(leaf):
        return leaf.copy(order="K")
    return copy_of(leaf) if is_producer(leaf) else leaf


def _as_array(leaf: Any) -> Any:
    if not isinstance(leaf, Held):
        return leaf
    storage = leaf.extent.storage
    return leaf.extent.view(storage.block_in(storage.system.host)).array()
