"""Input that is far too large is refused at once, in one line."""

import os
import threading

import pytest

import distopt
from distopt.cli import main
from distopt.launcher.text_files import decode

HUGE = "1000000000"


def assert_refused(words, message, capsys):
    assert main([str(word) for word in words]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize(
    ("words", "limit"),
    [
        (["run", "--dry-run", "--num_gpus", HUGE, "train.py"], "1,024"),
        (["run", "--dry-run", "--num_nodes", HUGE, "train.py"], "1,048,576"),
        (["demo", "--world-size", HUGE], "1,024"),
        (["estimate", "7B", "--world-size", HUGE], "1,048,576"),
    ],
)
def test_counts(words, limit, capsys):
    assert_refused(words, f"above the limit of {limit} ranks", capsys)


def test_launch_s_count():
    with pytest.raises(ValueError, match="limit of 1,024 ranks"):
        distopt.launch(print, world_size=10**400)


@pytest.mark.parametrize(
    ("hosts", "slots", "message"), [(1, 1025, "at most 1,024"), (1025, 1024, "1,048,576")]
)
def test_slots(hosts, slots, message, tmp_path, capsys):
    file = tmp_path / "hostfile"
    file.write_text("".join(f"gpu{number} slots={slots}\n" for number in range(hosts)))
    assert_refused(["run", "--dry-run", "--hostfile", file, "train.py"], message, capsys)


def test_files(tmp_path, capsys, monkeypatch):
    with open(file := tmp_path / "huge", "wb") as sparse:
        sparse.truncate(2**28 + 1)
    assert_refused(["demo", "--text", file], "larger than 256 MB", capsys)
    assert_refused(["run", "--dry-run", "--hostfile", file, "train.py"], "than 1 MB", capsys)
    monkeypatch.setenv("DS_ENV_FILE", str(file))
    assert_refused(["run", "--dry-run", "train.py"], "larger than 1 MB", capsys)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_without_end(tmp_path, capsys):
    os.mkfifo(pipe := tmp_path / "pipe")

    def write_for_ever():
        with pytest.raises(BrokenPipeError), open(pipe, "wb", buffering=0) as file:
            while True:
                file.write(b"# more\n" * 1000)

    (writer := threading.Thread(target=write_for_ever, daemon=True)).start()
    assert_refused(["run", "--dry-run", "--hostfile", pipe, "train.py"], "than 1 MB", capsys)
    writer.join()


def test_a_long_run_of_carriage_returns_does_not_stall_decoding():
    assert decode(b"a\r\r\nb" + b"\r" * 2**20) == "a\nb" + "\n" * 2**20
