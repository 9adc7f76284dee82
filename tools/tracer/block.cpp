#include "tools/tracer/block.h"

#include <algorithm>
#include <map>
#include <utility>

#include "support/error.h"

namespace kernelgen::tracer {
namespace {

constexpr U32 kSharedBytes = 256 << 10;
constexpr U32 kLocalBytes = 4 << 10;
constexpr int kStepsPerTurn = 1 << 14;  // a warp may be polling for another's work
constexpr double kMostSteps = 40e6;
constexpr int kInstructionBytes = 16;

// Lanes at the same instruction.
struct Path {
  U32 instruction;
  Mask lanes;
};

struct Warp {
  Registers registers;
  int index;
  std::vector<Path> paths{{0, kAllLanes}};
  Mask live = kAllLanes;
  std::vector<U32> wgmma_groups;
  U32 awaited_round = 0;  // of a barrier
  U32 barrier_result = 0;
  std::vector<std::byte> local;
};

struct Mbarrier {
  int count = 0;
  int pending = 0;
  S64 transactions = 0;
  U32 parity = 0;
  U32 event = 0;
  U32 last_event = 0;
};

struct Barrier {
  U32 event = 0;
  int arrived = 0;
  int expected = 0;  // or 0 for all live warps
  U32 votes = 0;
};

class Block {
 public:
  Block(const Launch& launch, U64 index, GlobalMemory& memory)
      : launch_(launch), index_(index), memory_(memory), caches_(launch.l1_bytes), live_warps_(launch.warps) {
    trace_.warps.resize(launch.warps);
    trace_.work.read_bytes.resize(memory.tensors().size());
    trace_.work.written_bytes.resize(memory.tensors().size());
    warps_.reserve(launch.warps);
    for (int warp = 0; warp < launch.warps; ++warp) warps_.push_back({Registers(launch.code), warp});
  }

  Trace run() {
    while (live_warps_ != 0) {
      const double before = trace_.work.instructions;
      for (Warp& warp : warps_) {
        warp_ = &warp;
        for (int count = 0; count < kStepsPerTurn && warp.live != 0 && advance();) ++count;
      }
      if (trace_.work.instructions == before) refuse("block {} is deadlocked{}", index_, whereabouts());
      if (trace_.work.instructions > kMostSteps) refuse("block {} runs over {} instructions", index_, kMostSteps);
    }
    trace_.is_blind = trace_.is_blind && trace_.work.busy_blocks == 0;
    return std::move(trace_);
  }

 private:
  Registers& registers() { return warp_->registers; }
  const Row& row(const Value& value) { return registers()[value.row]; }

  std::string whereabouts() const {
    std::string text;
    for (const Warp& warp : warps_) {
      if (warp.live != 0)
        text += formatted("; warp {} waits at {:#x}", warp.index, warp.paths[0].instruction * kInstructionBytes);
    }
    return text;
  }

  // Runs one instruction, unless the warp must wait. Lanes that diverged go in the order of their addresses.
  bool advance() {
    std::vector<Path>& paths = warp_->paths;
    if (paths.size() == 1) return run_path(0);
    std::ranges::sort(paths, {}, &Path::instruction);
    for (std::size_t at = paths.size() - 1; at > 0; --at) {
      if (paths[at].instruction != paths[at - 1].instruction) continue;
      paths[at - 1].lanes |= paths[at].lanes;
      paths.erase(paths.begin() + static_cast<std::ptrdiff_t>(at));
    }
    bool is_blocked = false;
    for (std::size_t at = 0; at < paths.size(); ++at) {
      if ((awaited_lanes(paths[at]) & warp_->live & ~paths[at].lanes) != 0) continue;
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
    const Mask named = row(in.values[0])[first_of(path.lanes)];
    return in.values[0].inverted ? ~named : named;
  }

  bool run_path(std::size_t at) {
    const Path path = warp_->paths[at];
    const Instruction& in = launch_.code.instructions.at(path.instruction);
    const Mask lanes = path.lanes & registers().truth(in.condition);
    step_ = {.instruction = path.instruction, .is_skipped = lanes == 0};
    try {
      if (in.op == Op::kUnknown && lanes != 0) refuse("the tracer does not know this instruction");
      if (lanes != 0 && in.only_computes()) compute(in, registers(), lanes);
      if (lanes != 0 && !in.only_computes() && !in.steers() && !act(in, lanes)) return false;
    } catch (const Error& error) {
      refuse("{} {} at {:#x}: {}", in.opcode, in.operands, path.instruction * kInstructionBytes, error.what());
    }
    trace_.warps[warp_->index].push_back(step_);
    ++trace_.work.instructions;
    if (lanes != 0 && in.flops != 0) {
      trace_.work.flops += in.flops;
      trace_.work.fp8_flops += in.opcode[0] == 'Q' ? in.flops : 0;
      trace_.work.busy_blocks = 1;
    }
    ++warp_->paths[at].instruction;
    if (lanes != 0 && in.steers()) steer(in, at, lanes);
    return true;
  }

  void steer(const Instruction& in, std::size_t at, Mask lanes) {
    std::vector<Path>& paths = warp_->paths;
    if (!in.predicates.empty()) lanes &= registers().truth(in.predicates[0]);
    if (lanes == 0 || in.op == Op::kConverge) return;
    if (in.op == Op::kMarkLanes) return registers().fill(in.values[0].row, lanes, kAllLanes);
    if (in.op == Op::kBreak) return registers().fill(in.values[0].row, row(in.values[0])[0] & ~lanes, kAllLanes);
    if (in.is(kAny)) lanes = paths[at].lanes;
    if (in.op == Op::kExit) {
      warp_->live &= ~lanes;
      if (warp_->live == 0) --live_warps_;
      for (auto& [number, barrier] : barriers_) end_round_if_due(barrier);
    } else {
      const U32 target = in.op == Op::kReturn ? row(in.values[0])[first_of(lanes)] / kInstructionBytes : in.target;
      paths.push_back({target, lanes});
    }
    paths[at].lanes &= ~lanes;
    if (paths[at].lanes == 0) paths.erase(paths.begin() + static_cast<std::ptrdiff_t>(at));
  }

  // False if the warp must wait.
  bool act(const Instruction& in, Mask lanes) {
    switch (in.op) {
        // clang-format off
      case Op::kWaitMbarrier: return wait_for_mbarrier(in, lanes);
      case Op::kBarrier: return meet_at_barrier(in, lanes);
      case Op::kSpecial: read_special(in, lanes); break;
      case Op::kLoadConstant: load_constant(in, lanes); break;
      case Op::kLoadShared: case Op::kStoreShared: case Op::kLocal: load_or_store(in, lanes); break;
      case Op::kAtomicShared: update_shared(in, lanes); break;
      case Op::kMatrixShared: move_matrices(in); break;
      case Op::kLoadGlobal: case Op::kAtomicGlobal: load_global(in, lanes); break;
      case Op::kStoreGlobal: store_global(in, lanes); break;
      case Op::kCopy: copy(in, lanes); break;
      case Op::kPrefetch: prefetch(in, lanes); break;
      case Op::kBulkLoad: case Op::kBulkStore: case Op::kBulkPrefetch: copy_in_bulk(in); break;
      case Op::kWgmma: start_wgmma(in); break;
      case Op::kWaitWgmma: wait_for_wgmmas(in); break;
      case Op::kInitMbarrier: init_mbarrier(in); break;
      case Op::kArrive: case Op::kArriveAfterCopies: arrive(in, lanes); break;
      case Op::kBarrierResult: read_barrier_result(in, lanes); break;
      default: break;
        // clang-format on
    }
    return true;
  }

  void read_special(const Instruction& in, Mask lanes) {
    const std::string name = in.operands.substr(in.operands.find("SR_") + 3);
    const auto [width, height, depth] = launch_.grid;
    Row values{};
    if (name.starts_with("CTAID"))
      values.fill(name.back() == 'X'   ? index_ % width
                  : name.back() == 'Y' ? index_ / width % height
                                       : index_ / width / height);
    for (int lane = 0; lane < kWarpSize; ++lane) {
      if (name == "TID.X") values[lane] = warp_->index * kWarpSize + lane;
      if (name == "LANEID") values[lane] = lane;
      if (!name.ends_with("MASK")) continue;
      const Mask below = bit(lane) - 1;
      values[lane] = (name[0] == 'L' ? below : name[0] == 'G' ? ~below << 1 : 0) | (name[1] != 'T' ? bit(lane) : 0);
    }
    registers().write(in.values[0].row, values, lanes);
  }

  Row offsets(const Address& address) {
    const Row& base = row(address.base);
    const U32 rest = row(address.uniform)[0] + static_cast<U32>(address.offset);
    Row result;
    for (int lane = 0; lane < kWarpSize; ++lane) result[lane] = (base[lane] * address.scale + rest) % kSharedBytes;
    return result;
  }

  Addresses pointers(const Address& address) {
    const U64 rest = registers().pair(address.uniform, 0) + address.offset;
    const Value base{address.base.row, address.narrow ? kZeroRow : address.base.high};
    Addresses result;
    for (int lane = 0; lane < kWarpSize; ++lane) result[lane] = registers().pair(base, lane) + rest;
    return result;
  }

  // word_at(lane, offset) gives the bytes at that offset from a lane's address.
  template <class WordAt>
  void load_words(const Instruction& in, Mask lanes, WordAt word_at) {
    const int unused = in.bytes < 4 ? 32 - 8 * in.bytes : 0;
    for (int offset = 0; offset < in.bytes; offset += 4) {
      Row words{};
      for (const int lane : Members(in.is_uniform ? kAllLanes : lanes)) {
        const U32 top = word_at(lane, offset) << unused;
        words[lane] = in.is(kSignExtended) ? static_cast<U32>(static_cast<S32>(top) >> unused) : top >> unused;
      }
      registers().write(in.values[0].row + offset / 4, words, lanes);
    }
  }

  const Row& stored_words(const Instruction& in, int offset) {
    const int first = in.values[0].row;
    return registers()[first == kZeroRow ? first : first + offset / 4];
  }

  void load_constant(const Instruction& in, Mask lanes) {
    const Row places = offsets(in.addresses[0]);
    load_words(in, lanes, [&](int lane, int offset) { return launch_.code.bank_word(places[lane] + offset); });
  }

  void load_or_store(const Instruction& in, Mask lanes) {
    Row places = offsets(in.addresses[0]);
    std::byte* bytes = shared_.data();
    const bool loads = in.opcode[0] == 'L';
    if (in.op == Op::kLocal) {
      warp_->local.resize(kWarpSize * kLocalBytes + 16);
      bytes = warp_->local.data();
      for (int lane = 0; lane < kWarpSize; ++lane) places[lane] = places[lane] % kLocalBytes + lane * kLocalBytes;
      step_.footprint.wavefronts = (in.bytes + 3) / 4;
    } else {
      step_.footprint.wavefronts = shared_wavefronts(places, lanes, in.bytes, loads);
    }
    if (loads) {
      return load_words(in, lanes, [&](int lane, int offset) {
        U32 word;
        std::memcpy(&word, bytes + places[lane] + offset, sizeof(word));
        return word;
      });
    }
    for (int offset = 0; offset < in.bytes; offset += 4) {
      const Row& words = stored_words(in, offset);
      for (const int lane : Members(lanes)) {
        std::byte* place = bytes + places[lane] + offset;
        in.bytes >= 4 ? std::memcpy(place, &words[lane], 4) : std::memcpy(place, &words[lane], in.bytes);
      }
    }
  }

  void update_shared(const Instruction& in, Mask lanes) {
    const Row places = offsets(in.addresses[0]);
    step_.footprint.wavefronts = 2 * shared_wavefronts(places, lanes, 4, false);
    load_words(in, lanes, [&](int lane, int) {
      U32 old;
      std::memcpy(&old, &shared_[places[lane]], sizeof(old));
      const U32 operand = in.values.size() > 1 ? row(in.values[1])[lane] : 1;
      const U32 updated = in.is(kOr) ? old | operand : old + operand;
      std::memcpy(&shared_[places[lane]], &updated, sizeof(updated));
      return old;
    });
  }

  void move_matrices(const Instruction& in) {
    const int matrices = in.opcode.ends_with(".4") ? 4 : in.opcode.ends_with(".2") ? 2 : 1;
    step_.footprint.wavefronts = shared_wavefronts(offsets(in.addresses[0]), sim::low_bits(8 * matrices), 16, false);
    if (in.opcode[0] == 'L') registers().clear(in.values[0].row, matrices, kAllLanes);
  }

  void count_read(const Instruction& in, const Addresses& addresses, Mask lanes) {
    step_.tensor = memory_.tensor_at(addresses[first_of(lanes)]);
    step_.event = in.is(kBypassesL1) ? 0 : trace_.fetches++;
    step_.footprint = caches_.access(addresses, lanes, in.bytes, step_.event);
    trace_.work.read_bytes[step_.tensor] += step_.footprint.sectors * kSectorBytes;
  }

  // An atomic finds the value that the tensor had.
  void load_global(const Instruction& in, Mask lanes) {
    if (!in.predicates.empty() && in.op == Op::kLoadGlobal) lanes &= registers().truth(in.predicates.back());
    if (lanes == 0) return;
    const Addresses addresses = pointers(in.addresses[0]);
    count_read(in, addresses, lanes);
    if (memory_.holds_only_zeros(step_.tensor)) return registers().clear(in.values[0].row, (in.bytes + 3) / 4, lanes);
    trace_.is_blind |= memory_.is_unknown(addresses[first_of(lanes)]);
    load_words(in, lanes,
               [&](int lane, int offset) { return memory_.load(addresses[lane] + offset, std::min(in.bytes, 4)); });
  }

  void store_global(const Instruction& in, Mask lanes) {
    const Addresses addresses = pointers(in.addresses[0]);
    step_.tensor = memory_.tensor_at(addresses[first_of(lanes)]);
    const Footprint footprint = caches_.access(addresses, lanes, in.bytes, 0);
    step_.footprint = {footprint.wavefronts, footprint.sectors};
    trace_.work.written_bytes[step_.tensor] += footprint.sectors * kSectorBytes;
    trace_.work.busy_blocks = 1;
    if (!memory_.tensors()[step_.tensor].keeps_stores || in.opcode[0] == 'R') return;
    for (int offset = 0; offset < in.bytes; offset += 4) {
      for (const int lane : Members(lanes)) memory_.store(addresses[lane] + offset, stored_words(in, offset)[lane]);
    }
  }

  // Only metadata is worth copying. The predicate tells which lanes read, and the others write zeros.
  void copy(const Instruction& in, Mask lanes) {
    const Row places = offsets(in.addresses[0]);
    const Addresses addresses = pointers(in.addresses[1]);
    const Mask reading = in.predicates.empty() ? lanes : lanes & registers().truth(in.predicates[0]);
    if (reading != 0) count_read(in, addresses, reading);
    step_.footprint.wavefronts =
        std::max<int>(step_.footprint.wavefronts, shared_wavefronts(places, lanes, in.bytes, false));
    if (reading == 0 || memory_.holds_only_zeros(step_.tensor)) return;
    for (const int lane : Members(lanes)) {
      for (int offset = 0; offset < in.bytes; offset += 4) {
        const U32 word = has(reading, lane) ? memory_.load(addresses[lane] + offset, 4) : 0;
        std::memcpy(&shared_[places[lane] + offset], &word, sizeof(word));
      }
    }
  }

  void prefetch(const Instruction& in, Mask lanes) {
    const Addresses addresses = pointers(in.addresses[0]);
    step_.tensor = memory_.tensor_at(addresses[first_of(lanes)]);
    step_.event = trace_.fetches++;
    step_.footprint.wavefronts = caches_.access(addresses, lanes, 1, 0).wavefronts;
    for (const int lane : Members(lanes)) {
      step_.footprint.sectors += caches_.prefetch(addresses[lane] / kLineBytes * kLineBytes, kLineBytes, step_.event);
    }
  }

  // The first operand's registers hold the address in shared memory, the mbarrier of a load, and a box's coordinates.
  std::pair<U64, U32> bulk_range(const Instruction& in) {
    const int first = in.addresses[0].uniform.row;
    if (in.mentions("UBLK")) {
      const U64 address = registers().pair(in.addresses[in.op == Op::kBulkLoad ? 1 : 0].uniform, 0);
      return {address, 16 * (row(in.values[0])[0] & 0xffff)};
    }
    const auto map = std::ranges::find(launch_.maps, row(in.addresses[1].uniform)[0], &TensorMap::offset);
    if (map == launch_.maps.end()) refuse("its tensor map is not in the kernel's argument");
    int coordinate = first + (in.op == Op::kBulkLoad ? 2 : in.op == Op::kBulkStore ? 1 : 0);
    U64 offset = 0;
    for (const U64 stride : map->byte_strides) offset += stride * registers()[coordinate++][0];
    return {map->address + (offset & sim::low_bits(kTensorShift)), map->box_bytes};
  }

  void copy_in_bulk(const Instruction& in) {
    const auto [address, bytes] = bulk_range(in);
    step_.tensor = memory_.tensor_at(address);
    step_.footprint.sectors = (bytes + kSectorBytes - 1) / kSectorBytes;
    if (in.op == Op::kBulkPrefetch) {
      step_.event = trace_.fetches++;
      step_.footprint.sectors = caches_.prefetch(address, bytes, step_.event);
    } else if (in.op == Op::kBulkStore) {
      trace_.work.written_bytes[step_.tensor] += bytes;
      trace_.work.busy_blocks = 1;
    } else {
      trace_.work.read_bytes[step_.tensor] += bytes;
      step_.footprint.follows = caches_.prefetch_of(address);
      step_.footprint.is_prefetched = step_.footprint.follows != 0;
      signal(mbarrier_at(registers()[in.addresses[0].uniform.high][0] % kSharedBytes), 0, -S64{bytes});
    }
  }

  U32 new_event() {
    trace_.signals.push_back(0);
    return trace_.signals.size() - 1;
  }

  // Returns false if the step has it already.
  bool name_event(U32 event) {
    if (step_.event == event) return false;
    if (step_.event != 0) {
      trace_.warps[warp_->index].push_back(step_);
      step_.is_repeated = true;
    }
    step_.event = event;
    return true;
  }

  void start_wgmma(const Instruction& in) {
    const bool accumulates = in.predicates.empty() || registers().truth(in.predicates[0]) != 0;
    if (!accumulates)
      registers().clear(in.values[0].row, std::stoi(in.opcode.substr(in.opcode.find('x') + 1)) / 2, kAllLanes);
    if (!in.operands.ends_with("gsb0")) return;
    warp_->wgmma_groups.push_back(step_.event = new_event());
    ++trace_.signals[step_.event];
  }

  void wait_for_wgmmas(const Instruction& in) {
    const std::size_t left = row(in.values[1])[0], groups = warp_->wgmma_groups.size();
    if (groups > left) step_.event = warp_->wgmma_groups[groups - left - 1];
  }

  // The word holds twice the count's distance from 2^20.
  void init_mbarrier(const Instruction& in) {
    const int count = (1 << 20) - static_cast<int>(row(in.values[1])[0] >> 1 & 0xfffff);
    mbarriers_[offsets(in.addresses[0])[0]] = {.count = count, .pending = count, .event = new_event()};
  }

  Mbarrier& mbarrier_at(U32 offset) {
    const auto found = mbarriers_.find(offset);
    if (found == mbarriers_.end()) refuse("there is no mbarrier at {:#x}", offset);
    return found->second;
  }

  void signal(Mbarrier& mbarrier, int arrivals, S64 transactions) {
    if (name_event(mbarrier.event)) ++trace_.signals[mbarrier.event];
    mbarrier.pending -= arrivals;
    mbarrier.transactions += transactions;
    if (mbarrier.pending != 0 || mbarrier.transactions != 0) return;
    mbarrier = {mbarrier.count, mbarrier.count, 0, mbarrier.parity ^ 1, new_event(), mbarrier.event};
  }

  // In a modifier such as A1T0, A gives the arrivals and T the transactions; R stands for the operand.
  void arrive(const Instruction& in, Mask lanes) {
    const Row places = offsets(in.addresses[0]);
    const std::size_t at = in.opcode.find(".A", in.opcode.find("64"));
    std::string form = at == std::string::npos ? "A1TR" : in.opcode.substr(at + 1, 4);
    if (in.op == Op::kArriveAfterCopies) form = in.mentions("TRANSCNT") ? "A0T-" : "A1T0";
    for (const int lane : Members(lanes)) {
      const auto amount = [&](char letter) {
        return letter == 'R' ? static_cast<int>(row(in.values[1])[lane]) : letter == '-' ? -1 : letter - '0';
      };
      signal(mbarrier_at(places[lane]), amount(form[1]), amount(form[3]));
    }
  }

  bool wait_for_mbarrier(const Instruction& in, Mask lanes) {
    const Row places = offsets(in.addresses[0]);
    const Row& parities = row(in.values[0]);
    const Mbarrier* mbarrier = nullptr;
    Mask over = 0;
    std::vector<U32> events;
    for (U32 place = kSharedBytes; const int lane : Members(lanes)) {
      const bool is_another = std::exchange(place, places[lane]) != places[lane];
      if (is_another) mbarrier = &mbarrier_at(place);
      if (mbarrier->parity == parities[lane] >> 31) continue;
      over |= bit(lane);
      if (is_another && mbarrier->last_event != 0) events.push_back(mbarrier->last_event);
    }
    if (over != lanes && in.mentions("TRYWAIT")) return false;
    for (const U32 event : events) name_event(event);
    registers().write(in.results[0], over, lanes);
    return true;
  }

  void end_round_if_due(Barrier& barrier) {
    if (barrier.arrived == 0 || barrier.arrived < (barrier.expected != 0 ? barrier.expected : live_warps_)) return;
    rounds_[barrier.event] = barrier.votes;
    barrier = {};
  }

  bool meet_at_barrier(const Instruction& in, Mask lanes) {
    const bool votes_for_all = in.mentions(".AND");
    if (warp_->awaited_round == 0) {
      Barrier& barrier = barriers_[row(in.values[0])[first_of(lanes)] & 15];
      if (barrier.event == 0) barrier.event = new_event();
      ++trace_.signals[warp_->awaited_round = barrier.event];
      ++barrier.arrived;
      barrier.expected = in.values.size() > 1 ? static_cast<int>(row(in.values[1])[first_of(lanes)]) / kWarpSize : 0;
      if (!in.predicates.empty()) {
        const Mask truth = registers().truth(in.predicates[0]);
        barrier.votes += std::popcount(lanes & (votes_for_all ? ~truth : truth));
      }
      end_round_if_due(barrier);
    }
    if (!in.mentions("ARV")) {
      const auto round = rounds_.find(warp_->awaited_round);
      if (round == rounds_.end()) return false;
      warp_->barrier_result = votes_for_all ? static_cast<U32>(round->second == 0) : round->second;
    }
    step_.event = std::exchange(warp_->awaited_round, 0);
    return true;
  }

  void read_barrier_result(const Instruction& in, Mask lanes) {
    registers().fill(in.values[0].row, warp_->barrier_result, lanes);
    if (!in.results.empty()) registers().write(in.results[0], warp_->barrier_result != 0 ? kAllLanes : 0, lanes);
  }

  const Launch& launch_;
  U64 index_;
  GlobalMemory& memory_;
  Caches caches_;
  std::vector<std::byte> shared_{kSharedBytes + 16};
  std::vector<Warp> warps_;
  int live_warps_;
  std::unordered_map<U32, Mbarrier> mbarriers_;
  std::map<U32, Barrier> barriers_;
  std::unordered_map<U32, U32> rounds_;  // the votes of those that are over
  Trace trace_;
  Warp* warp_ = nullptr;
  Step step_{};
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

Trace trace_block(const Launch& launch, U64 block, GlobalMemory& memory) { return Block(launch, block, memory).run(); }

}  // namespace kernelgen::tracer
