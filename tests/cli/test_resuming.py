import re
import signal
import subprocess
import sys
import time

import pytest

import distopt
from tests.cli.test_demo import losses

# Some lengths of run are chaotic: at 41, plain torch turns noise of 1e-7 into 0.01 of loss.
STEPS = 45


@pytest.mark.slow
def test_an_interrupted_demo_goes_on_with_other_ranks(command, tmp_path):
    options = ["demo", "--steps", str(STEPS), "--checkpoint", str(tmp_path)]
    with subprocess.Popen(
        [sys.executable, "-m", "distopt", *options, "--world-size", "2"],
        # A test run in the background would pass on that interrupts are ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as first:
        while first.poll() is None and not (tmp_path / "manifest.json").exists():
            time.sleep(0.01)
        first.send_signal(signal.SIGINT)
    assert first.returncode == 130

    resumed = command(*options, "--world-size", 3, "--stage", 3)
    assert re.match(f"Going on from step (20|40) of {STEPS}", resumed.out)
    never_stopped = command("demo", "--steps", STEPS, "--world-size", 1)
    assert losses(resumed) == pytest.approx(losses(never_stopped), abs=2e-3)
    assert "sent a step" in resumed.table()

    again = command(*options, "--world-size", 1)
    assert f"at step {STEPS} already" in again.out
    assert losses(again) == losses(resumed)


def test_a_folder_that_will_not_do_gets_one_line(command, tmp_path):
    distopt.save(tmp_path / "other", {"step": 1})
    (tmp_path / "file").touch()
    for name, cause in [("other", "another run's checkpoint"), ("file", "is a folder")]:
        status, out, err = command("demo", "--checkpoint", tmp_path / name)
        (line,) = err.splitlines()
        assert (status, out) == (1, "")
        assert cause in line
    assert distopt.load(tmp_path / "other", {}) == {"step": 1}
