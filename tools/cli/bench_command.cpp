#include "support/format.h"
#include "tools/cli/common_options.h"
#include "tools/cli/descriptions.h"
#include "tools/harness/call_tensors.h"
#include "tools/harness/operators.h"
#include "tools/harness/staged_call.h"
#include "tools/harness/timing.h"

namespace kernelgen::cli {
namespace {

using harness::Sequence;

struct NamedShape {
  std::string text;
  harness::Workload workload;
};

std::vector<NamedShape> parse_shapes(const std::vector<std::string>& texts) {
  std::vector<NamedShape> shapes;
  shapes.reserve(texts.size());
  for (const std::string& text : texts) shapes.push_back({text, harness::parse_workload(text)});
  return shapes;
}

std::vector<NamedShape> default_shapes(const Spec& spec, const Placement& placement) {
  const harness::DefaultShapes defaults = harness::default_shapes(spec);
  const auto& texts = placement.simulated() ? defaults.simulated_bench : defaults.timed_bench;
  return parse_shapes({texts.begin(), texts.end()});
}

// One spec at one shape, in both forms of the report.
struct Result {
  JsonObject json;
  TextTable::Row row;
};

TextTable counters_table() {
  return TextTable(2).add({"spec", "shape", "launches", "warp instructions", "MMA flops / useful",
                           "global bytes / minimum", "wavefronts / ideal"});
}

void add_counters(Result& result, harness::StagedCall& call, harness::UsefulWork useful) {
  const sim::Counters counters = call.run().value();
  result.json.set("counters", counters_json(counters));
  result.row.insert(result.row.end(),
                    {count_text(counters.launches), count_text(counters.warp_instructions),
                     ratio_text(counters.mma_flops, useful.flops),
                     ratio_text(counters.global_read_bytes + counters.global_write_bytes, useful.bytes),
                     ratio_text(counters.shared_wavefronts, counters.ideal_shared_wavefronts)});
}

TextTable timing_table() { return TextTable(2).add({"spec", "shape", "median us", "least us", "TFLOP/s", "GB/s"}); }

void add_timing(Result& result, harness::StagedCall& call, harness::UsefulWork useful) {
  const harness::Timing timing = harness::time_on_device(call.device(), call.stream(), [&] { call.launch(); });
  const double teraflops = useful.flops / timing.median_seconds * 1e-12;
  const double gigabytes = useful.bytes / timing.median_seconds * 1e-9;
  result.json.set("median_us", timing.median_seconds * 1e6)
      .set("least_us", timing.least_seconds * 1e6)
      .set("most_us", timing.most_seconds * 1e6)
      .set("samples", timing.samples)
      .set("tflops", teraflops)
      .set("gb_per_s", gigabytes);
  for (const double figure : {timing.median_seconds * 1e6, timing.least_seconds * 1e6, teraflops, gigabytes}) {
    result.row.push_back(formatted("{:.1f}", figure));
  }
}

Result measure(Engine& engine, const Placement& placement, const NamedSpec& named, const NamedShape& shape,
               std::uint64_t seed) {
  const harness::Workload& workload = shape.workload;
  harness::TensorSet tensors = harness::with_outputs(named.spec, harness::random_inputs(named.spec, workload, seed));
  const std::shared_ptr<LoadedOperator> op = engine.load(named.spec);
  harness::StagedCall call(engine, *op, placement.device, tensors,
                           {workload.longest(&Sequence::q_len), workload.longest(&Sequence::kv_len)});
  const harness::UsefulWork useful = harness::useful_work(named.spec, workload);
  Result result{.row = {named.label, shape.text}};
  result.json.set("spec", named.label)
      .set("shape", shape.text)
      .set("useful_flops", useful.flops)
      .set("minimum_bytes", useful.bytes);
  (placement.simulated() ? add_counters : add_timing)(result, call, useful);
  return result;
}

}  // namespace

Report bench_command(const CommonOptions& common, const BenchOptions& options) {
  const std::vector<NamedSpec> specs = load_specs(options.specs);
  const std::vector<NamedShape> shapes = parse_shapes(options.shapes);
  const Placement placement = choose_placement(common);
  const auto engine = std::make_shared<Engine>(engine_options(common, placement.target));

  std::vector<JsonObject> results;
  TextTable table = placement.simulated() ? counters_table() : timing_table();
  for (const NamedSpec& named : specs) {
    for (const NamedShape& shape : shapes.empty() ? default_shapes(named.spec, placement) : shapes) {
      common.log.progress(formatted("measuring {} at {}", named.label, shape.text));
      const Result result = measure(*engine, placement, named, shape, options.seed);
      results.push_back(result.json);
      table.add(result.row);
    }
  }
  const char* const caveat = placement.simulated() ? ": work is counted, and time is not measured" : "";
  return {JsonObject().set("device", placement.json()).set("timed", !placement.simulated()).set("results", results),
          formatted("{}{}\n\n{}", placement.text(), caveat, table.text())};
}

}  // namespace kernelgen::cli
