"""The table of operators, and the cases that each is checked and timed on."""

from collections.abc import Collection

from gpu_check.cases import Case, Operator, decode, prefill

PACKED = {"name": "llama3-packed", "op": "attention", "num_heads": 32, "num_kv_heads": 8, "head_dim": 128}
PAGED = PACKED | {"name": "llama3", "page_size": 16}
NARROW = PAGED | {"name": "d64-fp16", "dtype": "fp16", "head_dim": 64}
WIDE = PAGED | {"name": "d256", "num_heads": 16, "num_kv_heads": 2, "head_dim": 256}

# These three are only checked, so they combine variants and have few heads.
SHARD = PAGED | {"num_heads": 8, "num_kv_heads": 2}
HOOKS = SHARD | {"name": "softcap-alibi-sinks-csr", "softcap": 2, "alibi": True, "sinks": True, "page_table": "csr"}
TREE = SHARD | {"name": "tree", "tree_mask": True}
EXPRESSIONS = SHARD | {"name": "documents-score-invariant", "batch_invariant": True}
EXPRESSIONS |= {"inputs": {"doc": "int32"}, "mask": "doc[q_pos] == doc[kv_pos]"}
EXPRESSIONS |= {"score": "score - sqrt(abs(q_pos - kv_pos)) / (head + 4)"}

# These are timed at the shapes of PAGED, so the difference is what the variant costs.
CAPPED = PAGED | {"name": "llama3-softcap", "softcap": 50}
MASKED = PAGED | {"name": "llama3-mask", "causal": False, "mask": "kv_pos <= q_pos"}
INVARIANT = PAGED | {"name": "llama3-invariant", "batch_invariant": True}
FP8 = PAGED | {"name": "llama3-fp8", "kv_dtype": "fp8_e4m3"}

# PyTorch cannot align cuDNN's causal mask with the last key, so chunks after a long history are timed with no mask.
UNMASKED = PAGED | {"name": "llama3-unmasked", "causal": False}

# Between them these launch every kernel of a spec. Hopper splits the keys of the third.
MIXED = prefill(150) + prefill(5, after=200) + decode(333)
DECODES = decode(1500) + decode(37)
LATE_CHUNK = prefill(40, after=3000) + decode(333)
DRAFT = prefill(9, after=700)

ATTENTION = Operator(
    has_wgmma_kernels=True,
    small=[
        *(Case(spec, batch) for spec in (PAGED, PACKED, NARROW, WIDE) for batch in (MIXED, DECODES)),
        *(Case(PAGED, batch) for batch in (LATE_CHUNK, DRAFT)),
        *(Case(FP8, batch) for batch in (MIXED, DECODES)),
        *(Case(spec, batch) for spec in (HOOKS, EXPRESSIONS) for batch in (MIXED, DECODES)),
        Case(TREE, prefill(64, after=100) + prefill(5, after=700)),
    ],
    graphs=[
        [
            Case(PAGED, decode(1, batch=3)),
            Case(PAGED, decode(20_000) + decode(17) + decode(4096)),
            Case(PAGED, prefill(0) + prefill(3, after=700) + prefill(0)),
        ],
        [Case(PAGED, MIXED), Case(PAGED, decode(9000) + prefill(40, after=2000) + prefill(100))],
        # Hopper takes the prompt by whole tiles, and splits the keys of the chunk that replaces it.
        [Case(PAGED, prefill(150) + decode(9000)), Case(PAGED, prefill(40, after=8000) + decode(17))],
    ],
    timed=[
        Case(PAGED, prefill(4096)),
        Case(PAGED, prefill(16_384)),
        Case(PAGED, prefill(1024, batch=8)),
        *(Case(UNMASKED, prefill(tokens, after=32_768 - tokens)) for tokens in (160, 512, 2048)),
        *(Case(spec, prefill(4096)) for spec in (PACKED, FP8, NARROW, WIDE, CAPPED, MASKED, INVARIANT)),
        Case(PAGED, decode(1024)),
        Case(PAGED, decode(32_768)),
        Case(PAGED, decode(2048, batch=4)),
        Case(PAGED, decode(4096, batch=32)),
        Case(PAGED, decode(8192, batch=64)),
        Case(PAGED, decode(2048, batch=256)),
        Case(FP8, decode(8192, batch=64)),
        *(Case(spec, decode(4096, batch=32)) for spec in (FP8, NARROW, WIDE, CAPPED, MASKED, INVARIANT)),
        Case(INVARIANT, decode(32_768)),
    ],
    launched=[Case(PAGED, batch) for batch in (prefill(256), DECODES, MIXED)],
)

PARTS = {"name": "merge", "op": "merge_attention", "num_heads": 32, "head_dim": 128}

# Each sequence is a partial result, which is empty past its own tokens.
MERGE = Operator(
    small=[Case(PARTS, prefill(3) + prefill(20) + prefill(9, batch=3))],
    timed=[Case(PARTS, prefill(4096, batch=2)), Case(PARTS, prefill(256, batch=8))],
)

RECURRENCE = {"name": "kda-alone", "op": "kda", "num_heads": 32, "head_dim": 128, "state_layout": "vk"}
KIMI = RECURRENCE | {"name": "kimi-linear", "conv_width": 4, "output_norm": "sigmoid", "norm_eps": 1e-5}
K3_SHARD = KIMI | {"name": "kimi-k3-of-8", "num_heads": 12, "gate": "bounded", "lower_bound": -5}
GATED_DELTA = KIMI | {"name": "qwen3-next", "num_heads": 16, "num_v_heads": 32, "decay": "head"}
GATED_DELTA |= {"state_layout": "kv", "output_norm": "silu", "norm_eps": 1e-6}
KDA_SHARD = RECURRENCE | {"name": "kda-alone-of-2", "num_heads": 16}
DELTA_SHARD = RECURRENCE | {"name": "gated-delta-alone", "num_heads": 4, "num_v_heads": 16, "decay": "head"}
DRAFTS = KIMI | {"name": "kimi-linear-drafts", "speculative": True}

# KDA has no keys to count, so only the new tokens of these matter.
PROMPTS = prefill(70) + prefill(2) + prefill(1)
TOKENS = prefill(1, batch=3)

KDA = Operator(
    small=[
        *(Case(spec, batch) for spec in (KIMI, GATED_DELTA) for batch in (PROMPTS, TOKENS)),
        Case(K3_SHARD | {"name": "kimi-k3-of-48", "num_heads": 2}, prefill(700)),
        Case(DRAFTS, prefill(4) + prefill(2)),
    ],
    graphs=[
        [Case(KIMI, TOKENS), Case(KIMI, prefill(0) + prefill(3) + prefill(0))],
        [Case(KIMI, PROMPTS), Case(KIMI, prefill(1) + prefill(0) + prefill(72))],
        [Case(K3_SHARD, prefill(600) + prefill(1)), Case(K3_SHARD, prefill(33) + prefill(500))],
    ],
    timed=[
        Case(KDA_SHARD, prefill(8192)),
        Case(KDA_SHARD, prefill(2048, batch=8)),
        Case(DELTA_SHARD, prefill(1024, batch=8)),
        Case(KIMI, prefill(1024, batch=8)),
        Case(KIMI, prefill(8192)),
        Case(K3_SHARD, prefill(8192)),
        Case(GATED_DELTA, prefill(1024, batch=8)),
        Case(KIMI, prefill(1)),
        *(Case(spec, prefill(1, batch=128)) for spec in (RECURRENCE, KIMI, GATED_DELTA)),
    ],
    has_wgmma_kernels=True,
)

LATENT = {"name": "deepseek-v3", "op": "mla", "num_heads": 128, "scale": 0.13523378, "page_size": 64}
LATENT_SHARD = LATENT | {"name": "deepseek-v3-of-8", "num_heads": 16}
FP8_SHARD = LATENT_SHARD | {"name": "deepseek-v3-of-8-fp8", "kv_dtype": "fp8_block"}
SPARSE = LATENT | {"name": "deepseek-v3.2", "kv_dtype": "fp8_block", "topk": 2048}
SPARSE_BF16 = LATENT | {"name": "deepseek-v3.2-bf16", "topk": 2048}
SPARSE_SHARD = LATENT_SHARD | {"name": "sparse-of-8-fp16", "dtype": "fp16", "topk": 2048}

# With 16 heads, a shorter prompt would leave an H100's SMs idle, and so not reach the prefill kernel.
LONG_MIXED = prefill(270) + prefill(5, after=200) + decode(333)

MLA = Operator(
    has_wgmma_kernels=True,
    small=[
        *(Case(spec, batch) for spec in (LATENT_SHARD, FP8_SHARD) for batch in (LONG_MIXED, DECODES)),
        Case(SPARSE, decode(2500) + decode(37)),
        Case(SPARSE_SHARD, prefill(5, after=60) + decode(2500)),
    ],
    graphs=[
        *(
            [
                Case(spec, decode(1, batch=3)),
                Case(spec, decode(20_000) + decode(17) + decode(4096)),
                Case(spec, prefill(0) + prefill(3, after=700) + prefill(0)),
            ]
            for spec in (LATENT_SHARD, SPARSE)
        ),
        [Case(FP8_SHARD, LONG_MIXED), Case(FP8_SHARD, decode(9000) + prefill(40, after=2000) + prefill(100))],
    ],
    timed=[
        *(Case(spec, decode(16_384, batch=4)) for spec in (LATENT_SHARD, FP8_SHARD)),
        *(Case(spec, decode(4096, batch=128)) for spec in (LATENT_SHARD, FP8_SHARD, LATENT)),
        Case(LATENT, prefill(2, after=4094, batch=128)),
        Case(LATENT, prefill(1024, after=3072)),
        *(Case(spec, decode(9295, batch=64)) for spec in (SPARSE_SHARD, SPARSE)),
        Case(SPARSE, prefill(2, after=8190, batch=128)),
        Case(SPARSE_BF16, prefill(2048, after=6144)),
        Case(SPARSE, prefill(512, after=15_872)),
    ],
)

INDEXER = {"name": "deepseek-v3.2-index", "op": "dsa_index", "num_heads": 64, "topk": 2048, "page_size": 64}
GLM_INDEXER = INDEXER | {"name": "glm-5-index", "num_heads": 32}

# Its selection is also timed alone.
INDEX_DECODE = Case(INDEXER, decode(9295, batch=64))

# A row of 32K positions or more is selected in slices.
DSA_INDEX = Operator(
    has_wgmma_kernels=True,
    small=[
        Case(INDEXER, prefill(8, after=2044) + decode(9295) + decode(37)),
        Case(GLM_INDEXER, decode(33_000)),
    ],
    graphs=[
        [
            Case(INDEXER, decode(1, batch=3)),
            Case(INDEXER, decode(160_000) + decode(17) + decode(4096)),
            Case(INDEXER, prefill(0) + prefill(2, after=3000) + prefill(0)),
        ],
    ],
    timed=[
        INDEX_DECODE,
        Case(GLM_INDEXER, INDEX_DECODE.batch),
        Case(INDEXER, decode(131_072, batch=64)),
        Case(INDEXER, decode(163_840)),
        Case(INDEXER, prefill(2048, after=14_336)),
    ],
)

PAGE_SPECS = {
    op: {"name": op, "op": op, "page_size": 64} | fields
    for op, fields in (
        ("kv_append", {"num_kv_heads": 8, "head_dim": 128}),
        ("kv_gather", {"num_kv_heads": 8, "head_dim": 128}),
        ("mla_append", {"kv_dtype": "fp8_block"}),
        ("dsa_append", {}),
        ("dsa_gather", {}),
        ("dsa_slots", {}),
    )
}
PAGE_OPERATORS = [Operator(small=[Case(spec, MIXED)]) for spec in PAGE_SPECS.values()]

OPERATORS = (ATTENTION, MERGE, KDA, MLA, DSA_INDEX, *PAGE_OPERATORS)

# The timed cases that the README shows.
HEADLINES = {
    "Llama 3 8B: a prefill of 4K tokens": Case(PAGED, prefill(4096)),
    "160 tokens over 32K keys, with no mask": Case(UNMASKED, prefill(160, after=32_768 - 160)),
    "Decoding one sequence of 32K keys": Case(PAGED, decode(32_768)),
    "Decoding 64 sequences of 8K keys": Case(PAGED, decode(8192, batch=64)),
    "The same with an fp8 cache; the rival's is bf16": Case(FP8, decode(8192, batch=64)),
    "KDA's recurrence, 16 heads: 8 prompts of 2K tokens": Case(KDA_SHARD, prefill(2048, batch=8)),
    "MLA, 128 heads: 2 tokens for each of 128 sequences of 4K": Case(LATENT, prefill(2, after=4094, batch=128)),
}


def operators_named(names: Collection[str] | None) -> list[Operator]:
    """None names them all."""
    return [operator for operator in OPERATORS if names is None or operator.name in names]
