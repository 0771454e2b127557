"""The service over loopback, under Hypercorn with trio and Uvicorn with asyncio."""

import contextlib
import functools
import http.client
import io
import queue
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import hypercorn.trio
import numpy as np
import pytest
import trio
import uvicorn
from PIL import Image

import treadle as td

PATIENCE = 60


@pytest.fixture(params=["hypercorn", "uvicorn"])
def server(request):
    return request.param


@pytest.fixture
def service(load):
    service = load("examples/service.py")
    service.TIMEOUT = PATIENCE
    return service


@pytest.fixture
def gate(service, monkeypatch):
    """Decoding says that it has begun, then waits for the test. The pool has one worker."""
    decode, begun, opened = service.decode, queue.Queue(), threading.Event()

    def gated(upload):
        begun.put(upload)
        assert opened.wait(PATIENCE)
        return decode(upload)

    service.decode, opened.begun = gated, begun
    one_worker = functools.partial(td.open_scheduler, [td.Cpu(threads=1)])
    monkeypatch.setattr(td, "open_scheduler", one_worker)
    return opened


@contextlib.contextmanager
def serving(server, app):
    """On a thread, so that a test can reach into the service. Yields the port."""
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as thread:
        if server == "uvicorn":
            instance = uvicorn.Server(uvicorn.Config(app, log_config=None))
            running = thread.submit(instance.run, [listener.dup()])
            stop = functools.partial(setattr, instance, "should_exit", True)
        else:
            config = hypercorn.Config.from_mapping(bind=f"fd://{listener.dup().detach()}")
            stopped = threading.Event()
            trigger = functools.partial(trio.to_thread.run_sync, stopped.wait)
            serve = functools.partial(hypercorn.trio.serve, app, config, shutdown_trigger=trigger)
            running, stop = thread.submit(trio.run, serve), stopped.set
        try:
            yield listener.getsockname()[1]
        finally:
            stop()
            running.result(PATIENCE)


def send(port, body, length=None):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE)
    connection.request("POST", "/prepare", body, {"Content-Length": length} if length else {})
    return connection


def answer(connection):
    with contextlib.closing(connection):
        response = connection.getresponse()
        response.body = response.read()
        return response


def photo(size=(40, 30), mode="RGB", format="PNG"):
    pixels = np.random.default_rng(size).integers(0, 256, (*size, 3), np.uint8)
    file = io.BytesIO()
    Image.fromarray(pixels).convert(mode).save(file, format)
    return file.getvalue()


def assert_right(response, upload, service):
    assert response.status == 200
    expected = service.prepare(np.asarray(Image.open(io.BytesIO(upload)).convert("RGB")))
    assert (expected.shape, expected.dtype) == ((3, 224, 224), np.float16)
    np.testing.assert_array_equal(np.load(io.BytesIO(response.body)), expected, strict=True)


def test_concurrent_callers_get_their_own_answers(server, service):
    uploads = [photo((300, 500), format="JPEG"), photo((1, 1)), photo((224, 224), "L")]
    uploads += [photo((90, 70), "P"), photo((64, 640), "RGBA", "WEBP")]
    with serving(server, service.app) as port:
        for upload, connection in [(upload, send(port, upload)) for upload in uploads]:
            assert_right(answer(connection), upload, service)
    assert not [each for each in threading.enumerate() if each.name.startswith("treadle")]


def test_bad_and_oversized_uploads_are_refused(server, service, caplog):
    service.MAX_PIXELS = 2000
    with serving(server, service.app) as port:
        for upload in (b"", b"not a photo", photo()[:500], photo(format="BMP")):
            assert answer(send(port, upload)).status == 400
        assert answer(send(port, photo((50, 50)))).status == 413
        assert answer(send(port, b"", length=service.MAX_BYTES + 1)).status == 413
        send(port, b"half of", length=100).close()
        assert_right(answer(send(port, photo())), photo(), service)
    logged = {record.exc_info[0] for record in caplog.records if record.exc_info}
    assert logged <= {trio.BusyResourceError}  # Hypercorn's own race with a client that hangs up


def test_an_upload_of_unannounced_length_is_cut_off(server, service):
    with serving(server, service.app) as port:
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE)
        size = service.MAX_BYTES + 1
        chunk = f"{size:x}\r\n".encode() + bytes(size)
        connection.request("POST", "/prepare", chunk, {"Transfer-Encoding": "chunked"})
        assert answer(connection).status == 413


@pytest.mark.parametrize("limit", ["MAX_JOBS", "MAX_REQUESTS"])
def test_overload_is_a_503_and_passes(server, service, gate, limit):
    setattr(service, limit, 1)
    with serving(server, service.app) as port:
        first = send(port, photo())
        gate.begun.get(timeout=PATIENCE)
        refusal = answer(send(port, photo()))
        gate.set()
        assert (refusal.status, refusal.headers["Retry-After"]) == (503, "1")
        assert_right(answer(first), photo(), service)
        assert_right(answer(send(port, photo())), photo(), service)


def test_work_that_times_out_is_cancelled(server, service, gate):
    with serving(server, service.app) as port:
        first = send(port, photo())
        gate.begun.get(timeout=PATIENCE)
        service.TIMEOUT = 0.5
        late = answer(send(port, b"queued behind the first"))
        gate.set()
        assert late.status == 504
        assert_right(answer(first), photo(), service)
    assert gate.begun.empty()


def test_the_deadline_is_kept_while_the_work_is_still_running(server, service, gate, caplog):
    service.TIMEOUT = 0.5
    with serving(server, service.app) as port:
        late = send(port, b"not a photo, so it fails once nobody is waiting")
        gate.begun.get(timeout=PATIENCE)
        assert answer(late).status == 504
        service.TIMEOUT = PATIENCE
        gate.set()
        assert_right(answer(send(port, photo())), photo(), service)
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE)
        connection.request("GET", "/metrics")
        lines = answer(connection).body.decode().splitlines()
    assert 'treadle_jobs_total{outcome="ok"} 2.0' in lines
    assert 'treadle_jobs_total{outcome="failed"} 1.0' in lines
    assert not [record for record in caplog.records if record.name == "treadle"]


def test_an_upload_that_stalls_times_out(server, service):
    service.TIMEOUT = 0.05
    with serving(server, service.app) as port:
        assert answer(send(port, b"half of", length=100)).status == 408


def test_ctrl_c_answers_what_was_accepted_and_exits_cleanly(server, service, load):
    upload = photo()
    with load("benchmarks/soak.py").serving(server) as running:
        unfinished = send(running.port, upload[:100], length=len(upload))
        assert_right(answer(send(running.port, upload)), upload, service)  # so both were accepted
        running.process.send_signal(signal.SIGINT)
        unfinished.send(upload[100:])
        assert_right(answer(unfinished), upload, service)
        assert running.process.wait(PATIENCE) == 0
        assert "Traceback" not in running.output()
