// The main loop that prefill and decode share: one query tile against a range of keys.
#pragma once

#include "attention/fp8_pipeline.cuh"
#include "attention/kv_pipeline.cuh"
#include "attention/softmax.cuh"
#include "primitives/matmul.cuh"

namespace kg::attention {

// A warp's place in the block's tiles.
template <class Config>
struct WarpPlace {
  static constexpr int kRowWarps = Config::kTiling.row_warps;
  static constexpr int kKeyWarps = Config::kTiling.key_warps;
  static constexpr int kValueWarps = Config::kTiling.value_warps;

  // Warps with the same output index compute the same outputs from different keys.
  static int output_index() { return warp_index() % (kRowWarps * kValueWarps); }
  static int key_index() { return kKeyWarps == 1 ? 0 : warp_index() / (kRowWarps * kValueWarps); }

  static int first_row() { return output_index() % kRowWarps * Config::kTiling.warp_rows; }
  static int first_key() { return key_index() * Config::kTiling.warp_keys; }
  static int first_column() { return output_index() / kRowWarps * Config::kTiling.warp_value_columns(); }
};

// What a warp has gathered for its rows: weighted values, and the statistics to normalise them.
template <class Config>
struct WarpResult {
  using Output = Accumulator<Config::kTiling.warp_rows, Config::kTiling.warp_value_columns()>;

  Output output{};
  OnlineSoftmax<Config, Output::kRowSlots> softmax;
};

// Which keys a warp's rows see.
template <class Config>
class WarpMask {
  using Hooks = Variant<Config>;

 public:
  explicit WarpMask(const QueryTile<Config>& tile) : tile_(tile) {
    const int first_row = warp_uniform(tile.rows.begin + WarpPlace<Config>::first_row());
    const Span rows = tile.rows.within({first_row, first_row + Config::kTiling.warp_rows});
    const Span positions = tile.sequence.positions_of(rows);
    seen_by_any_ = rows.empty() ? Span{0, 0} : Hooks::keys_seen_by_any(positions, tile.sequence.kv_len);
    seen_by_all_ = Hooks::keys_seen_by_all(positions, tile.sequence.kv_len);
  }

  bool sees_any(Span keys) const { return keys.overlaps(seen_by_any_); }

  // Gives hidden keys a score of minus infinity.
  template <class Scores>
  void apply(Scores& scores, Span keys) const {
    if (seen_by_all_.begin <= keys.begin && keys.end <= seen_by_all_.end) return;
#pragma unroll
    for (int slot = 0; slot < Scores::kRowSlots; ++slot) {
      const int q_pos =
          tile_.sequence.position_of(tile_.rows.begin + WarpPlace<Config>::first_row() + Scores::row_of(slot));
      scores.for_each_in_row(slot, [&](float& score, int column_slot) {
        const int kv_pos = keys.begin + Scores::column_of(column_slot);
        // A causal row hides all that lies past the end anyway.
        const bool exists = Config::kCausal || kv_pos < tile_.sequence.kv_len;
        if (!exists || !Hooks::visible(q_pos, kv_pos)) score = minus_infinity();
      });
    }
  }

 private:
  const QueryTile<Config>& tile_;
  Span seen_by_any_;
  Span seen_by_all_;
};

template <class Config>
Span visible_keys(const Sequence<Config>& sequence, Span rows) {
  return Variant<Config>::keys_seen_by_any(sequence.positions_of(rows), sequence.kv_len);
}

template <class Config>
auto load_queries_async(const Params& params, const QueryTile<Config>& tile) {
  using Copier = RowCopier<Config::kTiling.rows(), Config::kTiling.warps()>;
  const SharedTile<Config::kTiling.rows(), Config::kTiling.key_columns()> queries{dynamic_shared_memory()};
#pragma unroll 1
  for (int pass = 0; pass < Copier::kPasses; ++pass) {
    const int row = Copier::row(pass);
    const u64 source = tile.address_in(params.q, row) + Copier::byte_in_row();
    Copier::template load_async<Config::kHeadDim>(queries, pass, source, tile.has_row(row));
  }
  return queries;
}

template <class Config>
auto start_pipeline(const Params& params, const QueryTile<Config>& tile, Span keys) {
  if constexpr (Config::kTiling.fp8) {
    return Fp8Pipeline<Config>(params, tile, keys);
  } else {
    return KvPipeline<Config>(params, tile, keys);
  }
}

// The whole block calls this. Shared memory is free again when it returns.
template <class Config>
void attend(const Params& params, const QueryTile<Config>& tile, Span keys, WarpResult<Config>& result) {
  using Element = typename Config::Element;
  using Place = WarpPlace<Config>;
  constexpr Tiling kTiling = Config::kTiling;
  if (keys.empty()) return;

  const auto queries = load_queries_async(params, tile);
  auto pipeline = start_pipeline(params, tile, keys);
  const Variant<Config> variant(params, tile.kv_head);
  const WarpMask<Config> mask(tile);
  const int own_offset = Config::kTiling.key_warps == 1 ? 0 : warp_uniform(Place::first_key());
#pragma unroll 1
  for (int first_key = KvSource<Config>::first_tile_key(keys); first_key < keys.end; first_key += kTiling.keys()) {
    const Span own_keys{first_key + own_offset, first_key + own_offset + kTiling.warp_keys};
    // A warp with no rows, or no visible key here, only helps with the copies.
    const bool busy = mask.sees_any(own_keys);
    Accumulator<kTiling.warp_rows, kTiling.warp_keys> scores;

    const auto key_tile = pipeline.wait_for_keys(first_key);
    if (busy) {
      scores = {};
      accumulate_transposed<Element>(scores, queries, Place::first_row(), key_tile, Place::first_key());
    }
    const auto value_tile = pipeline.wait_for_values(first_key);
    if (!busy) continue;
    scores.for_each([&](float& value, int, int) { value = variant.score(value); });
    mask.apply(scores, own_keys);
    result.softmax.absorb(scores, result.output);
    accumulate(result.output, rounded_to<Element>(scores), value_tile, Place::first_key(), Place::first_column());
  }
  result.softmax.finish();
  result.output.for_each([&](float& value, int, int) { value = variant.output(value); });
  __syncthreads();
}

}  // namespace kg::attention
