"""Offers examples/service.py twice what it can do, with bad uploads and clients that hang up.

Every answer must be right or an honest refusal; memory, threads and descriptors must stay flat;
and Ctrl-C under load must end the server promptly and cleanly. It all stays on loopback.
"""

import argparse
import contextlib
import io
import random
import runpy
import signal
import socket
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Generator
from importlib.resources import files
from pathlib import Path
from statistics import median
from typing import IO, NamedTuple

import numpy as np
import psutil
import trio
from PIL import Image

EXAMPLES = Path(__file__).parent.parent / "examples"
SERVICE = runpy.run_path(str(EXAMPLES / "service.py"))
SERVERS = {
    "hypercorn": "--worker-class trio --backlog 2048 --bind fd://{fd} service:app",
    "uvicorn": "--no-access-log --fd {fd} service:app",
}
PATIENCE = 30
KEEP_ALIVE = 5  # seconds for which Hypercorn keeps the socket of a client that has left
HYPERCORNS_RACE = "BusyResourceError: another task is currently sending data on this SocketStream"
#: Each kind of client, how often it comes, and the outcomes that are right for it.
CLIENTS = {
    "good": (100, {"right", "503", "504"}),
    "truncated": (4, {"400", "503", "504"}),
    "garbage": (4, {"400", "503", "504"}),
    "oversized": (2, {"413"}),
    "hangs up midway": (4, {"gone"}),
    "hangs up waiting": (4, {"gone"}),
}


class Photo(NamedTuple):
    jpeg: bytes
    expected: np.ndarray


class Usage(NamedTuple):
    mebibytes: float
    threads: float
    descriptors: float


class Server(NamedTuple):
    process: psutil.Popen
    port: int
    log: IO[str]

    def family(self) -> list[psutil.Process]:
        return [self.process, *self.process.children(recursive=True)]

    def usage(self) -> Usage:
        family = self.family()
        return Usage(
            sum(each.memory_info().rss for each in family) / 2**20,
            sum(each.num_threads() for each in family),
            sum(each.num_fds() for each in family),
        )

    async def usage_at_rest(self) -> Usage:
        await trio.sleep(KEEP_ALIVE + 1)
        return self.usage()

    def output(self) -> str:
        return Path(self.log.name).read_text()


@contextlib.contextmanager
def serving(name: str) -> Generator[Server]:
    """The service in a process of its own. Clients may connect at once, and wait for it."""
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        tempfile.NamedTemporaryFile("w") as log,
    ):
        fd = listener.fileno()
        command = [sys.executable, "-m", name, *SERVERS[name].format(fd=fd).split()]
        with psutil.Popen(command, cwd=EXAMPLES, pass_fds=[fd], stdout=log, stderr=log) as process:
            server = Server(process, listener.getsockname()[1], log)
            try:
                yield server
            finally:
                if process.is_running():
                    for each in reversed(server.family()):
                        each.kill()


def make_photos(chance: random.Random, count: int) -> list[Photo]:
    """Large enough that the scheduler sets the capacity, not the HTTP server."""
    photos = []
    for _ in range(count):
        name = chance.choice(["astronaut.png", "chelsea.png", "coffee.png", "rocket.jpg"])
        jpeg, size = io.BytesIO(), (chance.randint(1200, 3000), chance.randint(900, 2000))
        with Image.open(str(files("skimage") / "data" / name)) as image:
            image.resize(size).save(jpeg, "JPEG", progressive=True)
        expected = SERVICE["prepare"](SERVICE["decode"](jpeg.getvalue()))
        photos.append(Photo(jpeg.getvalue(), expected))
    return photos


class Load:
    def __init__(self, server: Server, seed: int) -> None:
        self.outcomes = Counter[tuple[str, str]]()
        self._server = server
        self._chance = random.Random(seed)
        self._photos = make_photos(self._chance, 24)
        self._clients = trio.Semaphore(256)

    async def capacity(self, seconds: float) -> float:
        """Right answers a second, to as many patient clients as the service has room for."""
        before = self.outcomes["good", "right"]

        async def patiently(until: float) -> None:
            while trio.current_time() < until:
                await self.visit("good")

        start = trio.current_time()
        async with trio.open_nursery() as nursery:
            for _ in range(SERVICE["MAX_JOBS"]):
                nursery.start_soon(patiently, start + seconds)
        return (self.outcomes["good", "right"] - before) / (trio.current_time() - start)

    async def offer(self, good_rate: float, seconds: float) -> None:
        """Clients arrive at random, whether or not earlier ones have been answered."""
        weights = [weight for weight, _ in CLIENTS.values()]
        rate = good_rate * sum(weights) / CLIENTS["good"][0]
        start = arrival = trio.current_time()
        async with trio.open_nursery() as nursery:
            while trio.current_time() < start + seconds:
                nursery.start_soon(self.visit, *self._chance.choices(list(CLIENTS), weights))
                await trio.sleep_until(arrival := arrival + self._chance.expovariate(rate))
                async with self._clients:  # against a stuck server, don't pile up without end
                    pass

    async def visit(self, client: str) -> None:
        async with self._clients:
            try:
                with trio.fail_after(PATIENCE):
                    outcome = await self._act(client, self._chance.choice(self._photos))
            except (OSError, trio.BrokenResourceError, trio.TooSlowError) as error:
                outcome = type(error).__name__
        self.outcomes[client, outcome] += 1

    async def _act(self, client: str, photo: Photo) -> str:
        size = len(photo.jpeg)
        match client:
            case "good":
                return await self._post(size, photo.jpeg, photo)
            case "truncated":
                return await self._post(size // 2, photo.jpeg[: size // 2], photo)
            case "garbage":
                return await self._post(2000, self._chance.randbytes(2000), photo)
            case "oversized":
                return await self._post(SERVICE["MAX_BYTES"] + 1, b"", photo)
            case _:
                sent = size // 2 if client == "hangs up midway" else size
                async with await self._send(size, photo.jpeg[:sent]):
                    return "gone"

    async def _post(self, length: int, upload: bytes, photo: Photo) -> str:
        """By hand, as an HTTP client would take a good part of the cores from the server."""
        async with await self._send(length, upload) as stream:
            head, _, body = b"".join([part async for part in stream]).partition(b"\r\n\r\n")
        if (status := head[9:12].decode()) != "200":
            return status or "no answer"
        return "right" if np.array_equal(np.load(io.BytesIO(body)), photo.expected) else "WRONG"

    async def _send(self, length: int, body: bytes) -> trio.SocketStream:
        stream = await trio.open_tcp_stream("127.0.0.1", self._server.port)
        head = f"POST /prepare HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n"
        await stream.send_all(head.encode() + b"Connection: close\r\n\r\n" + body)
        return stream


async def watch(server: Server, samples: list[Usage], seconds: float) -> None:
    for tick in range(1, 61):
        await trio.sleep(seconds / 60)
        samples.append(server.usage())
        if tick % 6 == 0:
            print(f"{tick * seconds / 60:5.0f} s  {describe(samples[-1])}", flush=True)


def describe(usage: Usage) -> str:
    return "{:.0f} MiB, {:.0f} threads, {:.0f} descriptors".format(*usage)


async def growth(server: Server, samples: list[Usage], at_rest: Usage) -> list[str]:
    """Compares the last quarter of the run with the second, by when the pools have filled.

    Descriptors come and go with the clients, so they are compared at rest, before and after.
    """
    quarter = len(samples) // 4
    early, late = (
        Usage(*map(median, zip(*part, strict=True)))
        for part in (samples[quarter : 2 * quarter], samples[-quarter:])
    )
    after = await server.usage_at_rest()
    stages = {"before": at_rest, "second quarter": early, "last quarter": late, "after": after}
    for stage, usage in stages.items():
        print(f"{stage:<16}{describe(usage)}")
    grew = {
        "memory": late.mebibytes > early.mebibytes * 1.1,
        "threads": late.threads > early.threads,
        "descriptors": after.descriptors > at_rest.descriptors,
    }
    return [f"{resource} grew" for resource, did in grew.items() if did]


async def interrupt(server: Server, load: Load, rate: float) -> list[str]:
    async with trio.open_nursery() as nursery:
        nursery.start_soon(load.offer, rate, 0.6)
        await trio.sleep(0.5)
        start = time.perf_counter()
        server.process.send_signal(signal.SIGINT)
        status = await trio.to_thread.run_sync(server.process.wait, PATIENCE)
        nursery.cancel_scope.cancel()
    print(f"Ctrl-C under load: exit status {status} after {time.perf_counter() - start:.2f} s")
    errors = [record for record in server.output().split("\n[") if "Traceback" in record]
    others = [record for record in errors if HYPERCORNS_RACE not in record]
    if races := len(errors) - len(others):
        print(f"Hypercorn logged {races} races of its own with clients that hung up")
    return [f"the server logged:\n{record[-4000:]}" for record in others[:3]] + (
        [f"the server's exit status was {status}"] if status else []
    )


async def soak(server: Server, seconds: float, seed: int) -> list[str]:
    """Returns what went wrong."""
    load, samples = Load(server, seed), list[Usage]()
    await load.visit("good")
    await load.capacity(2)  # builds kernels and fills pools
    if not (capacity := await load.capacity(3)):
        return [f"no right answer: {dict(load.outcomes)}\n{server.output()}"]
    print(f"capacity: {capacity:.0f} photos/s; offering {2 * capacity:.0f}")
    before, at_rest = load.outcomes.copy(), await server.usage_at_rest()
    async with trio.open_nursery() as nursery:
        nursery.start_soon(watch, server, samples, seconds)
        await load.offer(2 * capacity, seconds)

    outcomes = load.outcomes - before
    for (client, outcome), count in sorted(outcomes.items()):
        print(f"{client:<18}{outcome:<8}{count:>8,}{count / seconds:>8.1f}/s")
    faults = [f"{c}: {outcome}" for c, outcome in load.outcomes if outcome not in CLIENTS[c][1]]
    offered = sum(n for (client, _), n in outcomes.items() if client == "good") / seconds / capacity
    print(f"good uploads came at {offered:.2f} times capacity")
    if offered < 1.8:
        faults.append("the load fell short of twice the capacity: is the machine busy?")
    faults += await growth(server, samples, at_rest)
    return faults + await interrupt(server, load, 2 * capacity)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--server", choices=SERVERS, default="hypercorn")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with serving(options.server) as server:
        faults = trio.run(soak, server, options.seconds, options.seed)
    if faults:
        sys.exit("\n".join(f"FAILED: {fault}" for fault in faults))
    print("Every answer was right or an honest refusal, and nothing grew.")


if __name__ == "__main__":
    main()
