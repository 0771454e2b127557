import numpy as np
import pytest


@pytest.mark.parametrize("frames", [2, 45])
def test_the_third_process_sees_numpys_model(frames, run_script, load, tmp_path):
    run = run_script("examples/camera.py", "--frames", str(frames))
    assert (run.returncode, run.stderr) == (0, "")  # so no leaked segment was reported

    camera = load("examples/camera.py")
    expected, frame = np.zeros(camera.SCENE.shape, np.float32), np.empty_like(camera.SCENE)
    for number in range(1, frames + 1):
        camera.film(number - 1, frame)
        expected = camera.learn(expected, frame)
        if number % camera.FRAMES_A_VIEW == 0:
            error = np.abs(expected - camera.SCENE).mean()
            assert f"frame {number:3}, the model is {error:5.2f}" in run.stdout
    np.testing.assert_array_equal(np.load(tmp_path / "out/background.npy"), expected, strict=True)


def test_a_viewer_that_fails_is_an_error(run_script, tmp_path):
    (tmp_path / "out").write_text("a file, where the viewer wants a folder")
    run = run_script("examples/camera.py", "--frames", "1")
    assert run.returncode == 1 and "the viewer failed" in run.stderr and "leaked" not in run.stderr
