// Plans KDA. A call is usually one launch, of the decode kernel or the fused one. A mixed batch may get both, and two
// more launches if a long sequence may have to be split. templates/kda/chunk.cuh has the maths, and parts.cuh the
// split.

#include <algorithm>
#include <cmath>
#include <optional>

#include "codegen/argument_builder.h"
#include "codegen/kda/kernels.h"
#include "codegen/registry.h"
#include "specs/shape_check.h"
#include "support/error.h"
#include "templates/kda/parts.cuh"

namespace kernelgen {
namespace {

using kg::ceil_div;
using kg::kda::kChunkTokens;
using kg::kda::kStateTileColumns;
using std::int64_t;

// Up to this length, going token by token costs less than preparing a chunk.
constexpr int64_t kLongestDecode = 4;

// Costs, in the time that a block takes for one token. They only pick between right answers.
constexpr int kFixedSplitCost = 320;
constexpr int kJoinCost = 16;  // for each part
// In that time, DRAM gives each SM about this many bytes for each key and value channel of a block. Cards with less
// bandwidth than an H100 also take longer over a token.
constexpr double kDramBytesPerChannel = 6;

// With no hint, a call of more tokens may hide a prompt that is worth two launches, even if they often find none.
constexpr int64_t kMostTrustedTokens = 2048;
// So may a shorter one, if its lengths cannot be equal, or are so short on average that some must be decodes.
constexpr int64_t kShortestTrustedAverage = 64;

struct BatchSizes {
  int64_t tokens;
  int64_t sequences;
  int64_t hint;  // or 0. It may pick a kernel, but must never change a result

  int64_t average() const { return ceil_div(tokens, std::max<int64_t>(sequences, 1)); }
  int64_t likely_longest() const { return hint != 0 ? std::min(hint, tokens) : average(); }

  // The longest sequence to be ready for.
  int64_t feared_longest() const {
    const bool may_be_equal = tokens == average() * sequences;
    const bool trusted =
        hint != 0 || (may_be_equal && tokens <= kMostTrustedTokens && average() >= kShortestTrustedAverage);
    return trusted ? likely_longest() : std::max(tokens - sequences + 1, average());
  }

  bool may_be_uneven() const { return feared_longest() > 2 * average(); }

  // An average of a few tokens may hide one long prompt among many decodes, so only a hint vouches for it.
  bool all_short() const { return likely_longest() <= (hint != 0 || sequences == 1 ? kLongestDecode : 1); }
};

BatchSizes sizes_of(const CallView& call) {
  return {call["q"].sizes[0], call["state_indices"].sizes[0], call.shape().max_q_len};
}

int slice_count(const KdaSpec& spec) {
  return spec.v_head_dim / kg::kda::slice_columns(spec.head_dim, spec.v_head_dim);
}

int sequence_blocks(const KdaSpec& spec) { return spec.num_v_heads * slice_count(spec); }

// Seats fill the GPU once, unless joining so many parts would take longer than running one.
int split_seats(const KdaSpec& spec, const Machine& machine, int64_t tokens) {
  const auto worth_joining = static_cast<int>(std::sqrt(2.0 * static_cast<double>(tokens) / kJoinCost));
  return std::min(machine.sm_count / sequence_blocks(spec), worth_joining);
}

// A split reads the keys, values and gates twice, and on all SMs at once.
kg::kda::SplitCosts split_costs(const KdaSpec& spec, const Machine& machine, int seats) {
  if (machine.choices.route == Route::kMultiKernel) return {};
  const double keys = 2.0 * spec.head_dim / spec.group_size();
  const double values = 2.0 * spec.v_head_dim;
  const int gates = spec.decay_by_head ? 0 : spec.head_dim * (spec.gate == KdaSpec::Gate::kGiven ? 4 : 2);
  const double summary_bytes = keys + values + gates;
  const double run_bytes = summary_bytes + keys + (spec.output_norm ? 2 : 1) * values;
  const double bytes_per_head = kDramBytesPerChannel *
                                (spec.head_dim + kg::kda::slice_columns(spec.head_dim, spec.v_head_dim)) *
                                machine.sm_count / seats / spec.num_v_heads;
  const auto eighths = [&](double bytes) {
    return static_cast<int>(std::lround(8 * std::max(bytes / bytes_per_head, 1.0)));
  };
  return {kFixedSplitCost, eighths(run_bytes), eighths(summary_bytes)};
}

// Asks what the kernels will, of the longest sequence.
bool split_pays(const KdaSpec& spec, const Machine& machine, const BatchSizes& batch, int seats) {
  if (machine.choices.route == Route::kMultiKernel) return true;
  const auto longest = static_cast<int>(batch.feared_longest());
  const auto own_seats = static_cast<int>((int64_t{longest} * seats + batch.tokens / 2) / batch.tokens);
  const auto even_share = static_cast<int>(batch.tokens / seats);
  return kg::kda::Parts::of(longest, own_seats, even_share, split_costs(spec, machine, seats)).count > 1;
}

// Without a split, seats only start long sequences first. That matters if others would have to wait for an SM.
int ordering_seats(const KdaSpec& spec, const Machine& machine, const BatchSizes& batch) {
  const int seats = std::max(machine.sm_count / sequence_blocks(spec), 1);
  return batch.sequences > seats && batch.may_be_uneven() ? seats : 0;
}

// The fused kernel takes twice as long over a decode as DRAM would, so many of them are worth a launch of their own.
bool decodes_pay(const KdaSpec& spec, const Machine& machine, const BatchSizes& batch) {
  return batch.may_be_uneven() && batch.sequences * spec.num_v_heads > 3 * int64_t{machine.sm_count};
}

// The join's steps come one after another, so its slices are as narrow as they can be while each has an SM.
int join_tiles(const KdaSpec& spec, const Machine& machine) {
  if (machine.choices.scan_warps != 0) return machine.choices.scan_warps;
  const int head_tiles = spec.v_head_dim / kStateTileColumns;
  int tiles = 1;
  while (tiles < std::min(head_tiles, kg::kda::kChunkWarps) &&
         spec.num_v_heads * (head_tiles / tiles) > machine.sm_count)
    tiles *= 2;
  return tiles;
}

class KdaArgument : public ArgumentBuilder<kg::kda::Params> {
 public:
  KdaArgument(const KdaSpec& spec, const CallView& call, const BatchSizes& batch) : ArgumentBuilder(call) {
    bind_heads(params().q, "q");
    bind_heads(params().k, "k");
    bind_heads(params().v, "v");
    params().beta_is_fp32 = bind_heads(params().beta, "beta").dtype == DType::kFp32 ? 1 : 0;
    bind_heads(params().g, "g");
    output_ = &bind_heads(params().out, "out");
    if (spec.gate != KdaSpec::Gate::kGiven) {
      bind(params().a_log, "A_log");
      bind_matrix(params().dt_bias, "dt_bias", 0);
    }
    if (spec.conv_width) bind_matrix(params().conv_weight, "conv_weight", 0);
    if (spec.output_norm) {
      bind_heads(params().z, "z");
      bind(params().norm_weight, "norm_weight");
    }
    const TensorLayout& state = bind_matrix(params().state.first, "state", 2);
    params().state.slot_stride = state.byte_stride(0);
    params().state.head_stride = state.byte_stride(1);
    params().slot_count = static_cast<int>(state.sizes[0]);
    if (spec.conv_width) {
      params().conv_state.slot_stride = bind_matrix(params().conv_state.first, "conv_state", 1).byte_stride(0);
    }
    const TensorLayout& indices = bind_matrix(params().state_indices, "state_indices", 0);
    if (spec.speculative) {
      params().index_columns = static_cast<int>(indices.sizes[1]);
      bind(params().num_accepted, "num_accepted");
    } else {
      bind(params().write_indices, "write_indices");
    }
    if (spec.checkpoint_tokens) {
      params().index_columns =
          static_cast<int>(bind_matrix(params().checkpoint_indices, "checkpoint_indices", 0).sizes[1]);
    }
    bind(params().has_state, "has_state");
    bind(params().cu_seqlens, "cu_seqlens");
    params().sequence_count = static_cast<int>(batch.sequences);
    params().token_count = static_cast<int>(batch.tokens);
  }

  KernelLaunch launch_of(KernelId kernel, int64_t blocks) const {
    return {kernel, static_cast<std::uint32_t>(blocks), packed()};
  }

  // For the one launch that audits the call.
  KernelLaunch audited_launch_of(KernelId kernel, int64_t blocks, const Machine& machine) {
    blocks += bind_audit(params().audit, KdaSpec::kOp, *output_, {params().sequence_count}, kg::kda::kChunkThreads,
                         machine.sm_count);
    return launch_of(kernel, blocks);
  }

 private:
  const TensorLayout* output_;
};

void check_counts(const KdaSpec& spec, const BatchSizes& batch) {
  constexpr int kMostSlices = 16;
  if ((batch.tokens / kChunkTokens + 1 + batch.sequences * kMostSlices) * spec.num_v_heads > kMaxCount) {
    refuse("q: {} tokens in {} sequences are too many for one call with {} value heads", batch.tokens, batch.sequences,
           spec.num_v_heads);
  }
}

class Kda final : public Implementation {
 public:
  Kda(const KdaSpec& spec, const Target& target) : kernels_{spec, target} {
    decode_ = add_kernel([this] { return kernels_.decode(); });
    if (spec.speculative) return;
    fused_ = add_kernel([this] { return kernels_.fused(); });
    if (spec.head_dim <= kg::kda::kLargestSplitHeadDim) {
      summarise_ = add_kernel([this] { return kernels_.summarise(); });
      join_ = add_kernel([this] { return kernels_.join(); });
    }
    const bool has_slices = slice_count(spec) > 1;
    if (has_slices && spec.output_norm) finish_ = add_kernel([this] { return kernels_.finish(); });
    // The decode kernel is more exact than the others, so tuning never takes a call to it or from it.
    const bool has_routes = summarise_ || !has_slices;
    if (has_routes) add_knob(route_knob({{"fused", Route::kFused}, {"spread", Route::kMultiKernel}}));
    std::vector<int> warp_counts;
    for (int warps = 1; warps <= kg::kda::kChunkWarps; warps *= 2) {
      if (spec.v_head_dim % (warps * kStateTileColumns) == 0) warp_counts.push_back(warps);
    }
    add_knob(count_knob("scan-warps", &PlanChoices::scan_warps, warp_counts, has_routes ? "spread" : ""));
  }

  LaunchBlock plan(const Machine& machine, const CallView& call) const override {
    const KdaSpec& spec = kernels_.spec;
    const BatchSizes batch = sizes_of(call);
    check_counts(spec, batch);
    if (batch.tokens == 0 || (batch.sequences == 0 && !call["out"].zero_padding)) return {};

    KdaArgument argument(spec, call, batch);
    LaunchBlock block;
    if (spec.speculative || batch.all_short() || batch.sequences == 0) {
      block.launches.push_back(argument.audited_launch_of(decode_, batch.sequences * spec.num_v_heads, machine));
      return block;
    }

    if (decodes_pay(spec, machine, batch)) {
      argument.params().longest_decode = kLongestDecode;
      block.launches.push_back(argument.launch_of(decode_, batch.sequences * spec.num_v_heads));
    }
    int seats = usable_seats(machine, batch.tokens);
    if (seats != 0 && split_pays(spec, machine, batch, seats)) {
      add_split(block, machine, seats, argument);
    } else {
      seats = argument.params().part_seats = ordering_seats(spec, machine, batch);
    }
    block.launches.push_back(
        argument.audited_launch_of(fused_, (seats + batch.sequences) * sequence_blocks(spec), machine));
    if (finish_) {
      // As first_piece_number hands them out.
      const int64_t pieces = ceil_div<int64_t>(batch.tokens, kg::kda::kRoundTokens) + batch.sequences - 1;
      block.launches.push_back(argument.launch_of(*finish_, pieces * spec.num_v_heads));
    }
    return block;
  }

  std::uint64_t workspace_bound(const Machine& machine, const CallLimits& limits) const override {
    return limits.sequences == 0 ? 0 : workspace_bytes(usable_seats(machine, limits.tokens));
  }

  SizeBucket bucket(const CallView& call) const override {
    const BatchSizes batch = sizes_of(call);
    return SizeBucket::of(batch.tokens, batch.sequences, batch.likely_longest(), 0);
  }

 private:
  // 0 if no call of up to so many tokens can split a sequence.
  int usable_seats(const Machine& machine, int64_t tokens) const {
    const Route route = machine.choices.route;
    if (!summarise_ || route == Route::kFused || (route == Route::kPlanned && tokens <= kFixedSplitCost)) return 0;
    const int seats = split_seats(kernels_.spec, machine, tokens);
    return seats > 1 ? seats : 0;
  }

  std::uint64_t workspace_bytes(int64_t seats) const {
    const KdaSpec& spec = kernels_.spec;
    return seats * spec.num_v_heads * kg::kda::PartLayout{spec.head_dim, spec.v_head_dim}.bytes();
  }

  void add_split(LaunchBlock& block, const Machine& machine, int seats, KdaArgument& argument) const {
    const KdaSpec& spec = kernels_.spec;
    argument.params().part_seats = seats;
    argument.params().split_costs = split_costs(spec, machine, seats);
    argument.params().join_tiles = join_tiles(spec, machine);
    argument.bind_workspace(argument.params().parts, 0);
    const int64_t join_blocks = spec.num_v_heads * (spec.v_head_dim / kStateTileColumns / join_tiles(spec, machine));
    const int64_t side_by_side = std::clamp<int64_t>(machine.sm_count / join_blocks, 1, seats / 2);

    block.workspace_bytes = workspace_bytes(seats);
    block.launches.push_back(argument.launch_of(
        *summarise_,
        int64_t{kg::kda::summary_entries(seats)} * spec.num_v_heads * (spec.v_head_dim / kernels_.summary_columns())));
    block.launches.push_back(argument.launch_of(join_, side_by_side * join_blocks));
  }

  KdaKernels kernels_;
  KernelId decode_ = 0;
  KernelId fused_ = 0;
  std::optional<KernelId> summarise_;  // if a block's registers hold a transition matrix
  KernelId join_ = 0;
  std::optional<KernelId> finish_;  // if the norm needs rows that no block has
};

}  // namespace

ImplementationPtr kda_sm80(const KdaSpec& spec, const Target& target, const Choices& /*choices*/) {
  return std::make_unique<Kda>(spec, target);
}

}  // namespace kernelgen
