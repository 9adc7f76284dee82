#include "tools/tracer/block.h"

#include <algorithm>
#include <optional>

#include "support/error.h"
#include "tools/tracer/accesses.h"

namespace kernelgen::tracer {
namespace {

constexpr int kStepsPerTurn = 1 << 14;  // a warp may be polling for another's work
constexpr double kMostInstructions = 40e6;
constexpr int kInstructionBytes = 16;

class Block {
 public:
  Block(const Launch& launch, U64 index, GlobalMemory& memory)
      : launch_(launch), index_(index), events_(now_, launch.warps), accesses_(now_, events_, launch, memory) {
    now_.trace.warps.resize(launch.warps);
    now_.trace.work.read_bytes.resize(memory.tensors().size());
    now_.trace.work.written_bytes.resize(memory.tensors().size());
    warps_.reserve(launch.warps);
    for (int warp = 0; warp < launch.warps; ++warp) warps_.push_back({Registers(launch.code), warp});
  }

  // Empty if the block has more instructions than that.
  std::optional<Trace> run(double most_instructions) {
    const double& instructions = now_.trace.work.instructions;
    while (events_.live_warps() != 0) {
      const double before = instructions;
      for (RunningWarp& warp : warps_) {
        now_.warp = &warp;
        for (int count = 0; count < kStepsPerTurn && warp.live != 0 && advance(); ++count) {
          if (instructions > most_instructions) return std::nullopt;
        }
      }
      if (instructions == before) refuse("block {} is deadlocked{}", index_, whereabouts());
    }
    now_.trace.is_blind = now_.trace.is_blind && now_.trace.work.busy_blocks == 0;
    return std::move(now_.trace);
  }

 private:
  std::string whereabouts() const {
    std::string text;
    for (const RunningWarp& warp : warps_) {
      if (warp.live != 0)
        text += formatted("; warp {} waits at {:#x}", warp.index, warp.paths[0].instruction * kInstructionBytes);
    }
    return text;
  }

  // Runs one instruction, unless the warp must wait. Lanes that diverged go in the order of their addresses.
  bool advance() {
    std::vector<Path>& paths = now_.warp->paths;
    if (paths.size() == 1) return run_path(0);
    std::ranges::sort(paths, {}, &Path::instruction);
    for (std::size_t at = paths.size() - 1; at > 0; --at) {
      if (paths[at].instruction != paths[at - 1].instruction) continue;
      paths[at - 1].lanes |= paths[at].lanes;
      paths.erase(paths.begin() + static_cast<std::ptrdiff_t>(at));
    }
    bool is_blocked = false;
    for (std::size_t at = 0; at < paths.size(); ++at) {
      if ((awaited_lanes(paths[at]) & now_.warp->live & ~paths[at].lanes) != 0) continue;
      if (run_path(at)) return true;
      is_blocked = true;
    }
    return !is_blocked && run_path(0);
  }

  Mask awaited_lanes(const Path& path) {
    const Instruction& in = launch_.code.instructions.at(path.instruction);
    if (in.op == Op::kBarrier || in.op == Op::kBranchIfConverged) return kAllLanes;
    if (in.op != Op::kConverge) return 0;
    if (in.values.empty()) return kAllLanes;
    const Mask named = now_.row(in.values[0])[first_of(path.lanes)];
    return in.values[0].inverted ? ~named : named;
  }

  bool run_path(std::size_t at) {
    const Path path = now_.warp->paths[at];
    const Instruction& in = launch_.code.instructions.at(path.instruction);
    const Mask lanes = path.lanes & now_.registers().truth(in.condition);
    now_.step = {.instruction = path.instruction, .is_skipped = lanes == 0};
    try {
      if (in.op == Op::kUnknown && lanes != 0) refuse("the tracer does not know this instruction");
      if (lanes != 0 && in.only_computes()) compute(in, now_.registers(), lanes);
      if (lanes != 0 && !in.only_computes() && !in.steers() && !act(in, lanes)) return false;
    } catch (const Error& error) {
      refuse("{} {} at {:#x}: {}", in.opcode, in.operands, path.instruction * kInstructionBytes, error.what());
    }
    now_.trace.warps[now_.warp->index].push_back(now_.step);
    ++now_.trace.work.instructions;
    if (lanes != 0 && in.flops != 0) {
      now_.trace.work.flops += in.flops;
      now_.trace.work.fp8_flops += in.opcode[0] == 'Q' ? in.flops : 0;
      now_.trace.work.busy_blocks = 1;
    }
    ++now_.warp->paths[at].instruction;
    if (lanes != 0 && in.steers()) steer(in, at, lanes);
    return true;
  }

  void steer(const Instruction& in, std::size_t at, Mask lanes) {
    std::vector<Path>& paths = now_.warp->paths;
    if (!in.predicates.empty()) lanes &= now_.registers().truth(in.predicates[0]);
    if (lanes == 0 || in.op == Op::kConverge) return;
    if (in.op == Op::kMarkLanes) return now_.registers().fill(in.values[0].row, lanes, kAllLanes);
    if (in.op == Op::kBreak)
      return now_.registers().fill(in.values[0].row, now_.row(in.values[0])[0] & ~lanes, kAllLanes);
    if (in.is(kAny)) lanes = paths[at].lanes;
    if (in.op == Op::kExit) {
      now_.warp->live &= ~lanes;
      if (now_.warp->live == 0) events_.warp_exited();
    } else {
      const U32 target = in.op == Op::kReturn ? now_.row(in.values[0])[first_of(lanes)] / kInstructionBytes : in.target;
      paths.push_back({target, lanes});
    }
    paths[at].lanes &= ~lanes;
    if (paths[at].lanes == 0) paths.erase(paths.begin() + static_cast<std::ptrdiff_t>(at));
  }

  // False if the warp must wait.
  bool act(const Instruction& in, Mask lanes) {
    switch (in.op) {
        // clang-format off
      case Op::kWaitMbarrier: return events_.wait_for_mbarrier(in, lanes);
      case Op::kBarrier: return events_.meet_at_barrier(in, lanes);
      case Op::kSpecial: read_special(in, lanes); break;
      case Op::kLoadConstant: accesses_.load_constant(in, lanes); break;
      case Op::kLoadShared: case Op::kStoreShared: case Op::kLocal: accesses_.load_or_store(in, lanes); break;
      case Op::kAtomicShared: accesses_.update_shared(in, lanes); break;
      case Op::kMatrixShared: accesses_.move_matrices(in); break;
      case Op::kLoadGlobal: case Op::kAtomicGlobal: accesses_.load_global(in, lanes); break;
      case Op::kStoreGlobal: accesses_.store_global(in, lanes); break;
      case Op::kCopy: accesses_.copy(in, lanes); break;
      case Op::kPrefetch: accesses_.prefetch(in, lanes); break;
      case Op::kBulkLoad: case Op::kBulkStore: case Op::kBulkPrefetch: accesses_.copy_in_bulk(in); break;
      case Op::kWgmma: events_.start_wgmma(in); break;
      case Op::kWaitWgmma: events_.wait_for_wgmmas(in); break;
      case Op::kInitMbarrier: events_.init_mbarrier(in); break;
      case Op::kArrive: case Op::kArriveAfterCopies: events_.arrive(in, lanes); break;
      case Op::kBarrierResult: events_.read_barrier_result(in, lanes); break;
      default: break;
        // clang-format on
    }
    return true;
  }

  U32 special_register(std::string_view name, int lane) const {
    const auto [width, height, depth] = launch_.grid;
    const Mask below = bit(lane) - 1;
    const std::pair<std::string_view, U64> known[] = {{"TID.X", now_.warp->index * kWarpSize + lane},
                                                      {"TID.Y", 0},
                                                      {"TID.Z", 0},
                                                      {"LANEID", lane},
                                                      {"CTAID.X", index_ % width},
                                                      {"CTAID.Y", index_ / width % height},
                                                      {"CTAID.Z", index_ / width / height},
                                                      {"CgaCtaId", 0},
                                                      {"SWINHI", 0},
                                                      {"EQMASK", bit(lane)},
                                                      {"LTMASK", below},
                                                      {"LEMASK", below | bit(lane)},
                                                      {"GTMASK", ~below << 1},
                                                      {"GEMASK", ~below}};
    for (const auto& [each, value] : known) {
      if (each == name) return static_cast<U32>(value);
    }
    refuse("the tracer does not know this register");
  }

  void read_special(const Instruction& in, Mask lanes) {
    const std::string_view name = std::string_view(in.operands).substr(in.operands.find("SR_") + 3);
    Row values;
    for (int lane = 0; lane < kWarpSize; ++lane) values[lane] = special_register(name, lane);
    now_.registers().write(in.values[0].row, values, lanes);
  }

  const Launch& launch_;
  U64 index_;
  Running now_;
  Events events_;
  Accesses accesses_;
  std::vector<RunningWarp> warps_;
};

}  // namespace

void Work::add(const Work& other, double times) {
  instructions += times * other.instructions;
  flops += times * other.flops;
  fp8_flops += times * other.fp8_flops;
  busy_blocks += times * other.busy_blocks;
  read_bytes.resize(other.read_bytes.size());
  written_bytes.resize(other.written_bytes.size());
  for (std::size_t tensor = 0; tensor < read_bytes.size(); ++tensor) {
    read_bytes[tensor] += times * other.read_bytes[tensor];
    written_bytes[tensor] += times * other.written_bytes[tensor];
  }
}

Trace trace_block(const Launch& launch, U64 block, GlobalMemory& memory) {
  std::optional<Trace> trace = Block(launch, block, memory).run(kMostInstructions);
  if (!trace)
    refuse("block {} runs over {:.0f} instructions, which is the most that can be traced", block, kMostInstructions);
  return std::move(*trace);
}

bool ends_within(double instructions, const Launch& launch, U64 block, GlobalMemory& memory) {
  return Block(launch, block, memory).run(instructions).has_value();
}

}  // namespace kernelgen::tracer
