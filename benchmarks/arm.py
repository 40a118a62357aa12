"""Models how near the kernels' busiest loops come to the peak of some ARM cores, with llvm-mca.

    python benchmarks/arm.py [PATH/TO/llvm-mca]

It compiles for aarch64 with the `ziglang` package, and with GCC if Debian's g++-aarch64-linux-gnu
is there. A model knows no caches, so these figures are bounds, and no measurements.
"""

import re
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

ROOT = Path(__file__).parent.parent
CORES = ("apple-m1", "neoverse-n1", "neoverse-v1", "neoverse-v2")
COMPILERS = {
    "Clang": [sys.executable, "-m", "ziglang", "c++", "-target", "aarch64-linux-gnu"],
    "GCC": ["aarch64-linux-gnu-g++"],
}
LOOPS = {"Product": "recurrent", "Depthwise": "depthwise"}  # Each with a kernel that has it.
FLAGS = ["-std=c++17", "-O3", "-g0", "-ffp-contract=fast", "-fno-math-errno", f"-I{ROOT}/csrc"]
_MULTIPLY_ADD = re.compile(r"fmla\s+v\d+\.4s")


def assembly(compiler: list[str], kernel: str) -> str:
    with TemporaryDirectory() as folder:
        source, output = ROOT / "csrc" / "kernels" / f"{kernel}.cc", Path(folder, "kernel.s")
        subprocess.run(
            [*compiler, *FLAGS, "-S", source, "-o", output], check=True, capture_output=True
        )
        return output.read_text()


def busiest_loop(text: str) -> str:
    """Of the blocks that branch back to their own start, the one with the most multiply-adds."""
    blocks = re.findall(
        r"^(\.L\w+):.*\n((?:(?!\.L\w+:).*\n)*?)\s+(?:b\.?\w\w|cbn?z\s+\w+,)\s+\1\n", text, re.M
    )
    return max((body for _, body in blocks), key=lambda body: len(_MULTIPLY_ADD.findall(body)))


def share_of_peak(mca: str, core: str, loop: str) -> float:
    """The peak is the model's own: that of its multiply-adds if they waited for nothing."""
    lines = [line for line in loop.splitlines() if not line.strip().startswith((".", "//", "#"))]

    def modelled(instructions: list[str], figure: str) -> float:
        command = [mca, "-mtriple=aarch64", f"-mcpu={core}", "-iterations=1000"]
        report = subprocess.check_output(command, input="\n".join(instructions), text=True)
        return float(re.findall(rf"{figure}:\s+([\d.]+)", report)[0])

    least = modelled(list(filter(_MULTIPLY_ADD.search, lines)), "Block RThroughput")
    return 1000 * least / modelled([*lines, "b.ne 0"], "Total Cycles")


if __name__ == "__main__":
    mca = sys.argv[1] if len(sys.argv) > 1 else "llvm-mca"
    print("| Loop | " + " | ".join(CORES) + " |\n" + "| --- " * (1 + len(CORES)) + "|")
    for title, kernel in LOOPS.items():
        for name, compiler in COMPILERS.items():
            if shutil.which(compiler[0]):
                loop = busiest_loop(assembly(compiler, kernel))
                shares = (f"{share_of_peak(mca, core, loop):.0%}" for core in CORES)
                print(f"| {title}, {name} | " + " | ".join(shares) + " |", flush=True)
