// The Stream-K scheduler (Osama et al., 2023). It divides a batch's work evenly among a fixed number of blocks, from
// lengths that only the device knows.
//
// Blocks work in groups. A sequence's tiles form columns, with a tile for each block of a group, and all are of equally
// many steps. The work is one line of steps, sequence after sequence and column after column, and every group takes an
// equal run of it. So a grid captured in a graph stays balanced for any lengths. And the tiles of a column meet the
// same keys at the same time, so that those cross from DRAM to L2 once.
#pragma once

#include "common/warp.cuh"

namespace kg {

// One 32-bit division, and more only for a dividend that needs them. The compiler's own would call a long routine,
// whose registers a producer warp cannot spare. The divisor is at most 2^31.
inline u64 quotient(u64 dividend, u32 divisor) {
  u64 result = 0;
#pragma unroll 1
  do {
    const int shift = 32 - __clz(dividend >> 32);
    const u64 part = u64{static_cast<u32>(dividend >> shift) / divisor} << shift;
    result += part;
    dividend -= part * divisor;
  } while (dividend >= divisor);
  return result;
}

// The keys of one tile that fall to this block.
template <class Work>
struct Split {
  Work work;
  int tile;  // within the sequence; past the last if there is nothing to do
  Span key_tiles;
  int index;  // among the tile's splits, which fall to the same member of consecutive groups
  int count;
};

// Work::read(params, sequence) gives a sequence's tile_count() and key_tiles, and Work::kTileMultiple divides every
// such count. A tile takes one step for starting and finishing, then one for each key tile. Each warp works the splits
// out for itself, which costs less than a barrier would. The sums have 64 bits, so that no batch overflows them.
template <class Work, class Params>
class StreamK {
 public:
  // It takes smaller groups if these would leave many blocks with no tile.
  StreamK(const Params& params, u32 blocks, u32 group_blocks, int least_steps)
      : params_(params), group_blocks_(group_blocks) {
    // A search in which each lane sums a run of sequences. One round serves 32 of them, and two serve 1,024.
    Span among{0, params.sequence_count};
    u64 offset;
    u32 tile_steps;
#pragma unroll 1
    for (bool is_first = true; is_first || (among.size() > 1 && has_more()); is_first = false) {
      const int run = ceil_div<u32>(among.size(), kWarpSize);
      const auto run_of = [&](int lane) {
        return among.within({among.begin + lane * run, among.begin + (lane + 1) * run});
      };
      const u64 own = steps_of(run_of(lane_index()), is_first, tile_steps);
      const u64 end = running_sum(own);
      if (is_first) offset = take_share(from_lane(end, kWarpSize - 1), blocks, least_steps);
      const int holder = smaller(count_lanes(end <= offset), kWarpSize - 1);
      offset -= from_lane(end - own, holder);
      tile_steps = from_lane(tile_steps, holder);
      among = run_of(holder);
    }
    sequence_ = among.begin;
    column_ = quotient(offset, tile_steps);
    step_ = static_cast<u32>(offset) - column_ * tile_steps;
  }

  u32 group_blocks() const { return unhoisted(group_blocks_); }
  bool has_more() const { return left_ > 0; }

  Split<Work> next() {
    const Work work = find_work();
    const u32 tile_steps = 1 + work.key_tiles;
    const u32 group_blocks = this->group_blocks();
    const u32 share = unhoisted(share_);
    const int tile = column_ * group_blocks + blockIdx.x % group_blocks;
    const int first = step_;
    const int end = first + smaller<i64>(left_, tile_steps - first);
    left_ -= end - first;
    step_ = 0;
    if (++column_ * group_blocks >= work.tile_count()) {
      ++sequence_;
      column_ = 0;
    }
    // A run that ends with a tile's first step has none of its keys, so the tile starts in the next run.
    const bool has_no_keys = end == 1 && work.key_tiles != 0;
    const Span key_tiles{larger(first - 1, 0), end - 1};
    const int earlier = ceil_div<u32>(key_tiles.begin, share);
    const int later = ceil_div(tile_steps - end, share);
    return {work, has_no_keys ? work.tile_count() : tile, key_tiles, earlier, earlier + 1 + later};
  }

 private:
  // The whole warp calls this. When it sees the whole batch, it also settles the size of a group.
  u64 steps_of(Span sequences, bool sees_all, u32& last_tile_steps) {
    last_tile_steps = 1;
    u64 by_columns = 0;
    u64 by_tiles = 0;
#pragma unroll 1
    for (int index = sequences.begin; index < sequences.end; ++index) {
      const Work work = Work::read(params_, index);
      last_tile_steps = 1 + work.key_tiles;
      by_columns += u64{ceil_div<u32>(work.tile_count(), group_blocks_)} * last_tile_steps;
      by_tiles += u64{static_cast<u32>(work.tile_count())} * last_tile_steps;
    }
    if (!sees_all || group_blocks_ == 1) return by_columns;
    // The fewer blocks would share their keys otherwise, the more idle ones are worth it.
    const u32 exact = group_blocks_ > Work::kTileMultiple ? Work::kTileMultiple : 1;
    const i64 excess =
        by_columns * group_blocks_ - by_tiles - (exact == 1 ? by_tiles / 4 : by_tiles / (4 * Work::kTileMultiple));
    if (!any_lane(sum_across<kWarpSize>(excess) > 0)) return by_columns;
    group_blocks_ = exact;
    return exact == 1 ? by_tiles : by_tiles / Work::kTileMultiple;
  }

  // Returns where it starts.
  u64 take_share(u64 total, u32 blocks, int least_steps) {
    const u32 groups = blocks / group_blocks_;
    u64 share = larger<u64>(quotient(total + groups - 1, groups), least_steps);
    if constexpr (requires { Work::rounded_share(share); }) share = Work::rounded_share(share);
    const u64 start = blockIdx.x / group_blocks_ * share;
    left_ = smaller<i64>(share, total - start);
    share_ = smaller<u64>(share, 1U << 31);
    return start;
  }

  // Moves on, 32 sequences at a time, to the next that has tiles.
  Work find_work() {
#pragma unroll 1
    for (;; sequence_ += kWarpSize) {
      // Only metadata that changes under a running kernel could lead to the end.
      const int last = params_.sequence_count - 1;
      const Work work = Work::read(params_, smaller(sequence_ + lane_index(), last));
      const u32 holders = lanes_where(work.tile_count() != 0 || sequence_ + lane_index() >= last);
      if (holders == 0) continue;
      sequence_ += __ffs(holders) - 1;
      return struct_from_lane(work, __ffs(holders) - 1);
    }
  }

  const Params& params_;
  u32 group_blocks_;
  u32 share_;  // a group's steps, or more than any tile has
  int sequence_;
  u32 column_;
  int step_;
  i64 left_;
};

}  // namespace kg
