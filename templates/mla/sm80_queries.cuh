// The queries of MLA's portable main loop, and their product with a tile's keys.
#pragma once

#include "mla/sm80_loader.cuh"

namespace kg::mla::sm80 {

template <class Config, class Tile>
void stage_queries_async(const Params& params, const QueryTile<Config>& tile, Tile staged) {
  constexpr u32 kRowVecs = Config::kHeadDim / kVecColumns;
#pragma unroll 1
  for (u32 vec = thread_index(); vec < Config::kTiling.rows() * kRowVecs; vec += Config::kTiling.threads()) {
    const int row = vec / kRowVecs;
    const int column = vec % kRowVecs * kVecColumns;
    cp_async_vec(staged.at(row, column), tile.address_in(params.q, row) + 2 * column, tile.has_row(row));
  }
  cp_async_commit();
}

// A warp's quarter of its rows' queries, in registers.
template <class Config>
class QuerySlice {
  using Place = WarpPlace<Config>;
  using Tile = typename KvLoader<Config>::Tile;
  static constexpr int kAllFragments = Config::kHeadDim / 16;
  static constexpr int kFragments = ceil_div(kAllFragments, kColumnWarps);

 public:
  explicit QuerySlice(Tile staged) {
    const Tile rows = staged.from_row(Place::first_row());
    for_each_fragment([&](int fragment, int column) { rows.load_left(fragments_[fragment], column); });
  }

  // Where the tile has these 16 of the warp's value columns.
  static constexpr int place_of(int sixteen) { return sixteen; }

  template <class Scores>
  void multiply(Scores& scores, Tile keys, u32 /*stored*/) const {
    for_each_fragment([&](int fragment, int column) {
#pragma unroll
      for (int sixteen = 0; sixteen < Scores::kColumns / 16; ++sixteen) {
        Fragment right;
        keys.from_row(16 * sixteen).load_right_transposed(right, column);
        mma_16x16<typename Config::Element>(scores, 0, sixteen, fragments_[fragment], right);
      }
    });
  }

 private:
  template <class Visit>
  static void for_each_fragment(Visit visit) {
    const int first = warp_uniform(Place::value_index()) * kFragments;
#pragma unroll
    for (int fragment = 0; fragment < kFragments; ++fragment) {
      if (kAllFragments % kColumnWarps == 0 || first + fragment < kAllFragments)
        visit(fragment, 16 * (first + fragment));
    }
  }

  Fragment fragments_[kFragments] = {};
};

// The same where a warp's value columns are one group of a quantised token, and no other warp needs them. The warp
// dequantises those for itself: straight into the fragments of the keys, which it also stores as its values.
//
// The order of a product's terms is free, so a lane takes 32 neighbouring columns, and the queries are read to match.
template <class Config>
class DequantisingQuerySlice {
  using Element = typename Config::Element;
  using Format = typename Config::Format;
  using Place = WarpPlace<Config>;
  using Tile = typename KvLoader<Config>::Tile;
  static constexpr Layout kLayout = layout_of<Config>();
  static constexpr int kLatent = kLayout.latent_dim();
  static constexpr int kRope = kLayout.rope_dim();
  static constexpr int kStoredPitch = kLayout.stage_pitch();
  static constexpr int kLaneColumns = Format::kScaleGroup / kQuadSize;
  static constexpr int kFragments = Format::kScaleGroup / 16;
  static constexpr int kRopeFragments = ceil_div(kRope / 16, kColumnWarps);
  static_assert(Format::kBits == 8 && kLaneColumns == 32);

 public:
  explicit DequantisingQuerySlice(Tile staged) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int fragment = 0; fragment < kFragments; fragment += 2) {
        const int column = Place::first_column() + lane_index() % kQuadSize * kLaneColumns + 4 * fragment;
        const Vec16 vec = load_shared_vec(staged.at(8 * half + lane_index() / kQuadSize, column));
#pragma unroll
        for (int word = 0; word < 4; ++word) latent_[fragment + word / 2][word % 2 * 2 + half] = vec.words[word];
      }
    }
    for_each_rope_fragment([&](int fragment, int column) { staged.load_left(rope_[fragment], kLatent + column); });
  }

  // A lane's two sixteens lie apart, so that its stores meet no bank conflict.
  static constexpr int place_of(int sixteen) { return sixteen / 2 + sixteen % 2 * kQuadSize; }

  // `stored` is the address of the first key as the cache has it.
  template <class Scores>
  void multiply(Scores& scores, Tile values, u32 stored) const {
    constexpr int kEights = Scores::kColumns / 8;
    const int in_quad = lane_index() % kQuadSize;
    const int row = lane_index() / kQuadSize;
    const u32 own = stored + row * kStoredPitch + Place::first_column() + in_quad * kLaneColumns;
    const u32 own_scale = stored + row * kStoredPitch + kLatent + Place::value_index() * Format::kScaleBytes;
    const u32 own_values = values.at(row, Place::first_column() + 16 * in_quad);
    // The compiler would not move these loads above the stores.
    Vec16 packed[kEights][2];
    float scales[kEights];
#pragma unroll
    for (int eight = 0; eight < kEights; ++eight) {
      scales[eight] = Format::load_shared_scale(own_scale + 8 * eight * kStoredPitch);
#pragma unroll
      for (int vec = 0; vec < 2; ++vec)
        packed[eight][vec] = load_shared_vec(own + 8 * eight * kStoredPitch + vec * kVecBytes);
    }
    multiply_rope(scores, {stored + kLatent + kColumnWarps * Format::kScaleBytes});
#pragma unroll
    for (int vec = 0; vec < kLaneColumns / kVecColumns; ++vec) {
#pragma unroll
      for (int eight = 0; eight < kEights; ++eight) {
        const u32* words = packed[eight][vec / 2].words + vec % 2 * 2;
        const Vec16 keys = Format::template dequantise<Element>({words[0], words[1]}, scales[eight]);
        store_shared(Tile{own_values}.at(8 * eight, 16 * place_of(vec / 2) + vec % 2 * kVecColumns), keys);
        mma(Element{}, scores.fragments[0][eight], latent_[2 * vec], keys.words[0], keys.words[1]);
        mma(Element{}, scores.fragments[0][eight], latent_[2 * vec + 1], keys.words[2], keys.words[3]);
      }
    }
  }

 private:
  template <class Scores>
  void multiply_rope(Scores& scores, PaddedTile<kStoredPitch> keys) const {
    for_each_rope_fragment([&](int fragment, int column) {
#pragma unroll
      for (int sixteen = 0; sixteen < Scores::kColumns / 16; ++sixteen) {
        Vec16 right;
        keys.from_row(16 * sixteen).load_right_transposed(right.words, column);
        mma_16x16<Element>(scores, 0, sixteen, rope_[fragment], Format::template dequantise_rope<Element>(right).words);
      }
    });
  }

  template <class Visit>
  static void for_each_rope_fragment(Visit visit) {
    const int own = warp_uniform(Place::value_index());
#pragma unroll
    for (int fragment = 0; fragment < kRopeFragments; ++fragment) {
      const int column = 16 * (fragment * kColumnWarps + own);
      if (kRope % (16 * kColumnWarps) == 0 || column < kRope) visit(fragment, column);
    }
  }

  Fragment latent_[kFragments];
  Fragment rope_[larger(kRopeFragments, 1)] = {};
};

template <class Config>
auto read_queries(typename KvLoader<Config>::Tile staged) {
  if constexpr (KvLoader<Config>::kWarpsDequantise) {
    return DequantisingQuerySlice<Config>(staged);
  } else {
    return QuerySlice<Config>(staged);
  }
}

}  // namespace kg::mla::sm80
