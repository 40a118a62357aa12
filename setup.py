"""Builds the native kernels. Everything else is in pyproject.toml.

It takes the compiler that CXX names, or else the system's if that is fit, or else Zig's Clang,
which pip then fetches. KERAS_FUSEDNORM_PLATFORM builds with Zig for one of `TARGETS`.
"""

import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

# By a wheel's platform tag, Zig's name for the oldest system that it runs on.
TARGETS = {
    "win_amd64": "x86_64-windows-gnu",
    "macosx_12_0_arm64": "aarch64-macos.12.0",
    "manylinux_2_28_x86_64": "x86_64-linux-gnu.2.28",
    "manylinux_2_28_aarch64": "aarch64-linux-gnu.2.28",
}
FLAGS = ["-std=c++17", "-O3", "-g0", "-ffp-contract=fast", "-fno-math-errno", "-fvisibility=hidden"]
ZIG = "ziglang>=0.17.1,<0.18"
PROBE = """
#include <optional>
#include <thread>
typedef float Floats __attribute__((vector_size(16)));
Floats larger(Floats a, Floats b) { return a > b ? a : b; }
#if !defined(__clang__) && __GNUC__ < 10
#error
#endif
int main() { return std::optional<int>(0).value(); }
"""


def own_platform() -> str | None:
    """This machine's key in `TARGETS`."""
    machine = platform.machine().lower()
    system = {"win32": "win", "darwin": "macosx"}.get(sys.platform)
    system = "manylinux" if platform.libc_ver()[0] == "glibc" else system
    return next(
        (t for t in TARGETS if system and t.startswith(system) and t.endswith(machine)), None
    )


def system_compiler() -> list[str] | None:
    if "CXX" in os.environ:
        return shlex.split(os.environ["CXX"], posix=os.name != "nt")
    # MSVC has no vector types, and MinGW's GCC does not align the stack for AVX.
    if sys.platform == "win32":
        return None
    # A Mac without its developer tools has a `c++` that only opens a dialog.
    if sys.platform == "darwin" and not succeeds(["/usr/bin/xcode-select", "--print-path"]):
        return None
    with tempfile.TemporaryDirectory() as folder:
        (source := Path(folder, "probe.cc")).write_text(PROBE)
        for name in filter(shutil.which, ("c++", "g++", "clang++")):
            if succeeds([name, *FLAGS, str(source), "-o", f"{folder}/probe"]):
                return [name]
    return None


def succeeds(command: list[str]) -> bool:
    return subprocess.run(command, capture_output=True).returncode == 0


FOREIGN = os.environ.get("KERAS_FUSEDNORM_PLATFORM")
PLATFORM = FOREIGN or own_platform()
SYSTEM = (
    TARGETS[FOREIGN]
    if FOREIGN
    else {"win32": "windows", "darwin": "macos"}.get(sys.platform, "linux")
)
COMPILER = None if FOREIGN else system_compiler()
NEEDS_ZIG = COMPILER is None and PLATFORM is not None
if PLATFORM and NEEDS_ZIG:
    COMPILER = [sys.executable, "-m", "ziglang", "c++", "-target", TARGETS[PLATFORM]]


class BuildKernels(build_ext):
    """The result is a plain library that calls nothing of Python's, so a wheel serves them all."""

    def get_ext_filename(self, name: str) -> str:
        return os.path.join(*name.split(".")) + (".dll" if "windows" in SYSTEM else ".abi3.so")

    def run(self) -> None:
        (extension,) = self.extensions
        library = Path(self.get_ext_fullpath(extension.name))
        library.parent.mkdir(parents=True, exist_ok=True)
        # The package shows this file's words when it finds no library.
        (excuse := library.with_name("_kernels.txt")).unlink(missing_ok=True)
        try:
            self._build(extension.sources, library)
        except (OSError, RuntimeError) as error:
            if os.environ.get("KERAS_FUSEDNORM_REQUIRE_NATIVE") == "1":
                raise
            library.unlink(missing_ok=True)
            excuse.write_text(str(error), "utf-8")

    def _build(self, sources: list[str], library: Path) -> None:
        if COMPILER is None:
            raise RuntimeError(f"this {platform.machine()} system has no C++17 compiler")
        flags = FLAGS if "windows" in SYSTEM else [*FLAGS, "-fPIC", "-pthread"]
        linking = ["-ldl", "-Wl,--version-script=csrc/exports.map"] if "linux" in SYSTEM else []
        with tempfile.TemporaryDirectory() as folder:

            def compile_one(source: str) -> str:
                output = f"{folder}/{'_'.join(Path(source).parts)}.o"
                self._run([*flags, "-Icsrc", "-c", source, "-o", output])
                return output

            # The largest kernels take most of a minute each.
            with ThreadPoolExecutor(min(os.cpu_count() or 1, 6)) as pool:
                objects = list(pool.map(compile_one, sources))
            linked = Path(folder, library.name)
            self._run(
                [*flags, "-shared", *["-s"] * NEEDS_ZIG, *objects, *linking, "-o", str(linked)]
            )
            library.unlink(missing_ok=True)  # A running program may have the old one mapped.
            shutil.copy(linked, library)

    def _run(self, arguments: list[str]) -> None:
        assert COMPILER is not None
        done = subprocess.run(
            [*COMPILER, *arguments], capture_output=True, text=True, errors="replace"
        )
        if done.returncode:
            lines = done.stderr.strip().splitlines() or [f"status {done.returncode}"]
            cause = next((line for line in lines if "error" in line), lines[-1])
            print(done.stderr, file=sys.stderr)
            raise RuntimeError(f"`{shlex.join(COMPILER)}` failed with {cause}")


SOURCES = sorted(path.as_posix() for path in Path("csrc").glob("*/*.cc"))
setup(
    ext_modules=[Extension("keras_fusednorm._kernels", SOURCES, py_limited_api=True)],
    cmdclass={"build_ext": BuildKernels},
    setup_requires=[ZIG] * NEEDS_ZIG,
    options={
        "bdist_wheel": {"py_limited_api": "cp310"} | ({"plat_name": FOREIGN} if FOREIGN else {})
    },
)
