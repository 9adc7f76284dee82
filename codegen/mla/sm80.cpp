#include "codegen/attention/attention.h"
#include "codegen/mla/plan.h"
#include "support/error.h"

namespace kernelgen {

// The block's two groups of four warps take either 16 rows each or, if narrow, half the keys each.
MlaLoop mla_sm80_loop(const MlaSpec& spec, const Target& target, bool is_narrow) {
  using kg::mla::sm80::Layout;
  // With one block on an SM, this much in flight covers DRAM's latency.
  constexpr int kBytesInFlight = 64 << 10;
  constexpr int kMostStages = 4;
  const int row_warps = is_narrow ? 1 : 2;
  const int idle_stages = spec.kv_format.is_quantised() ? 0 : 1;
  const auto fits = [&](const Layout& layout) { return layout.shared_bytes() <= target.max_shared_bytes; };
  for (const int warp_keys : {32, 16}) {
    Layout layout{{spec.width(), spec.kv_lora_rank, row_warps, kMlaWarpRows, 2 / row_warps, warp_keys,
                   kg::mla::sm80::kColumnWarps, idle_stages + 1, spec.kv_format.bits},
                  spec.token_bytes()};
    // The queries pass through a key tile.
    if (!fits(layout) || layout.tiling.keys() < layout.tiling.rows()) continue;
    for (Layout deeper = layout; fits(deeper) && deeper.tiling.stages <= kMostStages; ++deeper.tiling.stages) {
      layout = deeper;
      if ((layout.tiling.stages - idle_stages) * layout.stage_bytes() >= kBytesInFlight) break;
    }
    return {"sm80", layout.tiling, layout.tiling.threads(), layout.shared_bytes(), in_words(layout.tiling)};
  }
  fail(ErrorKind::kInternal, "no tiling fits keys of {} values on {}", spec.width(), target.name);
}

ImplementationPtr mla_sm80(const MlaSpec& spec, const Target& target, const Choices& /*choices*/) {
  return mla_with(spec, target, mla_sm80_loop(spec, target, spec.topk && spec.num_heads <= kMlaWarpRows));
}

}  // namespace kernelgen
