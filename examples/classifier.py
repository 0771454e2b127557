"""An image classifier as a service: POST a photo to /classify, and get its five likeliest classes.

    MODEL=resnet.onnx uvicorn --app-dir examples classifier:app
    curl --data-binary @photo.jpg http://127.0.0.1:8000/classify

The model is any ImageNet classifier with a dynamic batch axis: `float32[batch, 3, 224, 224]` in,
and logits out. `LABELS` may name a text file with one class a line. Refusals are as in service.py.
"""

import contextlib
import os
from collections.abc import AsyncGenerator
from pathlib import Path

import anyio
import numpy as np
from PIL import Image
from service import (
    DEVIATION,
    MAX_BYTES,
    MAX_REQUESTS,
    MEAN,
    deadline,
    decode,
    hung_up,
    one_of,
    overloaded,
)
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

import treadle as td

SIDE = 224
#: The share of the photo's shorter side that such networks are evaluated on.
CROP = 0.875


def centre(upload: bytes) -> np.ndarray:
    """The middle of the photo, at one size for all, so that any two can share a batch."""
    photo = decode(upload)
    side = max(round(min(photo.shape[:2]) * CROP), 1)
    top, left = ((length - side) // 2 for length in photo.shape[:2])
    square = Image.fromarray(photo[top : top + side, left : left + side])
    return np.asarray(square.resize((SIDE, SIDE), Image.Resampling.BILINEAR))


def classifying_pipeline(model) -> td.Pipeline:
    @td.pipeline
    def shares(photos: np.ndarray) -> np.ndarray:
        planes = photos.transpose(0, 3, 1, 2).astype(np.float32)
        return td.softmax(model((planes / 255 - MEAN) / DEVIATION)[0])

    return shares


async def classify(request: Request) -> Response:
    state = request.state
    with one_of(state.places):
        with deadline(408):
            upload = await request.body()
        with deadline(504):
            shares = await state.shares(await state.scheduler.run(centre, upload))
    best = np.argsort(-shares)[:5].tolist()
    return JSONResponse(
        [{"class": state.labels.get(n, n), "share": float(shares[n])} for n in best]
    )


@contextlib.asynccontextmanager
async def lifespan(app: Starlette) -> AsyncGenerator[dict[str, object]]:
    if "MODEL" not in os.environ:
        raise RuntimeError("set MODEL to the path of an ONNX image classifier")
    names = Path(path).read_text().splitlines() if (path := os.environ.get("LABELS")) else []
    async with td.open_scheduler() as s:
        model = await s.run(td.load_onnx, os.environ["MODEL"])
        yield {
            "scheduler": s,
            "shares": s.batched(classifying_pipeline(model), max_size=16),
            "labels": dict(enumerate(names)),
            "places": anyio.Semaphore(MAX_REQUESTS),
        }


app = Starlette(
    routes=[Route("/classify", classify, methods=["POST"])],
    exception_handlers={anyio.WouldBlock: overloaded, ClientDisconnect: hung_up},
    lifespan=lifespan,
    max_body_size=MAX_BYTES,
)
