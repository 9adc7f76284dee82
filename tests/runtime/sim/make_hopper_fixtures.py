"""Regenerates fixtures/hopper/*.ptx, which pin wgmma, its descriptors, TMA and stmatrix as make_fixtures.py pins mma.

Products fed by cp.async pin wgmma's layouts against Triton's own address arithmetic. Those fed by TMA then pin TMA's.
"""

from pathlib import Path
from typing import Any, NamedTuple

import triton
import triton.language as tl
from make_fixtures import without_debug_information
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource


class Product(NamedTuple):
    name: str
    element: str
    columns: int
    step: int  # along k
    a_form: str  # "k" or "m" for the axis along shared memory's rows, or "registers"
    b_form: str  # "k" or "n"


# An operand's swizzle is the length of its rows in bytes, up to 128.
PRODUCTS = (
    Product("copy_k128_k128", "bf16", 32, 128, "k", "k"),
    Product("copy_k64_k64", "fp16", 16, 32, "k", "k"),
    Product("copy_k32_n32", "fp16", 16, 16, "k", "n"),
    Product("copy_m128_n64", "bf16", 32, 32, "m", "n"),
    Product("copy_registers_n128", "bf16", 256, 32, "registers", "n"),
    Product("copy_registers_n0", "fp16", 8, 64, "registers", "n"),
    Product("copy_e4m3_registers_k128", "fp8e4nv", 32, 128, "registers", "k"),
    Product("copy_tf32_k64_k64", "fp32", 16, 16, "k", "k"),
    Product("tma_k128_k128", "bf16", 128, 128, "k", "k"),
    Product("tma_registers_n128", "fp16", 128, 32, "registers", "n"),
    Product("tma_k32_n64", "bf16", 32, 16, "k", "n"),
    Product("tma_m128_n0", "fp16", 8, 32, "m", "n"),
    Product("tma_e4m3_k64_k64", "fp8e4nv", 16, 64, "k", "k"),
)


@triton.jit
def load_tile(
    source: tl.tensor, row: tl.int32, column: tl.int32, rows: tl.constexpr, columns: tl.constexpr, pitch: tl.constexpr
) -> tl.tensor:
    if pitch == 0:
        tile = source.load([row, column])
    else:
        tile = tl.load(source + (row + tl.arange(0, rows))[:, None] * pitch + (column + tl.arange(0, columns))[None, :])
    return tile


@triton.jit
def product(
    a: tl.tensor, b: tl.tensor, c: tl.tensor, depth: tl.int32,
    columns: tl.constexpr, step: tl.constexpr, a_form: tl.constexpr, b_form: tl.constexpr, by_copy: tl.constexpr,
) -> None:  # fmt: skip
    """c[64, columns] = a[64, 512] @ b[512, columns] in fp16. Negating a makes Triton pass it in registers."""
    total = tl.zeros((64, columns), tl.float32)
    for k in range(0, depth, step):
        if a_form == "m":
            left = load_tile(a, k, 0, step, 64, by_copy * 64).T
        else:
            left = load_tile(a, 0, k, 64, step, by_copy * 512)
        if a_form == "registers":
            left = negated(left)
        if b_form == "k":
            right = load_tile(b, 0, k, columns, step, by_copy * 512).T
        else:
            right = load_tile(b, k, 0, step, columns, by_copy * columns)
        total = tl.dot(left, right, total)
    if by_copy:
        tl.store(c + tl.arange(0, 64)[:, None] * columns + tl.arange(0, columns)[None, :], total.to(tl.float16))
    else:
        c.store([0, 0], total.to(tl.float16))


@triton.jit
def negated(tile: tl.tensor) -> tl.tensor:
    if tile.dtype.primitive_bitwidth == 8:
        flipped = tl.inline_asm_elementwise("xor.b32 $0, $1, 0x80808080;", "=r,r", [tile], tile.dtype, True, 4)
    else:
        flipped = tl.inline_asm_elementwise("xor.b32 $0, $1, 0x80008000;", "=r,r", [tile], tile.dtype, True, 2)
    return flipped


@triton.jit
def attention(q: tl.tensor, k: tl.tensor, v: tl.tensor, out: tl.tensor, tokens: tl.int32) -> None:
    """Causal, for one head of 64, with weights in base 2."""
    first_row = tl.program_id(0) * 64
    queries = q.load([first_row, 0])
    peak = tl.full([64], float("-inf"), tl.float32)
    total = tl.zeros([64], tl.float32)
    output = tl.zeros([64, 64], tl.float32)
    for first_key in range(0, tl.minimum(first_row + 64, tokens), 32):
        scores = tl.dot(queries, k.load([first_key, 0]).T)
        visible = first_key + tl.arange(0, 32)[None, :] <= first_row + tl.arange(0, 64)[:, None]
        scores = tl.where(visible, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2(scores - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weights, 1)
        output = tl.dot(weights.to(tl.float16), v.load([first_key, 0]), output * decay[:, None])
        peak = new_peak
    out.store([first_row, 0], (output / total[:, None]).to(tl.float16))


@triton.jit
def box(source: tl.tensor, out: tl.tensor, first: tl.int32) -> None:
    """Reads what TMA wrote with ordinary loads."""
    tl.store(out + tl.arange(0, 1024), source.load([first, first + 1, first + 2, 64]).reshape(1024))


def described(element: str, *sides: int) -> str:
    return f"tensordesc<{element}[{','.join(map(str, sides))}]>"


def product_source(case: Product) -> Any:
    by_copy = case.name.startswith("copy")
    tiles = {
        "a": (case.element, *((case.step, 64) if case.a_form == "m" else (64, case.step))),
        "b": (case.element, *((case.columns, case.step) if case.b_form == "k" else (case.step, case.columns))),
        "c": ("fp16", 64, case.columns),
    }
    tensors = {name: f"*{tile[0]}" if by_copy else described(*tile) for name, tile in tiles.items()}
    constants = dict(zip(case._fields[2:], case[2:], strict=True)) | {"by_copy": int(by_copy)}
    aligned = {(index,): [["tt.divisibility", 16]] for index in range(3 if by_copy else 0)}
    return ASTSource(product, tensors | {"depth": "i32"} | dict.fromkeys(constants, "constexpr"), constants, aligned)


def attention_source() -> Any:
    rows = {"q": 64, "k": 32, "v": 32, "out": 64}
    return ASTSource(attention, {name: described("fp16", each, 64) for name, each in rows.items()} | {"tokens": "i32"})


def write_fixture(name: str, source: Any) -> None:
    kernel = triton.compile(source, target=GPUTarget("cuda", 90, 32), options={"num_warps": 4, "num_stages": 2})
    header = f"// Made by make_hopper_fixtures.py with Triton {triton.__version__}.\n"
    header += f"// shared bytes: {kernel.metadata.shared}\n"
    for tensor_map in kernel.metadata.tensordesc_meta or []:
        sides = " ".join(map(str, reversed(tensor_map["block_size"])))
        header += f"// swizzle mode and box: {tensor_map['swizzle']} {sides}\n"
    path = Path(__file__).parent / "fixtures" / "hopper" / f"{name}.ptx"
    path.write_text(header + without_debug_information(kernel.asm["ptx"]))


def main() -> None:
    for case in PRODUCTS:
        write_fixture(case.name, product_source(case))
    write_fixture("attention", attention_source())
    box_signature = {"source": described("fp16", 2, 1, 8, 64), "out": "*fp16", "first": "i32"}
    write_fixture("box", ASTSource(box, box_signature, {}, {(1,): [["tt.divisibility", 16]]}))


if __name__ == "__main__":
    main()
