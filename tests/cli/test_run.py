import os
import signal
import subprocess
import sys
import unicodedata
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

from treadle.cli import main

WORK = """
import numpy as np, treadle as td

double = td.pipeline(lambda x: x * 2)
same = td.pipeline(lambda x: x.copy())
minus = td.pipeline(lambda a, b: a - b)
pair = td.pipeline(lambda x: (x + 1, x.sum()))
named = td.pipeline(lambda x: {"file": x + 1, "range": (x.min(), x.max())})
number = 3

def picky(x):
    if x[0] == 13:
        raise ValueError("unlucky\\nnumber")
    return x

def nothing(x):
    pass

def slow(x):
    import sys
    print("working", flush=True)
    sys.stdin.read()
    return x
"""
X = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("work.py").write_text(WORK)
    Path("in").mkdir()


@pytest.fixture
def run(capsys):
    """The exit status, and the lines on standard error."""

    def run(work, *arguments, out="out"):
        work = work if "." in work or ":" in work else f"work.py:{work}"
        status = main(["run", work, *arguments, "-o", out])
        run.stdout, errors = capsys.readouterr()
        return status, errors.splitlines()

    return run


def save(path, array):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with open(path, "wb") as file:
        np.save(file, array)


def results(folder="out"):
    return {str(p.relative_to(folder)) for p in Path(folder).rglob("*") if p.is_file()}


def assert_holds(path, expected):
    np.testing.assert_array_equal(np.load(path), expected, strict=True)


@pytest.mark.parametrize("device", ["cpu", "opencl", "opencl,cpu"])
def test_arrays_as_people_have_them(run, device):
    arrays = {
        "plain.npy": X,
        "fortran.npy": np.asfortranarray(X),
        "big endian.npy": X.astype(">f4"),
        "ÉTÉ 2024/LOUD.NPY": X,
        "v1.2.npy": X,
        "empty.npy": X[:0],
        "scalar.npy": X[1, 1],
    }
    for name, array in arrays.items():
        save(f"in/{name}", array)
    Path("in/notes.txt").write_text("ignored")
    Path("in/._plain.npy").write_text("left by macOS")
    assert run("double", "in", "--device", device) == (0, [])
    assert run.stdout == "7 written to out, 1 of other types ignored\n"
    assert len(results()) == len(arrays)
    for name, array in arrays.items():
        assert_holds(f"out/{name[:-4]}.npy", np.asarray(array * 2))


def test_photos_as_people_have_them(run):
    rgb = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)
    grey, image = np.repeat(rgb[..., :1], 3, axis=2), Image.fromarray(rgb)
    turned = Image.Exif()
    turned[0x0112] = 6
    image.save("in/turned.png", exif=turned)
    image.save("in/turned too.JPG", exif=turned)
    image.save("in/LOUD.PNG")
    image.convert("RGBA").save("in/rgba.png")
    image.quantize(256).save("in/palette.png", transparency=bytes([9] * 24))
    Image.fromarray(grey[..., 0]).save("in/grey.tif")
    Image.fromarray(grey[..., 0].astype(np.uint16) * 257).save("in/deep.png")
    assert run("same", "in") == (0, [])
    expected = {"LOUD": rgb, "rgba": rgb, "palette": rgb, "grey": grey, "deep": grey}
    for name, pixels in (expected | {"turned": np.rot90(rgb, -1)}).items():
        assert_holds(f"out/{name}.npy", pixels)
    assert np.load("out/turned too.npy").shape == (6, 4, 3)

    assert run("same", "in", "--images", "stored") == (0, [])
    assert_holds("out/deep.npy", grey[..., 0].astype(np.uint16) * 257)
    assert_holds("out/palette.npy", np.dstack([rgb, np.full((4, 6), 9, np.uint8)]))


def test_an_archive_goes_by_name_or_in_order_but_never_by_a_guess(run):
    np.savez("in/names.npz", b=X, a=X * 3)
    np.savez_compressed("in/order.npz", X * 3, X)
    np.savez("in/unclear.npz", b=X, other=X * 3)
    status, (error,) = run("minus", "in")
    assert status == 1 and "unclear.npz" in error and "the parameters are a, b" in error
    assert_holds("out/names.npy", X * 2)
    assert_holds("out/order.npy", X * 2)


@pytest.mark.parametrize(
    ("work", "expected"),
    [
        ("pair", {"arr_0": X + 1, "arr_1": 15}),
        ("named", {"file": X + 1, "range.arr_0": 0, "range.arr_1": 5}),
    ],
)
def test_several_results_make_an_archive(run, work, expected):
    save("x.npy", X)
    assert run(work, "x.npy") == (0, [])
    with np.load("out/x.npz") as archive:
        np.testing.assert_equal(dict(archive), expected)


def test_a_module_and_a_file_with_neighbours(run):
    save("x.npy", X)
    Path("in/neighbour_of_work.py").write_text("FACTOR = 5")
    Path("in/my wörk.PY").write_text(
        "from neighbour_of_work import FACTOR\nf = lambda x: x * FACTOR"
    )
    Path("module_of_work.py").write_text("class Model:\n    f = staticmethod(lambda x: x + 1)")
    works = {"in/my wörk.PY:f": X * 5, "module_of_work:Model.f": X + 1, "numpy:sqrt": np.sqrt(X)}
    for work, expected in works.items():
        assert run(work, "x.npy") == (0, [])
        assert_holds("out/x.npy", expected)


def test_an_onnx_model(run):
    model = """<ir_version: 8, opset_import: ["" : 17]>
        minus (float[n, 3] a, float[n, 3] b) => (float[n, 3] c) { c = Sub(a, b) }"""
    onnx.save(onnx.parser.parse_model(model), "Model.ONNX", format="protobuf")
    np.savez("in/names.npz", b=X, a=X * 3)
    np.savez("in/order.npz", X * 3, X)
    assert run("Model.ONNX", "in") == (0, [])
    assert_holds("out/names.npy", X * 2)
    assert_holds("out/order.npy", X * 2)


def test_bad_files_are_named_and_the_rest_are_finished(run):
    save("in/good.npy", [1])
    save("in/unlucky.npy", [13])
    save("in/pickle.npy", np.array([{}]))
    np.savez("in/pickles.npz", np.array([{}]))
    Path("in/short.npy").write_bytes(Path("in/good.npy").read_bytes()[:-1])
    junk = ["empty.npy", "junk.npz", "junk.png"]
    for name in junk:
        Path("in", name).write_text("junk" * ("junk" in name))
    Path("in/link.npy").symlink_to("nowhere")
    os.mkfifo("in/pipe.npy")
    Path("bare").mkdir()
    status, errors = run("picky", "in", "missing.npy", "bare")
    bad = [*junk, "unlucky.npy", "pickle.npy", "pickles.npz", "short.npy", "link.npy", "pipe.npy"]
    named = sorted(line.split(": ")[1] for line in errors)
    assert named == sorted(["missing.npy", "bare", *(f"in/{name}" for name in bad)])
    assert "treadle: in/unlucky.npy: ValueError: unlucky number" in errors
    assert (status, results(), run.stdout) == (1, {"good.npy"}, "1 written to out, 11 failed\n")


def test_no_two_inputs_share_a_name(run):
    accents = [unicodedata.normalize(form, "é.npy") for form in ("NFC", "NFD")]
    names = ["a/x.npy", "b/x.npy", "a/y.npy", "a/Y.npy", "a/z.npy", "a/z.npy.npy", "a/w.npy"]
    names += [f"a/{name}" for name in accents]
    for value, name in enumerate(names):
        save(f"in/{name}", [value])
    np.savez("in/a/z.npz", [len(names)])
    assert run("same", "in/a", "in/b", "./in/a/w.npy") == (0, [])
    assert sorted(np.load(Path("out", name))[0] for name in results()) == list(range(10))
    assert len({unicodedata.normalize("NFC", name).lower() for name in results()}) == 10
    assert {"a/x.npy.npy", "b/x.npy.npy", "z.npz.npy", "w.npy"} < results()


@pytest.mark.parametrize("out", ["in", "link"])
def test_an_input_is_never_overwritten(run, out):
    save("in/x.npy", X)
    np.savez("in/y.npz", X)
    Path("link").symlink_to("in")
    status, (error,) = run("double", "in", out=out)
    assert status == 1 and "would overwrite the input" in error
    assert_holds("in/x.npy", X)
    assert_holds("in/y.npy", X * 2)


def test_earlier_results_inside_the_folder_are_not_inputs(run):
    save("in/x.npy", X)
    for _ in range(2):
        assert run("double", "in", out="in/results") == (0, [])
    assert results("in") == {"x.npy", "results/x.npy"}


def test_a_write_that_fails_leaves_the_earlier_result(run, monkeypatch):
    def fill_the_disk(file, *arguments, **keywords):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    save("x.npy", X)
    save("out/x.npy", X * 7)
    monkeypatch.setattr(np, "save", fill_the_disk)
    status, (error,) = run("double", "x.npy")
    assert status == 1 and "No space left" in error and results() == {"x.npy"}
    assert_holds("out/x.npy", X * 7)


def test_explain_and_profile(run):
    for name in "abc":
        save(f"in/{name}.npy", X)
    assert run("double", "in", "--explain", "--device=opencl:0", "--profile=out/p.svg") == (0, [])
    assert run.stdout.count("kernel multiply on opencl:0") == 1
    assert "opencl:0 was busy" in run.stdout and "read_input" in Path("out/p.svg").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["work.py"], "WORK must be file.py:name"),
        (["absent.py:f"], "No such file"),
        (["absent:f"], "No module named 'absent'"),
        (["absent.onnx"], "absent.onnx"),
        (["work.py:triple"], "no attribute 'triple'"),
        (["broken.py:f"], "broken.py, line 1"),
        (["number"], "not a pipeline or function"),
        (["nothing"], "returned a NoneType"),
        (["minus"], "missing 1 required positional argument"),
        (["double", "--device", "gpu"], "it has 'cpu'"),
        (["double", "--profile", "p.txt"], ".svg"),
        (["double", "--profile", "absent/p.svg"], "no folder"),
    ],
)
def test_a_mistake_is_one_line(run, arguments, message):
    save("x.npy", X)
    Path("broken.py").write_text("def (")
    status, (error,) = run(arguments[0], "x.npy", *arguments[1:])
    assert status == 1 and message in error and not results()


def test_an_output_folder_that_is_a_file(run):
    save("x.npy", X)
    assert run("double", "x.npy", out="x.npy") == (
        1,
        ["treadle: can't make the folder x.npy: File exists"],
    )


def test_a_missing_extra_gives_the_install_command_once(run, monkeypatch):
    for name in "abc":
        Image.new("L", (1, 1)).save(f"in/{name}.png")
    monkeypatch.setitem(sys.modules, "PIL.Image", None)
    status, (error,) = run("same", "in")
    assert status == 1 and 'pip install ".[images]"' in error


def test_a_terminal_gets_a_progress_bar(run, monkeypatch):
    save("in/x.npy", X)
    monkeypatch.setenv("FORCE_COLOR", "1")
    status, lines = run("double", "in")
    assert status == 0 and "1/1" in "".join(lines)


def test_ctrl_c_is_quiet_and_leaves_no_partial_file():
    save("x.npy", X)
    command = [sys.executable, "-m", "treadle", "run", "work.py:slow", "x.npy", "-o", "out"]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([*command, "--device", "cpu"], text=True, **pipes) as process:
        assert process.stdout.readline() == "working\n"
        process.send_signal(signal.SIGINT)
        assert process.communicate() == ("", "")
    assert process.returncode == 130 and results() <= {"x.npy"}


def test_importing_treadle_loads_no_extra():
    code = "import sys, treadle.cli; print({'rich', 'dask', 'PIL', 'onnx'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_a_program_without_an_event_loop_loads_none():
    code = "import sys, treadle; print({'trio', 'asyncio'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-P", "-c", code], text=True) == "set()\n"
