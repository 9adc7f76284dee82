#include "tools/cli/descriptions.h"

namespace kernelgen::cli {

std::string origin_text(KernelOrigin origin) {
  if (origin == KernelOrigin::kCompiled) return "compiled";
  return origin == KernelOrigin::kDisk ? "disk" : "memory";
}

std::string short_key(std::string_view hex) { return std::string(hex.substr(0, 12)); }

JsonObject kernel_json(const KernelReport& report) {
  const CompiledKernel& kernel = *report.kernel;
  return JsonObject()
      .set("name", kernel.name)
      .set("key", kernel.key.hex())
      .set("arch", kernel.target->name)
      .set("origin", origin_text(report.origin))
      .set("registers", kernel.resources.registers)
      .set("spill_bytes", kernel.resources.spill_bytes)
      .set("shared_bytes", report.shared_bytes);
}

TextTable kernel_table() {
  return TextTable(4).add({"kernel", "arch", "key", "origin", "registers", "spills", "shared"});
}

TextTable::Row kernel_row(const KernelReport& report) {
  const CompiledKernel& kernel = *report.kernel;
  return {kernel.name,
          std::string(kernel.target->name),
          short_key(kernel.key.hex()),
          origin_text(report.origin),
          count_text(kernel.resources.registers),
          bytes_text(kernel.resources.spill_bytes),
          bytes_text(report.shared_bytes)};
}

JsonObject counters_json(const sim::Counters& counters) {
  return JsonObject()
      .set("launches", counters.launches)
      .set("warp_instructions", counters.warp_instructions)
      .set("mma_flops", counters.mma_flops)
      .set("global_read_bytes", counters.global_read_bytes)
      .set("global_write_bytes", counters.global_write_bytes)
      .set("shared_wavefronts", counters.shared_wavefronts)
      .set("ideal_shared_wavefronts", counters.ideal_shared_wavefronts)
      .set("mma_blocks", counters.mma_blocks);
}

}  // namespace kernelgen::cli
