#pragma once

#include <vector>

#include "runtime/sim/machine/register_file.h"
#include "runtime/sim/machine/wgmma_queue.h"

namespace kernelgen::sim {

class Block;

// Runs the lanes of one warp, together where they agree and in groups where they diverge.
class Warp {
 public:
  Warp(Block& block, int index);

  void start_block();
  // Runs until the warp has exited or waits at a barrier. Returns true if it stopped early instead, to give way.
  bool run();
  void set_at_barrier(bool waiting) { at_barrier_ = waiting; }
  // Wakes the warp from a wait on an mbarrier, which may then fail.
  void time_out() {
    at_barrier_ = false;
    timed_out_ = true;
  }
  bool has_timed_out() const { return timed_out_; }

  Block& block() const { return block_; }
  RegisterFile& registers() { return registers_; }
  WgmmaQueue& wgmmas() { return wgmmas_; }
  int index() const { return index_; }
  int thread(int lane) const { return index_ * kWarpSize + lane; }
  Mask live_lanes() const { return live_lanes_; }
  bool can_run() const { return live_lanes_ != 0 && !at_barrier_; }
  // The one that is running, or that ran last.
  U32 instruction() const { return instruction_; }
  // Equal whenever the registers and all lanes' positions are.
  U64 state_hash() const;

 private:
  // Lanes at the same instruction.
  struct Path {
    U32 instruction;
    Mask lanes;
    U32 rank;
    bool stalled = false;  // until more lanes arrive or exit
  };

  std::vector<Path>::iterator next_path();
  void run_path(Path path);
  void run_control(const Instruction& instruction, Mask lanes);
  void run_wait(const Instruction& instruction, Mask lanes);
  void run_indexed_branch(const Instruction& instruction, Mask lanes);
  void run_collective(const Instruction& instruction, Mask lanes);
  void exit(Mask lanes);
  void go_to(U32 target, Mask lanes);
  void park(Path path);

  Mask awaited_lanes(const Instruction& instruction, int lane);
  bool meet_across_instructions();
  void run_together(const std::vector<Path>& group);
  [[noreturn]] void report_missing_lanes();

  Block& block_;
  const Program& program_;
  int index_;
  RegisterFile registers_;
  std::vector<Path> paths_;
  Mask live_lanes_ = 0;
  U32 instruction_ = 0;
  U32 steps_ = 0;
  bool at_barrier_ = false;
  bool timed_out_ = false;
  WgmmaQueue wgmmas_;
};

}  // namespace kernelgen::sim
