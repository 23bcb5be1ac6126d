"""The history's file, and `gradnorm report`. in_browser.py opens the page."""

import errno
import math
import os
import subprocess
import sys
import zipfile
from dataclasses import fields
from pathlib import Path

import pytest
import torch
from histories import history_of, layer, names_of, sound_norms
from oracle import same_bits

from gradnorm.cli import main
from gradnorm.diagnose import files


@pytest.fixture
def history():
    norms = sound_norms()
    norms[70, layer(3)] *= 100
    norms[71, :9], norms[:, -1] = math.nan, -0.0
    return history_of(norms, backward_order=names_of()[::-1])


@pytest.fixture
def path(history, tmp_path):
    files.save(history, tmp_path / "history-70.pt")
    return tmp_path / "history-70.pt"


@pytest.fixture
def report(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["gradnorm", "report", *map(str, arguments)])
        return main(), *capsys.readouterr()

    return run


def test_a_file_holds_the_same_bits(history, path):
    loaded = files.load(path)
    for field in fields(history):
        old, new = getattr(history, field.name), getattr(loaded, field.name)
        assert same_bits(old, new) if isinstance(old, torch.Tensor) else old == new


def test_a_failed_save_leaves_the_old_file_alone(path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError):
        files.save(history_of(sound_norms()), path)
    assert list(path.parent.iterdir()) == [path] and path.read_bytes() == before


def test_it_prints_the_finding_and_writes_the_page(report, path, tmp_path):
    code, out, _ = report(path, "-o", tmp_path / "new" / "page.html")
    assert code == 0 and "step 70" in out and "'blocks.3'" in out
    assert "Trouble began at step 70" in (tmp_path / "new" / "page.html").read_text("utf-8")


def test_a_folder_stands_for_its_newest_file(report, path, tmp_path):
    files.save(history_of(sound_norms()), tmp_path / "history-100.pt")
    os.utime(path, (0, 0))
    assert "Nothing stands out" in report(tmp_path)[1]
    assert (tmp_path / "history-100.html").exists()


def test_without_plotly_the_finding_is_still_printed(report, path, monkeypatch):
    monkeypatch.delitem(sys.modules, "gradnorm.diagnose.page", raising=False)
    monkeypatch.setitem(sys.modules, "plotly.graph_objects", None)
    code, out, error = report(path)
    assert code == 1 and "step 70" in out and "gradnorm[report]" in error


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def edited(**changes):
    return lambda path: torch.save(torch.load(path) | changes, path)


def flip_a_norm(path):
    data = bytearray(path.read_bytes())
    data[data.index(torch.load(path)["norms"][5].numpy().tobytes())] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (Path.unlink, "No such file"),
        (lambda path: path.write_bytes(b""), "not a gradnorm history"),
        (lambda path: path.write_bytes(path.read_bytes()[:-100]), "cut short"),
        (lambda path: torch.save(torch.nn.Linear(1, 1).state_dict(), path), "save_history"),
        (lambda path: torch.save(Touches(path.with_name("ran")), path), "not a gradnorm history"),
        (flip_a_norm, "checksum"),
        (edited(version=2), "format version 2"),
        (edited(names=["one"]), "'norms' is not"),
        (edited(loss=torch.ones(3)), "'loss' is not"),
        (edited(pass_ranks=None), "'pass_ranks' is a NoneType"),
        (edited(names=None), "'names' is not"),
        (lambda path: files.save(history_of(sound_norms(0)), path), "before the first step"),
    ],
)
def test_a_bad_file_gets_one_clear_line(report, path, spoil, message):
    spoil(path)
    code, _, error = report(path)
    assert code == 1 and message in error and error.count("\n") == 1
    assert set(path.parent.iterdir()) <= {path}


def test_the_page_never_replaces_the_history(report, path):
    assert "would overwrite" in report(path, "-o", path)[2]
    assert files.load(path)


@pytest.mark.parametrize("text", ["my notes", "<html>\n<title>gradnorm: my notes</title>\n"])
@pytest.mark.parametrize("how", ["by default", "by name", "through a link"])
def test_someones_own_page_is_left_alone(report, path, text, how):
    (own := path.with_suffix(".html")).write_text(text)
    (link := path.with_name("link.html")).symlink_to(own)
    option = {"by name": ["-o", own], "through a link": ["-o", link]}.get(how, [])
    code, out, error = report(path, *option)
    assert (code, own.read_text()) == (1, text) and "step 70" in out and "did not draw" in error


@pytest.fixture
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def test_a_page_is_redrawn_and_no_file_gets_a_wider_mode(report, path, usual_umask):
    page = path.with_suffix(".html")
    path.chmod(0o640)
    assert report(path)[0] == 0 and page.stat().st_mode & 0o777 == 0o640
    files.save(history_of(sound_norms()), path)
    page.chmod(0o604)
    assert report(path)[0] == 0 and "No trouble found" in page.read_text("utf-8")
    assert [each.stat().st_mode & 0o777 for each in (path, page)] == [0o640, 0o600]


def test_a_file_that_was_zipped_again(history, path):
    with zipfile.ZipFile(path) as old:
        records = {name: old.read(name) for name in old.namelist()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as new:
        for name, data in records.items():
            new.writestr(name, data)
    assert same_bits(files.load(path).norms, history.norms)


def test_a_flipped_bit_is_harmless_or_refused(history, path):
    data, refused = path.read_bytes(), 0
    for at in [*range(0, 90, 3), *range(len(data) - 1800, len(data), 13)]:
        path.write_bytes(data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :])
        try:
            assert same_bits(files.load(path).norms, history.norms)
        except ValueError:
            refused += 1
    assert refused > 20


def test_links_and_pipes_are_written_through(tmp_path):
    (link := tmp_path / "link").symlink_to(tmp_path / "target")
    files.write_atomically(link, b"page")
    assert link.is_symlink() and (tmp_path / "target").read_bytes() == b"page"
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        files.write_atomically(pipe, b"page")
        assert reader.read() == b"page" and pipe.is_fifo()


def test_a_reader_that_has_left_does_not_cost_the_page(path):
    reader, writer = os.pipe()
    os.close(reader)
    subprocess.run([sys.executable, "-m", "gradnorm", "report", path], stdout=writer, check=True)
    os.close(writer)
    assert path.with_suffix(".html").exists()


def test_what_a_killed_writer_left_is_tidied(history, tmp_path):
    dead, alive = (tmp_path / f".{digit * 32}.partial" for digit in "01")
    dead.write_bytes(b"half"), alive.write_bytes(b"half")
    os.utime(dead, (0, 0))
    files.save(history, tmp_path / "history.pt")
    assert alive.exists() and not dead.exists()
