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
  int value_head;
  int first_column;

  HeadProjections<Config> projections() const { return {params, value_head}; }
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
    const int token = first_ + lane_index() % kChunkTokens;
    if (token >= run_.sequence.length) return {};
    return {true, read_beta<Config>(run_.params, run_.sequence.first_token + token, run_.value_head),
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

  template <int kRowBytes>
  void prefetch_rows(const HeadTensor& tensor, int head, int first_byte = 0) const {
    const int token = smaller(first_ + lane_index() / 2, run_.sequence.length - 1);
    const u64 row = tensor.at(run_.sequence.first_token + token, head) + first_byte;
    const u64 own = row + (kRowBytes > kCacheLineBytes ? lane_index() % 2 * kCacheLineBytes : 0);
#pragma unroll
    for (int byte = 0; byte < kRowBytes; byte += 2 * kCacheLineBytes) prefetch_to_l2(own + byte);
  }

 private:
  static int own_row() { return lane_index() / kPanelVecs; }
  static int own_vec() { return lane_index() % kPanelVecs; }

  // Calls move(row, panel, source, whether the token exists) for this lane's vectors of the chunk's rows.
  template <int kRowBytes, class Move>
  void for_each_vec(const HeadTensor& tensor, int head, int first_byte, Move move) const {
    if (kRowBytes < kPanelBytes && own_vec() * kVecBytes >= kRowBytes) return;
    const int row = own_row();
    const int later_tokens = run_.sequence.length - first_ - row;
    u64 source = tensor.at(run_.sequence.first_token + first_ + row, head) + first_byte + own_vec() * kVecBytes;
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
    for_each_vec<2 * kWidth>(projection.tensor, projection.head, first_byte,
                             [&](int row, int half, int panel, u64 source, bool exists) {
                               cp_async_vec(place(window, kLayout.halo_rows + row, half, panel), source, exists);
                             });
    if (kLayout.halo_rows == 0 || own_row() >= kLayout.halo_rows || own_vec() * kVecColumns >= kWidth) return;
    const RawRow halo = raw_row(run_.params, run_.sequence, projection, first_ - kLayout.halo_rows + own_row());
    const u64 source = halo.address + first_byte + own_vec() * kVecBytes;
#pragma unroll
    for (int panel = 0; panel * kPanelColumns < kWidth; ++panel) {
      cp_async_vec(place(window, own_row(), 0, panel), source + panel * kPanelBytes, halo.exists);
    }
  }

  template <class Tiles>
  void load_gates(Tiles tiles) const {
    const auto to = [&](int row, int half, int panel) {
      if constexpr (kLayout.fp32_gates) return tiles.fp32_gate(row + 8 * half, 4 * (panel * kPanelVecs + own_vec()));
      return place(tiles.raw_gates(), row, half, panel);
    };
    if (run_.params.g.is_aligned_to(kVecBytes)) {
      for_each_vec<kGateRowBytes>(run_.params.g, run_.value_head, 0,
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

// A depthwise convolution is a sum over the taps of (the tile, shifted by the tap) x (a diagonal matrix of weights).
// The tensor cores do that exactly, in a quarter of the instructions that unpacking and multiplying would take. The
// depth of one MMA is two taps of eight channels.
template <class Config, class Window>
Square convolved(Window raw, int column, int first_weight) {
  const u32 lane = threadIdx.x % kWarpSize;
  const u32 channel = lane / kQuadSize;
  const bool on_diagonal = lane % kQuadSize == channel / 2;
  const u32 pick_first = !on_diagonal ? 0x4444 : channel % 2 == 0 ? 0x4410 : 0x1044;
  const u32 pick_second = !on_diagonal ? 0x4444 : channel % 2 == 0 ? 0x4432 : 0x3244;
  Square sum{};
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const auto& taps = HeadWeights<Config>::of_block().taps[first_weight + column + 8 * half + channel];
    const u64 weights = reinterpret_cast<const u64&>(taps);
#pragma unroll
    for (int tap = 0; tap < kConvTaps; tap += 2) {
      Fragment shifted;
      ldmatrix(shifted, raw.at(lane % 16 + lane / 16 + tap, 0, column) ^ half * kVecBytes);
      const u32 pair = static_cast<u32>(weights >> (16 * tap));
      mma(typename Config::Element{}, sum.fragments[0][half], shifted, __byte_perm(pair, 0, pick_first),
          __byte_perm(pair, 0, pick_second));
    }
  }
  return sum;
}

// Sixteen channels of q, k or v, after the convolution and its SiLU if the spec has one.
template <class Config, int kTerms, class Window>
Square activated(Window raw, int column, int first_weight) {
  if constexpr (Config::kConvWidth == 0) {
    Fragment fragment;
    raw.load_left(fragment, column);
    return to_accumulator<typename Config::Element>(fragment);
  } else {
    Square values = convolved<Config>(raw, column, first_weight);
    // x sigmoid(x) = x/2 (1 + tanh(x/2)) takes one special function in place of two. It errs by less than a bf16 term.
    values.for_each([](float& value, int, int) {
      const float half = value / 2;
      value = kTerms == 1 ? fmaf(half, hardware_tanh(half), half) : silu(value);
    });
    return values;
  }
}

// tile_of(term) gives the window for each term.
template <int kTerms, class TileOf>
void store_terms(Terms<kTerms> terms, TileOf tile_of, int column) {
  terms.for_each([&](const Fragment& fragment, int term) { tile_of(term).store_left(fragment, column); });
}

template <class Config, class Tiles>
void prepare_values(Tiles tiles, int first_column) {
  if constexpr (kPreparesValues<Config>) {
    constexpr int kTogether = 2;
#pragma unroll 1
    for (int column = 0; column < Tiles::kLayout.columns; column += 16 * kTogether) {
      Square values[kTogether];
#pragma unroll
      for (int index = 0; index < kTogether; ++index) {
        values[index] = activated<Config, Tiles::kTerms>(tiles.raw_values(), column + 16 * index,
                                                         2 * Config::kHeadDim + first_column);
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
