// How a loader warp of Hopper's MLA moves one part of a tile's scattered rows to shared memory, in each format.
#pragma once

#include "mla/sm90_shared.cuh"
#include "sm90/row_gather.cuh"

namespace kg::mla::sm90 {

inline constexpr int kPasses = kTileKeys / kWarpSize;

// The addresses of a tile's rows, spread over the lanes as RowGather wants them. A row that does not exist has 0.
struct RowAddresses {
  using Order = RowGather<SharedTile<kTileKeys, kPanelColumns>, kPanelBytes>;

  u64 own[kPasses];

  static int own_row(int pass) { return pass * kWarpSize + Order::own_row(lane_index()); }

  // The place of a row's bit in presence(). Those of rows with no bit in common add up.
  static constexpr int bit_of(int row) { return row / kWarpSize * kWarpSize + Order::lane_of(row % kWarpSize); }
  u64 presence() const { return lanes_where(own[0] != 0) | u64{lanes_where(own[1] != 0)} << kWarpSize; }

  PassSources<kPanelVecs> sources(int pass, int first_byte) const {
    return {static_cast<u32>(lane_index()), own[pass] + first_byte, own[pass] != 0};
  }
};

// One part of a tile of 16-bit rows, ready to be copied as soon as its place is free. The last has the rope columns
// too.
template <class Config>
class PlainPart {
  using Parts = sm90::Parts<Config>;

 public:
  PlainPart(const RowAddresses& rows, int part)
      : sources_{rows.sources(0, 2 * Parts::kColumns * part), rows.sources(1, 2 * Parts::kColumns * part)},
        part_(part) {}

  void copy_async(typename Parts::Tile tile) const {
    copy_columns<Parts::kColumns>(Parts::part_of(tile, part_), 0);
    if (Parts::has_rope(part_)) copy_columns<Parts::kRopeColumns>(Parts::rope_of(tile), Parts::kColumns);
  }

 private:
  template <int kColumns, class Tile>
  void copy_columns(Tile tile, int first_column) const {
    RowGather<Tile, 2 * larger(kColumns, 1)> gather(tile, lane_index());
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) gather.copy_pass(pass * kWarpSize, sources_[pass], 2 * first_column);
  }

  PassSources<kPanelVecs> sources_[kPasses];
  int part_;
};

// One part of a tile of quantised tokens, which waits in a warp's registers until its stage is free. To keep the warps
// equally busy, each part has the rope columns of a quarter of the tokens.
template <class Config>
class QuantisedPart {
  using Element = typename Config::Element;
  using Format = typename Config::Format;
  using Parts = sm90::Parts<Config>;
  static constexpr int kRopeRows = kTileKeys / Parts::kCount;
  // In each step a quad takes a row, and each of its lanes 16 columns of every panel.
  static constexpr int kStepRows = kWarpSize / kQuadSize;
  static constexpr int kSteps = kTileKeys / kStepRows;
  static constexpr int kPanels = Parts::kColumns / kPanelColumns;
  static_assert(Parts::kColumns == Format::kScaleGroup && formats::bytes_for<Format>(Parts::kColumns) == kPanelBytes);

 public:
  QuantisedPart(const RowAddresses& tokens, int part)
      : rope_token_(part * kRopeRows < kWarpSize ? tokens.own[0] : tokens.own[1]), part_(part) {
    const u32 lane = lane_index();
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const u64 token = tokens.own[pass];
      scales_[pass] = token != 0 ? load_global<float>(token + formats::bytes_for<Format>(Config::kValueDim), part) : 0;
    }
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const u64 token = of_row(tokens.own[step * kStepRows / kWarpSize], step * kStepRows + lane / kQuadSize);
      const u64 source = token + (part * kPanelBytes + lane % kQuadSize * kVecBytes);
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        vecs_[step][panel] = token != 0 ? load_global<Vec16>(source + panel * kQuadSize * kVecBytes) : Vec16{};
      }
    }
  }

  void dequantise_into(typename Parts::Tile tile) const {
    const u32 lane = lane_index();
    const auto cursor = Parts::part_of(tile, part_).cursor(lane / kQuadSize, lane % kQuadSize * 2);
    const auto scale_of = [&](int step) {
      return of_row(scales_[step * kStepRows / kWarpSize], step * kStepRows + lane / kQuadSize);
    };
    // A step ahead, since shuffles queue behind wgmma's reads of shared memory.
    float next_scale = scale_of(0);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const float scale = next_scale;
      if (step + 1 < kSteps) next_scale = scale_of(step + 1);
      if (step % 2 == 1) scheduling_barrier(tile.address);
      // By now there are registers for its addresses.
      if (step == kSteps / 4) copy_rope_async(tile);
#pragma unroll
      for (int vec = 0; vec < 2 * kPanels; ++vec) {
        const u32* words = vecs_[step][vec / 2].words + vec % 2 * 2;
        store_shared(cursor.step(step * kStepRows, vec / 2 * kPanelVecs + vec % 2),
                     Format::template dequantise<Element>({words[0], words[1]}, scale));
      }
    }
    if constexpr (!Element::kIsBf16) {
      cp_async_wait_all();
      for_each_rope_vec(tile, [](u32 vec, u32) {
        store_shared(vec, Format::template dequantise_rope<Element>(load_shared_vec(vec)));
      });
    }
  }

 private:
  static int own_vec() { return lane_index() % kPanelVecs; }

  template <class T>
  static T of_row(T own, u32 row) {
    return from_lane(own, RowAddresses::Order::lane_of(row % kWarpSize));
  }

  // Calls visit(address in the tile, row).
  template <class Visit>
  void for_each_rope_vec(typename Parts::Tile tile, Visit visit) const {
    const u32 first = part_ * kRopeRows + lane_index() / kPanelVecs;
    const auto cursor = Parts::rope_of(tile).cursor(first, own_vec());
#pragma unroll
    for (int rows = 0; rows < kRopeRows && Parts::kRopeColumns != 0; rows += kRowsPerCopy) {
      visit(cursor.step(rows, 0), first + rows);
    }
  }

  void copy_rope_async(typename Parts::Tile tile) const {
    for_each_rope_vec(tile, [&](u32 vec, u32 row) {
      const u64 token = of_row(rope_token_, row);
      cp_async_vec(vec, token + Config::kTokenBytes - 2 * Parts::kRopeColumns + own_vec() * kVecBytes,
                   token != 0 && own_vec() * kVecColumns < Parts::kRopeColumns);
    });
  }

  Vec16 vecs_[kSteps][kPanels];
  float scales_[kPasses];
  u64 rope_token_;
  int part_;
};

}  // namespace kg::mla::sm90
