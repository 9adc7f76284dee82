// The chunkwise form of the gated delta rule, and a chunk of 16 tokens in shared memory.
//
// The form is DeltaNet's (Yang et al., "Parallelizing Linear Transformers with the Delta Rule over Sequence Length",
// 2024), with the decay for each channel of Kimi Linear (Kimi Team, 2025); flash-linear-attention (fla) has it as
// chunk_kda. Let S be the state before the chunk, and d(s, t] the product of the decay factors of tokens s + 1 to t.
// q and k are not yet normalised: key_scales and query_scales do that. A chunk is *prepared* once it has
//
//   Q[t] = q[t] d(start, t],   K[t] = k[t] d(start, t],   K_end[s] = k[s] d(s, end]    queries, keys, keys_to_end
//   A_kk[t][s] = k[t] . k[s] d(s, t] for s < t,   A_qk[t][s] = q[t] . k[s] d(s, t] for s <= t
//   T = (I + diag(beta key_scales^2) A_kk)^-1 diag(beta key_scales)                    wy_t: the WY representation's T
//   A = diag(query_scales) A_qk                                                        the intra-chunk scores
//
// None of these depends on S, so chunks are prepared in parallel. The recurrence then takes them in order:
//
//   v_new = T (V - diag(key_scales) K S)            fla's v_new, times the key's scale
//   O = diag(query_scales) Q S + A v_new
//   S = diag(chunk_decays) S + K_end^T v_new
//
// With one decay a head, d is a scalar and leaves the large matrices: Q, K and K_end are q, k and k as they are,
// d(start, t] joins key_scales and query_scales, and end_scales holds d(s, end].
#pragma once

#include "kda/params.cuh"
#include "sm80/tile_window.cuh"
#include "sm90/pipeline.cuh"

namespace kg::kda {

// Prepared matrices are bf16 whatever the inputs are: a state has no bound that would let fp16 hold it.
using Operand = Bf16;

using Square = Accumulator<16, 16>;

// An operand that needs more than bf16's 8 bits is a sum of bf16 terms, as in CUTLASS's 3xTF32. This returns the next
// term of two values, and leaves the rest of them.
inline u32 take_term(float& first, float& second) {
  const u32 pair = Operand::pack(first, second);
  first -= Operand::first(pair);
  second -= Operand::second(pair);
  return pair;
}

// A 16 x 16 operand, with its largest term first.
template <int kCount>
struct Terms {
  Fragment fragments[kCount];

  template <class Matrix>
  static Terms of(Matrix& matrix, int fragment_column = 0) {
    Terms terms;
#pragma unroll
    for (int index = 0; index < 4; ++index) {
      const int thread_column = 4 * fragment_column + index / 2 * 2;
      float first = matrix.at(index % 2, thread_column);
      float second = matrix.at(index % 2, thread_column + 1);
#pragma unroll
      for (Fragment& fragment : terms.fragments) fragment[index] = take_term(first, second);
    }
    return terms;
  }

  // Calls visit(fragment, term).
  template <class Visit>
  void for_each(Visit visit) {
#pragma unroll
    for (int term = kCount - 1; term >= 0; --term) visit(fragments[term], term);
  }

  Square sum() const {
    Square total = to_accumulator<Operand>(fragments[0]);
#pragma unroll
    for (int term = 1; term < kCount; ++term) {
      Square rest = to_accumulator<Operand>(fragments[term]);
      total.for_each(
          [&](float& value, int thread_row, int thread_column) { value += rest.at(thread_row, thread_column); });
    }
    return total;
  }
};

// Adds left x right to 16 columns of `sum`, small terms first. Products below the last term's size are left out.
template <class Sum, int kLeft, int kRight>
void multiply_terms(Sum& sum, int fragment_column, const Terms<kLeft>& left, const Terms<kRight>& right) {
#pragma unroll
  for (int order = larger(kLeft, kRight) - 1; order >= 0; --order) {
#pragma unroll
    for (int term = 0; term < kLeft; ++term) {
      if (term > order || order - term >= kRight) continue;
      mma_16x16<Operand>(sum, 0, fragment_column, left.fragments[term], right.fragments[order - term]);
    }
  }
}

// A token multiplies the state along its key by 1 - beta |k|^2. Up to a product of 1 that damps earlier rounding errors
// as fast as new ones come. Past 1 the eigenvalue is negative (fla's allow_neg_eigval): the token *overshoots*. Near 2
// nothing is damped, and a key that rounds to a greater length makes the state grow without bound. Such tokens go in
// *precise* chunks, whose operands have a further term.
inline bool overshoots(float beta) { return beta > 1; }

// The margin is for keys that were normalised by the caller, and then rounded.
inline bool overshoots(float beta, float key_square) { return beta * key_square > (overshoots(beta) ? 1 : 1.03125F); }

// A float in shared memory for each column of an accumulator. A thread's four of every 16 lie together.
struct ColumnScales {
  u32 address;

  u32 at(int column) const {
    return address + 4 * (column / 16 * 16 + column % 8 / 2 * 4 + column % 16 / 8 * 2 + column % 2);
  }
  // `column` is a multiple of 16.
  u32 own_four(int column) const { return address + 4 * column + threadIdx.x % kQuadSize * kVecBytes; }
};

template <class Matrix>
void scale_columns(Matrix& matrix, ColumnScales scales) {
#pragma unroll
  for (int first = 0; first < Matrix::kThreadColumns; first += 4) {
    const Float4 four = load_shared_float4(scales.own_four(4 * first));
#pragma unroll
    for (int thread_row = 0; thread_row < 2; ++thread_row) {
      matrix.at(thread_row, first) *= four.x;
      matrix.at(thread_row, first + 1) *= four.y;
      matrix.at(thread_row, first + 2) *= four.z;
      matrix.at(thread_row, first + 3) *= four.w;
    }
  }
}

template <ChunkLayout kChunk>
struct ChunkTiles {
  static constexpr ChunkLayout kLayout = kChunk;
  using KeyTile = TileWindow<SharedTile<kLayout.key_rows(), kLayout.head_dim>>;
  using ValueTile = TileWindow<SharedTile<kLayout.value_rows(), kLayout.columns>>;
  using SquareTile = TileWindow<SharedTile<kLayout.square_rows(), kPanelColumns>>;
  static constexpr int kTerms = kLayout.terms();
  // On correlated keys T's rounding errors all point one way, and add up.
  static constexpr int kWyTerms = kTerms + 1;

  u32 address;

  static ChunkTiles in_stage(int stage) { return {aligned_shared_memory() + stage * kLayout.bytes()}; }

  // These start with the halo.
  KeyTile raw_keys() const { return {{address}, 0}; }
  KeyTile raw_queries() const { return {{address}, kLayout.raw_rows()}; }
  ValueTile raw_values() const { return values(); }
  KeyTile raw_gates() const { return {{address}, kLayout.gate_row()}; }
  u32 fp32_gate(int token, int channel) const {
    return address + kLayout.gates() + token * kLayout.gate_pitch() + 4 * channel;
  }

  // The queries follow the keys, so that one wgmma takes both.
  KeyTile keys(int term = 0) const { return {{address}, term * kLayout.term_rows()}; }
  KeyTile queries(int term = 0) const { return {{address}, keys(term).first_row + kChunkTokens}; }
  KeyTile keys_to_end(int term = 0) const {
    return {{address}, keys(term).first_row + (kLayout.decay_by_head ? 0 : 2 * kChunkTokens)};
  }
  ValueTile values(int term = 0) const { return {{address + kLayout.values()}, term * kChunkTokens}; }
  SquareTile wy_t(int term) const { return {{address + kLayout.squares()}, 0, term * kChunkTokens}; }
  SquareTile scores(int term = 0) const {
    return {{address + kLayout.squares()}, term * kChunkTokens, 3 * kChunkTokens};
  }

  ColumnScales chunk_decays() const { return {address + kLayout.chunk_decays()}; }  // one float, with one decay a head
  ColumnScales key_scales() const { return token_scales(0); }
  ColumnScales query_scales() const { return token_scales(1); }
  ColumnScales end_scales() const { return token_scales(2); }

  // Multiplies the columns, which are key channels, by the chunk's decays.
  template <class Matrix>
  void decay(Matrix& matrix) const {
    if constexpr (kLayout.decay_by_head) {
      const float factor = load_shared_float(chunk_decays().address);
      matrix.for_each([&](float& value, int, int) { value *= factor; });
    } else {
      scale_columns(matrix, chunk_decays());
    }
  }

  Mbarrier full() const { return {address + kLayout.signals()}; }
  Mbarrier empty() const { return {full().address + Mbarrier::kBytes}; }
  // A word that is 0 until a token in this stage overshoots.
  u32 overshoot_mark() const { return empty().address + Mbarrier::kBytes; }

 private:
  ColumnScales token_scales(int index) const { return {address + kLayout.token_scales() + index * 4 * kChunkTokens}; }
};

// bf16 inputs with no convolution are exact as they arrive.
template <class Config>
inline constexpr bool kPreparesValues = Config::kConvWidth != 0 || !Config::Element::kIsBf16;

}  // namespace kg::kda
