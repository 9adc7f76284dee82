#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <optional>
#include <vector>

#include "specs/ops/attention.h"
#include "templates/attention/config.cuh"
#include "tools/reference/visibility.h"

namespace kernelgen::cli {

// The rows and columns at which to look at a rectangle: all of them if that stays within a budget of points, and
// otherwise evenly spread ones, the first and the last among them.
struct GridSample {
  std::vector<int> rows;
  std::vector<int> columns;

  // Neither span is empty.
  GridSample(kg::Span all_rows, kg::Span all_columns, int budget)
      : rows(spread_over(all_rows, std::max(static_cast<int>(std::sqrt(budget)), budget / all_columns.size()))),
        columns(spread_over(all_columns, budget / static_cast<int>(rows.size()))) {}

 private:
  static std::vector<int> spread_over(kg::Span span, int most) {
    std::vector<int> points(std::min(span.size(), std::max(most, 2)), span.begin);
    for (std::int64_t index = 1; index < std::ssize(points); ++index) {
      points[index] += static_cast<int>(index * (span.size() - 1) / (std::ssize(points) - 1));
    }
    return points;
  }
};

// What a warp does with its tile of rows and keys.
enum class Treatment : std::uint8_t { kSkipped, kMasked, kWhole };

// Of all the query heads that share one KV head.
struct TileCounts {
  std::int64_t whole = 0;
  std::int64_t masked = 0;
  std::int64_t skipped = 0;
  std::int64_t block_tiles = 0;
  std::int64_t loaded_block_tiles = 0;
  bool estimated = false;  // there are too many tiles to classify each

  std::int64_t warp_tiles() const { return whole + masked + skipped; }
};

struct PicturedSequence {
  int index;
  std::int64_t first_token;  // among the call's
  Sequence lengths;
  int head;
};

// One head's mask over one sequence, and what a kernel of this tiling makes of it. It follows attention/sm80.cuh.
class SequenceMask {
 public:
  // `values` holds the spec's inputs and its tree mask, and must outlive this. The sequence has queries and keys.
  SequenceMask(const AttentionSpec& spec, const kg::attention::Tiling& tiling, const harness::TensorSet& values,
               const PicturedSequence& sequence);

  int q_len() const { return static_cast<int>(sequence_.lengths.q_len); }
  int kv_len() const { return static_cast<int>(sequence_.lengths.kv_len); }
  int group_size() const { return group_size_; }
  const kg::attention::Tiling& tiling() const { return tiling_; }
  int position_of(int token) const { return kv_len() - q_len() + token; }
  // The row of warp tiles that holds this head of the token.
  int tile_row_of(int token) const { return (token * group_size_ + sequence_.head % group_size_) / tiling_.warp_rows; }

  bool visible(int token, int key) const;
  Treatment treatment_at(int token, int key) const;
  TileCounts count_tiles() const;

 private:
  struct Classified {
    int tile_row = -1;
    int tile_column = -1;
    Treatment treatment = Treatment::kSkipped;
  };

  int row_count() const { return q_len() * group_size_; }
  kg::Span heads_of(kg::Span rows) const;
  Treatment treatment_of(int tile_row, int tile_column) const;
  void count_block_tile(TileCounts& counts, int block_row, int block_column) const;

  kg::attention::Tiling tiling_;
  PicturedSequence sequence_;
  int group_size_;
  kg::attention::Band band_;
  harness::KeyFilter filter_;
  std::vector<harness::InputWords> inputs_;
  std::optional<expression::Expression> simplified_mask_;
  mutable Classified last_;  // neighbouring elements mostly share a tile
};

}  // namespace kernelgen::cli
