#include "runtime/sim/program/program.h"

#include <algorithm>
#include <cstdlib>

#include "runtime/sim/fault.h"
#include "runtime/sim/isa/decoder.h"
#include "runtime/sim/program/register_allocation.h"
#include "runtime/sim/program/symbols.h"
#include "runtime/sim/program/wgmma_registers.h"
#include "support/target.h"

namespace kernelgen::sim {
namespace {

// The simulator stands in for a GPU that loads cubins, so a cubin's rules hold rather than PTX's looser ones.
const Target& runnable_target(std::string_view name, int device_capability) {
  for (const Target& target : all_targets()) {
    if (target.name == name && target.runs_on(device_capability)) return target;
  }
  fault(CUDA_ERROR_NO_BINARY_FOR_GPU, "the module is for {}, which a device of compute capability {}.{} cannot run",
        name, device_capability / 10, device_capability % 10);
}

std::vector<ModuleVariable> allocate_variables(const ModuleSyntax& module) {
  std::vector<ModuleVariable> variables;
  for (const Variable& variable : module.variables) {
    if (variable.space == Space::kShared) continue;
    auto storage = std::make_shared<std::vector<std::byte>>(variable.bytes + variable.alignment);
    std::byte* start = host_pointer(round_up(device_address(storage->data()), variable.alignment));
    std::memcpy(start, variable.initial_bytes.data(), variable.initial_bytes.size());
    variables.push_back(
        {std::string(variable.name), {start, variable.bytes}, variable.space == Space::kGlobal, std::move(storage)});
  }
  return variables;
}

// ptxas gives a kernel with setmaxnreg all the registers that its directives allow. They come in eights.
std::optional<U32> starting_registers(const KernelSyntax& kernel) {
  constexpr U64 kRegistersPerSm = 65536;
  constexpr U64 kMostPerThread = 256;
  if (kernel.max_registers) return std::min(round_up(*kernel.max_registers, 8), kMostPerThread);
  const std::optional<Extent> block = kernel.required_threads ? kernel.required_threads : kernel.max_threads;
  if (!block) return std::nullopt;
  const U64 threads = std::max<U64>(round_up(volume(*block), kWarpSize) * kernel.min_blocks, 1);
  return std::min(kRegistersPerSm / threads / 8 * 8, kMostPerThread);
}

void translate(const ModuleSyntax& module, const KernelSyntax& kernel, const Target& target, Program& program) {
  Symbols symbols(module, kernel, program);
  for (const Statement& statement : kernel.statements) {
    program.code.push_back(decode(statement, symbols, target));
    program.is_asynchronous |= program.code.back().role >= Role::kAsynchronous;
    program.origins.push_back({statement.opcode, statement.line, statement.location});
  }
  watch_wgmma_registers(symbols.values(), program);
  const std::vector<BasicBlock> blocks = find_basic_blocks(program.code);
  rank_instructions(blocks, program.code);
  program.registers = allocate_registers(symbols.values(), blocks, program.code);
}

}  // namespace

bool use_avx2() {
#ifdef __x86_64__
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("bmi2") &&
         std::getenv("KERNELGEN_SIM_PORTABLE") == nullptr;
#else
  return false;
#endif
}

std::string Program::describe(U32 instruction) const {
  const Origin& origin = origins[instruction];
  const std::string source = sources->describe(origin.location);
  return formatted("{} (PTX line {}){}{}", origin.opcode, origin.ptx_line, source.empty() ? "" : " at ", source);
}

std::vector<Program> load_ptx(std::string_view text, int device_capability) {
  ModuleSyntax module = parse_ptx(text);
  const Target& target = runnable_target(module.target, device_capability);
  const auto sources = std::make_shared<const SourceMap>(std::move(module.sources));
  const std::vector<ModuleVariable> variables = allocate_variables(module);
  std::vector<Program> programs;
  for (const KernelSyntax& kernel : module.kernels) {
    programs.push_back({.name = std::string(kernel.name),
                        .sources = sources,
                        .variables = variables,
                        .max_threads = kernel.max_threads,
                        .required_threads = kernel.required_threads,
                        .starting_registers = starting_registers(kernel)});
    translate(module, kernel, target, programs.back());
  }
  return programs;
}

}  // namespace kernelgen::sim
