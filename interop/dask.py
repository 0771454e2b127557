"""Pipelines on Dask arrays, with one scheduler in each worker (the `dask` extra)."""

import asyncio
import atexit
import functools
import pickle
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, cast

from ..devices.cpu.cpu_entry import Cpu
from ..devices.opencl.opencl_entry import OpenCL
from ..errors import ValidationError
from ..scheduler.blocking import BlockingScheduler
from .extras import require

if TYPE_CHECKING:
    from dask.array.core import Array as DaskArray

__all__ = ["SchedulerPlugin", "current_scheduler", "map_blocks"]

_dask, _dask_array = require("dask", "dask"), require("dask.array", "dask")
_distributed, _cloudpickle = require("distributed", "dask"), require("cloudpickle", "dask")

#: Work that pickles to more than this, as a model does, goes to each worker once, not in each task.
_LARGEST_IN_A_TASK = 1 << 16


class SchedulerPlugin(_distributed.WorkerPlugin):
    """Keeps one scheduler in each worker: `client.register_plugin(SchedulerPlugin())`.

    Workers that join later get one too. The arguments are `BlockingScheduler`'s, for each worker.
    """

    name = "treadle"

    def __init__(
        self, devices: Sequence[Cpu | OpenCL] | None = None, memory_limit: int | None = None
    ) -> None:
        self._devices = devices
        self._memory_limit = memory_limit
        self.scheduler: BlockingScheduler | None = None

    # Both run on the worker's event loop, which must go on sending heartbeats.
    async def setup(self, worker: object) -> None:
        self.scheduler = await asyncio.to_thread(
            BlockingScheduler, self._devices, self._memory_limit
        )

    async def teardown(self, worker: object) -> None:
        scheduler, self.scheduler = self.scheduler, None
        if scheduler is not None:
            await asyncio.to_thread(scheduler.close)


def current_scheduler() -> BlockingScheduler:
    """For use in a task: its worker's scheduler or, without the plugin, one for the process."""
    try:
        plugin = _distributed.get_worker().plugins.get(SchedulerPlugin.name)
    except ValueError:  # one of Dask's local schedulers is running the task
        plugin = None
    if plugin is None:
        with _opening:
            return _process_scheduler()
    if plugin.scheduler is None:
        raise ValidationError("this worker's SchedulerPlugin isn't open: see the worker's log")
    return plugin.scheduler


# Tasks run on many threads, and `functools.cache` would let each of them open a scheduler.
_opening = threading.Lock()


@functools.cache
def _process_scheduler() -> BlockingScheduler:
    scheduler = BlockingScheduler()
    atexit.register(scheduler.close)
    return scheduler


def map_blocks(
    work: Callable[..., Any], *args: Any, device: str | Sequence[str] | None = None, **options: Any
) -> "DaskArray":
    """`dask.array.map_blocks`, with each block run by `current_scheduler()`.

    `work` is a pipeline, graph, workload or model with one output. `device` is as in `run`. Other
    keywords are Dask's (`dtype`, `chunks`, `drop_axis`, ...), which hands `work` any others.
    """
    if not callable(work):
        raise ValidationError(f"work must be a pipeline or a function, not {work!r}")

    def plainly(*blocks: Any, **keywords: Any) -> Any:
        return _only_output(work(*blocks, **keywords))

    # Dask learns the result's type by calling the work on tiny arrays, which needs no scheduler.
    like = _dask_array.map_blocks(plainly, *args, **(options | {"name": False}))
    shipped = _cloudpickle.dumps(work)
    if len(shipped) > _LARGEST_IN_A_TASK:
        name = f"treadle-work-{_dask.base.tokenize(shipped)}"
        shipped = _dask.delayed(_LargeWork(shipped), name=name, traverse=False)
    if "name" not in options:
        options.setdefault("token", getattr(work, "__name__", "treadle"))
    options |= {"dtype": like.dtype, "meta": _dask_array.utils.meta_from_array(like)}
    return _dask_array.map_blocks(_run_block, *args, _work=shipped, _device=device, **options)


class _LargeWork:
    """Pickled work, which is loaded once in each process and let go when Dask lets go of it."""

    def __init__(self, pickled: bytes) -> None:
        self._pickled = pickled

    def __reduce__(self) -> tuple[Any, ...]:
        return _LargeWork, (self._pickled,)

    def __sizeof__(self) -> int:
        return len(self._pickled)

    @functools.cached_property
    def loaded(self) -> Callable[..., Any]:
        """Kept, so that a model's weights stay on the device from one block to the next."""
        return pickle.loads(self._pickled)


def _run_block(*blocks: Any, _work: bytes | _LargeWork, _device: Any, **keywords: Any) -> Any:
    loaded = _load_small(_work) if isinstance(_work, bytes) else _work.loaded
    work = functools.partial(loaded, **keywords)
    return _only_output(current_scheduler().run(work, *blocks, device=_device))


def _only_output(result: Any) -> Any:
    if not isinstance(result, tuple | list | dict):
        return result
    several = cast(Any, result)
    if len(several) != 1:
        raise ValidationError(
            f"map_blocks makes one array, but the work has {len(several)} outputs:"
            " wrap it in a pipeline that returns one"
        )
    return next(iter(several.values() if hasattr(several, "values") else several))


@functools.lru_cache(maxsize=8)
def _load_small(pickled: bytes) -> Callable[..., Any]:
    """Cached, so that the blocks share one plan."""
    return pickle.loads(pickled)
