"""What the memory delivers in this run: a plain read on the CPU, and a copy on a GPU."""

import ctypes
import subprocess
import tempfile
from functools import cache, partial
from itertools import cycle
from pathlib import Path

import torch

from .timing import Trial, plain, race

_SIZE = 1 << 30
READ = "plain read"


@cache
def _library() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        command = "c++ -O3 -march=native -fopenmp -shared -fPIC -Wno-psabi -o".split()
        subprocess.check_call([*command, f"{folder}/read.so", Path(__file__).with_name("read.cpp")])
        return ctypes.CDLL(f"{folder}/read.so")


def fastest_read(size: int, copies: int = 1) -> Trial:
    """The fastest of several ways to read `size` bytes of host memory, rotating over `copies`."""
    buffers = cycle([torch.ones(size // 4) for _ in range(copies)])

    def read(streams: int, ahead: int) -> None:
        data = ctypes.c_void_p(next(buffers).data_ptr())
        _library().plain_read(data, ctypes.c_int64(size), torch.get_num_threads(), streams, ahead)

    trials = {f"{s} {a}": plain(partial(read, s, a)) for s in (1, 4, 8) for a in (0, 16, 64)}
    trials["sum"] = plain(lambda: next(buffers).sum())
    rows = race(trials, torch.device("cpu"), 0)
    return trials[min(rows, key=lambda name: rows[name]["wall_us"]["median"])]


def bandwidth(device: torch.device) -> float:
    """GB/s. A copy counts the bytes read and the bytes written."""
    if device.type == "cpu":
        return (
            _SIZE / race({READ: fastest_read(_SIZE)}, device, 0.5)[READ]["wall_us"]["median"] / 1e3
        )
    source, target = torch.randn(2, _SIZE // 4, device=device)
    rows = race({"copy": plain(lambda: target.copy_(source))}, device, 0.2)
    return 2 * _SIZE / rows["copy"]["device_us"]["median"] / 1e3
