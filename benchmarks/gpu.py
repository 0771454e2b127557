"""A GPU's own paths: pinned and ordinary memory, resident data, and sharing work with the CPU.

`python benchmarks/gpu.py [link] [ordinary] [calls] [resident] [together]`
It needs PyTorch with CUDA.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import trio
from cases import CASES, check, floats, pipeline_of
from pipelines import GPU, awaitable, warm_up
from timing import describe_machine, geometric_mean, median_seconds, print_header, print_row

import treadle as td

NBYTES = 256 << 20
#: Jobs in one timed stream.
STREAM = 8


def link_alone(up: int, down: int) -> Callable[[], Any]:
    """PyTorch moving so many pinned bytes each way at once."""
    host = [torch.empty(n, dtype=torch.uint8).pin_memory() for n in (up, down)]
    device = [each.cuda() for each in host]
    streams = torch.cuda.Stream(), torch.cuda.Stream()

    def move() -> None:
        for stream, target, source in zip(
            streams, (device[0], host[1]), (host[0], device[1]), strict=True
        ):
            with torch.cuda.stream(stream):
                target.copy_(source, non_blocking=True)
        torch.cuda.synchronize()

    return awaitable(move)


async def filled(s: td.Scheduler, array: np.ndarray, exported: bool) -> td.ITensorHandle:
    handle = s.memory.allocate(array.shape, array.dtype)
    async with handle.map("w") as target:
        target[...] = array
    if exported:  # then no copy stays on the device, and every job has to upload it
        await handle.export()
    return handle


async def link(s: td.Scheduler) -> None:
    columns = "link alone, ms", "one job, ms", "of the link", "in a stream, ms", "of the link"
    print_header("pinned handles", *columns, "copies overlap")
    for name in "convert", "silu", "softmax", "gelu", "squared-error":
        work, arrays = pipeline_of(CASES[name]), CASES[name].arguments(NBYTES)
        handles = [await filled(s, array, exported=True) for array in arrays]
        one = functools.partial(s.run, work, *handles, device=GPU)

        async def stream(work: Any = work, handles: Any = handles) -> None:
            spread = td.pipeline(lambda arguments: work(*arguments))
            async with s.map(spread, [handles] * STREAM, device=GPU, ahead=3) as results:
                async for _ in results:
                    pass

        check(name, result := await one(), np.asarray(work(*arrays)))
        alone = link_alone(sum(each.nbytes for each in arrays), result.nbytes)
        del result
        times = await median_seconds({"link": alone, "one": one, "stream": stream}, 0.3, rounds=5)
        floor = times["link"]
        with s.profile() as profile:
            await one()
        shares = [(t * 1e3, f"{floor / t:.0%}") for t in (times["one"], times["stream"] / STREAM)]
        print_row(name, floor * 1e3, *shares[0], *shares[1], _overlap(profile))


def _overlap(profile: td.Profile) -> bool:
    uploads = [event for event in profile.events if event.name == "upload"]
    others = [event for event in profile.events if event.name == "download"]
    return any(up.start < each.end and each.start < up.end for up in uploads for each in others)


async def ordinary(s: td.Scheduler) -> None:
    sizes = 64 << 10, 1 << 20, 16 << 20, NBYTES
    print_header("ordinary arrays, held to the GPU, ms", *(f"{n >> 10:,} KiB" for n in sizes))
    for name in "convert", "silu", "softmax":
        work, cells = pipeline_of(CASES[name]), list[float]()
        for nbytes in sizes:
            arrays = CASES[name].arguments(nbytes)
            one = functools.partial(s.run, work, *arrays, device=GPU)
            await one()
            cells.append((await median_seconds({"one": one}, 0.15, rounds=3))["one"] * 1e3)
        print_row(name, *cells)


def _bare_launch() -> Callable[[], None]:
    from treadle.devices.opencl.discovery.survey import choose
    from treadle.devices.opencl.driver import cl
    from treadle.devices.opencl.quirks.waiting import spin_until

    queue = cl.CommandQueue(context := cl.Context([choose(None)[0].device]))
    kernel = cl.Kernel(cl.Program(context, "kernel void empty() {}").build(), "empty")

    def launch() -> None:
        event = cl.enqueue_nd_range_kernel(queue, kernel, (64,), (1,))
        queue.flush()
        spin_until(event, 10)

    return launch


async def calls(s: td.Scheduler) -> None:
    """One call of `x * 2 + 1` on resident data, in each spelling that leaves the result there."""

    def body(x: Any) -> Any:
        return x * 2 + 1

    bare = (await median_seconds({"": awaitable(_bare_launch())}))[""]
    print(
        f"\nAn empty kernel, launched and polled for in plain pyopencl, takes {bare * 1e6:.0f} µs."
    )
    work, compiled = td.pipeline(body), torch.compile(body, dynamic=False)
    columns = "torch.compile", "run, out=", "submit, out=", "submit", f"{STREAM} submits, each"
    print_header("one call on resident data, µs", *columns)
    for nbytes in 4 << 20, NBYTES:
        array = floats(nbytes // 4)
        x, tensor = await filled(s, array, exported=False), torch.from_numpy(array).cuda()
        outs = [s.memory.allocate(array.shape, array.dtype) for _ in range(STREAM)]

        async def submit(out: Any, x: Any = x) -> None:
            await (await s.submit(work, x, out=out, device=GPU)).wait()

        async def stream(x: Any = x, outs: Any = outs) -> None:
            for job in [await s.submit(work, x, out=out, device=GPU) for out in outs]:
                await job.wait()

        rivals = {
            "peer": _synchronised(functools.partial(compiled, tensor), 1),
            "run": functools.partial(s.run, work, x, out=outs[0], device=GPU),
            "submit": functools.partial(submit, outs[0]),
            "fresh": functools.partial(submit, None),
            "stream": stream,
        }
        for rival in [*rivals.values()] * 20:
            await rival()
        times = await median_seconds(rivals, seconds=0.3, rounds=3)
        times["stream"] /= STREAM
        async with outs[0].map("r") as result:
            assert np.array_equal(result, body(array))
        peer = times.pop("peer")
        cells = [f"{each * 1e6:.0f} ({peer / each:.2f}x)" for each in times.values()]
        print_row(f"{nbytes >> 20} MiB", peer * 1e6, *cells)


async def resident(s: td.Scheduler) -> None:
    import peers

    block = torch.empty(1 << 30, dtype=torch.uint8, device="cuda")
    copy = _synchronised(lambda: block[: 1 << 29].copy_(block[1 << 29 :]), 10)
    bandwidth = 10 * block.numel() / (await median_seconds({"": copy}))[""]
    print(f"A copy on the GPU moves {bandwidth / 1e9:.0f} GB/s, read and written.")
    columns = [f"{kind}: {who}" for kind in ("one", "stream") for who in ("ours", "peer", "ratio")]
    print_header("resident, µs, against torch.compile", *columns, "our kernels", "at copy speed")
    ratios: dict[int, list[float]] = {1: [], 4 * STREAM: []}
    for case in CASES.values():
        work, arrays = pipeline_of(case), case.arguments(NBYTES)
        handles = [await filled(s, array, exported=False) for array in arrays]
        tensors = [torch.from_numpy(np.ascontiguousarray(each)).cuda() for each in arrays]
        compiled = functools.partial(peers.torch_functions(case)["torch.compile"], *tensors)
        result = await s.run(work, *handles, device=GPU)
        check(case.name, result, compiled().cpu().numpy())

        outs = [s.memory.allocate(result.shape, result.dtype) for _ in range(4)]

        async def ours(count: int, work: Any = work, args: Any = handles, outs: Any = outs) -> None:
            jobs = [
                await s.submit(work, *args, out=outs[i % 4], device=GPU) for i in range(1, count)
            ]
            await s.run(work, *args, out=outs[0], device=GPU)
            for job in jobs:
                await job.wait()

        for out in outs:
            await s.run(work, *handles, out=out, device=GPU)
        cells: list[object] = []
        for count, found in ratios.items():
            rivals = {
                "ours": functools.partial(ours, count),
                "peer": _synchronised(compiled, count),
            }
            times = await median_seconds(rivals, seconds=0.06, rounds=2)
            found.append(times["peer"] / times["ours"])
            cells += [*(t / count * 1e6 for t in times.values()), f"{found[-1]:.2f}x"]
        with s.profile() as profile:
            await ours(1)
        kernels = sum(
            event.end - event.start for event in profile.events if event.kind == "compute"
        )
        floor = sum(each.nbytes for each in (*arrays, result)) / bandwidth
        print_row(case.name, *cells, kernels * 1e6, floor * 1e6)
    means = [("", "", f"{geometric_mean(found):.2f}x") for found in ratios.values()]
    print_row("geometric mean", *means[0], *means[1], "", "")


def _synchronised(call: Callable[[], object], count: int) -> Callable[[], Any]:
    def calls() -> None:
        for _ in range(count):
            call()
        torch.cuda.synchronize()

    return awaitable(calls)


async def together(s: td.Scheduler) -> None:
    names = "convert", "gelu", "softmax", "preprocess", "column-sums", "integer-hash"
    jobs = [
        (pipeline_of(CASES[name]), CASES[name].arguments(nbytes))
        for nbytes in (1 << 20, 16 << 20, 64 << 20)
        for name in names
    ]
    jobs += [(td.pipeline(np.matmul), (floats(n, n), floats(n, n))) for n in (512, 1024, 2048)]
    for work, arrays in jobs:
        await warm_up(functools.partial(s.run, work, *arrays), [each.name for each in s.devices])

    async def stream(device: str | None) -> None:
        todo = iter(jobs * 4)

        async def caller() -> None:
            for work, arrays in todo:
                await s.run(work, *arrays, device=device)

        async with trio.open_nursery() as nursery:
            for _ in range(6):
                nursery.start_soon(caller)

    rivals = {d.name: functools.partial(stream, d.name) for d in s.devices}
    times = await median_seconds(rivals | {"all": functools.partial(stream, None)}, seconds=1.5)
    print_header(f"a stream of {4 * len(jobs)} mixed jobs", *times)
    print_row("ms", *(each * 1e3 for each in times.values()))


async def main(names: list[str]) -> None:
    parts = {part.__name__: part for part in (link, ordinary, calls, resident, together)}
    async with td.open_scheduler() as s:
        print(describe_machine(), *s.devices, sep="\n")
        for name in names or parts:
            await parts[name](s)


if __name__ == "__main__":
    trio.run(main, sys.argv[1:])
