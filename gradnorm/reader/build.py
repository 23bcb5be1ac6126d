"""Compiles the linked reader for the installed torch: `python build.py FOLDER`.

setup.py runs it before gradnorm can be imported, so it imports nothing of gradnorm's.
"""

import os
import shlex
import subprocess
import sys
import sysconfig
import zlib
from pathlib import Path

import torch

HERE = Path(__file__).parent
SOURCES = "interface.h", "linked.cpp", "operators.h"


def file_name() -> str:
    """Return the library's name, which holds all that it must match, so that no other is loaded."""
    version = torch.version
    identity = torch.__version__, version.git_version, version.cuda, version.hip, version.debug
    sources = b"".join((HERE / name).read_bytes() for name in SOURCES)
    checksums = zlib.crc32(repr(identity).encode()), zlib.crc32(sources)
    python = sys.implementation.cache_tag + sys.abiflags
    return f"linked-{checksums[0]:08x}{checksums[1]:08x}-{python}.so"


def build(folder: Path) -> Path:
    """Compile the library into `folder`, unless it is there, and remove those that it outdates."""
    library, root = folder / file_name(), Path(torch.__file__).parent
    if library.exists():
        return library
    folder.mkdir(parents=True, exist_ok=True)
    partial = library.with_suffix(f".{os.getpid()}")  # ranks may build at once
    headers = [root / "include", root / "include/torch/csrc/api/include"]
    command = [
        *shlex.split(os.environ.get("CXX", "c++")),
        *"-std=c++20 -O2 -DNDEBUG -shared -fPIC -fvisibility=hidden -w".split(),
        f"-D_GLIBCXX_USE_CXX11_ABI={torch.compiled_with_cxx11_abi():d}",
        *(f"-isystem{each}" for each in [*headers, sysconfig.get_path("include")]),
        f"-idirafter{root}/include/ATen",  # for dlpack.h
        str(HERE / "linked.cpp"),
        # It needs no search path, since `import torch` has loaded these by the time it is used.
        *(f"-L{root}/lib", "-ltorch_python", "-ltorch_cpu", "-lc10"),
    ]
    subprocess.run([*command, "-o", str(partial)], check=True)
    for outdated in set(folder.glob("linked-*.so")) - {library}:
        outdated.unlink(missing_ok=True)
    return partial.replace(library)


if __name__ == "__main__":
    build(Path(sys.argv[1]))
