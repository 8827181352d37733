"""Runs a command whose CUDA build of torch finds phantom H100s: python -m tests.phantom [--values] COMMAND..."""

import argparse
import hashlib
import os
import re
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from filelock import FileLock

ROOT = Path(__file__).parents[2]
SOURCES = Path(__file__).with_name("driver")
CACHE = Path(sys.prefix, "phantom")
# Libraries link against far more of the driver than they call. The rest says that it is missing.
MISSING = '__attribute__((weak)) int {0}() {{ fputs("phantom: no {0}\\n", stderr); return 801; }}'


def header_folders():
    """The runtime's wheel has the headers of torch's version of CUDA, and Triton's has those that they include."""
    packages = Path(sysconfig.get_path("purelib"))
    patterns = "nvidia/*/include/cuda.h", "triton/backends/nvidia/include/cuda.h"
    if not all(found := [sorted(packages.glob(each)) for each in patterns]):
        sys.exit(f"The phantom needs torch's CUDA build, and {sys.prefix} has none. `make test-phantom` installs it.")
    return [each[-1].parent for each in found]


def driver_folder():
    """With the library that stands in for CUDA's, which is built on first use."""
    headers = header_folders()
    inputs = [*sorted(SOURCES.iterdir()), Path(__file__), headers[0] / "cuda.h"]
    folder = CACHE / hashlib.sha256(b"".join(each.read_bytes() for each in inputs)).hexdigest()[:12]
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        if not (folder / "libnvidia-ml.so.1").exists():
            build(folder, [f"-I{each}" for each in headers], headers[0] / "cuda.h")
    return folder


def build(folder, includes, header):
    preprocess = ["g++", "-E", "-x", "c", "-D__CUDA_API_VERSION_INTERNAL", *includes, header]
    names = sorted({*re.findall(r"CUresult +(cu\w+)\(", subprocess.check_output(preprocess, text=True))})
    (stubs := folder / "missing.cpp").write_text(
        "\n".join(["#include <stdio.h>", 'extern "C" {', *map(MISSING.format, names), "}"])
    )
    flags = "-O1", "-std=c++17", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", *includes
    subprocess.run(["g++", *flags, *SOURCES.glob("*.cpp"), stubs, "-o", folder / "libcuda.so.1"], check=True)
    (package := folder / "phantom-0.dist-info").mkdir(exist_ok=True)
    (package / "METADATA").write_text("Metadata-Version: 2.1\nName: phantom\nVersion: 0\n")
    (package / "entry_points.txt").write_text("[torch.backends]\nphantom = tests.phantom:start\n")
    for name in ("libcuda.so", "libnvidia-ml.so.1"):
        (folder / name).unlink(missing_ok=True)
        (folder / name).symlink_to("libcuda.so.1")


def environment(options, scratch):
    folder, given = driver_folder(), os.environ
    paths = {"LD_LIBRARY_PATH": [folder], "LD_PRELOAD": [folder / "libcuda.so.1"], "PYTHONPATH": [ROOT, folder]}
    own = {name: os.pathsep.join(map(str, filter(None, [*x, given.get(name)]))) for name, x in paths.items()}
    own |= {"PHANTOM_SCRATCH": scratch, "PHANTOM_GPUS": str(options.gpus), "TRITON_LIBCUDA_PATH": str(folder)}
    own |= {"GLOO_SOCKET_IFNAME": "lo"}
    if options.values:  # Interpreted kernels cannot be sent to Inductor's workers.
        own |= {"PHANTOM_VALUES": "1", "TRITON_INTERPRET": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    cache = CACHE / ("interpreted" if options.values else "compiled")
    return {"TORCHINDUCTOR_CACHE_DIR": str(cache), **given, **own}


def main():
    parser = argparse.ArgumentParser("python -m tests.phantom", description=__doc__)
    parser.add_argument("--values", action="store_true", help="compute each kernel's result, and look for races")
    parser.add_argument("--gpus", type=int, default=1)
    parser.add_argument("command", nargs=argparse.REMAINDER)
    if not (options := parser.parse_args()).command:
        parser.error("name a command to run")
    with tempfile.TemporaryDirectory(prefix="phantom-") as scratch:
        status = subprocess.run(options.command, env=environment(options, scratch)).returncode
        races = [line for each in Path(scratch).glob("races-*") for line in each.read_text().splitlines()]
    sys.exit("\n".join(["phantom: these accesses are not ordered.", *races[:20]]) if races else status)


if __name__ == "__main__":
    main()
