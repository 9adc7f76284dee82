#include <numeric>

#include "codegen/mla/plan.h"

namespace kernelgen {

ImplementationPtr mla_sm90(const MlaSpec& spec, const Target& target, const Choices& /*choices*/) {
  namespace sm90 = kg::mla::sm90;
  // Each of two warpgroups takes whole panels of the values, and each of four loader warps one group of a quantised
  // token.
  const bool has_whole_copies =
      !spec.kv_format.is_quantised() || (spec.kv_format.bits == 8 && spec.kv_lora_rank == 512);
  const bool has_whole_panels = spec.kv_lora_rank % (2 * kg::kPanelColumns) == 0 && spec.rope_dim <= kg::kPanelColumns;
  // With few heads most of a split-KV tile of 64 rows is padding, and the portable loop is faster: up to 32 rows, or
  // from a quantised cache up to 16, which without topk have a kernel of their own. With topk there is no other kernel.
  const int most_portable_heads = !spec.kv_format.is_quantised() ? 2 * kMlaWarpRows : spec.topk ? kMlaWarpRows : 0;
  const bool splits_by_wgmma = spec.num_heads > most_portable_heads;
  if (!target.has_wgmma() || !has_whole_copies || !has_whole_panels || (spec.topk && !splits_by_wgmma)) return nullptr;

  const kg::attention::Tiling tiling{.head_dim = spec.width(),
                                     .value_dim = spec.kv_lora_rank,
                                     .row_warps = kg::kWarpgroupWarps,
                                     .warp_rows = kMlaWarpRows,
                                     .key_warps = 1,
                                     .warp_keys = sm90::kTileKeys,
                                     .value_warps = 2,
                                     .stages = sm90::kStages,
                                     .kv_bits = spec.kv_format.bits};
  // A box starts where the swizzle does.
  const int within_a_page = std::gcd(spec.page_size, sm90::kTileKeys);
  const bool has_boxes = !spec.topk && !spec.kv_format.is_quantised() && within_a_page % 8 == 0;
  const MlaLoop loop{"sm90",
                     tiling,
                     sm90::kThreads,
                     sm90::Layout{spec.width()}.shared_bytes(),
                     formatted("{} rows x {} keys, 2 warpgroups multiply", tiling.rows(), tiling.keys()),
                     has_boxes ? within_a_page : 0};
  return mla_with(spec, target, splits_by_wgmma ? loop : mla_sm80_loop(spec, target), loop);
}

}  // namespace kernelgen
