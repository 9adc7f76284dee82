"""Regenerates fixtures/hopper/cute_*.ptx: the widths of wgmma that Triton cannot emit, in a warp-specialised kernel.

It needs nvcc and `pip install nvidia-cutlass`, but no GPU.
"""

import importlib.util
import subprocess
from pathlib import Path

FIXTURES = Path(__file__).parent / "fixtures"
CUTLASS = Path(importlib.util.find_spec("cutlass_library").origin).parent / "source/include"


def main():
    for columns in (80, 96):
        options = ["-arch=sm_90a", "-std=c++17", "-DNDEBUG", "--expt-relaxed-constexpr", f"-I{CUTLASS}"]
        options += ["-DCUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED", f"-DCOLUMNS={columns}"]
        path = FIXTURES / f"hopper/cute_k128_width{columns}.ptx"
        subprocess.run(["nvcc", "--ptx", *options, FIXTURES / "cute_product.cu", "-o", path], check=True)
        lines = (line.split("//")[0].rstrip() for line in path.read_text().splitlines())
        # CuTe's constant objects are unused, and their names hold a hash of the source's path.
        code = "".join(f"{line}\n" for line in lines if line and not line.startswith(".global"))
        header = f"// Made by make_cute_fixtures.py.\n// shared bytes: {(64 + columns) * 256 + 32}\n"
        path.write_text(header + code)


if __name__ == "__main__":
    main()
