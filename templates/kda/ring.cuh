// Warp specialisation for the chunked kernels. Producer warps load and prepare chunks in a ring of stages, and consumer
// warps take them in order.
//
// Each producer has one stage, and does all the work of its chunks alone, to their outputs. So producers never wait for
// each other, and one's serial steps hide behind the others' arithmetic.
#pragma once

#include "kda/channel_decay.cuh"
#include "kda/chunk_outputs.cuh"
#include "kda/prepare.cuh"

namespace kg::kda {

// Neither role has registers to spare for what it reads once a chunk or less. The whole block calls this, once.
template <class Config>
HeadRun<Config> run_in_shared_memory(const Params& params, const Sequence<Config>& sequence, int value_head,
                                     int slice) {
  struct Shared {
    Sequence<Config> sequence;
    int value_head;
  };
  __shared__ Vec16 storage[kRunBytes / kVecBytes];
  static_assert(sizeof(Shared) <= kRunBytes);
  auto& shared = reinterpret_cast<Shared&>(storage);
  if (thread_index() == 0) shared = {sequence, value_head};
  __syncthreads();
  return {params, shared.sequence, shared.value_head, slice * Config::kRing.chunk.columns};
}

// A consumer warp's place in the ring.
template <class Config, RingLayout kRing>
class ChunkRing {
 public:
  using Tiles = ChunkTiles<kRing.chunk>;
  static constexpr bool kWatchesForOvershoot = Config::kMayOvershoot && !kRing.chunk.precise;

  Tiles wait() const {
    tiles().full().wait(phase_);
    return tiles();
  }

  void release() {
    tiles().empty().arrive();
    if (++stage_ < kRing.stages) return;
    stage_ = 0;
    phase_ ^= 1;
  }

  // After the last chunk, tells whether the results stand. If not, all chunks will come again, as precise ones.
  static bool was_precise_enough() {
    if constexpr (!kWatchesForOvershoot) return true;
    const u32 mark = Tiles::in_stage(lane_index() % kRing.stages).overshoot_mark();
    return !any_lane(__float_as_uint(load_shared_float(mark)) != 0);
  }

 private:
  Tiles tiles() const { return Tiles::in_stage(stage_); }

  int stage_ = 0;
  u32 phase_ = 0;
};

// Prepares a chunk whose copies have been started, and returns whether one of this lane's tokens overshoots.
template <class Config, class Tiles, class Prefetch>
bool prepare_chunk(const HeadRun<Config>& run, Tiles tiles, int first, const TokenScalars& token, float rate,
                   Prefetch prefetch) {
  cp_async_wait<1>();
  __syncwarp();
  IntraChunk chunk;  // Q, K, K_end, A_kk and A_qk
  if constexpr (Config::kDecayByHead) {
    chunk = pairs_with_head_decay<Config>(tiles, token, rate);
  } else {
    chunk = pairs_with_channel_decay<Config>(tiles, run.sequence.length - first, rate);
  }
  prefetch();
  const bool overshot = solve_chunk<Config>(tiles, chunk, token);  // T and A
  cp_async_wait<0>();
  __syncwarp();
  prepare_values<Config>(tiles, run.first_column);  // V
  return overshot;
}

// A producer warp's whole work. The next chunk's keys arrive while it writes the last one's outputs.
template <class Config, RingLayout kRing>
void produce(const HeadRun<Config>& run, int stage) {
  const float rate = decay_rate<Config>(run.params, run.value_head);
  const int chunks = warp_uniform(run.chunks());
  if (stage >= chunks) return;
  u32 phase = 0;
#pragma unroll 1
  for (int turn = stage;; turn += kRing.stages) {
    const auto tiles = ChunkTiles<kRing.chunk>::in_stage(unhoisted(stage));
    const bool has_chunk = turn < chunks;
    const int first = run.first_of(turn);
    const ChunkLoader<Config> loader(run, first);
    ChunkWriter<Config> writer(run, run.first_of(larger(turn - kRing.stages, stage)));
    if (turn != stage) {
      tiles.empty().wait(phase);
      phase ^= 1;
    }
    if (has_chunk) loader.load_keys_async(tiles);
    if (Config::kOutputs && turn != stage) writer.write(tiles);
    if (!has_chunk) break;
    __syncwarp();
    loader.load_values_async(tiles);
    const TokenScalars token = loader.load_scalars();
    const bool overshot = prepare_chunk(run, tiles, first, token, rate, [&] {
      if constexpr (ChunkWriter<Config>::kNormalises)
        loader.template prefetch_rows<2 * Config::kValueDim>(run.params.z, run.value_head);
      if (turn + kRing.stages < chunks) ChunkLoader<Config>(run, run.first_of(turn + kRing.stages)).prefetch();
    });
    if (ChunkRing<Config, kRing>::kWatchesForOvershoot && overshot) store_shared(tiles.overshoot_mark(), 1U);
    if constexpr (Config::kWgmma) fence_proxy_async();
    tiles.full().arrive();
    __syncwarp();  // or ptxas takes the whole loop for divergent
  }
}

// The producer that ends first calls this. Returns whether the first chunk has been loaded for the last time.
template <class Config, RingLayout kRing>
bool await_last_load_of_first_chunk(int chunks) {
  using Ring = ChunkRing<Config, kRing>;
  // The consumers take chunks in order. This warp has seen them end its own last one, so the last chunk's stage is at
  // most one phase short, and its parity is not ambiguous.
  if (Ring::kWatchesForOvershoot || chunks < kRing.stages) {
    Ring::Tiles::in_stage((chunks - 1) % kRing.stages).empty().wait((chunks - 1) / kRing.stages % 2);
  }
  return Ring::was_precise_enough();
}

// Returns whether the results stand. It starts and ends with a barrier.
template <class Config, RingLayout kRing, class Consume, class AfterHalo>
bool run_ring(const HeadRun<Config>& run, Consume consume, AfterHalo after_halo) {
  const int stage = warp_uniform(warp_index()) - kRing.consumers;
  const bool produces = stage >= 0 && stage < kRing.stages;
  const auto tiles = ChunkTiles<kRing.chunk>::in_stage(stage);
  if (produces && lane_index() == 0) {
    tiles.full().init(1);
    tiles.empty().init(kRing.consumers);
    store_shared(tiles.overshoot_mark(), 0U);
  }
  __syncthreads();
  constexpr int kEven = RingLayout::kEvenRegisters;
  constexpr int kLent = kRing.lent_registers;
  // Or else idle producers could take their registers back before the consumers have had them.
  constexpr NamedBarrier<Config::kRing.threads()> all_done{1};
  if (stage < 0) {
    if constexpr (kLent != 0) grow_registers<kEven + kLent>();
    consume(ChunkRing<Config, kRing>{});
    if constexpr (kLent != 0) {
      all_done.sync();
      shrink_registers<kEven>();
    }
  } else {
    if constexpr (kLent != 0) shrink_registers<kEven - kLent>();
    if (produces) produce<Config, kRing>(run, stage);
    if (Config::kConvWidth != 0 && stage == run.chunks() % kRing.stages &&
        await_last_load_of_first_chunk<Config, kRing>(run.chunks()))
      after_halo();
    if constexpr (kLent != 0) {
      all_done.sync();
      grow_registers<kEven>();
    }
  }
  __syncthreads();
  const bool stands = ChunkRing<Config, kRing>::was_precise_enough();
  if (thread_index() < kRing.stages) {
    const auto used = ChunkTiles<kRing.chunk>::in_stage(thread_index());
    used.full().invalidate();
    used.empty().invalidate();
  }
  __syncthreads();
  return stands;
}

// A head that overshoots at all is likely to do so early, and with normalised keys its betas tell.
template <class Config>
bool overshoots_early(const HeadRun<Config>& run) {
  if constexpr (!Config::kL2Norm) return false;
  const int token = run.sequence.first_token + smaller<int>(thread_index(), run.sequence.length - 1);
  return __syncthreads_or(overshoots(activated_beta<Config>(read_beta<Config>(run.params, token, run.value_head)))) !=
         0;
}

// The whole block calls this, for a run that is not empty. Each consumer warp runs consume(ring), which must wait for
// and release every chunk, and keep its results only if ring.was_precise_enough(). With a convolution, one warp
// calls after_halo() once the block has read the rows before the run for the last time.
template <class Config, class Consume, class AfterHalo>
void run_chunks(const HeadRun<Config>& run, Consume consume, AfterHalo after_halo) {
  const int stage = warp_index() - Config::kRing.consumers;
  if (stage >= 0 && stage < run.chunks()) ChunkLoader<Config>(run, run.first_of(stage)).prefetch();
  HeadWeights<Config>::of_block().template load<Config::kRing.threads()>(run.params, run.value_head);
  if constexpr (Config::kMayOvershoot) {
    if (!overshoots_early(run) && run_ring<Config, Config::kRing>(run, consume, after_halo)) return;
  }
  run_ring<Config, Config::kPreciseRing>(run, consume, after_halo);
}

}  // namespace kg::kda
