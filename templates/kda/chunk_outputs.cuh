// Writes a chunk's outputs, which the recurrence has left in its tile of values.
#pragma once

#include "kda/chunk_inputs.cuh"
#include "kda/epilogue.cuh"

namespace kg::kda {

// One warp takes the rows a few at a time, with a panel of each across neighbouring lanes.
template <class Config>
class ChunkWriter {
  static constexpr int kColumns = Config::kRing.chunk.columns;
  static constexpr int kRowLanes = smaller(kColumns / kVecColumns, kPanelVecs);
  static constexpr int kPassRows = kWarpSize / kRowLanes;
  static constexpr int kPanels = ceil_div(kColumns, kPanelColumns);

 public:
  // A block with a slice of the value channels leaves the norm to kda_finish.
  static constexpr bool kNormalises = Config::kOutputNorm != OutputNorm::kNone && kSlices<Config> == 1;

  // Starts to read the gates, so make the writer early.
  ChunkWriter(const HeadRun<Config>& run, int first) : run_(run), first_(first) { load_gates(0); }

  template <class Tiles>
  void write(Tiles tiles) {
    u64 out = run_.row(run_.params.out, first_ + own_row()) + 2 * run_.first_column + own_vec() * kVecBytes;
#pragma unroll(kNormalises ? 1 : kChunkTokens / kPassRows)
    for (int step = 0; step < kChunkTokens; step += kPassRows, out += kPassRows * run_.params.out.token_stride) {
      Vec16 vecs[kPanels];
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel)
        vecs[panel] = load_shared_vec(tiles.values().at(step + own_row(), own_vec(), panel * kPanelColumns));
      if constexpr (kNormalises) normalise(vecs, step);
      if (first_ + step + own_row() < run_.sequence.length) {
#pragma unroll
        for (int panel = 0; panel < kPanels; ++panel) store_global(out + panel * kPanelBytes, vecs[panel]);
      }
    }
  }

 private:
  static int own_row() { return lane_index() / kRowLanes; }
  static int own_vec() { return lane_index() % kRowLanes; }

  void load_gates(int step) {
    if constexpr (kNormalises) {
      const int token = smaller(first_ + step + own_row(), run_.sequence.length - 1);
      const u64 row = run_.row(run_.params.z, token) + own_vec() * kVecBytes;
      const bool aligned = run_.params.z.is_aligned_to(kVecBytes);
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) gates_[panel] = load_vec(row + panel * kPanelBytes, aligned);
    }
  }

  void normalise(Vec16 (&vecs)[kPanels], int step) {
    Vec16 gates[kPanels];
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) gates[panel] = gates_[panel];
    if (step + kPassRows < kChunkTokens) load_gates(step + kPassRows);
    float values[kPanels][8];
    float squares = 0;
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      to_floats<typename Config::RawOutput>(vecs[panel], values[panel]);
#pragma unroll
      for (const float value : values[panel]) squares = fmaf(value, value, squares);
    }
    squares = sum_across<kRowLanes>(squares);
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      gated_norm<Config>(values[panel], squares, gates[panel], panel * kPanelColumns + own_vec() * kVecColumns);
      vecs[panel] = from_floats<typename Config::Element>(values[panel]);
    }
  }

  const HeadRun<Config>& run_;
  int first_;
  Vec16 gates_[kPanels];
};

}  // namespace kg::kda
