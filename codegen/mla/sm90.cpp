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
  // Tiles of up to 16 rows are faster in the portable loop. Without topk, those have a kernel of their own.
  const bool is_narrow = spec.topk && spec.num_heads <= kMlaWarpRows;
  if (!target.has_wgmma() || !has_whole_copies || !has_whole_panels || is_narrow) return nullptr;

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
  return mla_with(spec, target, loop);
}

}  // namespace kernelgen
