"""Regenerates fixtures/*.ptx: small matrix products compiled by Triton, which needs no GPU for that.

The simulator and kernelgen's kernels could share a wrong idea of a fragment layout. Another compiler's PTX cannot.
"""

import re
from pathlib import Path
from typing import NamedTuple

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource


class Product(NamedTuple):
    name: str
    element: str
    capability: int
    step: int  # along k
    b_is_transposed: bool


PRODUCTS = (
    Product("f16_nn", "fp16", 80, 32, False),
    Product("bf16_nt", "bf16", 80, 32, True),
    Product("tf32_nt", "fp32", 80, 16, True),
    Product("e4m3_nt", "fp8e4nv", 89, 64, True),
)


@triton.jit
def product(
    a: tl.tensor, b: tl.tensor, c: tl.tensor, depth: tl.int32, step: tl.constexpr, b_is_transposed: tl.constexpr
) -> None:
    """c[32, 32] = a[32, depth] @ b, where b is [depth, 32], or [32, depth] if transposed."""
    side = tl.arange(0, 32)
    total = tl.zeros((32, 32), tl.float32)
    for start in range(0, depth, step):
        k = start + tl.arange(0, step)
        left = tl.load(a + side[:, None] * depth + k[None, :])
        if b_is_transposed:
            right = tl.load(b + k[:, None] + side[None, :] * depth)
        else:
            right = tl.load(b + k[:, None] * 32 + side[None, :])
        total = tl.dot(left, right, total)
    tl.store(c + side[:, None] * 32 + side[None, :], total)


def compile_ptx(case: Product) -> str:
    pointer = f"*{case.element}"
    constants = {"step": case.step, "b_is_transposed": case.b_is_transposed}
    signature = {"a": pointer, "b": pointer, "c": "*fp32", "depth": "i32"} | dict.fromkeys(constants, "constexpr")
    aligned = {(index,): [["tt.divisibility", 16]] for index in range(4)}
    kernel = triton.compile(
        ASTSource(product, signature, constants, aligned),
        target=GPUTarget("cuda", case.capability, 32),
        options={"num_warps": 2, "num_stages": 3},
    )
    origin = f"// Made by make_fixtures.py with Triton {triton.__version__}.\n"
    return origin + f"// shared bytes: {kernel.metadata.shared}\n" + without_debug_information(kernel.asm["ptx"])


def without_debug_information(ptx: str) -> str:
    """It is most of the text, and it holds paths."""
    code = re.split(r"^\s*\.file\s", ptx, maxsplit=1, flags=re.MULTILINE)[0]
    lines = (line.split("//")[0].rstrip() for line in code.splitlines())
    return "".join(f"{line}\n" for line in lines if line and not re.match(r"\s*\.loc\s|\$L__(tmp|func)", line))


def main() -> None:
    for case in PRODUCTS:
        (Path(__file__).parent / "fixtures" / f"{case.name}.ptx").write_text(compile_ptx(case))


if __name__ == "__main__":
    main()
