"""The timed calls, each beside other libraries' calls for the same work.

Their inputs are made on the device, since the largest take gigabytes. The sequences of a case are equally long, and
rivals get them as a dense batch, gathered and dequantised beforehand.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import kernelgen
from gpu_check.cases import Case
from gpu_check.operators import PAGE_SPECS
from gpu_check.with_torch.bench import Bench, poisoned
from gpu_check.with_torch.fla_layer import FlaLayer
from gpu_check.with_torch.reference import Reference, Tensors

# One raises RuntimeError if it cannot run, and ImportError if it is absent.
Rivals = dict[str, Callable[[], Tensors]]

BACKENDS = {"cudnn": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}
FP8 = torch.float8_e4m3fn
SCALE_GROUP = 128
QUERIES_AT_ONCE = 512  # of a sequence, where all of them would take an unfused rival tens of gigabytes


class Contest(ABC):
    def __init__(self, bench: Bench, case: Case) -> None:
        self.bench, self.case, self.spec = bench, case, case.spec
        self.batch, (self.q_len, self.kv_len) = len(case.batch), case.batch[0]
        self.reference = Reference(bench.settings, case.spec)
        described = self.reference.ask("describe", case.shape)
        self.flops, self.moved_bytes = described["flops"], described["bytes"]
        self.sample = self.reference.random_call("q=1")  # which gives the dtypes, and a layer's weights
        self.tensors = {
            key: poisoned(described["sizes"][key], self.sample[key].dtype, bench.device) for key in self.sample
        }
        with bench.device:
            for name, length in (
                ("cu_seqlens", self.q_len),
                ("cu_seqlens_q", self.q_len),
                ("cu_seqlens_k", self.kv_len),
            ):
                if name in self.tensors:
                    self.tensors[name].copy_(torch.arange(self.batch + 1) * length)
            self.rivals = self.set_up()
        self.launch = bench.bind(self.tensors, case)

    @abstractmethod
    def set_up(self) -> Rivals:
        """Fills the inputs. What it leaves holds NaN or -1."""

    def differences(self, rival: str, theirs: Tensors) -> dict[str, float]:
        """Fails if the outputs of `launch` are too far from the rival's."""
        return self.reference.differences(rival, self.tensors, theirs, sides=2)

    def random_rows(self, name: str, deviation: float = 1) -> torch.Tensor:
        """Gives them as [batch, tokens, ...]."""
        return self.tensors[name].normal_(std=deviation).unflatten(0, (self.batch, -1))

    def deal_pages(self, cache: str) -> torch.Tensor:
        """Gives the slots of all the sequences' keys, in order."""
        table, page_size = self.tensors["block_table"], self.spec["page_size"]
        table.copy_(torch.randperm(len(self.tensors[cache]))[: table.numel()].view_as(table))
        self.tensors["seq_lens"].fill_(self.kv_len)
        return (table[..., None].long() * page_size + torch.arange(page_size)).flatten(1)[:, : self.kv_len].flatten()

    def hidden(self) -> torch.Tensor:
        """[q_len, kv_len]: the positions after each new token's own."""
        return torch.arange(self.kv_len) > torch.arange(self.kv_len - self.q_len, self.kv_len)[:, None]

    def page_operator(self, op: str, **tensors: torch.Tensor) -> dict[str, Any]:
        """Quantised caches are written by kernelgen's own operators, which other steps check."""
        return kernelgen.load(PAGE_SPECS[op], self.bench.context)(**tensors)


class Attention(Contest):
    """For causal sequences that are whole prefills or decodes, and for any that see all their keys."""

    def set_up(self) -> Rivals:
        q = self.random_rows("q")
        if "k" in self.tensors:
            k, v = map(self.random_rows, "kv")
        else:
            slots = self.deal_pages("k_cache")
            k, v = torch.randn(2, self.batch, self.kv_len, *self.tensors["k_cache"].shape[2:], dtype=q.dtype)
            for name, rows in (("k", k), ("v", v)):
                cache = self.tensors[f"{name}_cache"]
                stored = rows.to(cache.dtype)
                cache.view(torch.uint8).flatten(0, 1)[slots] = stored.view(torch.uint8).flatten(0, 1)
                rows.copy_(stored)
                if cache.dtype == FP8:
                    self.tensors[f"{name}_scale"].fill_(1)
        if "softcap" in self.spec:
            return {"unfused": partial(self.unfused, q.float(), k.float(), v.float(), self.hidden())}
        return {name: partial(self.sdpa, backend, q, k, v) for name, backend in BACKENDS.items()}

    def sdpa(self, backend: SDPBackend, *qkv: torch.Tensor) -> Tensors:
        causal = self.q_len > 1 and (self.spec.get("causal", True) or "mask" in self.spec)
        with sdpa_kernel(backend):
            by_head = (tensor.transpose(1, 2) for tensor in qkv)
            out = scaled_dot_product_attention(*by_head, is_causal=causal, enable_gqa=True)
        return {"out": out.transpose(1, 2)}

    def unfused(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, hidden: torch.Tensor) -> Tensors:
        cap = self.spec["softcap"]
        scores = torch.einsum("bqhgd,bkhd->bqhgk", q.unflatten(2, (k.shape[2], -1)), k) / math.sqrt(k.shape[3])
        logits = (cap * (scores / cap).tanh()).masked_fill_(hidden[:, None, None], -math.inf)
        return {"out": torch.einsum("bqhgk,bkhd->bqhgd", logits.softmax(-1), v), "lse": logits.logsumexp(-1)}


class Merge(Contest):
    def set_up(self) -> Rivals:
        parts, lses = self.tensors["parts"].normal_(), self.tensors["part_lses"].normal_(std=2)
        return {"unfused": lambda: {"out": (lses.softmax(0)[..., None] * parts).sum(0), "lse": lses.logsumexp(0)}}


class Kda(Contest):
    def set_up(self) -> Rivals:
        for name in ("q", "k", "v", "beta", "g", "z"):
            if name in self.tensors:
                self.random_rows(name)
        for name in self.tensors.keys() & {"A_log", "dt_bias", "conv_weight", "norm_weight"}:
            self.tensors[name].copy_(self.sample[name])
        slots = torch.randperm(len(self.tensors["state"]))[: self.batch]
        self.tensors["state_indices"].copy_(slots)
        for pool in (self.tensors[name] for name in ("state", "conv_state") if name in self.tensors):
            pool[slots] = 0.3 * torch.randn_like(pool[slots])
        return {"fla": FlaLayer(self.case, self.tensors)}


def uneven_keys(count: int, width: int, dtype: torch.dtype) -> torch.Tensor:
    """Their scale groups differ in size. Each value is an fp8 one times a power of two, so quantising loses nothing."""
    sizes = torch.randint(-1, 2, (count, math.ceil(width / SCALE_GROUP))).exp2().repeat_interleave(SCALE_GROUP, dim=1)
    return (torch.randn(count, width).to(FP8).float() * sizes[:, :width]).to(dtype)


def best_positions(scores: torch.Tensor, topk: int) -> torch.Tensor:
    return scores.topk(topk, sorted=False).indices.sort().values


class Mla(Contest):
    """With `topk`, every row must see that many positions."""

    def set_up(self) -> Rivals:
        cache, width = self.tensors["kv_cache"], self.tensors["q"].shape[2]
        # Logits with a deviation of 2 favour a few keys, so a kernel that mixes keys up is caught.
        q = self.random_rows("q", 2 / (self.spec["scale"] * math.sqrt(width)))
        slots = self.deal_pages("kv_cache")
        if "kv_dtype" in self.spec:
            keys = uneven_keys(len(slots), width, q.dtype)
            self.page_operator("mla_append", kv=keys, slot_mapping=slots, kv_cache=cache)
        else:
            keys = cache.flatten(0, 1)[slots] = torch.randn(len(slots), width, dtype=q.dtype)
        if "topk" not in self.spec:
            return {"unfused": partial(self.dense, q.float(), keys.float().view(self.batch, -1, width), self.hidden())}
        scores = torch.rand(self.batch, self.q_len, self.kv_len).masked_fill_(self.hidden(), -math.inf)
        indices = best_positions(scores, self.spec["topk"])
        self.tensors["indices"].copy_(indices.flatten(0, 1))
        rows = indices + self.kv_len * torch.arange(self.batch)[:, None, None]
        return {"unfused": partial(self.sparse, q.float(), keys.float(), rows)}

    def dense(self, q: torch.Tensor, keys: torch.Tensor, hidden: torch.Tensor) -> Tensors:
        logits = torch.einsum("bqhd,bkd->bqhk", self.spec["scale"] * q, keys).masked_fill_(hidden[:, None], -math.inf)
        return self.attend(logits.flatten(1, 2), keys)

    def sparse(self, q: torch.Tensor, keys: torch.Tensor, rows: torch.Tensor) -> Tensors:
        parts = []
        for some_q, some_rows in zip(q.split(QUERIES_AT_ONCE, 1), rows.split(QUERIES_AT_ONCE, 1), strict=True):
            listed = keys[some_rows]
            parts.append(self.attend(self.spec["scale"] * some_q @ listed.mT, listed))
        return {name: torch.cat([part[name] for part in parts], 1) for name in parts[0]}

    def attend(self, logits: torch.Tensor, keys: torch.Tensor) -> Tensors:
        values = keys[..., : self.tensors["out"].shape[2]]
        return {"out": logits.softmax(-1) @ values, "lse": logits.logsumexp(-1)}


class Indexer(Contest):
    """Every row must see more than `topk` positions."""

    def set_up(self) -> Rivals:
        q, self.weights = self.random_rows("q"), self.random_rows("weights")
        width = q.shape[3]
        cached = {"slot_mapping": self.deal_pages("index_cache"), "index_cache": self.tensors["index_cache"]}
        self.page_operator("dsa_append", k=uneven_keys(self.batch * self.kv_len, width, q.dtype), **cached)
        stored = self.page_operator("dsa_gather", **cached)
        self.keys = (stored["codes"].float() * stored["scales"][:, None]).view(self.batch, -1, width)
        hadamard = reduce(torch.kron, [torch.tensor([[1.0, 1], [1, -1]])] * int(math.log2(width)))
        rotated = q.float() @ hadamard / math.sqrt(width)
        scales = (rotated.abs().amax(-1, keepdim=True) / torch.finfo(FP8).max).log2().ceil().exp2()
        self.queries, self.mask = (rotated / scales).to(FP8).float() * scales, self.hidden()
        return {"unfused": lambda: {"indices": best_positions(self.scores(), self.spec["topk"])}}

    def scores(self) -> torch.Tensor:
        """[tokens, kv_len], with minus infinity where hidden."""
        parts = [
            weights[:, :, None] @ torch.einsum("bqhd,bkd->bqhk", queries, self.keys).relu_()
            for queries, weights in zip(
                self.queries.split(QUERIES_AT_ONCE, 1), self.weights.split(QUERIES_AT_ONCE, 1), strict=True
            )
        ]
        return torch.cat(parts, 1).squeeze(2).masked_fill_(self.mask, -math.inf).flatten(0, 1)

    def differences(self, rival: str, theirs: Tensors) -> dict[str, float]:
        """Rounding may swap positions that nearly tie, so the reference checks the row where the two differ most."""
        own, scores = self.tensors["indices"], self.scores().double()
        well_formed = (own.diff() > 0).all(1) & (own[:, 0] >= 0) & (own[:, -1] < self.kv_len)
        totals = [scores.gather(1, each.long().clamp(0, self.kv_len - 1)).sum(1) for each in (own, theirs["indices"])]
        row = int((totals[0] - totals[1]).abs().where(well_formed, math.inf).argmax())
        call = self.row_as_decode(row)
        self.reference.errors(f"row {row} of {rival}", call, {"indices": theirs["indices"][row, None].int()})
        return self.reference.errors(f"row {row}", call, {"indices": own[row, None]})

    def row_as_decode(self, row: int) -> Tensors:
        sequence, query = divmod(row, self.q_len)
        pages = self.tensors["block_table"][sequence].long()
        return {
            "q": self.tensors["q"][row, None],
            "weights": self.tensors["weights"][row, None],
            "index_cache": self.tensors["index_cache"][pages],
            "block_table": torch.arange(len(pages), dtype=torch.int32)[None],
            "cu_seqlens_q": torch.tensor([0, 1], dtype=torch.int32),
            "seq_lens": torch.tensor([self.kv_len - self.q_len + query + 1], dtype=torch.int32),
        }


CONTESTS: dict[str, Callable[[Bench, Case], Contest]] = {
    "attention": Attention,
    "merge_attention": Merge,
    "kda": Kda,
    "mla": Mla,
    "dsa_index": Indexer,
}
