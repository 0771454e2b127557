"""The audio example."""

import re

import numpy as np


def test_every_block_is_analysed_or_dropped_and_no_tone_is_made_up(run_script):
    done = run_script("examples/audio.py", "--blocks", "80", "--speed", "20")
    assert (done.returncode, done.stderr) == (0, "")
    analysed, dropped = re.search(r"(\d+) blocks were analysed, and (\d+)", done.stdout).groups()
    assert int(analysed) + int(dropped) == 80 and int(analysed) > 0
    for channel, hertz in re.findall(r"microphone (\d) hears (\d+)", done.stdout):
        assert int(hertz) == 750 * (int(channel) + 1)


def test_a_beep_stands_out_from_the_running_noise(load, capsys):
    audio = load("examples/audio.py")
    blocks = np.empty((5, audio.CHANNELS, audio.SAMPLES), np.float32)
    for number, block in enumerate(blocks):
        audio.record(number, block)
    audio.analyse(iter(blocks[[0, 4]]))  # too few to drop
    assert re.findall("microphone.*", capsys.readouterr().out) == ["microphone 0 hears 750 Hz"]
