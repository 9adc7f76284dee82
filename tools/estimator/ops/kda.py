"""KDA and Gated DeltaNet. Every sequence starts from a state of its own."""

import itertools
import math

from estimator.work import Call, TracedModel, Useful, int32s, query_offsets

STATES = ("state", "conv_state")


def checkpoints(call: Call) -> list[int]:
    """How many each sequence reaches."""
    interval = call.spec.get("checkpoint_tokens")
    return [q // interval if interval else 0 for q, _ in call.batch]


def metadata(call: Call) -> dict[str, bytes]:
    slots = itertools.count(len(call.batch))
    reached = checkpoints(call)
    return {
        "checkpoint_indices": int32s([next(slots) if j < own else -1 for own in reached for j in range(max(reached))]),
        "cu_seqlens": query_offsets(call.batch),
        "state_indices": int32s(range(math.prod(call.tensors["state_indices"]["sizes"]))),
        "num_accepted": int32s([1] * len(call.batch)),
    }


def slot_bytes(call: Call) -> dict[str, int]:
    return {name: each["bytes"] // each["sizes"][0] for name, each in call.tensors.items() if name in STATES}


def written_slots(call: Call) -> int:
    """A speculative call stores the state after each token."""
    return sum(q if call.spec.get("speculative") else q > 0 for q, _ in call.batch) + sum(checkpoints(call))


def useful(call: Call) -> Useful:
    """A token reads the state for its key and for its query, and adds a product to it."""
    spec, tokens = call.spec, sum(q for q, _ in call.batch)
    streamed = sum(each["bytes"] for name, each in call.tensors.items() if name not in STATES)
    slots = sum(q > 0 for q, _ in call.batch) + written_slots(call)
    flops = 6 * tokens * spec["num_v_heads"] * spec["head_dim"] * spec["v_head_dim"]
    return Useful(flops, streamed + slots * sum(slot_bytes(call).values()) if tokens else 0)


MODEL = TracedModel(
    metadata,
    dram_bytes=lambda call, _: {name: size * written_slots(call) for name, size in slot_bytes(call).items()},
    useful=useful,
)
