#pragma once

#include <string>
#include <vector>

#include "runtime/sim/lanes.h"

namespace kernelgen::sim {

class Block;
class Warp;

inline constexpr int kWarpsPerGroup = 4;

// Keeps the four warps of each warpgroup to the same instructions, and hands out the block's registers.
class Warpgroups {
 public:
  // The operands that the warps must agree on.
  using Agreed = std::array<U64, 3>;

  explicit Warpgroups(Block& block) : block_(block) {}

  void start_block();
  // Warps need not wait for each other: the first to reach a step records it, and the others compare.
  void take_step(Warp& warp, const Agreed& agreed = {});
  void warp_exited(const Warp& warp);

  void set_registers(Warp& warp, U32 count, bool increases);
  std::string describe_waits() const;

 private:
  struct Step {
    U32 instruction;
    int warp;
    Agreed agreed;
  };
  struct Member {
    std::size_t steps = 0;
    bool exited = false;
    U32 registers = 0;
    U32 register_changes = 0;
    U32 last_change_time = 0;
  };
  struct Request {
    Warp* warp;
    U32 count;
  };

  void check_last_change_is_over(const Warp& warp) const;
  void grant_requests();
  [[noreturn]] void report_parting(const std::string& problem, const Step& step) const;

  Block& block_;
  std::array<std::vector<Step>, kMaxWarps / kWarpsPerGroup> steps_;
  std::vector<Member> members_;
  std::vector<Request> requests_;
  U32 free_registers_ = 0;  // for each thread of one warp
};

}  // namespace kernelgen::sim
