"""Hostile archives, an early Ctrl-C, a low limit on open files and a dying program each get a sentence."""

import io
import resource
import subprocess
import sys
import zipfile

import numpy as np
import pytest

from fedcore.analyses.census.section import losses
from fedcore.core.errors import DataError, FedcoreError
from fedcore.data.readers.arrays import list_arrays
from fedcore.local.processes import Processes, Program
from tests.commands import SMALL, fedcore, write_experiment
from tests.pictures import write_classes


def npy(header):
    return b"\x93NUMPY\x01\x00" + len(header).to_bytes(2, "little") + header.encode() + bytes(64)


def declaring(shape, kind="|u1"):
    return npy(repr({"descr": kind, "fortran_order": False, "shape": shape}))


@pytest.mark.parametrize(
    ("members", "words"),
    [
        ({"images.npy": declaring((10**6, 10**4, 10**4))}, r"images\.npy declares uint8 of shape .* and has only"),
        ({"images.npy": declaring((10**30,))}, "declares"),
        ({"labels.npy": declaring((10**15,), "<U0")}, "declares"),
        ({"images.npy": declaring((-1, -1, 4))}, "damaged"),
        ({"images.npy": npy("{'descr': (")}, "damaged"),
        ({"images.npy": declaring((2,), "|O")}, "never unpickled"),
        ({"cat/1.jpg": b"JFIF", "notes.txt": b""}, r"a zip of cat/1\.jpg, notes\.txt, and not of arrays"),
        ({"images": b"text", "labels.npy": declaring((2,))}, "holds labels. Name the arrays"),
        ({}, "holds no arrays"),
    ],
)
def test_an_npz_that_is_not_what_it_says_is_refused(tmp_path, members, words):
    with zipfile.ZipFile(path := tmp_path / "data.npz", "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    with pytest.raises(DataError, match=words):
        list(list_arrays(path).entries)


def test_no_changed_byte_of_an_npz_gives_another_kind_of_error(tmp_path):
    np.savez_compressed(whole := io.BytesIO(), images=np.zeros((2, 4, 4), np.uint8), labels=np.arange(2))
    refused = 0
    for place in range(len(content := whole.getvalue())):
        (path := tmp_path / f"{place}.npz").write_bytes(
            content[:place] + bytes([content[place] ^ 0x81]) + content[place + 1 :]
        )
        try:
            list(list_arrays(path).entries)
        except DataError:
            refused += 1
    assert refused > len(content) / 2


@pytest.mark.parametrize("module", ["typer", "fedcore.cli.hub", "pydantic", "fedcore.local.launch"])
def test_ctrl_c_while_a_module_is_imported_gives_no_traceback(tmp_path, module):
    script = f"""
import os, runpy, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
def hook(event, about):
    if event == "import" and about[0] == {module!r}:
        signal.raise_signal(signal.SIGINT)
sys.addaudithook(hook)
runpy.run_module("fedcore", run_name="__main__")
"""
    write_experiment(tmp_path, **SMALL)
    arguments = ["run", "experiment.yaml", "--site=a=absent", "--out=run"]
    done = fedcore(*arguments, command=[sys.executable, "-c", script], cwd=tmp_path, status=130)
    assert done.stderr.count("Stopped.") == 1


def test_a_low_limit_on_open_files_is_named_before_anything_is_made(tmp_path):
    write_classes(tmp_path / "a", {"cat": 3, "dog": 3})
    arguments = ["run", write_experiment(tmp_path, **SMALL), "--site=a=a", "--out=run"]
    done = fedcore(
        *arguments, cwd=tmp_path, status=2, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (24, 24))
    )
    assert "allows 24 open files" in done.stderr
    assert not (tmp_path / "run").exists()


def test_a_low_soft_limit_is_raised_for_the_programs():
    script = "from fedcore.local.processes import *; ensure_open_files(100); os.system('ulimit -n')"
    done = subprocess.run(
        ["sh", "-c", 'ulimit -Sn 30; "$0" -c "$1"', sys.executable, script], capture_output=True, check=True
    )
    assert int(done.stdout) >= 400


@pytest.mark.parametrize(
    ("said", "cause"),
    [
        ("Traceback (most recent call last):\n  File a\nImportError: no libgomp", "ImportError: no libgomp"),
        ('{"event": "failed", "exception": "Traceback\\nOSError: too many"}', "OSError: too many"),
        ("[1] 12:00 [FTL] Cannot listen on port\n[1] 12:00 [INF] Server Exiting", "Cannot listen on port"),
    ],
)
def test_a_program_that_keeps_dying_is_quoted(tmp_path, said, cause):
    with Processes(tmp_path) as processes:
        processes.start(Program("it", ["/bin/sh", "-c", 'printf "%s\\n" "$0"; exit 1', said]))
        with pytest.raises(FedcoreError, match=f"status 1, 5 times in a row. It said: {cause}\n"):  # noqa: PT012
            while True:
                processes.running["it"].wait()
                processes.revive(print)


def test_what_a_site_lost_is_told_once_unless_it_was_rebuilt():
    steps = [
        {"step": "train.2.fit", "lost": {"oslo": ["Personal", "Probed"], "riga": ["Maps"]}},
        {"step": "train.3.fit", "lost": {"oslo": ["Personal", "Plugins"]}},
        {"step": "test"},
    ]
    assert [(sentence.partition(" in step")[0], matters) for sentence, matters in losses(steps)] == [
        ("oslo lost its own layers", True),
        ("riga lost its earlier heatmaps", False),
        ("oslo lost working files", True),
    ]
