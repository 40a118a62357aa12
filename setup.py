"""Builds the native kernels. Everything else is in pyproject.toml."""

import os
from concurrent.futures import ThreadPoolExecutor
from glob import glob
from typing import Any

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


class BuildSideBySide(build_ext):
    """Compiles the kernels at once, since the largest take most of a minute each."""

    def build_extension(self, extension: Extension) -> None:
        compile_all = self.compiler.compile

        def compile_each(sources: list[str], **options: Any) -> list[str]:
            with ThreadPoolExecutor(min(os.cpu_count() or 1, 6)) as pool:
                return [*pool.map(lambda source: compile_all([source], **options)[0], sources)]

        self.compiler.compile = compile_each
        super().build_extension(extension)


kernels = Extension(
    "keras_fusednorm._kernels",
    sources=sorted(glob("csrc/*/*.cc")),
    depends=sorted(glob("csrc/*/*.h") + glob("csrc/**/*.inc", recursive=True)),
    include_dirs=["csrc"],
    language="c++",
    extra_compile_args=[
        "-std=c++17",
        "-O3",
        "-g0",
        "-ffp-contract=fast",
        "-fno-math-errno",
        "-fvisibility=hidden",
        "-pthread",
    ],
    extra_link_args=["-pthread"],
    libraries=["dl"],
    # It is loaded as a plain library and calls nothing of Python's, so one wheel serves them all.
    py_limited_api=True,
    optional=os.environ.get("KERAS_FUSEDNORM_REQUIRE_NATIVE") != "1",
)

setup(
    ext_modules=[kernels],
    cmdclass={"build_ext": BuildSideBySide},
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
