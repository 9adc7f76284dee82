#pragma once

#include <memory>
#include <string>
#include <vector>

#include "runtime/sim/program/instruction.h"
#include "runtime/sim/program/special_registers.h"

namespace kernelgen::sim {

class SourceMap;
struct WatchedInstruction;

// Shared addresses start here, as they do behind a GPU's reserved bytes, so that a null address is out of bounds.
inline constexpr U32 kSharedBase = 1024;

// The first rows of a register file hold operands for lanes that meet at different instructions.
inline constexpr U32 kScratchOperands = 8;

// Something that an operand can name.
struct Value {
  Operand place;
  std::optional<U64> constant;
  const SpecialRegister* special = nullptr;

  bool is_variable() const { return !constant && special == nullptr; }
};

struct RegisterLayout {
  U32 rows = 0;
  std::vector<Value> constants;
  std::vector<Value> specials;
  std::vector<Operand> poisoned;  // the registers that some path reads before it writes them
};

// A module's .global or .const variable.
struct ModuleVariable {
  std::string name;
  std::span<std::byte> bytes;
  bool writable;
  std::shared_ptr<std::vector<std::byte>> storage;
};

// One kernel, decoded and ready to run.
struct Program {
  struct Origin {
    std::string opcode;
    int ptx_line;
    int location;
  };
  struct Parameter {
    U64 offset;
    U64 bytes;
    U64 alignment;
  };

  std::string name;
  std::vector<Instruction> code;
  std::vector<Origin> origins;  // one an instruction
  std::shared_ptr<const SourceMap> sources;
  RegisterLayout registers;
  std::vector<Parameter> parameters;
  std::vector<ModuleVariable> variables;
  U64 parameter_bytes = 0;
  U64 local_bytes = 0;
  U64 static_shared_bytes = 0;  // with the padding that aligns dynamic shared memory
  std::optional<Extent> max_threads;
  std::optional<Extent> required_threads;
  std::optional<U32> starting_registers;  // of a thread, if the kernel's directives tell
  bool is_asynchronous = false;           // it has wgmma, mbarriers or bulk copies
  U32 wgmma_registers = 0;
  std::vector<std::shared_ptr<const WatchedInstruction>> watched;  // that actions point at

  // "ld.shared.f32 (PTX line 90) at tile.cuh:12, inlined at prefill.cuh:80"
  std::string describe(U32 instruction) const;
};

// Parses and decodes every kernel, for a device of this compute capability.
std::vector<Program> load_ptx(std::string_view text, int device_capability);

}  // namespace kernelgen::sim
