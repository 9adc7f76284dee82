// Chooses the tiles of sm_80's kernels.

#include <algorithm>
#include <array>
#include <optional>
#include <span>

#include "codegen/attention/sm80.h"
#include "support/error.h"

namespace kernelgen {
namespace {

using kg::attention::Tiling;

struct WarpLayout {
  int row_warps;
  int warp_rows;
  int key_warps;
  int warp_keys;
};

// Each list is in order of preference. A warp of 32 rows uses every K and V fragment twice, which is what keeps shared
// memory from starving the tensor cores. Two blocks of four warps beat one of eight: one multiplies while the other
// does its softmax.
constexpr std::array kPrefillLayouts = {WarpLayout{4, 32, 1, 96}, WarpLayout{4, 32, 1, 64}, WarpLayout{4, 32, 1, 48},
                                        WarpLayout{4, 32, 1, 32}, WarpLayout{4, 16, 1, 64}, WarpLayout{8, 16, 1, 64},
                                        WarpLayout{4, 16, 1, 32}, WarpLayout{8, 16, 1, 32}, WarpLayout{2, 16, 1, 32},
                                        WarpLayout{2, 16, 1, 16}};
constexpr std::array kDecodeLayouts = {WarpLayout{1, 16, 4, 32}, WarpLayout{1, 16, 4, 16}, WarpLayout{1, 16, 2, 16},
                                       WarpLayout{1, 16, 1, 16}};
constexpr std::array kExtendLayouts = {WarpLayout{4, 16, 1, 64}, WarpLayout{4, 16, 1, 32}, WarpLayout{2, 16, 1, 32},
                                       WarpLayout{2, 16, 1, 16}};

// At 255 registers a thread, eight warps fill an SM's register file.
constexpr int kWarpsPerSm = 8;
// The rest of a thread's registers hold operands, addresses and softmax statistics. With 192, as for 64 keys at head
// size 128, ptxas spills a few registers in about every other kernel.
constexpr int kMostAccumulatorRegisters = 176;
// A score expression, the reads of inputs, a tree's depths and the loop over fixed splits need more of the rest.
constexpr int kRegistersForVariants = 16;
constexpr int kWidestWarpValue = 256;
// Decode waits on DRAM, and this much in flight from each block covers its latency.
constexpr int kStagesBytesWanted = 64 << 10;

bool is_feasible(const Tiling& tiling, const AttentionSpec& spec, const Target& target) {
  const bool has_depths = spec.tree_mask && (spec.sliding_window || spec.alibi);
  const bool needs_room = spec.score || !spec.inputs().empty() || spec.batch_invariant || has_depths;
  const int most_accumulators = kMostAccumulatorRegisters - (needs_room ? kRegistersForVariants : 0);
  const int accumulators = tiling.warp_rows * (tiling.warp_keys + tiling.warp_value_columns()) / kg::kWarpSize;
  const int rows_per_copy = tiling.warps() * kg::kRowsPerCopy;
  return accumulators <= most_accumulators && tiling.warps() >= 2 && tiling.warps() <= kWarpsPerSm &&
         tiling.rows() % rows_per_copy == 0 && tiling.keys() % rows_per_copy == 0 &&
         tiling.shared_bytes() <= target.max_shared_bytes;
}

// In a short window a block spends most of its time starting and finishing query tiles, with no copies in flight. Small
// heads leave the registers for more blocks, which fill those gaps.
int warps_per_sm(const Tiling& tiling, const AttentionSpec& spec) {
  const bool is_small =
      tiling.key_warps > 1 && std::max(spec.head_dim, spec.v_head_dim) <= 64 && !spec.mask && !spec.score;
  return is_small && has_short_window(spec) ? 2 * kWarpsPerSm : kWarpsPerSm;
}

int resident_blocks(const Tiling& tiling, const AttentionSpec& spec, const Target& target) {
  return std::min(warps_per_sm(tiling, spec) / tiling.warps(),
                  target.shared_bytes_per_sm / (tiling.shared_bytes() + kReservedSharedBytes));
}

// Dequantising fragments spares shared memory a round trip, but every warp that has rows repeats the work. That pays
// only with the conversion instruction of sm_89. Batch invariance needs one arithmetic in all kernels.
bool prefers_fragments(const WarpLayout& layout, const AttentionSpec& spec, const Target& target) {
  return spec.kv_format.is_quantised() && !spec.batch_invariant && (layout.row_warps == 1 || target.capability >= 89);
}

Tiling tiling_of(const WarpLayout& layout, const AttentionSpec& spec, const Target& target, int stages) {
  Tiling tiling{spec.head_dim,
                spec.v_head_dim,
                layout.row_warps,
                layout.warp_rows,
                layout.key_warps,
                layout.warp_keys,
                kg::ceil_div(spec.v_head_dim, kWidestWarpValue),
                stages,
                spec.kv_format.bits,
                spec.mask.has_value(),
                prefers_fragments(layout, spec, target)};
  // Every thread must have a vector of each panel to copy.
  if (tiling.keys() * tiling.stage_panel_vecs() % tiling.threads() != 0) tiling.dequantises_fragments = false;
  return tiling;
}

// Tiles of over 64 keys would overhang a short window, or the blocks of most masks, by much.
bool sees_few_keys(const AttentionSpec& spec) { return spec.mask || has_short_window(spec); }

// The first layout among those that keep the most warps resident.
Sm80Config best_layout(std::span<const WarpLayout> layouts, const AttentionSpec& spec, const Target& target) {
  std::optional<Sm80Config> best;
  int best_warps = 0;
  for (const WarpLayout& layout : layouts) {
    const Tiling tiling = tiling_of(layout, spec, target, 1);
    if (!is_feasible(tiling, spec, target)) continue;
    if (layout.warp_keys == 96 && sees_few_keys(spec)) continue;
    const int blocks = resident_blocks(tiling, spec, target);
    if (blocks * tiling.warps() <= best_warps) continue;
    // Tiles of 16 keys spend too much of their time at barriers to be worth more warps.
    if (best && tiling.keys() == 16) break;
    best = {tiling, blocks};
    best_warps = blocks * tiling.warps();
    if (best_warps >= kWarpsPerSm) break;
  }
  if (!best) fail(ErrorKind::kInternal, "no tiling fits head sizes {} and {}", spec.head_dim, spec.v_head_dim);
  return *best;
}

// Adds stages while they cost no resident block.
Sm80Config deepened(Sm80Config chosen, const AttentionSpec& spec, const Target& target) {
  while (chosen.tiling.stages_bytes() < kStagesBytesWanted) {
    Tiling deeper = chosen.tiling;
    ++deeper.stages;
    if (resident_blocks(deeper, spec, target) < chosen.blocks_per_sm) break;
    chosen.tiling = deeper;
  }
  return chosen;
}

std::vector<Sm80Config> with_alternatives(const AttentionSpec& spec, const Target& target, const Sm80Config& usual,
                                          std::span<const WarpLayout> layouts, int most_stages) {
  const auto sizes_of = [](const Tiling& one) { return std::array{one.rows(), one.keys(), one.warps(), one.stages}; };
  const bool has_wide_heads = spec.head_dim + spec.v_head_dim > 2 * kWidestWarpValue;
  std::vector<Sm80Config> configs = {usual};
  for (const WarpLayout& layout : layouts) {
    for (int count = 1;; ++count) {
      const Tiling tiling = tiling_of(layout, spec, target, count);
      // Blocks of the usual size may go on to the depth that deepened() aims for.
      const bool may_deepen = tiling.warps() == usual.tiling.warps() && usual.tiling.stages > 1 &&
                              tiling.stages_bytes() / count * (count - 1) < kStagesBytesWanted;
      if (count > most_stages && !may_deepen) break;
      if (!is_feasible(tiling, spec, target) || sizes_of(tiling) == sizes_of(usual.tiling)) continue;
      // Other key tiles would round otherwise. Those of 16 keys are a last resort, for the widest heads.
      if (tiling.keys() != usual.tiling.keys() && (spec.batch_invariant || (tiling.keys() == 16 && !has_wide_heads)))
        continue;
      configs.push_back({tiling, resident_blocks(tiling, spec, target)});
    }
  }
  return configs;
}

std::vector<Sm80Config> split_kv_configs(const AttentionSpec& spec, const Target& target,
                                         std::span<const WarpLayout> layouts, int most_stages) {
  return with_alternatives(spec, target, deepened(best_layout(layouts, spec, target), spec, target), layouts,
                           most_stages);
}

}  // namespace

std::vector<Sm80Config> prefill_configs(const AttentionSpec& spec, const Target& target) {
  return with_alternatives(spec, target, best_layout(kPrefillLayouts, spec, target), kPrefillLayouts, 1);
}

std::vector<Sm80Config> decode_configs(const AttentionSpec& spec, const Target& target) {
  if (!spec.batch_invariant) {
    // Dequantising takes long, so a pass over few bytes could not keep up with DRAM.
    const bool wants_more_keys = spec.kv_format.is_quantised() && !sees_few_keys(spec) &&
                                 spec.kv_format.bytes_for(spec.head_dim + spec.v_head_dim) <= 256;
    return split_kv_configs(spec, target, std::span(kDecodeLayouts).subspan(wants_more_keys ? 0 : 1), 4);
  }
  // A row must meet the same key tiles in every kernel, each whole in one warp. Only one warp of a block multiplies in
  // decode, so blocks are as small as the copies allow.
  const std::array layout = {WarpLayout{2, 16, 1, best_layout(kPrefillLayouts, spec, target).tiling.warp_keys}};
  return split_kv_configs(spec, target, layout, 4);
}

std::vector<Sm80Config> extend_configs(const AttentionSpec& spec, const Target& target) {
  return split_kv_configs(spec, target, kExtendLayouts, 3);
}

}  // namespace kernelgen
