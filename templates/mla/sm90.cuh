// MLA by wgmma, with warp specialisation as in FlashMLA. One warpgroup loads (sm90_loader.cuh). Of the two that
// multiply, the leader computes each tile's P and hands it to the follower, and each adds up some of the output's
// columns. The follower is one tile behind, so that the tensor cores do its product during the leader's softmax:
//
//   leader     S = Q K^T of tile n | softmax             | O += P V of tile n | S = Q K^T of tile n + 1
//   follower                       | O += P V of n - 1   |
#pragma once

#include "attention/epilogue.cuh"
#include "attention/split_kv.cuh"
#include "mla/sm90_loader.cuh"
#include "sm90/wgmma.cuh"

namespace kg::mla::sm90 {

// A thread's registers in each role. Quantised tokens wait in the loaders'.
template <class Config>
struct Registers {
  static constexpr int kAtStart = 65536 / kThreads / 8 * 8;
  static constexpr int kLoader = Parts<Config>::kQuantised ? 120 : 88;
  static constexpr int kFollower = larger(48 + Parts<Config>::kFollowers * Parts<Config>::kColumns / 2, kAtStart);
  static constexpr int kLeader = 3 * kAtStart - kLoader - kFollower;
};

// What the leader hands to the follower: P with the factors for the output so far, or at the end the row statistics.
// A thread reads just what the same thread of the other warpgroup wrote.
template <class Config>
class Exchange {
 public:
  using Weights = LeftOperand<typename Config::Element, 16, kTileKeys>;
  struct alignas(kVecBytes) Header {
    float factors[2];
    int rescales;
    int is_end;
  };

  template <class Body>
  void write(const Header& header, const Body& body) const {
    store_shared_as(own_, header);
    Vecs<Body>::scatter(body, [&](int at, const Vec16& bits) { store_shared(body_address(at), bits); });
  }

  Header header() const { return load_shared_as<Header>(own_); }

  template <class Body>
  Body body() const {
    return Vecs<Body>::gather([&](int at) { return load_shared_vec(body_address(at)); });
  }

  // A vector for each lane of a warp, which the row statistics leave free. The two roles have different ones.
  u32 scratch(int role) const { return body_address((1 + role) * kVecBytes) - lane_index() * kVecBytes; }

 private:
  u32 body_address(int offset) const { return own_ + (sizeof(Header) + offset) * kWarpgroupThreads; }

  u32 own_ = SharedStorage<Config>::exchange_address() + thread_index() % kWarpgroupThreads * kVecBytes;
};

template <class Config>
class Leader {
  using Element = typename Config::Element;
  using Scores = Accumulator<16, kTileKeys>;
  using Parts = sm90::Parts<Config>;
  using Tile = typename Parts::Tile;
  using Queries = LeftRows<Element, Tile, Parts::kHoldsQueries ? Parts::kColumns : 0>;
  static constexpr bool kListed = Config::kListedKeys != 0;

 public:
  using Result = attention::WarpResult<Config, Parts::kLeaders * Parts::kColumns>;
  static constexpr int kFirstColumn = Parts::kFollowers * Parts::kColumns;

  void attend(const Params& params, u32 work_address, Result& result) {
    const auto work = load_shared_as<WorkTile<Config>>(work_address);
    Span keys{warp_uniform(work.keys.begin), warp_uniform(work.keys.end)};
    const u64 present = find_tile(keys);
    if (!keys.empty()) attend_from(keys, present, attention::WarpMask<Config>(params, work.tile), result);
    result.softmax.finish();
    shared_.exchange.wait_empty();
    exchange_.write({.is_end = 1}, result.softmax);
    hand_over();
  }

  u32 scratch() const { return exchange_.scratch(0); }
  static void end_work_tile() { __syncwarp(); }

 private:
  void attend_from(Span keys, u64 next_present, const attention::WarpMask<Config>& mask, Result& result) {
    if constexpr (Parts::kHoldsQueries) shared_.deep.wait_full();
    const Queries queries(shared_.queries.tile(), 0, shared_.deep.tile());
    if constexpr (Parts::kHoldsQueries) shared_.deep.release();
    typename Exchange<Config>::Weights weights;
#pragma unroll 1
    for (bool has_previous = false; !keys.empty(); has_previous = true, shared_.advance_tile()) {
      // O += P V, for the previous tile. ptxas serialises all products if one is in flight where the loop ends.
      if (has_previous)
        wgmma_ab(result.output, weights, shared_.tokens.previous().tile(), kFirstColumn / kPanelColumns);

      // S = Q K^T, part by part
      Scores scores;
      start_scores<0>(scores, queries);
      wgmma_wait<1>();
      if (has_previous) release_previous();
      unrolled<Parts::kCount - 2>([&]<int kTurn>(Constant<kTurn>) { start_scores<kTurn + 1>(scores, queries); });
      // The follower needs about the time of two parts to start.
      wgmma_wait<1>();
      if (has_previous) hand_over();
      start_scores<Parts::kCount - 1>(scores, queries);

      const Span own_keys{keys.begin, keys.begin + kTileKeys};
      const u64 present = next_present;
      keys.begin += kTileKeys;
      next_present = find_tile(keys);
      wgmma_wait<0>(scores);
      pin(result.output);

      // P = exp(mask(S) - m), and O *= exp(old m - m); m is the row max
      scores.for_each([](float& score, int, int) { score *= Config::kScale / attention::kScoreUnit<Config>; });
      if constexpr (!kListed) mask.apply_built_in(scores, own_keys);
      if (kListed && any_lane(~present != 0)) hide_absent(scores, present);
      attention::Rescaling rescaling{1, 1};
      result.softmax.update(scores, rescaling);
      weights = rounded_to<Element>(scores);
      rescaling.apply_to(result.output);
      shared_.exchange.wait_empty();
      exchange_.write({{rescaling.factors[0], rescaling.factors[1]}, rescaling.is_due}, weights);
    }
    hand_over();
    shared_.queries.release();
    // O += P V, for the last tile
    wgmma_ab(result.output, weights, shared_.tokens.previous().tile(), kFirstColumn / kPanelColumns);
    wgmma_wait<0>(result.output);
    release_previous();
  }

  template <int kTurn>
  void start_scores(Scores& scores, const Queries& queries) const {
    constexpr int kPart = Parts::in_scores(kTurn);
    const Tile tokens = shared_.template stages_of<kPart>().wait_for_tile();
    wgmma_fence();
    queries.template multiply<kPart * Parts::kColumns, Parts::kColumns, kTurn != 0>(scores, tokens);
    if constexpr (kTurn == Parts::kRopeTurn) {
      queries.template multiply<Config::kValueDim, Parts::kRopeColumns, true>(scores, tokens);
    }
    wgmma_commit();
  }

  void release_previous() const {
#pragma unroll
    for (int part = Parts::kFollowers; part < Parts::kCount; ++part) shared_.tokens.previous().sibling(part).release();
  }

  void hand_over() {
    shared_.exchange.full().arrive();
    shared_.exchange.advance();
  }

  // Drops tiles with no key from the front. With `indices`, it returns the next one's Presence.
  u64 find_tile(Span& keys) {
#pragma unroll 1
    for (; kListed && !keys.empty(); keys.begin += kTileKeys) {
      shared_.presence.wait_full();
      const u64 present = load_shared_long(shared_.presence_address());
      shared_.presence.release();
      if (any_lane(present != 0)) return present;
    }
    return 0;
  }

  static void hide_absent(Scores& scores, u64 present) {
    present >>= RowAddresses::bit_of(Scores::column_of(0));
    scores.for_each([&](float& score, int, int column) {
      if ((present >> RowAddresses::bit_of(Scores::column_step(column)) & 1) == 0) score = minus_infinity();
    });
  }

  SharedStorage<Config> shared_;
  Exchange<Config> exchange_;
};

template <class Config>
class Follower {
  using Parts = sm90::Parts<Config>;
  using Piece = Accumulator<16, Parts::kColumns>;

 public:
  using Result = attention::WarpResult<Config, Parts::kFollowers * Parts::kColumns>;
  static constexpr int kFirstColumn = 0;

  void attend(const Params&, u32, Result& result) {
    auto& pieces = reinterpret_cast<Piece(&)[Parts::kFollowers]>(result.output);
#pragma unroll 1
    for (bool is_first = true;; is_first = false, shared_.advance_tile()) {
      shared_.exchange.wait_full();
      const auto header = exchange_.header();
      if (any_lane(header.is_end != 0)) break;
      // The leader has taken the queries from the stage before the first.
      if (is_first) shared_.deep.advance();
      auto weights = exchange_.template body<typename Exchange<Config>::Weights>();
      attention::Rescaling{header.factors[0], header.factors[1], any_lane(header.rescales != 0)}.apply_to(
          result.output);

      // O += P V, part by part
      unrolled<Parts::kFollowers>([&]<int kTurn>(Constant<kTurn>) {
        constexpr int kPart = Parts::in_follower(kTurn);
        wgmma_ab(pieces[kPart], weights, Parts::part_of(shared_.template stages_of<kPart>().tile(), kPart));
        // Starting a product blocks until the one before it is nearly done, so parts are freed in between.
        if constexpr (kTurn == 0) {
          shared_.exchange.release();
        } else {
          finish_part<kTurn - 1, 1>(pieces);
        }
      });
      finish_part<Parts::kFollowers - 1, 0>(pieces);
    }
    result.softmax = exchange_.template body<decltype(result.softmax)>();
  }

  u32 scratch() const { return exchange_.scratch(1); }
  void end_work_tile() { shared_.exchange.release(); }

 private:
  template <int kTurn, int kLeftInFlight>
  void finish_part(Piece (&pieces)[Parts::kFollowers]) const {
    constexpr int kPart = Parts::in_follower(kTurn);
    wgmma_wait<kLeftInFlight>(pieces[kPart]);
    shared_.template stages_of<kPart>().release();
  }

  SharedStorage<Config> shared_;
  Exchange<Config> exchange_;
};

// O = O / sum. The next queries and tokens arrive meanwhile, so the rows cannot pass through their places.
template <class Config, int kColumns>
void write_output(const Params& params, const QueryTile<Config>& tile, attention::WarpResult<Config, kColumns>& result,
                  int first_column, u32 scratch) {
  using Place = attention::WarpPlace<Config>;
  attention::normalise_by_warp(params, tile, result.softmax, result.output);
  const SharedTransposer transposer(scratch);
#pragma unroll
  for (int thread_row = 0; thread_row < result.output.kThreadRows; ++thread_row) {
    const int row = Place::first_row() + result.output.row_of(thread_row);
    const u64 address = tile.address_in(params.out, row) + 2 * first_column;
    store_row_rounded<typename Config::Element, kColumns>(tile.has_row(row) ? address : 0, thread_row, result.output,
                                                          transposer);
  }
}

template <class Config, class Role>
void consume(const Params& params) {
  Role role;
#pragma unroll 1
  for (SharedStorage<Config> shared;; shared.work.release()) {
    shared.work.wait_full();
    const auto read_work = [&] { return load_shared_as<WorkTile<Config>>(shared.work_address()); };
    if (any_lane(read_work().tile.rows.empty())) return;
    typename Role::Result result;
    role.attend(params, shared.work_address(), result);
    // Read again, so that it takes no registers in the main loop.
    const WorkTile<Config> work = read_work();
    if (any_lane(work.is_last != 0)) let_next_kernel_start();
    if (any_lane(work.partial_row != work.kWhole)) {
      attention::write_partial(params.partials, work.partial_row, work.tile, result, /*with_values=*/true,
                               Role::kFirstColumn);
    } else {
      sm90::write_output(params, work.tile, result, Role::kFirstColumn, role.scratch());
    }
    role.end_work_tile();
  }
}

// Each loader warp calls load_all(loader), and so works out the block's work tiles for itself.
template <class Config, class LoadAll>
void run_warpgroups(const Params& params, LoadAll load_all) {
  SharedStorage<Config>().init();
  const int group = warpgroup_index();
  if (group == 2) {
    grow_registers<Registers<Config>::kLeader>();
    consume<Config, Leader<Config>>(params);
  } else if (group == 1) {
    grow_registers<Registers<Config>::kFollower>();
    consume<Config, Follower<Config>>(params);
  } else {
    shrink_registers<Registers<Config>::kLoader>();
    const int part = warp_uniform(warp_index());
    if (part >= Parts<Config>::kCount) return;
    Loader<Config> loader(params, part);
    load_all(loader);
    loader.finish();
  }
}

// For long queries: each block takes one query tile through all the keys that it sees.
template <LoopConfig Config>
void prefill(const Params& params) {
  using Attention = AsAttention<Config>;
  attention::with_own_tile<Attention>(params, [&](const auto& tile) {
    run_warpgroups<Attention>(params, [&](auto& loader) {
      loader.load({tile, tile.sequence.keys_in_band(tile.rows), WorkTile<Attention>::kWhole});
    });
  });
}

// Split-KV, for decode, short queries and `indices`.
template <LoopConfig Config>
void split_kv(const Params& params) {
  using Attention = AsAttention<Config>;
  run_warpgroups<Attention>(params, [&](auto& loader) {
#pragma unroll 1
    for (attention::Splits<Attention> split(params, params.split_kv.group_blocks); split.next();) {
      const int partial_row = split.is_partial() ? split.partial_row() : WorkTile<Attention>::kWhole;
      loader.load({split.tile(), split.keys(), partial_row, split.is_last()});
    }
  });
}

}  // namespace kg::mla::sm90
