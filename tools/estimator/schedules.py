"""Which query tiles and keys each block of attention gets. It follows templates/common/stream_k.cuh and the
schedulers of templates/attention/, and a test compares it with the simulator's counters."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from estimator.work import Lengths, Useful, Visit

SECTION_BYTES = 16 << 20


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


@dataclass(frozen=True)
class Heads:
    """What a spec says of the work."""

    kv_heads: int
    group: int  # query heads for each
    head_dim: int
    value_dim: int
    key_bytes: int  # of one KV head, with its value
    causal: bool = True
    window: int | None = None

    def keys_between(self, for_begin: int, for_end: int, kv_len: int) -> tuple[int, int]:
        """From the first key that one position sees to the last that another does."""
        begin = for_begin - self.window + 1 if self.window else 0
        end = for_end + 1 if self.causal else for_end + self.window if self.window else kv_len
        return min(max(begin, 0), kv_len), min(max(end, 0), kv_len)

    def useful(self, batch: Sequence[Lengths]) -> Useful:
        pairs = keys = 0
        for q, kv in set(batch):
            count = batch.count(Lengths(q, kv))
            spans = [self.keys_between(position, position, kv) for position in range(kv - q, kv)]
            pairs += count * sum(end - begin for begin, end in spans)
            keys += count * (spans[-1][1] - spans[0][0] if spans else 0)
        width, rows = self.head_dim + self.value_dim, sum(q for q, _ in batch) * self.group
        return Useful(
            2 * pairs * self.group * self.kv_heads * width, self.kv_heads * (keys * self.key_bytes + 2 * rows * width)
        )


class Tiling(NamedTuple):
    heads: Heads
    rows: int
    keys: int

    def query_tiles(self, lengths: Lengths) -> int:
        return ceil_div(lengths.q * self.heads.group, self.rows)

    def seen(self, lengths: Lengths) -> tuple[int, int]:
        """By any query of a sequence."""
        return self.heads.keys_between(lengths.kv - lengths.q, lengths.kv - 1, lengths.kv)

    def visit(self, lengths: Lengths, stream: int, tile: int, within: tuple[int, int] | None = None) -> Visit:
        """Key tiles start at multiples of their size."""
        first_row, end_row = tile * self.rows, min((tile + 1) * self.rows, lengths.q * self.heads.group)
        first, last = (lengths.kv - lengths.q + row // self.heads.group for row in (first_row, end_row - 1))
        begin, end = self.heads.keys_between(first, last, lengths.kv)
        if within:
            begin, end = max(begin, within[0]), min(end, within[1])
        if end <= begin:
            return Visit(stream, 0, 0, 0, 0, end_row - first_row)
        first_tile, end_tile = begin // self.keys, ceil_div(end, self.keys)
        full_begin, full_end = self.heads.keys_between(last, first, lengths.kv)
        full = max(min(full_end // self.keys, end_tile) - max(ceil_div(full_begin, self.keys), first_tile), 0)
        return Visit(stream, begin, end, end_tile - first_tile, end_tile - first_tile - full, end_row - first_row)


Numbered = Sequence[tuple[int, Lengths]]  # some of a batch's sequences, with their places in it


def heavy_tiles_first(tiling: Tiling, sequences: Numbered, section_bytes: int = SECTION_BYTES) -> Iterator[Visit]:
    """KV heads take turns in sections whose keys stay in L2 together."""
    heads = tiling.heads
    for index, lengths in sequences:
        keys_in_l2 = section_bytes // (2 * (heads.head_dim + heads.value_dim))
        section = min(max(keys_in_l2 // max(lengths.kv, 1), 1), heads.kv_heads)
        visits = [tiling.visit(lengths, 0, tile)[1:] for tile in reversed(range(tiling.query_tiles(lengths)))]
        for first in range(0, heads.kv_heads, section):
            for visit in visits:
                for head in range(first, min(first + section, heads.kv_heads)):
                    yield Visit(index * heads.kv_heads + head, *visit)


def most_keys_first(tiling: Tiling, sequences: Numbered) -> Numbered:
    """As attention_schedule sorts them, in four classes for each doubling."""

    def size_class(lengths: Lengths) -> int:
        begin, end = tiling.heads.keys_between(lengths.kv - 1, lengths.kv - 1, lengths.kv)
        fraction, exponent = math.frexp(max(end - begin, 1))
        return 4 * exponent + int(8 * fraction)

    return sorted(sequences, key=lambda each: -size_class(each[1]))


def back_and_forth(visits: Sequence[Visit], blocks: int) -> list[list[Visit]]:
    runs: list[list[Visit]] = [[] for _ in range(blocks)]
    for number, visit in enumerate(visits):
        turn, block = divmod(number, blocks)
        runs[block if turn % 2 == 0 else blocks - 1 - block].append(visit)
    return runs


class Split(NamedTuple):
    """A query tile that several blocks share."""

    partials: int
    rows: int
    first_block: int  # which ends its run with this tile


def stream_k(
    tiling: Tiling, sequences: Numbered, blocks: int, group_blocks: int, least_steps: int
) -> tuple[list[list[Visit]], list[Split]]:
    """A query tile costs one step to start and finish, and then one for each key tile of its sequence. A group of
    blocks takes a column of consecutive tiles through the same steps."""
    heads = tiling.heads
    work = []
    for index, lengths in sequences:
        begin, end = tiling.seen(lengths)
        begin -= begin % tiling.keys
        steps = 1 + ceil_div(max(end - begin, 0), tiling.keys)
        work.append((index, lengths, begin, steps, tiling.query_tiles(lengths) * heads.kv_heads))

    def total_steps(group: int) -> int:
        return sum(ceil_div(tiles, group) * steps for *_, steps, tiles in work)

    # If groups would leave many blocks with no tile, they shrink to a size that divides every sequence's tiles.
    multiple = math.gcd(heads.kv_heads * (heads.group // tiling.rows if heads.group % tiling.rows == 0 else 1), 4)
    exact = multiple if group_blocks > multiple else 1
    if total_steps(group_blocks) * group_blocks > total_steps(1) * (1 + 1 / (4 * exact)):
        group_blocks = exact
    share = max(ceil_div(total_steps(group_blocks), blocks // group_blocks), least_steps)

    runs: list[list[Visit]] = [[] for _ in range(blocks)]
    splits = []
    start = 0
    for index, lengths, first_key, steps, tiles in work:
        for number in range(tiles):
            column, member = divmod(number, group_blocks)
            head, tile = divmod(number, tiling.query_tiles(lengths))
            first_step = start + column * steps
            # A run that has only a tile's first step skips the tile.
            groups = range((first_step + (steps > 1)) // share, (first_step + steps - 1) // share + 1)
            for group in groups:
                begin, end = (min(max(at * share - first_step - 1, 0), steps - 1) for at in (group, group + 1))
                own = first_key + begin * tiling.keys, first_key + end * tiling.keys
                visit = tiling.visit(lengths, index * heads.kv_heads + head, tile, own)
                runs[group * group_blocks + member].append(
                    visit._replace(ending="partial") if len(groups) > 1 else visit
                )
            if len(groups) > 1:
                splits.append(Split(len(groups), visit.rows, groups[0] * group_blocks + member))
        start += ceil_div(tiles, group_blocks) * steps
    return runs, splits
