"""Builds and installs the package as users do, and runs it outside the checkout."""

import os
import runpy
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SOURCES = [
    "csrc",
    "gradnorm",
    "triton_kernels",
    "setup.py",
    "pyproject.toml",
    "MANIFEST.in",
    "README.md",
]
pytestmark = pytest.mark.build


@pytest.fixture
def checkout(tmp_path):
    folder = tmp_path / "checkout"
    unbuilt = shutil.ignore_patterns("*.so", "__pycache__")
    shutil.copytree(
        ROOT,
        folder,
        ignore=lambda at, names: (
            set(names) - set(SOURCES) if at == str(ROOT) else unbuilt(at, names)
        ),
    )
    return folder


def python(*arguments, cwd, **env):
    return subprocess.run(
        [sys.executable, *arguments], cwd=cwd, env=os.environ | env, capture_output=True, text=True
    )


def install(source, folder, **env):
    done = python(
        "-m", "pip", "install", "--no-deps", "--target", "site", source, cwd=folder, **env
    )
    assert done.returncode == 0, done.stderr
    return str(folder / "site")


@pytest.mark.slow
@pytest.mark.nvcc
def test_sdist_to_wheel_to_command(checkout, tmp_path):
    built = python(
        "-m", "build", cwd=checkout, TORCH_CUDA_ARCH_LIST="8.0+PTX"
    )  # by way of the sdist
    assert built.returncode == 0, built.stdout + built.stderr
    (wheel,) = checkout.glob("dist/*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert {name.split("/")[0] for name in names if "dist-info" not in name} == {"gradnorm"}
    modules = {str(path.relative_to(ROOT)) for path in ROOT.glob("gradnorm/**/*.py")}
    assert {*modules, "gradnorm/py.typed", "gradnorm/triton_kernels/measure.py"} <= set(names)

    site = install(wheel, tmp_path)
    libraries = sorted(Path(site).glob("gradnorm/*.so"))
    linked = subprocess.check_output(["readelf", "-d", *libraries], text=True)
    assert len(libraries) == 2 and "libtorch" not in linked and "libcudart" not in linked
    shown = python(f"{site}/bin/gradnorm", cwd=tmp_path, PYTHONPATH=site)
    assert shown.returncode == 0, shown.stderr
    assert (
        "gradnorm build-reader" in shown.stdout
        and "cpu     works" in shown.stdout
        and " ok\n" in shown.stdout
    )


@pytest.mark.slow
def test_a_git_url_without_cuda(checkout, tmp_path):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "Test"]):
        subprocess.run(["git", *command], cwd=checkout, check=True, capture_output=True)
    site = install(f"git+file://{checkout}", tmp_path, GRADNORM_BUILD_CUDA="0")
    assert len(list(Path(site).glob("gradnorm/*.so"))) == 1
    assert len(list(Path(site).glob("gradnorm/reader/*.so"))) == 1  # pip has torch, unlike `build`
    program = (
        "import gradnorm, torch; print(gradnorm.__file__, gradnorm.get_total_norm(torch.ones(4)))"
    )
    assert (
        python("-c", program, cwd=tmp_path, PYTHONPATH=site).stdout
        == f"{site}/gradnorm/__init__.py tensor(2.)\n"
    )


@pytest.mark.nvcc
@pytest.mark.slow
def test_a_failed_cuda_compile_is_an_error(checkout):
    for source in [*checkout.glob("**/*.cpp"), *checkout.glob("csrc/cuda/*.cu")]:
        source.write_text("")  # empty files build in a moment, and the real ones in minutes
    (checkout / "csrc/cuda/measure.cu").write_text("#error planted\n")
    done = python("-m", "pip", "wheel", "--no-deps", ".", cwd=checkout, TORCH_CUDA_ARCH_LIST="9.0")
    assert done.returncode and "#error planted" in done.stderr


def test_an_unbuilt_checkout_says_so(checkout):
    done = python("-S", "-m", "gradnorm", cwd=checkout)
    assert done.returncode and "its kernels are not built" in done.stderr


@pytest.mark.nvcc
def test_architectures():
    architectures = runpy.run_path(ROOT / "setup.py")["cuda_architectures"]
    assert architectures("nvcc", "8.0;8.6 9.0a+PTX") == ["80-real", "86-real", "90a"]
    assert architectures("nvcc", " Hopper ") == ["90"]
    assert {"75-real", "80-real", "90-real", "80-virtual"} <= set(architectures("nvcc", ""))
    with pytest.raises(SystemExit, match="sm90"):
        architectures("nvcc", "sm90")
