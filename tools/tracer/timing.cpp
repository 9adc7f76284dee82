// A simulation by discrete events. Warps issue in order, by ptxas's stall counts and scoreboards, and queue for their
// partition's scheduler and pipes, for shared memory, and for the SM's share of L2 and DRAM.

#include "tools/tracer/timing.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <numeric>
#include <queue>

#include "support/error.h"

namespace kernelgen::tracer {
namespace {

constexpr int kPartitions = 4;
// Cycles of work that may wait in a unit's queue before warps stall. They are assumed.
constexpr double kMufuQueue = 16;
constexpr double kSharedQueue = 64;
constexpr double kStoreQueue = 256;
constexpr double kReadLatency = 8;
constexpr double kMufuLatency = 10;  // after its own 8 cycles
// SMs do not use L2 and DRAM in step, so one that was idle may catch up for this long. They drift further apart
// over several waves. Both are assumed.
constexpr double kCredit = 1000;
constexpr double kCreditInWaves = 4000;
// TMA shares shared memory with the warps in pieces of this many sectors.
constexpr int kPieceSectors = 32;
// A fetch of fewer sectors is of metadata.
constexpr int kLeastCopySectors = 8;
constexpr double kLeastRoleOverlap = 0.7;

// Serves requests in order.
struct Unit {
  double free = 0;
  double busy = 0;

  double serve(double time, double cycles) {
    busy += cycles;
    return free = std::max(free, time) + cycles;
  }
};

// An SM's share of a rate. All SMs start together, so it has no credit at first.
struct Share {
  double rate;
  double credit;
  Unit unit;

  double serve(double time, double bytes) {
    if (unit.busy == 0) unit.free = time;
    return std::max(time, unit.serve(time - credit, bytes / rate));
  }
};

struct Moment {
  double time = 0;
  Activity cause = kAwaitingResult;

  void delay(const Moment& other) {
    if (other.time > time) *this = other;
  }
};

struct Event {
  U32 missing;
  Moment moment;
  std::vector<int> waiting;
};

// The place of one resident block.
struct Slot {
  std::vector<Event> events;
  std::vector<double> arrivals;  // of fetches
  int live_warps = 0;
  int generation = 0;
};

struct Warp {
  int slot;
  const std::vector<Step>* steps;
  Role* role;
  std::size_t next = 0;
  double now = 0;
  bool has_issued = false;  // its next step, and waits for that step's event
  double copies_arrive = 0;
  std::array<std::vector<Moment>, kScoreboards> scoreboards;
};

// Of a tensor core or of TMA, which work beside the warps.
struct Job {
  int slot;
  Step step;
};

double overlap(const std::vector<double>& a, const std::vector<double>& b, double b_scale) {
  double common = 0, either = 0;
  for (std::size_t at = 0; at < a.size(); ++at) {
    common += std::min(a[at], b[at] * b_scale);
    either += std::max(a[at], b[at] * b_scale);
  }
  return common / either;
}

std::vector<Role> roles_of(const Code& code, const Trace& trace) {
  std::vector<Role> roles;
  for (int warp = 0; warp < std::ssize(trace.warps); ++warp) {
    std::vector<double> counts(code.instructions.size());
    for (const Step& step : trace.warps[warp]) counts[step.instruction] += step.is_repeated ? 0 : 1;
    if (roles.empty() || overlap(counts, roles.back().counts, 1.0 / roles.back().warps) < kLeastRoleOverlap) {
      roles.push_back({warp, 0, std::vector<double>(counts.size())});
      roles.back().cycles.resize(counts.size());
    }
    ++roles.back().warps;
    std::ranges::transform(counts, roles.back().counts, roles.back().counts.begin(), std::plus{});
  }
  return roles;
}

class Sm {
 public:
  Sm(const Code& code, const Trace& trace, const Card& card, const Company& company)
      : code_(code),
        trace_(trace),
        card_(card),
        company_(company),
        roles_(roles_of(code, trace)),
        slots_(company.resident),
        l2_{card.whole_l2_rate / company.busy_sms, company.waves < 2 ? kCredit : kCreditInWaves},
        dram_{card.whole_dram_rate / company.busy_sms, l2_.credit} {
    for (int slot = 0; slot < company.resident; ++slot) {
      for (Role& role : roles_) {
        for (int warp = 0; warp < role.warps; ++warp)
          warps_.push_back({slot, &trace.warps[role.first_warp + warp], &role});
      }
    }
    for (int slot = 0; slot < company.resident; ++slot) start_block(slot, 0);
  }

  Timing run() {
    while (!ready_.empty()) {
      const auto [time, agent] = ready_.top();
      ready_.pop();
      agent >= 0 ? run_warp(agent) : run_engine(~agent, time);
    }
    if (std::ranges::any_of(slots_, &Slot::live_warps)) fail(ErrorKind::kInternal, "the timed warps are deadlocked");
    return summary();
  }

 private:
  static constexpr int kTma = kPartitions;

  void start_block(int index, double time) {
    Slot& slot = slots_[index];
    slot.events.clear();
    for (const U32 signals : trace_.signals) slot.events.push_back({signals});
    slot.arrivals.assign(trace_.fetches, 0);
    slot.live_warps = static_cast<int>(trace_.warps.size());
    ++slot.generation;
    for (int warp = index * slot.live_warps; warp < (index + 1) * slot.live_warps; ++warp) {
      warps_[warp] = {index, warps_[warp].steps, warps_[warp].role, 0, time};
      ready_.emplace(time, warp);
    }
  }

  static void wait_until(Warp& warp, const Step& step, const Moment& moment) {
    if (moment.time <= warp.now) return;
    warp.role->cycles[step.instruction][moment.cause] += moment.time - warp.now;
    warp.now = moment.time;
  }

  static void wait_for_scoreboard(Warp& warp, const Step& step, int board, std::size_t left) {
    std::vector<Moment>& pending = warp.scoreboards[board];
    if (pending.size() <= left) return;
    const auto end = pending.end() - static_cast<std::ptrdiff_t>(left);
    wait_until(warp, step, *std::ranges::max_element(pending.begin(), end, {}, &Moment::time));
    pending.erase(pending.begin(), end);
  }

  // Runs until another agent is due.
  void run_warp(int index) {
    Warp& warp = warps_[index];
    const int partition = index % kPartitions;
    for (; warp.next < warp.steps->size(); ++warp.next, warp.has_issued = false) {
      const Step& step = (*warp.steps)[warp.next];
      const Instruction& in = code_.instructions[step.instruction];
      if (!warp.has_issued) {
        wait_to_issue(warp, partition, step, in);
        if (!ready_.empty() && warp.now > ready_.top().first) return ready_.emplace(warp.now, index);
        issue(warp, partition, step, in);
        warp.has_issued = true;
      }
      const bool waits =
          in.op == Op::kWaitMbarrier || in.op == Op::kWaitWgmma || (in.op == Op::kBarrier && !in.mentions("ARV"));
      if (!waits || step.event == 0) continue;
      Event& event = slots_[warp.slot].events[step.event];
      if (event.missing != 0) return event.waiting.push_back(index);
      wait_until(warp, step, event.moment);
    }
    end_ = std::max(end_, warp.now);
    Slot& slot = slots_[warp.slot];
    if (slot.generation == 1) first_end_ = std::max(first_end_, warp.now);
    if (--slot.live_warps == 0 && slot.generation < company_.generations) start_block(warp.slot, warp.now);
  }

  void wait_to_issue(Warp& warp, int partition, const Step& step, const Instruction& in) {
    for (const int board : Members(in.waits)) wait_for_scoreboard(warp, step, board, 0);
    if (in.op == Op::kWaitScoreboard) {
      wait_for_scoreboard(warp, step, in.operands[2] - '0', code_.constants[in.values[1].row - kWritableRows][0]);
    }
    double free = schedulers_[partition].free;
    if (in.pipe != Pipe::kNone && in.op != Op::kWgmma) {
      free = std::max(free, pipe(partition, in).free - (in.pipe == Pipe::kMufu ? kMufuQueue : 0));
    }
    wait_until(warp, step, {free, kQueuing});
    if (in.op == Op::kStoreGlobal) wait_until(warp, step, {out_port_.free - kStoreQueue, kAwaitingMemory});
  }

  Unit& pipe(int partition, const Instruction& in) { return pipes_[partition][static_cast<int>(in.pipe)]; }

  static double shared_cycles(const Step& step, const Instruction& in) {
    return step.is_skipped || in.op == Op::kWgmma ? 0 : step.footprint.wavefronts + in.shared_cycles;
  }

  void issue(Warp& warp, int partition, const Step& step, const Instruction& in) {
    const double now = warp.now;
    double done = now;
    if (!step.is_repeated) schedulers_[partition].serve(now, 1);
    if (in.pipe != Pipe::kNone && in.op != Op::kWgmma && !step.is_skipped)
      done = pipe(partition, in).serve(now, in.pipe_cycles);
    const double cycles = shared_cycles(step, in);
    if (cycles != 0) done = shared_.serve(now, cycles);
    Moment result{done + card_.stall_factor * (in.pipe == Pipe::kMufu ? kMufuLatency : card_.shared_latency)};
    if (!step.is_skipped && !in.only_computes()) act(warp, partition, step, in, done, result);
    if (in.writes >= 0) warp.scoreboards[in.writes].push_back(result);
    if (in.reads >= 0) warp.scoreboards[in.reads].push_back({done + kReadLatency});
    if (!step.is_repeated) wait_until(warp, step, {now + card_.stall_factor * std::max(in.stall, 1), kIssuing});
    if (cycles != 0) wait_until(warp, step, {done - kSharedQueue, kQueuing});
  }

  void act(Warp& warp, int partition, const Step& step, const Instruction& in, double time, Moment& result) {
    Slot& slot = slots_[warp.slot];
    switch (in.op) {
      case Op::kLoadGlobal:
      case Op::kAtomicGlobal:
      case Op::kCopy: {
        const double arrival = fetch(slot, step, step.footprint.sectors, time);
        slot.arrivals[step.event] = arrival;
        if (in.op == Op::kCopy) warp.copies_arrive = std::max(warp.copies_arrive, arrival);
        if (in.op != Op::kCopy) result.delay({arrival, kAwaitingMemory});
        return;
      }
      case Op::kPrefetch:
      case Op::kBulkPrefetch:
        slot.arrivals[step.event] = through_dram(step, step.footprint.sectors, time) - card_.l2_latency;
        return;
      case Op::kStoreGlobal:
      case Op::kBulkStore:
        return store(step, time);
      case Op::kCommitCopies:
        result = {std::max(warp.copies_arrive, time), kAwaitingMemory};
        return;
      case Op::kArriveAfterCopies:
        return signal(slot, step, {std::max(warp.copies_arrive, time) + card_.barrier_latency, kAwaitingMemory});
      case Op::kArrive:
      case Op::kBarrier:
        return signal(slot, step, {time + card_.stall_factor * card_.barrier_latency, kAwaitingWarps});
      case Op::kWgmma:
        return enqueue(partition, {warp.slot, step}, time);
      case Op::kBulkLoad:
        return enqueue(kTma, {warp.slot, step}, time);
      case Op::kGlobalFence:
        return wait_until(warp, step, {std::max(time, out_port_.free) + card_.l2_latency, kAwaitingMemory});
      default:
        return;
    }
  }

  double through_l2(Unit& port, int sectors, double time) {
    const auto bytes = static_cast<double>(sectors * kSectorBytes);
    port.serve(time, bytes / card_.l2_rate);
    return port.free = std::max(port.free, l2_.serve(time, bytes));
  }

  double through_dram(const Step& step, int sectors, double time) {
    const TensorTraffic& traffic = company_.tensors[step.tensor];
    const double bytes = sectors * traffic.read_misses * kSectorBytes;
    const double arrival = (bytes > 1 ? dram_.serve(time, bytes) : time) + traffic.latency;
    if (sectors >= kLeastCopySectors) {
      first_copy_ = std::min(first_copy_, time);
      last_copy_ = std::max(last_copy_, arrival - traffic.latency);
    }
    return arrival;
  }

  double fetch(Slot& slot, const Step& step, int sectors, double time) {
    double arrival = time;
    if (const U32 earlier = step.footprint.follows) {
      // The warp that came first in the trace has not come yet.
      if (slot.arrivals[earlier] == 0) slot.arrivals[earlier] = time + company_.tensors[step.tensor].latency;
      arrival = std::max(time, slot.arrivals[earlier]);
    }
    if (sectors == 0) return arrival;
    const double sent = through_l2(in_port_, sectors, time);
    if (step.footprint.is_prefetched) return std::max(arrival, sent) + card_.l2_latency;
    return std::max({arrival, sent + company_.tensors[step.tensor].latency, through_dram(step, sectors, time)});
  }

  void store(const Step& step, double time) {
    if (step.footprint.sectors == 0) return;
    const auto bytes = static_cast<double>(step.footprint.sectors * kSectorBytes);
    end_ = std::max(end_, through_l2(out_port_, step.footprint.sectors, time));
    const double misses = company_.tensors[step.tensor].write_misses;
    if (misses != 0) last_copy_ = std::max(last_copy_, dram_.serve(time, bytes * misses));
  }

  void signal(Slot& slot, const Step& step, const Moment& moment) {
    Event& event = slot.events[step.event];
    event.moment.delay(moment);
    if (--event.missing != 0) return;
    for (const int warp : event.waiting) ready_.emplace(event.moment.time, warp);
  }

  void enqueue(int engine, const Job& job, double time) {
    if (jobs_[engine].empty()) ready_.emplace(std::max(time, engines_free_[engine]), ~engine);
    jobs_[engine].push_back(job);
  }

  void run_engine(int engine, double time) {
    Job& job = jobs_[engine].front();
    Slot& slot = slots_[job.slot];
    if (engine == kTma) {
      const int sectors = std::min<int>(job.step.footprint.sectors, kPieceSectors);
      job.step.footprint.sectors -= sectors;
      shared_.serve(time, static_cast<double>(sectors * kSectorBytes) / kLineBytes);
      slot.events[job.step.event].moment.delay({fetch(slot, job.step, sectors, time), kAwaitingMemory});
      engines_free_[engine] = std::max(time, in_port_.free);
      if (job.step.footprint.sectors != 0) return ready_.emplace(engines_free_[engine], ~engine);
      signal(slot, job.step, {time});
    } else {
      const Instruction& in = code_.instructions[job.step.instruction];
      const double read = shared_.serve(time, in.shared_cycles);
      const double done = std::max(pipe(engine, in).serve(time, in.pipe_cycles), read);
      // It reads the next operands while it multiplies.
      engines_free_[engine] = std::max(pipe(engine, in).free, read - kSharedQueue);
      if (job.step.event != 0)
        signal(slot, job.step, {done + card_.stall_factor * card_.shared_latency, kAwaitingWgmma});
    }
    jobs_[engine].pop_front();
    if (!jobs_[engine].empty()) ready_.emplace(engines_free_[engine], ~engine);
  }

  Timing summary() {
    const double generations = company_.generations;
    // Only the first generation starts with the SM idle.
    const double later = generations == 1 ? end_ : (end_ - first_end_) / (generations - 1);
    Timing timing{.cycles = (end_ + (company_.waves - generations) * later) / company_.waves,
                  .memory_idle = std::min(first_copy_, end_) + std::max(end_ - std::max(last_copy_, first_copy_), 0.0),
                  .shared = shared_.busy / generations,
                  .l2_port = std::max({in_port_.busy, out_port_.busy, l2_.unit.busy}) / generations};
    for (int partition = 0; partition < kPartitions; ++partition) {
      timing.issue = std::max(timing.issue, schedulers_[partition].busy / generations);
      for (int at = 0; at < kPipes; ++at)
        timing.pipes[at] = std::max(timing.pipes[at], pipes_[partition][at].busy / generations);
    }
    for (Role& role : roles_) {
      for (double& count : role.counts) count /= role.warps;
      for (auto& activities : role.cycles) {
        for (double& cycles : activities) cycles /= generations * company_.resident * role.warps;
      }
    }
    timing.roles = std::move(roles_);
    return timing;
  }

  const Code& code_;
  const Trace& trace_;
  const Card& card_;
  const Company& company_;
  std::vector<Role> roles_;
  std::vector<Slot> slots_;
  std::vector<Warp> warps_;
  Share l2_;
  Share dram_;
  // Warps by their numbers, and engines by the complements of theirs.
  std::priority_queue<std::pair<double, int>, std::vector<std::pair<double, int>>, std::greater<>> ready_;
  std::array<std::deque<Job>, kTma + 1> jobs_;
  std::array<double, kTma + 1> engines_free_{};
  std::array<Unit, kPartitions> schedulers_;
  std::array<std::array<Unit, kPipes>, kPartitions> pipes_;
  Unit shared_, in_port_, out_port_;
  double first_copy_ = INFINITY;
  double last_copy_ = 0;
  double first_end_ = 0;  // of the first generation
  double end_ = 0;
};

}  // namespace

Timing time_blocks(const Code& code, const Trace& trace, const Card& card, const Company& company) {
  return Sm(code, trace, card, company).run();
}

}  // namespace kernelgen::tracer
