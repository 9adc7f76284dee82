"""KDA's tensors, its float64 reference, and fla's kernels as its rivals."""

import math
from collections.abc import Callable
from itertools import accumulate, pairwise

import torch
from torch.nn.functional import silu, softplus

from gpu_check.cases import Case, Room, Spec
from gpu_check.with_torch.compare import Measure, relative_error
from gpu_check.with_torch.fla_layer import FlaLayer
from gpu_check.with_torch.library import Tensors
from gpu_check.with_torch.tensors import dtype_of, offsets, random_rows

DRAFT_WIDTH = 4
UNUSED_SLOTS = 2
GATES = {"sigmoid": torch.sigmoid, "silu": silu}


def tolerances(_spec: Spec) -> dict[str, float]:
    """Of the RMS error, relative to the RMS value."""
    return {"out": 1e-2, "state": 1e-2, "conv_state": 0}


def error_measure(_case: Case, _tensors: Tensors) -> Measure:
    return relative_error


def value_heads(spec: Spec) -> int:
    return int(spec.get("num_v_heads", spec["num_heads"]))


def channels(spec: Spec) -> int:
    return int((2 * spec["num_heads"] + value_heads(spec)) * spec["head_dim"])


def gate_shape(spec: Spec) -> tuple[int, ...]:
    return (value_heads(spec),) if spec.get("decay") == "head" else (value_heads(spec), spec["head_dim"])


def token_shapes(spec: Spec) -> dict[str, tuple[int, ...]]:
    """Of a row of each tensor that has one for every token."""
    keys, values = (spec["num_heads"], spec["head_dim"]), (value_heads(spec), spec["head_dim"])
    shapes = {"q": keys, "k": keys, "v": values, "beta": values[:1], "g": gate_shape(spec), "out": values}
    return shapes | ({"z": values} if "output_norm" in spec else {})


def random_weights(spec: Spec) -> Tensors:
    """Some channels forget within a token, and others remember for hundreds."""
    weights = {"A_log": 0.5 * torch.randn(value_heads(spec)), "dt_bias": 1.5 * torch.randn(gate_shape(spec)) - 4}
    if "conv_width" in spec:
        weights["conv_weight"] = 0.5 * torch.randn(channels(spec), spec["conv_width"], dtype=dtype_of(spec))
    if "output_norm" in spec:
        weights["norm_weight"] = 1 + 0.2 * torch.randn(spec["head_dim"])
    return weights


def start_slots(tensors: Tensors) -> torch.Tensor:
    indices = tensors["state_indices"].long()
    if "num_accepted" not in tensors:
        return indices
    return indices.gather(1, tensors["num_accepted"].long()[:, None] - 1).flatten()


def random_states(spec: Spec, sequences: int) -> Tensors:
    """Slots are shuffled, and those that no sequence starts from hold NaN."""
    shape = (sequences, DRAFT_WIDTH) if spec.get("speculative") else (sequences,)
    slots = math.prod(shape) + UNUSED_SLOTS
    tensors = {"state_indices": torch.randperm(slots, dtype=torch.int32)[UNUSED_SLOTS:].view(shape)}
    if spec.get("speculative"):
        tensors["num_accepted"] = torch.randint(1, DRAFT_WIDTH + 1, (sequences,), dtype=torch.int32)

    def pool(dtype: torch.dtype, *sizes: int) -> torch.Tensor:
        tensor = torch.full((slots, *sizes), math.nan, dtype=dtype)
        tensor[start_slots(tensors)] = 0.3 * torch.randn(sequences, *sizes, dtype=dtype)
        return tensor

    tensors["state"] = pool(torch.float32, value_heads(spec), spec["head_dim"], spec["head_dim"])
    if "conv_width" in spec:
        tensors["conv_state"] = pool(dtype_of(spec), spec["conv_width"] - 1, channels(spec))
    return tensors


def random_tensors(case: Case, room: Room) -> Tensors:
    lengths = [q for q, _ in case.batch]
    rows = {
        name: random_rows(case.spec, shape, 0 if name == "out" else sum(lengths), room.tokens)
        for name, shape in token_shapes(case.spec).items()
    }
    return {
        **rows,
        "cu_seqlens": offsets(lengths),
        **random_weights(case.spec),
        **random_states(case.spec, len(lengths)),
    }


def log_decays(spec: Spec, tensors: Tensors, token: int) -> torch.Tensor:
    """[Hv, D], or [Hv, 1] with one decay a head."""
    rates = tensors["A_log"].double().exp()[:, None]
    x = (tensors["g"][token].double() + tensors["dt_bias"]).view(len(rates), -1)
    return spec["lower_bound"] * torch.sigmoid(rates * x) if spec.get("gate") == "bounded" else -rates * softplus(x)


class Recurrence:
    """One sequence's states, in float64."""

    def __init__(self, spec: Spec, tensors: Tensors, slot: int) -> None:
        self.spec = spec
        self.tensors = tensors
        self.states = {name: tensors[name][slot].double() for name in ("state", "conv_state") if name in tensors}

    def operands(self, token: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """q, k and v for each value head."""
        x = torch.cat([self.tensors[name][token] for name in "qkv"]).double()
        if "conv_state" in self.states:
            window = torch.cat([self.states["conv_state"], x.view(1, -1)])
            self.states["conv_state"] = window[1:]
            x = silu((window * self.tensors["conv_weight"].T).sum(0)).view_as(x)
        heads = self.spec["num_heads"]
        unit = x[: 2 * heads] / (x[: 2 * heads].square().sum(-1, keepdim=True) + 1e-6).sqrt()
        q, k = unit.repeat_interleave(value_heads(self.spec) // heads, dim=0).chunk(2)
        return q, k, x[2 * heads :]

    def advance(self, token: int) -> torch.Tensor:
        """Returns the token's output."""
        q, k, v = self.operands(token)
        by_value = self.spec["state_layout"] == "vk"
        state = self.states["state"].mT if by_value else self.states["state"]
        state = state * log_decays(self.spec, self.tensors, token).exp()[..., None]
        change = self.tensors["beta"][token].double().sigmoid()[:, None] * (v - (k[..., None] * state).sum(1))
        state = state + k[..., None] * change[:, None]
        self.states["state"] = state.mT if by_value else state
        return self.normed((q[..., None] * state).sum(1) / math.sqrt(self.spec["head_dim"]), token)

    def normed(self, out: torch.Tensor, token: int) -> torch.Tensor:
        if "output_norm" not in self.spec:
            return out
        rms = (out.square().mean(-1, keepdim=True) + self.spec["norm_eps"]).sqrt()
        gate = GATES[self.spec["output_norm"]](self.tensors["z"][token].double())
        return out / rms * self.tensors["norm_weight"] * gate


def reference(case: Case, tensors: Tensors) -> Tensors:
    expected = {name: tensors[name].double() for name in tolerances(case.spec) if name in tensors}
    spans = pairwise([0, *accumulate(q for q, _ in case.batch)])
    slots = zip(start_slots(tensors).tolist(), tensors["state_indices"].tolist(), strict=True)
    for (first, end), (start, row) in zip(spans, slots, strict=True):
        recurrence = Recurrence(case.spec, tensors, start)
        for token in range(first, end):
            expected["out"][token] = recurrence.advance(token)
            for name, state in recurrence.states.items():
                expected[name][row[token - first] if case.spec.get("speculative") else start] = state
    return expected


def rivals(case: Case, tensors: Tensors) -> dict[str, Callable[[], Tensors]]:
    """For equal sequences. The rival gets dense states of its own, gathered beforehand."""
    return {"fla": FlaLayer(case, tensors)}


def useful_work(case: Case) -> tuple[int, int]:
    """The flops of the token-by-token recurrence, and the bytes of each token and state moved once."""
    spec = case.spec
    tokens = sum(q for q, _ in case.batch)
    state_values = value_heads(spec) * spec["head_dim"] ** 2
    history_values = (spec.get("conv_width", 1) - 1) * channels(spec)
    activations = tokens * sum(map(math.prod, token_shapes(spec).values())) + 2 * len(case.batch) * history_values
    state_bytes = 2 * len(case.batch) * state_values * torch.float32.itemsize
    return 6 * tokens * state_values, activations * dtype_of(spec).itemsize + state_bytes
