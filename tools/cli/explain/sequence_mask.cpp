#include "tools/cli/explain/sequence_mask.h"

#include "codegen/attention/attention.h"
#include "codegen/expression/classify.h"
#include "codegen/expression/simplify.h"

namespace kernelgen::cli {
namespace {

using expression::TileClass;
using kg::Span;

constexpr int kMostBlockTilesClassified = 1 << 18;

Span piece(int index, int size) { return {index * size, index * size + size}; }

TileCounts scaled_up(const TileCounts& sample, std::int64_t warp_tiles, std::int64_t block_tiles) {
  const auto share = [](std::int64_t all, std::int64_t part, std::int64_t sampled) {
    return static_cast<std::int64_t>(static_cast<long double>(all) * part / sampled);
  };
  const std::int64_t whole = share(warp_tiles, sample.whole, sample.warp_tiles());
  const std::int64_t multiplied = share(warp_tiles, sample.whole + sample.masked, sample.warp_tiles());
  return {.whole = whole,
          .masked = multiplied - whole,
          .skipped = warp_tiles - multiplied,
          .block_tiles = block_tiles,
          .loaded_block_tiles = share(block_tiles, sample.loaded_block_tiles, sample.block_tiles),
          .estimated = true};
}

}  // namespace

SequenceMask::SequenceMask(const AttentionSpec& spec, const kg::attention::Tiling& tiling,
                           const harness::TensorSet& values, const PicturedSequence& sequence)
    : tiling_(tiling),
      sequence_(sequence),
      group_size_(spec.group_size()),
      band_(band_of(spec)),
      filter_(spec, values),
      inputs_(harness::input_words(spec, values)) {
  if (spec.mask) simplified_mask_ = expression::simplified(*spec.mask);
}

bool SequenceMask::visible(int token, int key) const {
  harness::Position position = harness::position_of(sequence_.lengths, sequence_.index, token, sequence_.head);
  position.kv_pos = key;
  const Span in_band = band_.keys_seen_by_any({position.q_pos, position.q_pos + 1}, q_len(), kv_len());
  return in_band.overlaps({key, key + 1}) && filter_.allows(sequence_.first_token + token, position);
}

Treatment SequenceMask::treatment_at(int token, int key) const {
  const int row = tile_row_of(token);
  const int column = key / tiling_.warp_keys;
  if (row != last_.tile_row || column != last_.tile_column) last_ = {row, column, treatment_of(row, column)};
  return last_.treatment;
}

Span SequenceMask::heads_of(Span rows) const {
  const Span group = piece(sequence_.head / group_size_, group_size_);
  if (rows.begin / group_size_ != (rows.end - 1) / group_size_) return group;
  const int first = group.begin + rows.begin % group_size_;
  return {first, first + rows.size()};
}

Treatment SequenceMask::treatment_of(int tile_row, int tile_column) const {
  const Span rows = piece(tile_row, tiling_.warp_rows).within({0, row_count()});
  const Span keys = piece(tile_column, tiling_.warp_keys);
  const Span positions{position_of(rows.begin / group_size_), position_of((rows.end - 1) / group_size_) + 1};
  const Span seen = keys.within(band_.keys_seen_by_any(positions, q_len(), kv_len()));
  if (seen.empty()) return Treatment::kSkipped;

  const expression::Tile tile{positions, seen, heads_of(rows), q_len(), kv_len(), sequence_.index, inputs_};
  const TileClass tile_class = simplified_mask_ ? expression::classify(*simplified_mask_, tile) : TileClass::kFull;
  if (tile_class == TileClass::kEmpty) return Treatment::kSkipped;

  const Span plain = band_.keys_seen_by_all(positions, q_len(), kv_len());
  const bool whole = tile_class == TileClass::kFull && plain.begin <= keys.begin && keys.end <= plain.end;
  return whole ? Treatment::kWhole : Treatment::kMasked;
}

void SequenceMask::count_block_tile(TileCounts& counts, int block_row, int block_column) const {
  const Span rows = piece(block_row, tiling_.row_warps).within({0, kg::ceil_div(row_count(), tiling_.warp_rows)});
  const Span columns = piece(block_column, tiling_.key_warps).within({0, kg::ceil_div(kv_len(), tiling_.warp_keys)});
  bool loaded = false;
  for (int row = rows.begin; row < rows.end; ++row) {
    for (int column = columns.begin; column < columns.end; ++column) {
      const Treatment treatment = treatment_of(row, column);
      counts.whole += treatment == Treatment::kWhole;
      counts.masked += treatment == Treatment::kMasked;
      counts.skipped += treatment == Treatment::kSkipped;
      loaded |= treatment != Treatment::kSkipped;
    }
  }
  ++counts.block_tiles;
  counts.loaded_block_tiles += loaded;
}

TileCounts SequenceMask::count_tiles() const {
  const Span rows{0, kg::ceil_div(row_count(), tiling_.rows())};
  const Span columns{0, kg::ceil_div(kv_len(), tiling_.keys())};
  const GridSample sample(rows, columns, kMostBlockTilesClassified);
  TileCounts counts;
  for (const int row : sample.rows) {
    for (const int column : sample.columns) count_block_tile(counts, row, column);
  }
  const std::int64_t block_tiles = std::int64_t{rows.size()} * columns.size();
  if (counts.block_tiles == block_tiles) return counts;
  const std::int64_t tile_rows = kg::ceil_div(row_count(), tiling_.warp_rows);
  return scaled_up(counts, tile_rows * kg::ceil_div(kv_len(), tiling_.warp_keys), block_tiles);
}

}  // namespace kernelgen::cli
