#include "tools/cli/tune/findings.h"

#include <array>
#include <utility>

#include "tools/cli/descriptions.h"
#include "tools/cli/explain/occupancy.h"

namespace kernelgen::cli {
namespace {

using Row = TextTable::Row;

const char* verdict_text(Verdict verdict) {
  constexpr std::array kTexts = {"right",     "chosen",       "faster", "within noise", "slower",
                                 "same plan", "not launched", "spills", "wrong"};
  return kTexts.at(static_cast<std::size_t>(verdict));
}

int blocks_per_sm(const CallReport::Launch& launch, const Target& target) {
  const KernelReport& report = launch.kernel;
  return occupancy_of({launch.threads, report.shared_bytes, report.kernel->resources.registers}, target).blocks();
}

Row joined_rows(Row left, const Row& right) {
  left.insert(left.end(), right.begin(), right.end());
  return left;
}

Row resource_cells(const Finding& finding, const Target& target) {
  if (!finding.kernel) return {"-", "-", "-", "-"};
  const KernelReport& report = finding.kernel->kernel;
  const KernelResources& resources = report.kernel->resources;
  return {count_text(resources.registers), bytes_text(resources.spill_bytes), bytes_text(report.shared_bytes),
          count_text(blocks_per_sm(*finding.kernel, target))};
}

Row counter_cells(const Finding& finding) {
  if (!finding.counters) return {};
  const sim::Counters& counters = *finding.counters;
  return {count_text(counters.warp_instructions), count_text(counters.mma_flops),
          bytes_text(counters.global_read_bytes + counters.global_write_bytes),
          ratio_text(counters.shared_wavefronts, counters.ideal_shared_wavefronts)};
}

Row label_cells(const Finding& finding) {
  return {finding.name() + (finding.is_default ? " (default)" : ""),
          finding.verdict == Verdict::kWrong ? "WRONG" : verdict_text(finding.verdict)};
}

Row resource_headings() { return {"registers", "spills", "shared", "blocks/SM"}; }

std::string counted_table(const std::vector<Finding>& findings, const Target& target) {
  TextTable table(2);
  table.add(joined_rows(joined_rows({"candidate", "verdict"}, resource_headings()),
                        {"warp instructions", "MMA flops", "global bytes", "wavefronts / ideal"}));
  for (const Finding& finding : findings) {
    table.add(joined_rows(joined_rows(label_cells(finding), resource_cells(finding, target)), counter_cells(finding)));
  }
  return table.text();
}

std::string timed_table(const std::vector<Finding>& findings, const Target& target) {
  TextTable table(3);
  table.add(joined_rows({"candidate", "verdict", "shape", "median us", "of default"}, resource_headings()));
  for (const Finding& finding : findings) {
    // These would bury the others, since each bucket has several.
    if (finding.verdict == Verdict::kSamePlan) continue;
    Row label = label_cells(finding);
    Row resources = resource_cells(finding, target);
    if (finding.times.empty()) table.add(joined_rows(joined_rows(label, {"-", "-", "-"}), resources));
    for (const auto& [shape, seconds, default_seconds] : finding.times) {
      const Row time = {shape, formatted("{:.1f}", seconds * 1e6), ratio_text(seconds, default_seconds)};
      table.add(joined_rows(joined_rows(std::exchange(label, {"", ""}), time), std::exchange(resources, {})));
    }
  }
  return table.text();
}

}  // namespace

void Finding::set_wrong(std::string reason) {
  verdict = Verdict::kWrong;
  fault = std::move(reason);
}

JsonObject finding_json(const Finding& finding, const Target& target) {
  JsonObject json;
  json.set("knob", finding.knob).set("name", finding.candidate).set("default", finding.is_default);
  json.set("verdict", verdict_text(finding.verdict));
  if (!finding.sizes.empty()) json.set("bucket", finding.sizes);
  if (!finding.fault.empty()) json.set("fault", finding.fault);
  if (const auto& launch = finding.kernel) {
    json.set("kernel", kernel_json(launch->kernel).set("blocks_per_sm", blocks_per_sm(*launch, target)));
  }
  if (finding.counters) json.set("counters", counters_json(*finding.counters));
  std::vector<JsonObject> times;
  for (const auto& [shape, seconds, default_seconds] : finding.times) {
    times.emplace_back().set("shape", shape).set("median_us", seconds * 1e6).set("default_us", default_seconds * 1e6);
  }
  if (!times.empty()) json.set("times", times);
  return json;
}

std::string findings_table(const std::vector<Finding>& findings, const Target& target, bool timed) {
  return timed ? timed_table(findings, target) : counted_table(findings, target);
}

}  // namespace kernelgen::cli
