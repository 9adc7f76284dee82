// Times traced blocks on one SM.
#pragma once

#include "tools/tracer/block.h"

namespace kernelgen::tracer {

// As in tools/estimator/cards.py. Rates are in bytes a cycle, and latencies in cycles.
struct Card {
  int sms;
  double l2_rate;  // to one SM
  double whole_l2_rate;
  double whole_dram_rate;
  double shared_latency;
  double l2_latency;
  double dram_latency;
  double barrier_latency;
  double stall_factor;
  double throttle;  // cycles that the power limit takes for each 16-bit flop of an SM
};

struct TensorTraffic {
  double latency;
  double read_misses;  // the share of its bytes that cross DRAM
  double write_misses;
};

// What the other blocks of a launch mean for one.
struct Company {
  int resident;     // alike, on its SM
  int generations;  // that follow each other there
  double waves;     // that those stand for
  double busy_sms;  // that share L2 and DRAM
  std::vector<TensorTraffic> tensors;
};

// What a warp spends its time on.
enum Activity : U8 {
  kIssuing,
  kQueuing,
  kAwaitingResult,
  kAwaitingWgmma,
  kAwaitingMemory,
  kAwaitingWarps,
  kActivities
};

// Neighbouring warps that run much the same code. Its figures are those of a mean warp.
struct Role {
  int first_warp;
  int warps;
  std::vector<double> counts;  // of each instruction
  std::vector<std::array<double, kActivities>> cycles;
};

// Of one generation.
struct Timing {
  double cycles;
  double memory_idle;  // before the first copy, and after the last
  double issue;        // this and the rest are the cycles for which each unit is busy
  std::array<double, kPipes> pipes;
  double shared;
  double l2_port;
  std::vector<Role> roles;
};

Timing time_blocks(const Code& code, const Trace& trace, const Card& card, const Company& company);

}  // namespace kernelgen::tracer
