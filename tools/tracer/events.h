// Traces barriers, mbarriers and groups of wgmmas, and names the events that their steps signal or wait for.
#pragma once

#include <map>
#include <utility>

#include "support/error.h"
#include "tools/tracer/running.h"

namespace kernelgen::tracer {

class Events {
 public:
  Events(Running& now, int warps) : now_(now), live_warps_(warps) {}

  int live_warps() const { return live_warps_; }

  void warp_exited() {
    --live_warps_;
    for (auto& [number, barrier] : barriers_) end_round_if_due(barrier);
  }

  void complete_copy(U32 mbarrier, U32 bytes) { signal(mbarrier_at(mbarrier % kSharedBytes), 0, -S64{bytes}); }

  void start_wgmma(const Instruction& in) {
    const bool accumulates = in.predicates.empty() || now_.registers().truth(in.predicates[0]) != 0;
    if (!accumulates)
      now_.registers().clear(in.values[0].row, std::stoi(in.opcode.substr(in.opcode.find('x') + 1)) / 2, kAllLanes);
    if (!in.operands.ends_with("gsb0")) return;
    now_.warp->wgmma_groups.push_back(now_.step.event = new_event());
    ++now_.trace.signals[now_.step.event];
  }

  void wait_for_wgmmas(const Instruction& in) {
    const std::size_t left = now_.row(in.values[1])[0], groups = now_.warp->wgmma_groups.size();
    if (groups > left) now_.step.event = now_.warp->wgmma_groups[groups - left - 1];
  }

  // The word holds twice the count's distance from 2^20.
  void init_mbarrier(const Instruction& in) {
    const int count = (1 << 20) - static_cast<int>(now_.row(in.values[1])[0] >> 1 & 0xfffff);
    mbarriers_[now_.offsets(in.addresses[0])[0]] = {.count = count, .pending = count, .event = new_event()};
  }

  // In a modifier such as A1T0, A gives the arrivals and T the transactions; R stands for the operand.
  void arrive(const Instruction& in, Mask lanes) {
    const Row places = now_.offsets(in.addresses[0]);
    const std::size_t at = in.opcode.find(".A", in.opcode.find("64"));
    std::string form = at == std::string::npos ? "A1TR" : in.opcode.substr(at + 1, 4);
    if (in.op == Op::kArriveAfterCopies) form = in.mentions("TRANSCNT") ? "A0T-" : "A1T0";
    for (const int lane : Members(lanes)) {
      const auto amount = [&](char letter) {
        return letter == 'R' ? static_cast<int>(now_.row(in.values[1])[lane]) : letter == '-' ? -1 : letter - '0';
      };
      signal(mbarrier_at(places[lane]), amount(form[1]), amount(form[3]));
    }
  }

  bool wait_for_mbarrier(const Instruction& in, Mask lanes) {
    const Row places = now_.offsets(in.addresses[0]);
    const Row& parities = now_.row(in.values[0]);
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
    now_.registers().write(in.results[0], over, lanes);
    return true;
  }

  bool meet_at_barrier(const Instruction& in, Mask lanes) {
    const bool votes_for_all = in.mentions(".AND");
    if (now_.warp->awaited_round == 0) {
      Barrier& barrier = barriers_[now_.row(in.values[0])[first_of(lanes)] & 15];
      if (barrier.event == 0) barrier.event = new_event();
      ++now_.trace.signals[now_.warp->awaited_round = barrier.event];
      ++barrier.arrived;
      barrier.expected =
          in.values.size() > 1 ? static_cast<int>(now_.row(in.values[1])[first_of(lanes)]) / kWarpSize : 0;
      if (!in.predicates.empty()) {
        const Mask truth = now_.registers().truth(in.predicates[0]);
        barrier.votes += std::popcount(lanes & (votes_for_all ? ~truth : truth));
      }
      end_round_if_due(barrier);
    }
    if (!in.mentions("ARV")) {
      const auto round = rounds_.find(now_.warp->awaited_round);
      if (round == rounds_.end()) return false;
      now_.warp->barrier_result = votes_for_all ? static_cast<U32>(round->second == 0) : round->second;
    }
    now_.step.event = std::exchange(now_.warp->awaited_round, 0);
    return true;
  }

  void read_barrier_result(const Instruction& in, Mask lanes) {
    now_.registers().fill(in.values[0].row, now_.warp->barrier_result, lanes);
    if (!in.results.empty())
      now_.registers().write(in.results[0], now_.warp->barrier_result != 0 ? kAllLanes : 0, lanes);
  }

 private:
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

  U32 new_event() {
    now_.trace.signals.push_back(0);
    return now_.trace.signals.size() - 1;
  }

  // Returns false if the step has it already.
  bool name_event(U32 event) {
    if (now_.step.event == event) return false;
    if (now_.step.event != 0) {
      now_.trace.warps[now_.warp->index].push_back(now_.step);
      now_.step.is_repeated = true;
    }
    now_.step.event = event;
    return true;
  }

  Mbarrier& mbarrier_at(U32 offset) {
    const auto found = mbarriers_.find(offset);
    if (found == mbarriers_.end()) refuse("there is no mbarrier at {:#x}", offset);
    return found->second;
  }

  void signal(Mbarrier& mbarrier, int arrivals, S64 transactions) {
    if (name_event(mbarrier.event)) ++now_.trace.signals[mbarrier.event];
    mbarrier.pending -= arrivals;
    mbarrier.transactions += transactions;
    if (mbarrier.pending != 0 || mbarrier.transactions != 0) return;
    mbarrier = {mbarrier.count, mbarrier.count, 0, mbarrier.parity ^ 1, new_event(), mbarrier.event};
  }

  void end_round_if_due(Barrier& barrier) {
    if (barrier.arrived == 0 || barrier.arrived < (barrier.expected != 0 ? barrier.expected : live_warps_)) return;
    rounds_[barrier.event] = barrier.votes;
    barrier = {};
  }

  Running& now_;
  int live_warps_;
  std::unordered_map<U32, Mbarrier> mbarriers_;
  std::map<U32, Barrier> barriers_;
  std::unordered_map<U32, U32> rounds_;  // the votes of those that are over
};

}  // namespace kernelgen::tracer
