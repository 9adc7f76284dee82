// dsa_index: a score kernel and a select kernel for each piece of the tokens.

#include <algorithm>

#include "codegen/argument_builder.h"
#include "codegen/registry.h"
#include "specs/shape_check.h"
#include "support/error.h"
#include "templates/common/tile_sizes.cuh"
#include "templates/dsa/params.cuh"

namespace kernelgen {
namespace {

using kg::ceil_div;
using kg::round_up;
using std::int64_t;
namespace dsa = kg::dsa;

// Rows are shared among blocks until the select kernel has this many for each SM. Those of short rows exit at once.
constexpr int kRowBlocksPerSm = 12;
constexpr int64_t kMostPieces = 4096;

KernelStub select_config(const DsaIndexSpec& spec) {
  KernelStub stub;
  stub.constant("kTopk", spec.topk);
  stub.constant("kPageSize", spec.page_size);
  return stub;
}

GeneratedKernel emit_select(const DsaIndexSpec& spec, const Target& target) {
  const bool in_slices = dsa::selects_in_slices(spec.topk);
  const int bytes = dsa::kHistogramBytes + (in_slices ? dsa::kSliceBytes : 0);
  // Three blocks leave a thread 40 registers, which hold six of a slice's results but not eight.
  const int by_registers = in_slices && spec.topk > 6 * dsa::kSelectThreads ? 2 : 3;
  const int blocks_per_sm = std::min(target.shared_bytes_per_sm / (bytes + kReservedSharedBytes), by_registers);
  return select_config(spec).finish({"dsa/select.cuh", "select", "dsa_select", dsa::kSelectThreads, blocks_per_sm,
                                     bytes, in_slices ? formatted("slices of {} scores", dsa::kSliceScores) : "a row"});
}

// One architecture's score kernel.
struct ScoreConfig {
  std::string_view architecture;
  int threads;
  int blocks_per_sm;
  int tile_tokens;
  int stages;
  int shared_bytes;
};

GeneratedKernel emit_score(const DsaIndexSpec& spec, const ScoreConfig& config) {
  KernelStub stub = select_config(spec);
  stub.element_type("Element", spec.dtype);
  stub.constant("kHeads", spec.num_heads);
  stub.constant("kHadamard", spec.hadamard);
  stub.constant("kCopyBytes", spec.page_alignment());
  stub.constant("kTileTokens", config.tile_tokens);
  stub.constant("kStages", config.stages);
  return stub.finish({formatted("dsa/{}.cuh", config.architecture), formatted("{}::score", config.architecture),
                      "dsa_score", config.threads, config.blocks_per_sm, config.shared_bytes,
                      formatted("{} tokens x {} keys, {} stages", config.tile_tokens, dsa::kTileKeys, config.stages)});
}

int64_t slices_of(int64_t capacity) { return ceil_div<int64_t>(capacity, dsa::kSliceScores); }

// A slice's candidates replace its scores, of which the last may have too few.
int64_t end_of_candidates(const DsaIndexSpec& spec, int64_t capacity) {
  if (!dsa::selects_in_slices(spec.topk) || slices_of(capacity) == 1) return 0;
  return (slices_of(capacity) - 1) * dsa::kSliceScores + 2 * int64_t{dsa::candidates_of(spec.topk)};
}

// The workspace's bytes for each token of a piece.
struct RowSizes {
  int64_t scores;    // in whole sectors
  int64_t counters;  // a row has fewer joins than slices

  RowSizes(const DsaIndexSpec& spec, int64_t capacity, bool blocks_share_rows)
      : scores(4 * round_up<int64_t>(std::max(capacity, end_of_candidates(spec, capacity)), 16)),
        counters(blocks_share_rows ? 4 * slices_of(capacity) : 0) {}

  int64_t total() const { return scores + counters; }
};

int64_t budget_of(const DsaIndexSpec& spec) { return int64_t{spec.workspace_mib} << 20; }

int64_t row_blocks_for(const DsaIndexSpec& spec, const Machine& machine, int64_t rows, int64_t capacity) {
  if (!dsa::selects_in_slices(spec.topk)) return 1;
  const int tuned = machine.choices.slices_per_sm;
  const int64_t blocks = int64_t{tuned != 0 ? tuned : kRowBlocksPerSm} * machine.sm_count;
  // The fewest that take no more slices each.
  const int64_t slices = slices_of(capacity);
  return ceil_div(slices, ceil_div(slices, std::max<int64_t>(blocks / rows, 1)));
}

struct Pieces {
  int64_t rows;  // of each
  int64_t row_blocks;
};

Pieces cut_into_pieces(const DsaIndexSpec& spec, const Machine& machine, int64_t tokens, int64_t capacity) {
  const auto rows_within_budget = [&](bool blocks_share_rows) {
    return budget_of(spec) / RowSizes(spec, capacity, blocks_share_rows).total();
  };
  const int64_t most_rows = std::min(tokens, rows_within_budget(/*blocks_share_rows=*/false));
  if (most_rows == 0) {
    refuse(
        "block_table: a row holds {} positions, so the scores of one token need {} MiB; "
        "narrow the table, or raise the spec's workspace_mib from {}",
        capacity, ceil_div<int64_t>(RowSizes(spec, capacity, /*blocks_share_rows=*/false).total(), 1 << 20),
        spec.workspace_mib);
  }
  if (most_rows * kMostPieces < tokens) {
    refuse(
        "block_table: a row holds {} positions, and the scores of {} tokens do not fit {} pieces of {} MiB; "
        "narrow the table, or raise the spec's workspace_mib",
        capacity, tokens, kMostPieces, spec.workspace_mib);
  }
  const int64_t row_blocks =
      rows_within_budget(/*blocks_share_rows=*/true) == 0 ? 1 : row_blocks_for(spec, machine, most_rows, capacity);
  const int64_t count = ceil_div(tokens, rows_within_budget(row_blocks > 1));
  return {ceil_div(tokens, count), row_blocks};
}

int64_t score_blocks(const ScoreConfig& config, const Machine& machine, int64_t rows, int64_t sequences,
                     int64_t capacity) {
  const int64_t wave = int64_t{machine.sm_count} * config.blocks_per_sm;
  const int64_t tiles = std::min(rows, rows / config.tile_tokens + sequences);
  const int64_t steps = tiles * (1 + ceil_div<int64_t>(capacity, dsa::kTileKeys));
  return std::min(machine.choices.blocks_or(wave, wave), ceil_div<int64_t>(steps, dsa::kMinBlockSteps));
}

class IndexArgument : public ArgumentBuilder<dsa::Params> {
 public:
  IndexArgument(const DsaIndexSpec& spec, const CallView& call) : ArgumentBuilder(call) {
    params().token_count = static_cast<int>(bind_heads(params().q, "q").sizes[0]);
    bind_matrix(params().weights, "weights", 0);
    params().page_count = static_cast<int>(bind_matrix(params().pages, "index_cache", 0).sizes[0]);
    const int64_t table_width = bind_matrix(params().block_table, "block_table", 0).sizes[1];
    params().key_capacity = static_cast<int>(std::min(table_width * spec.page_size, kMaxCount));
    bind_matrix(params().indices, "indices", 0);
    bind(params().cu_seqlens_q, "cu_seqlens_q");
    params().sequence_count = static_cast<int>(bind(params().seq_lens, "seq_lens").sizes[0]);
    params().row_blocks = 1;
  }

  void bind_scratch(const RowSizes& sizes, const Pieces& pieces) {
    dsa::Scratch& scratch = params().scratch;
    int64_t offset = 0;
    const auto place = [&](kg::Matrix& array, int64_t row_bytes) {
      bind_workspace(array.address, offset);
      array.row_stride = row_bytes;
      offset += pieces.rows * row_bytes;
    };
    place(scratch.scores, sizes.scores);
    place(scratch.counters, sizes.counters);
    params().row_blocks = static_cast<int>(pieces.row_blocks);
  }

  KernelLaunch launch_of(KernelId kernel, int64_t blocks) const {
    return {kernel, static_cast<std::uint32_t>(blocks), packed()};
  }

  // The call's last launch audits it.
  KernelLaunch last_launch(KernelId kernel, const Machine& machine, const CallView& call, int64_t blocks) {
    const auto& table = call["block_table"].sizes;
    const AuditWork work{table[0], table[0] * ceil_div<int64_t>(table[1], kg::kAuditSegment)};
    blocks +=
        bind_audit(params().audit, DsaIndexSpec::kOp, call["indices"], work, dsa::kSelectThreads, machine.sm_count);
    return launch_of(kernel, blocks);
  }
};

class Indexer final : public Implementation {
 public:
  Indexer(const DsaIndexSpec& spec, const Target& target, const ScoreConfig& config)
      : spec_(spec),
        config_(config),
        score_(add_kernel([=] { return emit_score(spec, config); })),
        select_(add_kernel([=] { return emit_select(spec, target); })) {
    add_knob(waves_knob({2, 4, 8, 16, 32}));
    add_knob(count_knob("slices", &PlanChoices::slices_per_sm, {1, 2, 8}));
  }

  LaunchBlock plan(const Machine& machine, const CallView& call) const override {
    IndexArgument argument(spec_, call);
    dsa::Params& params = argument.params();
    const int64_t tokens = params.token_count;
    if (tokens == 0 || (params.sequence_count == 0 && !call["indices"].zero_padding)) return {};
    if (params.sequence_count == 0) return {{argument.last_launch(select_, machine, call, 0)}};
    if (params.key_capacity <= spec_.topk) {
      params.piece = {0, params.token_count};
      return {{argument.last_launch(select_, machine, call, tokens)}};
    }

    const Pieces pieces = cut_into_pieces(spec_, machine, tokens, params.key_capacity);
    const RowSizes sizes(spec_, params.key_capacity, pieces.row_blocks > 1);
    argument.bind_scratch(sizes, pieces);
    LaunchBlock block{.workspace_bytes = static_cast<std::uint64_t>(pieces.rows * sizes.total())};
    for (int64_t first = 0; first < tokens; first += pieces.rows) {
      params.piece = {static_cast<int>(first), static_cast<int>(std::min(first + pieces.rows, tokens))};
      const int64_t rows = params.piece.size();
      block.launches.push_back(
          argument.launch_of(score_, score_blocks(config_, machine, rows, params.sequence_count, params.key_capacity)));
      const int64_t blocks = rows * pieces.row_blocks;
      block.launches.push_back(params.piece.end == tokens ? argument.last_launch(select_, machine, call, blocks)
                                                          : argument.launch_of(select_, blocks));
    }
    return block;
  }

  SizeBucket bucket(const CallView& call) const override {
    const int64_t tokens = call["q"].sizes[0];
    const int64_t sequences = call["seq_lens"].sizes[0];
    // The plan is made from the table's width, and takes no hints.
    const int64_t capacity = call["block_table"].sizes[1] * spec_.page_size;
    return SizeBucket::of(tokens, sequences, ceil_div(tokens, std::max<int64_t>(sequences, 1)), capacity);
  }

  // Scores are laid out by the table's width, so here the limit of the keys is that of a row of the table.
  std::uint64_t workspace_bound(const Machine& machine, const CallLimits& limits) const override {
    const int64_t capacity = std::min(round_up<int64_t>(limits.kv_len, spec_.page_size), kMaxCount);
    if (capacity <= spec_.topk || limits.tokens == 0) return 0;
    const int64_t row_bytes = RowSizes(spec_, capacity, row_blocks_for(spec_, machine, 1, capacity) > 1).total();
    return limits.tokens > budget_of(spec_) / row_bytes ? budget_of(spec_) : limits.tokens * row_bytes;
  }

 private:
  DsaIndexSpec spec_;
  ScoreConfig config_;
  KernelId score_;
  KernelId select_;
};

}  // namespace

ImplementationPtr dsa_index_sm80(const DsaIndexSpec& spec, const Target& target, const Choices& /*choices*/) {
  constexpr int kBlocksPerSm = 2;
  const int stages = std::min((target.shared_bytes_per_sm / kBlocksPerSm - kReservedSharedBytes) / dsa::kStageBytes, 4);
  return std::make_unique<Indexer>(spec, target,
                                   ScoreConfig{"sm80", dsa::sm80::kWarps * kg::kWarpSize, kBlocksPerSm,
                                               dsa::sm80::kTileTokens, stages, stages * dsa::kStageBytes});
}

ImplementationPtr dsa_index_sm90(const DsaIndexSpec& spec, const Target& target, const Choices& /*choices*/) {
  namespace sm90 = dsa::sm90;
  if (!target.has_wgmma()) return nullptr;
  return std::make_unique<Indexer>(
      spec, target,
      ScoreConfig{"sm90", (1 + sm90::kConsumerGroups) * kg::kWarpgroupThreads, 1,
                  sm90::kQueryRows / sm90::padded_heads(spec.num_heads), sm90::kStages, sm90::kSharedBytes});
}

}  // namespace kernelgen
