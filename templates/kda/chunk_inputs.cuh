// Brings a chunk's raw inputs into shared memory, and reads them back through the convolution.
#pragma once

#include "kda/chunk.cuh"
#include "kda/layer.cuh"
#include "sm80/arithmetic.cuh"
#include "sm80/cp_async.cuh"

namespace kg::kda {

// What a block works on: some value channels of one head, over a run of tokens.
template <class Config>
struct HeadRun {
  const Params& params;
  const Sequence<Config>& sequence;
  const int& value_head;
  int first_column;

  HeadProjections<Config> projections() const { return {params, value_head}; }
  int slice() const { return first_column / Config::kRing.chunk.columns; }
  int chunks() const { return ceil_div(sequence.length, kChunkTokens); }
  // The first token of the chunk that is taken in after `turn` others.
  int first_of(int turn) const { return (Config::kBackwards ? chunks() - 1 - turn : turn) * kChunkTokens; }
  u64 row(const HeadTensor& tensor, int token) const { return tensor.at(sequence.first_token + token, value_head); }
};

// What lanes n and n + 16 know of token n of a chunk. A token past the run's end has no beta and no decay.
struct TokenScalars {
  bool exists;
  float raw_beta;
  float head_gate;
};

// One warp's loads for the chunk that starts at token `first`.
template <class Config>
class ChunkLoader {
  static constexpr ChunkLayout kLayout = Config::kRing.chunk;
  static constexpr int kGateRowBytes = Config::kHeadDim * (kLayout.fp32_gates ? 4 : 2);

 public:
  ChunkLoader(const HeadRun<Config>& run, int first) : run_(run), first_(first) {}

  template <class Tiles>
  void load_keys_async(Tiles tiles) const {
    load_projection<Config::kHeadDim>(tiles.raw_keys(), run_.projections().keys(), 0);
    if constexpr (Config::kOutputs)
      load_projection<Config::kHeadDim>(tiles.raw_queries(), run_.projections().queries(), 0);
    if constexpr (!Config::kDecayByHead) load_gates(tiles);
    cp_async_commit();
  }

  template <class Tiles>
  void load_values_async(Tiles tiles) const {
    load_projection<kLayout.columns>(tiles.raw_values(), run_.projections().values(), 2 * run_.first_column);
    cp_async_commit();
  }

  TokenScalars load_scalars() const {
    const int own = first_ + lane_index() % kChunkTokens;
    const int token = clamped(own, 0, run_.sequence.length - 1);
    return {token == own, read_beta<Config>(run_.params, run_.sequence.first_token + token, run_.value_head),
            Config::kDecayByHead ? read_gate<Config>(run_.row(run_.params.g, token)) : 0};
  }

  // The stage is still in use, so the chunk waits in L2.
  void prefetch() const {
    const Params& params = run_.params;
    const auto keys = run_.projections().keys();
    prefetch_rows<2 * Config::kHeadDim>(params.k, keys.head);
    if constexpr (Config::kOutputs) prefetch_rows<2 * Config::kHeadDim>(params.q, keys.head);
    prefetch_rows<Config::kDecayByHead ? 1 : kGateRowBytes>(params.g, run_.value_head);
    prefetch_rows<2 * kLayout.columns>(params.v, run_.value_head, 2 * run_.first_column);
    prefetch_rows<1>(params.beta, run_.value_head);
  }

  // A prefetch need not bring more than the sector that it names, so this names each.
  template <int kRowBytes>
  void prefetch_rows(const HeadTensor& tensor, int head, int first_byte = 0) const {
    constexpr int kSectorBytes = 32;
    constexpr int kRowLanes = clamped(kRowBytes / kSectorBytes, 2, 4);
    const int lane = lane_index();
#pragma unroll
    for (int step = 0; step < kChunkTokens; step += kWarpSize / kRowLanes) {
      const int token = run_.sequence.first_token + smaller(first_ + step + lane / kRowLanes, run_.sequence.length - 1);
      const u64 own = tensor.at(token, head) + first_byte + lane % kRowLanes * kSectorBytes % kRowBytes;
#pragma unroll
      for (int byte = 0; byte < kRowBytes; byte += kRowLanes * kSectorBytes) prefetch_to_l2(own + byte);
    }
  }

 private:
  static int own_row() { return lane_index() / kPanelVecs; }
  static int own_vec() { return lane_index() % kPanelVecs; }

  u64 own_source(const HeadTensor& tensor, int head, int first_byte) const {
    return tensor.at(run_.sequence.first_token + first_ + own_row(), head) + first_byte + own_vec() * kVecBytes;
  }

  // Calls move(row within its half of the chunk, half, panel, source, whether the token exists) for this lane's
  // vectors.
  template <int kRowBytes, class Move>
  void for_each_vec(const HeadTensor& tensor, u64 source, Move move) const {
    if (kRowBytes < kPanelBytes && own_vec() * kVecBytes >= kRowBytes) return;
    const int row = own_row();
    const int later_tokens = run_.sequence.length - first_ - row;
#pragma unroll
    for (int step = 0; step < kChunkTokens; step += kRowsPerCopy, source += kRowsPerCopy * tensor.token_stride) {
#pragma unroll
      for (int panel = 0; panel * kPanelBytes < kRowBytes; ++panel) {
        move(row + step % 8, step / 8, panel, source + panel * kPanelBytes, step < later_tokens);
      }
    }
  }

  template <class Window>
  static u32 place(Window window, int row, int half, int panel) {
    return window.at(row, own_vec(), panel * kPanelColumns) + half * kSwizzleBytes;
  }

  template <int kWidth, class Window>
  void load_projection(Window window, const Projection& projection, int first_byte) const {
    const u64 own = own_source(projection.tensor, projection.head, first_byte);
    for_each_vec<2 * kWidth>(projection.tensor, own, [&](int row, int half, int panel, u64 source, bool exists) {
      cp_async_vec(place(window, kLayout.halo_rows + row, half, panel), source, exists);
    });
    if constexpr (kLayout.halo_rows != 0) {
      RawRow halo{own - kLayout.halo_rows * projection.tensor.token_stride, true};
      if (warp_uniform(first_) == 0) {
        halo = raw_row(run_.params, run_.sequence, projection, own_row() - kLayout.halo_rows);
        halo.address += first_byte + own_vec() * kVecBytes;
      }
      if (own_row() >= kLayout.halo_rows || own_vec() * kVecColumns >= kWidth) return;
#pragma unroll
      for (int panel = 0; panel * kPanelColumns < kWidth; ++panel) {
        cp_async_vec(place(window, own_row(), 0, panel), halo.address + panel * kPanelBytes, halo.exists);
      }
    }
  }

  template <class Tiles>
  void load_gates(Tiles tiles) const {
    const auto to = [&](int row, int half, int panel) {
      if constexpr (kLayout.fp32_gates) return tiles.fp32_gate(row + 8 * half, 4 * (panel * kPanelVecs + own_vec()));
      return place(tiles.raw_gates(), row, half, panel);
    };
    if (run_.params.g.is_aligned_to(kVecBytes)) {
      for_each_vec<kGateRowBytes>(run_.params.g, own_source(run_.params.g, run_.value_head, 0),
                                  [&](int row, int half, int panel, u64 source, bool exists) {
                                    cp_async_vec(to(row, half, panel), source, exists);
                                  });
      return;
    }
    constexpr int kPanels = ceil_div(kGateRowBytes, kPanelBytes);
#pragma unroll 1
    for (int index = 0; index < kChunkTokens / kRowsPerCopy * kPanels; ++index) {
      const int row = index / kPanels * kRowsPerCopy + own_row();
      const int byte = index % kPanels * kPanelBytes + own_vec() * kVecBytes;
      if (byte >= kGateRowBytes) continue;
      const bool exists = first_ + row < run_.sequence.length;
      store_shared(to(row, 0, index % kPanels),
                   exists ? load_vec(run_.row(run_.params.g, first_ + row) + byte, false) : Vec16{});
    }
  }

  const HeadRun<Config>& run_;
  int first_;
};

// Reads raw q, k or v, 16 channels at a time, through the convolution and its SiLU if the spec has one. Make it before
// the loop over channels: it holds what depends on the lane alone, which the optimiser would work out in each pass.
template <class Config, class Tiles>
class Activator {
 public:
  explicit Activator(Tiles tiles) : tiles_(tiles) {
    if constexpr (Config::kConvWidth != 0) {
      const int lane = lane_index();
      const int channel = lane / kQuadSize;
      const bool on_diagonal = lane % kQuadSize == channel / 2;
      picks_[0] = unhoisted(!on_diagonal ? 0x4444 : channel % 2 == 0 ? 0x4410 : 0x1044);
      picks_[1] = unhoisted(!on_diagonal ? 0x4444 : channel % 2 == 0 ? 0x4432 : 0x3244);
      taps_ = unhoisted(__cvta_generic_to_shared(&HeadWeights<Config>::of_block().taps[channel]));
#pragma unroll
      for (int pair = 0; pair < 2; ++pair) {
        const int row = lane % 16 + lane / 16 + 2 * pair;
        rows_[0][pair] = unhoisted(tiles.raw_keys().at(row, 0));
        rows_[1][pair] = unhoisted(tiles.raw_queries().at(row, 0));
      }
    }
  }

  Square queries(int column) const { return activated(tiles_.raw_queries(), rows_[1], column, 0); }
  Square keys(int column) const { return activated(tiles_.raw_keys(), rows_[0], column, Config::kHeadDim); }
  // `first_column` is that of the block's slice.
  Square values(int column, int first_column) const {
    return activated(tiles_.raw_values(), rows_[0], column, 2 * Config::kHeadDim + first_column);
  }

 private:
  template <class Window>
  Square activated(Window raw, const u32 (&rows)[2], int column, int first_weight) const {
    if constexpr (Config::kConvWidth == 0) {
      Fragment fragment;
      raw.load_left(fragment, column);
      return to_accumulator<typename Config::Element>(fragment);
    } else {
      Square values = convolved(raw.tile, rows, column, first_weight);
      // The hardware's tanh would be quicker, but 1 + tanh cancels for negative inputs.
      values.for_each([](float& value, int, int) { value = silu(value); });
      return values;
    }
  }

  // A depthwise convolution is a sum over the taps of (the tile, shifted by the tap) x (a diagonal matrix of weights).
  // The tensor cores do that exactly, in a quarter of the instructions that unpacking and multiplying would take. The
  // depth of one MMA is two taps of eight channels.
  template <class Tile>
  Square convolved(Tile tile, const u32 (&rows)[2], u32 column, int first_weight) const {
    Square sum{};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Int2 taps = load_shared_ints(taps_ + (first_weight + column + 8 * half) * sizeof(Int2));
#pragma unroll
      for (int pair = 0; pair < 2; ++pair) {
        const u32 row = typename Tile::Cursor{rows[pair]}.step(0, column / kVecColumns) ^ half * kVecBytes;
        Fragment shifted;
        ldmatrix(shifted, row + (tile.address - tiles_.address));
        const u32 weights = pair == 0 ? taps.x : taps.y;
        mma(typename Config::Element{}, sum.fragments[0][half], shifted, picked_bytes(weights, picks_[0]),
            picked_bytes(weights, picks_[1]));
      }
    }
    return sum;
  }

  Tiles tiles_;
  u32 rows_[2][2];  // that this lane reads for each pair of taps: of keys or values, and of queries
  u32 picks_[2];    // put a tap's weight on the diagonal, or leave zeros
  u32 taps_;
};

// tile_of(term) gives the window for each term.
template <int kTerms, class TileOf>
void store_terms(Terms<kTerms> terms, TileOf tile_of, int column) {
  terms.for_each([&](const Fragment& fragment, int term) { tile_of(term).store_left(fragment, column); });
}

template <class Config, class Tiles>
void prepare_values(Tiles tiles, int first_column) {
  if constexpr (kPreparesValues<Config>) {
    constexpr int kTogether = 2;
    const Activator<Config, Tiles> activator(tiles);
#pragma unroll 1
    for (int column = 0; column < Tiles::kLayout.columns; column += 16 * kTogether) {
      Square values[kTogether];
#pragma unroll
      for (int index = 0; index < kTogether; ++index) {
        values[index] = activator.values(column + 16 * index, first_column);
      }
      __syncwarp();
#pragma unroll
      for (int index = 0; index < kTogether; ++index) {
        store_terms(
            Terms<Tiles::kTerms>::of(values[index]), [&](int term) { return tiles.values(term); }, column + 16 * index);
      }
    }
  }
}

}  // namespace kg::kda
