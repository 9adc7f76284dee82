"""The layers and the serving shapes that the sweep estimates."""

import json
from collections.abc import Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

SPECS = Path(__file__).resolve().parents[2] / "specs/models"
K = 1024

Shapes = Mapping[str, Sequence[str]]  # by kind


def chunks(sizes: Sequence[int], histories: Sequence[int]) -> list[str]:
    return [f"q={q},kv={history + q}" for history, q in product(histories, sizes)]


def batches(sizes: Sequence[int], queries: Sequence[int], lengths: Sequence[int]) -> list[str]:
    return [f"batch={batch},q={q},kv={kv}" for q, kv, batch in product(queries, lengths, sizes)]


def prompts(sizes: Sequence[int], lengths: Sequence[int]) -> list[str]:
    return [f"batch={batch},q={q}" for batch, q in product(sizes, lengths)]


def mixtures(first: Sequence[str], rest: Sequence[str]) -> list[str]:
    return [f"{one}+{others}" for one, others in product(first, rest)]


BESIDE_A_DRAFT = mixtures(chunks((6 * K, 8 * K), (0,)), batches((1,), (8,), (128 * K,)))
# The sizes that are no power of two fill a tile or a wave, and a little more.
ATTENTION = {
    "chunk": chunks(
        (16, 32, 64, 128, 160, 256, 288, 512, 544, K, 2 * K, 4 * K, 8 * K), (0, 2 * K, 8 * K, 32 * K, 128 * K)
    ),
    "decode": batches((1, 4, 16, 33, 64, 128, 256), (1,), (K, 4 * K, 32 * K)),
    "draft": batches((1, 16, 64), (2, 4, 8), (4 * K, 32 * K)),
    "mixed": mixtures(chunks((160, 512, 2 * K), (0, 32 * K)), batches((8, 64), (1,), (4 * K,))) + BESIDE_A_DRAFT,
}
SMALL_ATTENTION = {
    "chunk": chunks((16, 32, 128, 160, 288, 512, 544, K, 2 * K), (0, 8 * K, 32 * K)),
    "decode": batches((1, 16, 33, 64), (1,), (K, 32 * K)),
    "draft": batches((16,), (4, 8), (4 * K,)),
    "mixed": mixtures(chunks((160, 512), (32 * K,)), batches((8,), (1,), (4 * K,))) + BESIDE_A_DRAFT,
}

# The other operators are traced, which takes about a second for each shape.
KDA = {
    "chunk": prompts((1,), (64, 256, 512, K, 2 * K, 8 * K)) + prompts((2, 4, 5, 8, 9), (K,)) + prompts((8, 64), (256,)),
    "decode": prompts((1, 8, 32, 128), (1,)),
    "draft": prompts((32,), (4, 5, 16)),
    "mixed": [
        *mixtures(prompts((1,), (512, 2 * K, 8 * K)), prompts((63,), (1,))),
        *mixtures(prompts((63,), (1,)), prompts((1,), (2 * K,))),
        *mixtures(prompts((1,), (1536, 2 * K)), prompts((7,), (64,))),
    ],
}
MLA = {
    "chunk": chunks((16, 64, 128, 288, K), (0,)) + chunks((16, 64, 80, 288, 528), (4 * K,)),
    "decode": batches((1, 16, 33, 67, 128), (1,), (K, 4 * K)) + batches((1,), (1,), (128 * K,)),
    "draft": batches((16,), (2, 3, 4), (4 * K,)),
    "mixed": mixtures(chunks((16, 160), (2 * K,)), batches((32,), (1,), (4 * K,))),
}
SPARSE_MLA = {
    "chunk": chunks((128, K), (0,)) + chunks((64, 160, 512), (8 * K,)),
    "decode": batches((1, 4, 16, 33, 64, 67, 128), (1,), (32 * K,)) + batches((64,), (1,), (256,)),
    "draft": batches((64,), (2,), (32 * K,)),
    "mixed": mixtures(chunks((160,), (8 * K,)), batches((32,), (1,), (32 * K,))),
}
INDEXER = {
    "chunk": chunks((512,), (32 * K,)) + chunks((2 * K,), (14 * K,)) + chunks((4 * K,), (0,)),
    "decode": batches((1, 16, 64), (1,), (9 * K, 128 * K)),
    "draft": batches((32,), (4,), (32 * K,)),
}


class Layer(NamedTuple):
    file: str
    shapes: Shapes
    fields: Mapping[str, Any] = {}  # that replace the file's; None drops one
    kv_dtypes: Mapping[str, str | None] = {"bf16": None}  # by the sweep's name for each

    def spec_text(self, kv_dtype: str) -> str:
        spec = json.loads((SPECS / f"{self.file}.json").read_text(encoding="utf-8"))
        spec |= {**self.fields, "kv_dtype": self.kv_dtypes[kv_dtype]}
        return json.dumps({name: value for name, value in spec.items() if value is not None})


def attention(file: str, **fields: int) -> Layer:
    return Layer(file, ATTENTION, fields, {"bf16": "bf16", "fp8": "fp8_e4m3"})


# A name that ends in tpN has the heads of one of N GPUs.
LAYERS = {
    "llama3-8b": attention("llama3-8b"),
    "llama3-70b-tp8": attention("llama3-70b", num_heads=8, num_kv_heads=1),
    "gemma2-2b": attention("gemma2-2b"),
    "gemma2-2b-window": attention("gemma2-2b-window"),
    "gpt-oss": attention("gpt-oss"),
    "gpt-oss-window": attention("gpt-oss-window"),
    "kimi-linear-kda-tp2": Layer("kimi-linear-kda", KDA, {"num_heads": 16}),
    "kimi-k3-kda": Layer("kimi-k3-kda", KDA),
    "gdn-4-16": Layer("qwen3-next-gdn", KDA, {"num_heads": 4, "num_v_heads": 16}),
    "deepseek-v3-mla": Layer("deepseek-v3-mla", MLA),
    "deepseek-v3-mla-tp8": Layer("deepseek-v3-mla", MLA, {"num_heads": 16}),
    "deepseek-v3.2-mla": Layer("deepseek-v3.2-mla", SPARSE_MLA, kv_dtypes={"bf16": None, "fp8": "fp8_block"}),
    "deepseek-v3.2-index": Layer("deepseek-v3.2-index", INDEXER, kv_dtypes={"fp8": None}),
}
SMALL_LAYERS = ("llama3-8b", "llama3-70b-tp8")
