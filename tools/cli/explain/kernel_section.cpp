#include "tools/cli/explain/kernel_section.h"

#include <future>
#include <optional>

#include "support/error.h"
#include "tools/cli/common_options.h"
#include "tools/cli/descriptions.h"
#include "tools/cli/explain/occupancy.h"

namespace kernelgen::cli {
namespace {

struct KernelFacts {
  const GeneratedKernel& generated;
  std::string key;
  std::optional<int> registers;
  std::optional<int> spill_bytes;
  int shared_bytes;
  std::string why_unknown;

  Occupancy occupancy(const Target& target) const {
    return occupancy_of({generated.threads, shared_bytes, registers}, target);
  }
};

KernelFacts facts_of(const GeneratedKernel& kernel, KernelCache& cache, const Target& target, int driver_version) {
  KernelFacts facts{kernel, kernel_key(kernel.source, target).hex(), {}, {}, kernel.shared_bytes};
  try {
    const KernelResources resources = cache.obtain(kernel.source, target, driver_version).kernel->resources;
    facts.registers = resources.registers;
    facts.spill_bytes = resources.spill_bytes;
    facts.shared_bytes += resources.static_shared_bytes;
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kNotCached && error.kind() != ErrorKind::kUnavailable) throw;
    facts.why_unknown = error.kind() == ErrorKind::kNotCached ? "compiling is switched off"
                                                              : "no usable NVRTC (see `kernelgen doctor`)";
  }
  return facts;
}

std::vector<KernelFacts> facts_of(const CommonOptions& common, const std::vector<GeneratedKernel>& kernels,
                                  const Target& target) {
  Engine engine(engine_options(common, &target));
  const int driver_version = driver_version_for(common, target);
  std::vector<std::future<KernelFacts>> pending;
  for (const GeneratedKernel& kernel : kernels) {
    pending.push_back(std::async([&] { return facts_of(kernel, engine.kernels(), target, driver_version); }));
  }
  std::vector<KernelFacts> all;
  for (std::future<KernelFacts>& facts : pending) all.push_back(facts.get());
  return all;
}

JsonObject json_of(const Occupancy& occupancy) {
  return JsonObject()
      .set("blocks", occupancy.blocks())
      .set("warps", occupancy.warps())
      .set("by_registers", occupancy.by_registers)
      .set("by_shared_memory", occupancy.by_shared_memory)
      .set("by_threads", occupancy.by_threads)
      .set("limited_by", occupancy.limiting_resources());
}

JsonObject json_of(const KernelFacts& facts, const Target& target) {
  return JsonObject()
      .set("name", facts.generated.source.name)
      .set("key", facts.key)
      .set("tiles", facts.generated.tiles)
      .set("threads", facts.generated.threads)
      .set("registers", facts.registers)
      .set("spill_bytes", facts.spill_bytes)
      .set("shared_bytes", facts.shared_bytes)
      .set("occupancy", json_of(facts.occupancy(target)));
}

std::string resources_text(const KernelFacts& facts) {
  const std::string shared = bytes_text(facts.shared_bytes);
  if (!facts.registers) {
    return formatted("{} threads, registers and spills unknown, {} of dynamic shared memory", facts.generated.threads,
                     shared);
  }
  return formatted("{} threads, {} registers, {} spilled, {} of shared memory", facts.generated.threads,
                   *facts.registers, bytes_text(*facts.spill_bytes), shared);
}

std::string text_of(const KernelFacts& facts, const Target& target) {
  const Occupancy occupancy = facts.occupancy(target);
  const std::string resident =
      formatted("{}{} ({}) an SM, limited by {}", facts.registers ? "" : "at most ",
                counted(occupancy.blocks(), "block", "blocks"), counted(occupancy.warps(), "warp", "warps"),
                joined(occupancy.limiting_resources(), " and "));
  const std::string room = formatted("{} by registers, {} by shared memory, {} by threads",
                                     facts.registers ? std::to_string(*occupancy.by_registers) : "unknown",
                                     occupancy.by_shared_memory, occupancy.by_threads);
  TextTable table(2);
  if (!facts.generated.tiles.empty()) table.add({"tiles", facts.generated.tiles});
  table.add({"resources", resources_text(facts)}).add({"occupancy", resident}).add({"blocks that fit", room});
  return formatted("{}  {}\n{}", facts.generated.source.name, short_key(facts.key), indented(table.text()));
}

}  // namespace

void add_kernels(Report& report, const CommonOptions& common, const std::vector<GeneratedKernel>& kernels,
                 const Target& target) {
  std::vector<JsonObject> list;
  std::string text;
  std::string why_unknown;
  for (const KernelFacts& facts : facts_of(common, kernels, target)) {
    list.push_back(json_of(facts, target));
    text += text_of(facts, target);
    if (!facts.registers) why_unknown = facts.why_unknown;
  }
  if (!why_unknown.empty()) {
    text += formatted("Registers are unknown where a kernel is not cached: {}.\n", why_unknown);
  }
  report.json.set("kernels", list);
  report.text += formatted("\nKernels for {}\n{}", target.name, indented(text));
}

}  // namespace kernelgen::cli
