#include <algorithm>
#include <array>
#include <cstring>

#include "codegen/attention/attention.h"
#include "runtime/launch/bound_call.h"
#include "runtime/launch/loaded_operator.h"
#include "specs/shape_check.h"
#include "specs/workload.h"
#include "support/error.h"
#include "templates/attention/sm90_params.cuh"
#include "templates/dsa/params.cuh"
#include "tools/cli/common_options.h"
#include "tools/cli/shape_limits.h"
#include "tools/cli/text_table.h"

namespace kernelgen::cli {
namespace {

namespace sm90 = kg::attention::sm90;

// An engine's table is as wide as the longest sequence that it allows, whatever the batch holds.
void widen_table(const Spec& spec, CallShape& shape, std::int64_t pages) {
  const int index = find_tensor(spec.signature, "block_table");
  if (index < 0) refuse("--table-pages is the width of block_table, but this spec has none");
  TensorLayout& table = shape.tensors[index];
  table = dense_layout(spec.signature[index], table.dtype, std::array{table.sizes[0], std::max(table.sizes[1], pages)});
}

CallShape call_shape(const Spec& spec, const Workload& workload, const PlanOptions& options) {
  CallShape shape = dense_shape(spec, workload);
  if (options.table_pages != 0) widen_table(spec, shape, options.table_pages);
  if (options.hints) {
    shape.max_q_len = hint_bucket(workload.longest(&Sequence::q_len));
    shape.max_kv_len = hint_bucket(workload.longest(&Sequence::kv_len));
  }
  return shape;
}

struct Run {
  Sequence lengths;
  int count;
};

std::vector<Run> runs_of(const Workload& workload) {
  std::vector<Run> runs;
  for (const Sequence& sequence : workload.sequences) {
    if (runs.empty() || runs.back().lengths != sequence) runs.push_back({sequence, 0});
    ++runs.back().count;
  }
  return runs;
}

// Hopper's prefill decides on the device whether to split a sequence's keys, as its is_split does.
bool hopper_splits(const AttentionSpec& spec, const sm90::Params& params, int tile_rows, Sequence lengths) {
  const int rows = static_cast<int>(lengths.q_len) * spec.group_size();
  if (params.split_kv.blocks == 0 || rows <= params.most_split_rows) return false;
  const kg::attention::Band band = band_of(spec);
  const int q_len = static_cast<int>(lengths.q_len);
  const int first = static_cast<int>(lengths.kv_len) - q_len;
  const auto keys_of = [&](int begin, int end) {
    const kg::Span positions{first + std::max(begin, 0) / spec.group_size(),
                             first + (std::min(end, rows) - 1) / spec.group_size() + 1};
    return std::max(band.keys_seen_by_any(positions, q_len, first + q_len).size(), 0);
  };
  return params.split_rule.splits({keys_of(0, tile_rows), keys_of(rows - tile_rows, rows), keys_of(0, rows)});
}

Json indexer_division(const KernelLaunch& launch) {
  kg::dsa::Params params{};
  std::memcpy(&params, launch.argument.bytes.data(), sizeof(params));
  return {{"piece_begin", params.piece.begin}, {"piece_end", params.piece.end}, {"row_blocks", params.row_blocks}};
}

// How a kernel of attention divides the batch, for tools/estimate.
Json division_json(const TunedSpec& tuned, const Machine& machine, const CallView& call, const KernelLaunch& launch,
                   const std::vector<Run>& runs) {
  if (std::holds_alternative<DsaIndexSpec>(tuned.spec().op)) return indexer_division(launch);
  const auto* const attention = std::get_if<AttentionSpec>(&tuned.spec().op);
  if (attention == nullptr) return {};
  // Every argument starts with attention's Params.
  sm90::Params params{};
  std::memcpy(&params, launch.argument.bytes.data(), std::min(sizeof(params), launch.argument.bytes.size()));
  const bool is_hopper = launch.argument.bytes.size() == sizeof(params);
  std::vector<bool> splits;
  for (const Run& run : runs) {
    const auto tile_rows = [&] {
      return dynamic_cast<const Attention&>(tuned.implementation())
          .mask_tiling(machine, call, run.lengths.q_len)
          .rows();
    };
    splits.push_back(is_hopper && hopper_splits(*attention, params, tile_rows(), run.lengths));
  }
  return {{"most_split_rows", params.most_split_rows},
          {"split_blocks", params.split_kv.blocks},
          {"group_blocks", params.split_kv.group_blocks},
          {"least_steps", is_hopper ? sm90::kMinBlockSteps : kg::attention::kMinBlockSteps},
          {"last_block_combines", params.last_block_combines != 0},
          {"partials_in_flight", kg::attention::kPartialsInFlight},
          {"partial_blocks", is_hopper ? kg::attention::kPrefillPartialBlocks : 1},
          {"prefill_splits", splits}};
}

Json tensors_json(const Signature& signature, const CallShape& shape) {
  Json tensors = Json::object();
  for (std::size_t index = 0; index < signature.size(); ++index) {
    const TensorLayout& layout = shape.tensors[index];
    if (!layout.given()) continue;
    tensors[std::string(signature[index].name)] = {
        {"sizes", std::vector(layout.sizes.begin(), layout.sizes.begin() + layout.rank)},
        {"bytes", layout.byte_span().end}};
  }
  return tensors;
}

// With this, tools/estimate runs a kernel's machine code, and so needs no model of how it divides the work.
Json argument_json(const Signature& signature, const PackedArgument& argument) {
  const auto name_of = [&](std::uint32_t source) -> std::string {
    if (source < signature.size()) return std::string(signature[source].name);
    return source == kWorkspaceSource ? "workspace" : "faults";
  };
  std::string hex;
  for (const unsigned char byte : argument.bytes) hex += formatted("{:02x}", byte);
  Json addresses = Json::array();
  for (const auto& [offset, source, addend] : argument.relocations) {
    addresses.push_back({{"offset", offset}, {"tensor", name_of(source)}, {"addend", addend}});
  }
  Json maps = Json::array();
  for (const auto& [offset, source, map] : argument.maps) {
    std::vector<std::int64_t> strides(map.byte_strides.begin(), map.byte_strides.begin() + map.rank);
    strides.front() = map.element_bytes;
    maps.push_back({{"offset", offset},
                    {"tensor", name_of(source)},
                    {"byte_strides", strides},
                    {"box", std::vector(map.box.begin(), map.box.begin() + map.rank)}});
  }
  return {{"hex", hex}, {"addresses", addresses}, {"maps", maps}};
}

}  // namespace

Report plan_command(const CommonOptions& common, const PlanOptions& options) {
  const NamedSpec named = load_spec(options.spec);
  const Spec& spec = named.spec;
  const Placement placement = planning_placement(common);
  KernelCache cache(engine_options(common).cache);
  const auto tuned = TuningStore(cache).find(spec, *placement.target, placement.model());
  const std::vector<GeneratedKernel> kernels = tuned->kernels();

  Json results = Json::array();
  TextTable table = TextTable(2).add({"shape", "kernel", "blocks", "threads"});
  for (const std::string& text : options.shapes) {
    check_plannable(spec, placement, text);
    const Workload workload = parse_workload(text);
    const std::vector<Run> runs = runs_of(workload);
    const CallShape shape = call_shape(spec, workload, options);
    const LaunchBlock block = tuned->plan(placement.sm_count, shape);
    const CallView call(spec.signature, shape);
    const Machine machine = tuned->machine_for(placement.sm_count, call);
    Json sequences = Json::array();
    for (const auto& [lengths, count] : runs) {
      sequences.push_back({{"batch", count}, {"q", lengths.q_len}, {"kv", lengths.kv_len}});
    }
    Json launches = Json::array();
    for (const KernelLaunch& launch : block.launches) {
      const GeneratedKernel& kernel = kernels.at(launch.kernel);
      table.add(
          {launches.empty() ? text : "", kernel.source.name, count_text(launch.blocks), count_text(kernel.threads)});
      launches.push_back({{"name", kernel.source.name},
                          {"key", kernel_key(kernel.source, *placement.target).hex()},
                          {"blocks", launch.blocks},
                          {"threads", kernel.threads},
                          {"argument", argument_json(spec.signature, launch.argument)},
                          {"division", division_json(*tuned, machine, call, launch, runs)}});
    }
    if (launches.empty()) table.add({text, "none"});
    results.push_back({{"shape", text},
                       {"sequences", sequences},
                       {"tensors", tensors_json(spec.signature, shape)},
                       {"workspace_bytes", block.workspace_bytes},
                       {"launches", launches}});
  }
  return {{{"name", named.label},
           {"spec", Json::parse(spec.canonical)},
           {"arch", placement.target->name},
           {"sms", placement.sm_count},
           {"results", results}},
          formatted("{} for {} on {} SMs\n{}", named.label, placement.target->name, placement.sm_count, table.text())};
}

}  // namespace kernelgen::cli
