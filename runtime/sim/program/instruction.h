#pragma once

#include <new>
#include <optional>
#include <type_traits>
#include <vector>

#include "runtime/sim/lanes.h"

namespace kernelgen::sim {

class Warp;

// Registers, literals and special registers all live in the warp's register file, so instructions read them alike.
struct Operand {
  U32 row : 29 = 0;     // until registers are allocated, the number of a Value
  U32 wide : 1 = 0;     // 64 bits a lane, where all narrower types take 32
  U32 written : 1 = 0;  // by this instruction
  U32 negated : 1 = 0;  // a predicate written as !p
};

// Whether to run the AVX2 build of inner loops. Both builds give the same bits.
bool use_avx2();

// What an instruction does: a small closure, stored in place, over the modifiers that its decoder found.
class Action {
 public:
  Action() = default;

  template <class Body>
  static Action plain(const Body& body) {
    return Action(body, &run<Body>);
  }

  template <class Body>
  static Action vectorized(const Body& body) {
#ifdef __x86_64__
    if (use_avx2()) return Action(body, &run_with_avx2<Body>);
#endif
    return plain(body);
  }

  void operator()(Warp& warp, const Operand* operands, Mask lanes) const {
    runner_(captures_.data(), warp, operands, lanes);
  }

 private:
  using Runner = void (*)(const void*, Warp&, const Operand*, Mask);

  template <class Body>
  Action(const Body& body, Runner runner) : runner_(runner) {
    static_assert(std::is_trivially_copy_constructible_v<Body> && sizeof(Body) <= sizeof captures_);
    new (captures_.data()) Body(body);
  }

  template <class Body>
  static void run(const void* body, Warp& warp, const Operand* operands, Mask lanes) {
    (*static_cast<const Body*>(body))(warp, operands, lanes);
  }

#ifdef __x86_64__
  template <class Body>
  [[gnu::target("avx2,fma,bmi,bmi2,popcnt"), gnu::flatten]] static void run_with_avx2(const void* body, Warp& warp,
                                                                                      const Operand* operands,
                                                                                      Mask lanes) {
    (*static_cast<const Body*>(body))(warp, operands, lanes);
  }
#endif

  Runner runner_ = nullptr;
  alignas(U64) std::array<std::byte, 32> captures_{};
};

// Which lanes an instruction waits for, and where they go after it.
enum class Flow : U8 {
  kNext,
  kWholeWarp,          // mma: all 32 lanes, at this instruction
  kLiveLanes,          // bar.sync: all lanes that have not exited, at this instruction
  kLiveLanesAnywhere,  // barrier.sync: the same, at any instruction with this opcode
  kMemberLanes,        // shfl.sync: the live lanes that the last operand names, at any instruction with this opcode
  kMaySleep,           // mbarrier.try_wait: runs again when the warp wakes, if it put the warp to sleep
  kBranch,
  kIndexedBranch,
  kExit,
};

// What the checks of asynchronous work must know about an instruction.
enum class Role : U8 {
  kPlain,
  kCopy,          // a mov of one 32-bit register
  kAsynchronous,  // a bulk copy, or an operation on an mbarrier
  kWgmma,
};

struct Instruction {
  Action action;
  std::vector<Operand> operands;
  std::optional<Operand> guard;
  Flow flow = Flow::kNext;
  Role role = Role::kPlain;
  bool starts_block = false;
  bool uniform = false;  // a jump that promises to take all of the lanes that reach it the same way
  // Of diverged lanes, those with the lowest rank run first, which brings them together again.
  U32 rank = 0;
  // For lanes that come back to the head of a loop: after all of the loop's body.
  U32 repeat_rank = 0;
  std::vector<U32> targets;

  bool jumps() const { return flow == Flow::kBranch || flow == Flow::kIndexedBranch || flow == Flow::kExit; }
};

}  // namespace kernelgen::sim
