"""On a real cluster of processes, over loopback."""

import os
import signal
import subprocess
import sys
import threading
import time

import dask.array as da
import numpy as np
import onnx
import pytest
from distributed import Client, LocalCluster

import treadle as td
from treadle.interop.dask import SchedulerPlugin, current_scheduler, map_blocks

X = np.random.default_rng(0).random((1000, 300), np.float32)
BLOCKS = da.from_array(X, chunks=(130, 300))
scale = td.pipeline(lambda x, by=3: (x * by + 1).astype(np.float16))


@pytest.fixture(scope="module")
def client():
    options = {"threads_per_worker": 2, "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(n_workers=2, **options) as cluster, Client(cluster) as client:
        client.register_plugin(SchedulerPlugin([td.Cpu(threads=1), td.OpenCL()]))
        yield client


def on_each_worker(client, function):
    """In a task, where `current_scheduler` is the worker's."""
    workers = client.nthreads()
    return client.gather([client.submit(function, workers=[w], pure=False) for w in workers])


def assert_computes(array, expected, **options):
    assert (array.shape, array.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_array_equal(array.compute(**options), expected, strict=True)


@pytest.mark.parametrize("device", [None, "cpu", "opencl"])
def test_blocks_run_on_the_workers_schedulers(client, device):
    def launches():
        return sum(on_each_worker(client, lambda: current_scheduler().stats().launches))

    before = launches()
    assert_computes(map_blocks(scale, BLOCKS, device=device), scale(X))
    assert launches() - before >= BLOCKS.npartitions
    pools = on_each_worker(client, lambda: current_scheduler().devices[0].description)
    assert len(pools) == 2 and all("1 worker" in pool for pool in pools)


def test_several_arguments_keywords_and_dasks_options(client):
    distance = td.pipeline(lambda a, b, power: np.abs(a - b).max(axis=1) ** power)
    result = map_blocks(distance, BLOCKS, BLOCKS * 3, 2, drop_axis=1)
    assert_computes(result, distance(X, X * 3, 2))
    difference = map_blocks(scale, BLOCKS, by=5) - map_blocks(scale, BLOCKS, by=2)
    assert_computes(difference, scale(X, 5) - scale(X, 2))


def test_graphs_and_large_constants_travel(client):
    table = X[:100]
    graph = td.trace(td.pipeline(lambda x: x * table), table)
    result = map_blocks(graph, BLOCKS.rechunk((100, 300)), dtype=np.float32)
    assert_computes(result, X * np.tile(table, (10, 1)))


def test_an_onnx_model_travels(client, tmp_path):
    model = """<ir_version: 8, opset_import: ["" : 17]>
        m (float[n, 300] x) => (float[n, 300] y) <float half = {0.5}> { y = Max(x, half) }"""
    onnx.save(onnx.parser.parse_model(model), tmp_path / "model.onnx")
    result = map_blocks(td.load_onnx(tmp_path / "model.onnx"), BLOCKS, dtype=np.float32)
    (tmp_path / "model.onnx").unlink()  # workers needn't share our disk
    assert_computes(result, np.maximum(X, 0.5))


def test_errors_come_back_with_their_types(client):
    with pytest.raises(td.ValidationError, match="device must be"):
        map_blocks(scale, BLOCKS, device="abacus").compute()
    with pytest.raises(td.ValidationError, match="2 outputs"):
        map_blocks(td.pipeline(lambda x: (x + 1, x - 1)), BLOCKS, dtype=X.dtype).compute()


def test_a_notebooks_pipelines_travel(client):
    notebook = """if True:
        import sys, dask.array as da, distributed, treadle as td
        from treadle.interop.dask import map_blocks
        @td.pipeline
        def inner(x): return x + 1
        @td.pipeline
        def outer(x): return inner(x) * 2
        with distributed.Client(sys.argv[1]):
            print(map_blocks(outer, da.arange(4, chunks=2)).compute())"""
    command = [sys.executable, "-c", notebook, client.scheduler.address]
    assert subprocess.check_output(command, text=True, timeout=60) == "[2 4 6 8]\n"


def test_a_worker_killed_midway(client, tmp_path):
    def hold_up_the_middle(block):
        """Runs inside a worker's scheduler, which is killed with the job in flight."""
        if np.array_equal(block, X[520:650]) and not (tmp_path / "victim").exists():
            (tmp_path / "pid").write_text(str(os.getpid()))
            (tmp_path / "pid").rename(tmp_path / "victim")
            threading.Event().wait(120)
        return block

    held = map_blocks(hold_up_the_middle, BLOCKS, dtype=X.dtype)
    future = client.compute(map_blocks(scale, held))
    while not (tmp_path / "victim").exists():
        assert not future.done()
        time.sleep(0.01)
    victim = int((tmp_path / "victim").read_text())
    os.kill(victim, signal.SIGKILL)
    np.testing.assert_array_equal(future.result(60), scale(X), strict=True)

    client.wait_for_workers(2, timeout=60)
    workers = on_each_worker(
        client, lambda: (os.getpid(), current_scheduler().devices[0].description)
    )
    assert len(workers) == 2 and all(pid != victim and "1 worker" in pool for pid, pool in workers)


def test_removing_the_plugin_closes_the_schedulers(client):
    def our_threads():
        return [each.name for each in threading.enumerate() if each.name.startswith("treadle")]

    on_each_worker(client, lambda: current_scheduler().run(abs, -1))
    assert all(client.run(our_threads).values())
    client.unregister_worker_plugin(SchedulerPlugin.name)
    assert not any(client.run(our_threads).values())
    client.register_plugin(SchedulerPlugin([td.Cpu(threads=1), td.OpenCL()]))


def test_without_a_cluster():
    program = """if True:
        import dask.array as da, treadle as td
        from treadle.interop.dask import current_scheduler, map_blocks
        print(map_blocks(td.pipeline(lambda x: x * 2), da.arange(4, chunks=1)).compute())
        print(current_scheduler().stats().launches)"""
    run = subprocess.run([sys.executable, "-c", program], text=True, capture_output=True)
    assert (run.returncode, run.stdout, run.stderr) == (0, "[0 2 4 6]\n4\n", "")


def test_without_the_extra():
    program = "import sys; sys.modules['dask'] = None; import treadle.interop.dask"
    run = subprocess.run([sys.executable, "-c", program], text=True, capture_output=True)
    assert 'pip install ".[dask]"' in run.stderr
