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
  ChunkWriter(const HeadRun<Config>& run, int first)
      : params_(run.params),
        out_(run.row(params_.out, first + own_row()) + 2 * run.first_column + own_vec() * kVecBytes),
        next_gates_(run.row(params_.z, first + own_row()) + own_vec() * kVecBytes),
        rows_(smaller(run.sequence.length - first, kChunkTokens) - own_row()) {
    if constexpr (kNormalises) load_gates(0);
  }

  template <class Tiles>
  void write(Tiles tiles) {
    const int row = own_row();
    const int vec = own_vec();
#pragma unroll(kNormalises ? 1 : kChunkTokens / kPassRows)
    for (int step = 0; step < kChunkTokens; step += kPassRows, out_ += kPassRows * params_.out.token_stride) {
      Vec16 vecs[kPanels];
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel)
        vecs[panel] = load_shared_vec(tiles.values().at(step + row, vec, panel * kPanelColumns));
      if constexpr (kNormalises) normalise(vecs, step, vec);
      if (step < rows_) {
#pragma unroll
        for (int panel = 0; panel < kPanels; ++panel) store_global(out_ + panel * kPanelBytes, vecs[panel]);
      }
    }
  }

 private:
  static int own_row() { return lane_index() / kRowLanes; }
  static int own_vec() { return lane_index() % kRowLanes; }

  void load_gates(int step) {
    if (params_.z.is_aligned_to(kVecBytes)) {
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        if (step < rows_) gates_[panel] = load_global<Vec16>(next_gates_ + panel * kPanelBytes);
      }
    } else if (step < rows_) {
      // Unrolled, this would be predicated and cost the aligned case its issue slots. So the panels rotate past it.
#pragma unroll 1
      for (int turn = 0; turn < kPanels; ++turn) {
#pragma unroll
        for (int panel = 1; panel < kPanels; ++panel) gates_[panel - 1] = gates_[panel];
        gates_[kPanels - 1] = load_vec(next_gates_ + turn * kPanelBytes, false);
      }
    }
    next_gates_ += kPassRows * params_.z.token_stride;
  }

  void normalise(Vec16 (&vecs)[kPanels], int step, int vec) {
    Vec16 gates[kPanels];
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) gates[panel] = gates_[panel];
    load_gates(step + kPassRows);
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
      gated_norm<Config>(values[panel], squares, gates[panel], panel * kPanelColumns + vec * kVecColumns);
      vecs[panel] = from_floats<typename Config::Element>(values[panel]);
    }
  }

  const Params& params_;
  u64 out_;
  u64 next_gates_;
  int rows_;  // that exist, from this lane's first on
  Vec16 gates_[kPanels] = {};
};

}  // namespace kg::kda
