"""A photo service: POST a JPEG, PNG or WebP to /prepare, and get a network's input as `.npy`.

    hypercorn --worker-class trio --backlog 2048 examples/service.py:app  # on trio
    uvicorn --app-dir examples service:app                                # or on asyncio
    curl --data-binary @photo.jpg http://127.0.0.1:8000/prepare --output photo.npy
    curl http://127.0.0.1:8000/metrics                                    # for Prometheus

It refuses with 400 (not a photo), 408 (slow upload), 413 (too large), 503 (overloaded) or 504
(timed out). On Ctrl-C it answers the requests that it has accepted, then closes its scheduler.
"""

import contextlib
import io
from collections.abc import AsyncGenerator, Generator

import anyio
import numpy as np
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

import treadle as td
from treadle.interop.images import read_image
from treadle.interop.prometheus import Collector

TIMEOUT = 5.0  # seconds for the upload, and as many for the work
MAX_JOBS = 8
MAX_REQUESTS = 64  # each holds an upload in memory
MAX_BYTES = 16 << 20
MAX_PIXELS = 50_000_000

MEAN = np.array([0.485, 0.456, 0.406], np.float32).reshape(3, 1, 1)
DEVIATION = np.array([0.229, 0.224, 0.225], np.float32).reshape(3, 1, 1)


def decode(upload: bytes) -> np.ndarray:
    try:
        formats = ("JPEG", "PNG", "WEBP")
        return read_image(io.BytesIO(upload), formats=formats, max_pixels=MAX_PIXELS)
    except td.ValidationError as error:
        raise HTTPException(413, str(error)) from error
    except Exception as error:  # Pillow has many ways to say so
        raise HTTPException(400, "that is not a whole JPEG, PNG or WebP file") from error


@td.pipeline
def prepare(photo: np.ndarray) -> np.ndarray:
    planes = td.resize(photo, (224, 224), axes=(0, 1)).transpose(2, 0, 1).astype(np.float32)
    return ((planes / 255 - MEAN) / DEVIATION).astype(np.float16)


async def prepare_upload(request: Request) -> Response:
    s: td.Scheduler = request.state.scheduler
    with one_of(request.state.places):
        with deadline(408):
            upload = await request.body()
        with deadline(504):
            photo = await result_of(await s.submit(decode, upload, wait=False), request)
            # A request that has been let in waits for room, ahead of newcomers.
            job = await s.submit(prepare, photo, priority=td.Priority.HIGH)
            planes = await result_of(job, request)
    answer = io.BytesIO()
    np.save(answer, planes)
    return Response(answer.getvalue(), media_type="application/octet-stream")


async def result_of(job: td.Job[np.ndarray], request: Request) -> np.ndarray:
    """If cancelled, this ends at once, where `s.run` would wait for a function that has started."""
    try:
        return await job.result()
    except anyio.get_cancelled_exc_class():
        job.cancel()  # so that no work is done for nobody
        request.state.cleanup.start_soon(discard, job)
        raise


async def discard(job: td.Job[np.ndarray]) -> None:
    """An error that nobody looked at would be raised when the scheduler closes."""
    with contextlib.suppress(Exception):
        await job.result()


async def metrics(request: Request) -> Response:
    return Response(generate_latest(request.state.registry), media_type=CONTENT_TYPE_LATEST)


@contextlib.contextmanager
def one_of(places: anyio.Semaphore) -> Generator[None]:
    places.acquire_nowait()
    try:
        yield
    finally:
        places.release()


@contextlib.contextmanager
def deadline(status: int) -> Generator[None]:
    with anyio.move_on_after(TIMEOUT) as scope:
        yield
    if scope.cancelled_caught:
        raise HTTPException(status)


async def overloaded(request: Request, error: Exception) -> Response:
    with anyio.move_on_after(TIMEOUT), contextlib.suppress(ClientDisconnect):
        async for _ in request.stream():  # a client that is still sending would miss the answer
            pass
    return PlainTextResponse("overloaded: try again soon", 503, {"Retry-After": "1"})


async def hung_up(request: Request, error: Exception) -> Response:
    return PlainTextResponse("the upload was cut short", 400)


@contextlib.asynccontextmanager
async def lifespan(app: Starlette) -> AsyncGenerator[dict[str, object]]:
    async with td.open_scheduler(max_jobs=MAX_JOBS) as s, anyio.create_task_group() as cleanup:
        registry, places = CollectorRegistry(), anyio.Semaphore(MAX_REQUESTS)
        registry.register(Collector(s))
        yield {"scheduler": s, "places": places, "cleanup": cleanup, "registry": registry}


app = Starlette(
    routes=[Route("/prepare", prepare_upload, methods=["POST"]), Route("/metrics", metrics)],
    exception_handlers={
        td.Busy: overloaded,
        anyio.WouldBlock: overloaded,
        ClientDisconnect: hung_up,
    },
    lifespan=lifespan,
    max_body_size=MAX_BYTES,
)
