"""Attention: prefill by whole query tiles, split-KV by Stream-K, and their helpers."""

from collections.abc import Sequence
from itertools import groupby

from estimator import schedules
from estimator.cards import PARTITIONS, WARP_SIZE
from estimator.errors import EstimateError
from estimator.profiles import Tiles
from estimator.schedules import Heads, Split, Tiling, ceil_div
from estimator.work import Call, HelperLaunch, Kernel, Launch, Model, PlannedLaunch, Spec, TiledLaunch, Visit

TMA_COLUMNS = 64


def check(spec: Spec) -> None:
    for field in ("mask", "batch_invariant"):
        if spec.get(field):
            raise EstimateError(f"the model of attention does not cover {field}")


def heads_of(spec: Spec) -> Heads:
    head_dim, value_dim = spec["head_dim"], spec["v_head_dim"]
    key_bytes = (head_dim + value_dim) * (1 if spec["kv_dtype"].startswith("fp8") else 2)
    group = spec["num_heads"] // spec["num_kv_heads"]
    return Heads(
        spec["num_kv_heads"], group, head_dim, value_dim, key_bytes, spec["causal"], spec.get("sliding_window")
    )


def tiling_of(heads: Heads, kernel: Kernel) -> Tiling:
    config = kernel.config
    return Tiling(heads, config["row_warps"] * config["warp_rows"], config["key_warps"] * config["warp_keys"])


def plain_tiles(tiling: Tiling, warps: int) -> Tiles:
    heads, rows, keys = tiling
    flops = 2 * rows * keys * (heads.head_dim + heads.value_dim)
    return Tiles(warps, flops, keys * heads.key_bytes, 2 * rows * heads.head_dim, 2 * rows * heads.value_dim)


def tiles_of(tiling: Tiling, kernel: Kernel) -> Tiles:
    config, heads = kernel.config, tiling.heads
    tiles = plain_tiles(tiling, config["row_warps"] * config["key_warps"] * config["value_warps"])
    is_quantised = config["kv_bits"] < 16
    if is_quantised:
        tiles = tiles._replace(dequantised_bytes=2 * tiling.keys * (heads.head_dim + heads.value_dim))
    if "box_keys" not in config:
        return tiles
    # Hopper's producer warpgroup has a warp for keys and one for values. Another warpgroup dequantises.
    return tiles._replace(
        loader_warps=2,
        dequantiser_warps=PARTITIONS if is_quantised else 0,
        box_bytes=config["box_keys"] * (heads.head_dim if is_quantised else 2 * TMA_COLUMNS),
    )


def tiled_launch(
    kernel: Kernel,
    heads: Heads,
    tiles: Tiles,
    sequences: schedules.Numbered,
    runs: Sequence[Sequence[Visit]],
    claimed: Sequence[Visit] = (),
    scan_rounds: int = 0,
) -> TiledLaunch:
    row_bytes = 2 * heads.head_dim, 2 * heads.value_dim, 4 * (heads.value_dim + 2)
    rows = sum(lengths.q for _, lengths in sequences) * heads.group * heads.kv_heads
    return TiledLaunch(kernel, tiles, heads.key_bytes, *row_bytes, rows, runs, claimed, scan_rounds)


def merge_rounds(planned: PlannedLaunch, heads: Heads, split: Split, sharers: int) -> int:
    """So many blocks take a share of the tile's vectors each, and idle lanes take some of its partials."""
    threads = planned.kernel.threads
    vectors = ceil_div(split.rows * heads.value_dim // 4, sharers)
    lanes = min(max(threads // vectors, 1), WARP_SIZE)
    return ceil_div(vectors, threads) * ceil_div(split.partials, lanes * planned.division["partials_in_flight"])


def combine(planned: PlannedLaunch, heads: Heads, shared: Sequence[tuple[Split, int]]) -> HelperLaunch:
    """Each split tile comes with the blocks that merge it."""
    read = sum(split.partials * split.rows for split, _ in shared) * 4 * (heads.value_dim + 2)
    written = sum(split.rows for split, _ in shared) * 2 * heads.value_dim
    rounds = max((merge_rounds(planned, heads, *each) for each in shared), default=0)
    return HelperLaunch(planned.kernel, planned.blocks, sum(blocks for _, blocks in shared), rounds, read, written)


def merge_in_last_blocks(
    planned: PlannedLaunch, heads: Heads, runs: list[list[Visit]], splits: Sequence[Split]
) -> None:
    for run in runs:
        run[:] = [visit._replace(ending="arrival") if visit.ending == "partial" else visit for visit in run]
    for split in splits:
        run = runs[split.first_block]
        run[-1] = run[-1]._replace(ending="merge", merge_rounds=merge_rounds(planned, heads, split, 1))


def main_launch(
    call: Call, planned: PlannedLaunch, tiling: Tiling, tiles: Tiles, has_schedule: bool
) -> tuple[TiledLaunch, list[Split]]:
    """A block takes its Stream-K share of the sequences that are split, and then whole query tiles of the others."""
    heads, division, is_prefill = tiling.heads, planned.division, planned.kernel.name.endswith("prefill")
    runs_of_equals = zip(groupby(call.batch), division["prefill_splits"], strict=True)
    prefill_splits = [splits for (_, equal), splits in runs_of_equals for _ in equal]
    own = [
        (index, lengths)
        for index, lengths in enumerate(call.batch)
        if (lengths.q * heads.group > division["most_split_rows"]) == is_prefill
    ]
    runs: list[list[Visit]] = []
    splits: list[Split] = []
    if divided := [each for each in own if not is_prefill or prefill_splits[each[0]]]:
        grid = (division[name] for name in ("split_blocks", "group_blocks", "least_steps"))
        runs, splits = schedules.stream_k(tiling, divided, *grid)
    runs += [[] for _ in range(planned.blocks - len(runs))]
    if division["last_block_combines"]:
        merge_in_last_blocks(planned, heads, runs, splits)

    whole = [each for each in own if is_prefill and not prefill_splits[each[0]]]
    visits = list(
        schedules.heavy_tiles_first(tiling, schedules.most_keys_first(tiling, whole) if has_schedule else whole)
    )
    assigned = planned.blocks if has_schedule else len(visits)
    for run, more in zip(runs, schedules.back_and_forth(visits[:assigned], planned.blocks), strict=True):
        run += more
    scan_rounds = ceil_div(len(call.batch), WARP_SIZE) if division["split_blocks"] else 0
    scan_rounds += scan_rounds > 1
    return tiled_launch(planned.kernel, heads, tiles, own, runs, visits[assigned:], scan_rounds), splits


def launches_for(call: Call) -> list[Launch]:
    heads = heads_of(call.spec)
    launches: list[Launch] = []
    shared: list[tuple[Split, int]] = []
    roles = [planned.kernel.name.rpartition("_")[2] for planned in call.launches]
    for planned, role in zip(call.launches, roles, strict=True):
        kernel = planned.kernel
        if role == "schedule":
            launches.append(HelperLaunch(kernel, planned.blocks, 1, ceil_div(len(call.batch), kernel.threads)))
        elif role == "combine":
            launches.append(combine(planned, heads, shared))
        elif role in ("prefill", "extend", "decode"):
            tiling = tiling_of(heads, kernel)
            launch, splits = main_launch(call, planned, tiling, tiles_of(tiling, kernel), "schedule" in roles)
            launches.append(launch)
            shared += [(split, split.partials * planned.division["partial_blocks"]) for split in splits]
        else:
            raise EstimateError(f"there is no model of the kernel {kernel.name}")
    return launches


MODEL = Model(check, launches_for, useful=lambda call: heads_of(call.spec).useful(call.batch))
