import json
import os
import re
import sys

import numpy as np
import pytest
from PIL import Image

SCRIPT = "examples/photos.py"


@pytest.fixture
def album(tmp_path):
    folder = tmp_path / "my photos"
    (folder / "été").mkdir(parents=True)
    Image.new("RGB", (30, 20), (255, 0, 0)).save(folder / "a.PNG")
    Image.new("L", (8, 9), 40).save(folder / "a.jpg")
    Image.new("RGBA", (5, 6)).save(folder / "été" / "a.PNG")
    (folder / "broken.jpg").write_text("not a photo")
    (folder / "notes.txt").write_text("not a photo either")
    return folder


def test_the_default_run(run_script, tmp_path):
    run = run_script(SCRIPT)
    assert (run.returncode, run.stderr) == (0, "")
    assert re.search(r"Skipped \S*truncated-on-purpose.jpg: image file is truncated", run.stdout)
    assert re.search(r"sum\S* +opencl:0 +compute", run.stdout)
    for text in ("Preparing", "NumPy loop", "photos/s", "cpu was busy", "opencl:0 was busy"):
        assert text in run.stdout
    results = list((tmp_path / "out").glob("*.npy"))
    assert len(results) >= 20 and f"All {len(results)} results match" in run.stdout
    planes = np.load(tmp_path / "out" / "astronaut.png.npy")
    assert (planes.shape, planes.dtype) == ((3, 512, 512), np.float16)
    assert (tmp_path / "out" / "timeline.svg").exists()


def test_a_folder_of_ones_own_without_opencl(run_script, album, tmp_path):
    (tmp_path / "pyopencl.py").write_text("raise ImportError('not installed')")
    run = run_script(SCRIPT, album, PYTHONPATH=os.pathsep.join([str(tmp_path), *sys.path[1:]]))
    assert (run.returncode, run.stderr) == (0, "")
    assert "opencl:0" not in run.stdout and "notes.txt" not in run.stdout
    assert "broken.jpg: cannot identify" in run.stdout
    out = tmp_path / "out"
    names = {str(path.relative_to(out)) for path in out.rglob("*.npy")}
    assert names == {"a.PNG.npy", "a.jpg.npy", "été/a.PNG.npy"}
    red = [(1 - 0.485) / 0.229, -0.456 / 0.224, -0.406 / 0.225]
    assert json.loads((out / "a.PNG.json").read_text())["mean"] == pytest.approx(red, rel=1e-5)


def test_a_folder_without_photos_is_one_line(run_script):
    run = run_script(SCRIPT, "nowhere")
    assert (run.returncode, run.stderr) == (1, "There are no photos in nowhere.\n")


def test_the_check_notices_a_wrong_result(load, tmp_path):
    photos = load(SCRIPT)
    planes, statistics = right = photos.prepare(np.zeros((4, 4, 3), np.uint8))
    for wrong in [(np.nextafter(planes, 9), statistics), (planes, statistics | {"mean": [0] * 3})]:
        photos.save(tmp_path / "result", wrong)
        with pytest.raises(AssertionError):
            photos.check(tmp_path / "result", right)
