#include "tools/tracer/launch.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numbers>
#include <optional>
#include <random>
#include <set>
#include <utility>

namespace kernelgen::tracer {
namespace {

// Neighbouring samples that differ by more than this share have a step between them, which must be found.
constexpr double kStep = 0.2;
// Unless both are this much shorter than the longest block.
constexpr double kNegligible = 0.05;
constexpr double kMostBudgets = 12;
constexpr double kMostLongBlocks = 64;
constexpr int kEvenSamples = 89;
constexpr int kFarCheaper = 12;
constexpr double kStartCost = 2000;  // of tracing any block, in instructions
constexpr double kShortBlock = 12000;
// Blocks this near in their instructions are timed once.
constexpr double kAlike = 0.1;
constexpr double kMostGenerations = 16;
constexpr double kMostTimedInstructions = 1e6;  // for further generations
// Most reads of a tensor that is read this often find it in L2, and not on its way there.
constexpr double kOftenRead = 8;
constexpr double kSmallTensorBytes = 1 << 20;
constexpr double kNegligibleGain = 0.01;

struct Sample {
  Work work;
  std::size_t kind;
};

class Sampler {
 public:
  Sampler(const Launch& launch, GlobalMemory& memory) : launch_(launch), memory_(memory) {}

  void sample(double budget) {
    trace(0);
    trace(launch_.blocks() - 1);
    if (!find_shape(budget)) sample_evenly();
    if (samples_.empty()) keep(0, trace_block(launch_, 0, memory_));
  }

  // Calls visit(sample, other, share) for each block, which lies that share of the way between two samples.
  template <class Visit>
  void for_each_block(Visit visit) const {
    auto after = samples_.begin();
    for (U64 block = 0; block < launch_.blocks(); ++block) {
      if (after != samples_.end() && after->first <= block) ++after;
      const auto low = after == samples_.begin() ? after : std::prev(after);
      const auto high = after == samples_.end() ? low : after;
      const double share =
          low == high ? 0 : static_cast<double>(block - low->first) / static_cast<double>(high->first - low->first);
      visit(low->second, high->second, share);
    }
  }

  // One of each set of blocks that are alike.
  const std::vector<Trace>& kinds() const { return kinds_; }
  U64 traced_blocks() const { return costs_.size(); }

 private:
  // Finds each step in the blocks' work, and searches short blocks closely for long ones among them. Probes then test
  // the result, and each that fails calls for more. False if there are too many steps.
  bool find_shape(double budget) {
    bool has_peeked = false;
    for (int due = 1, failures = 0; spent_ < std::max(kMostBudgets * budget, kMostLongBlocks * longest_);) {
      std::optional<std::pair<U64, U64>> gap = unsettled_gap();
      if (!gap && spent_ < budget) gap = cheapest_gap();
      if (gap) {
        trace(block_between(gap->first, gap->second));
      } else if (!std::exchange(has_peeked, true)) {
        tell_short_from_long();
      } else if (due == 0 || costs_.size() == launch_.blocks()) {
        return true;
      } else {
        trace(probe(probes_++));
        due = unsettled_gap() ? 2 * ++failures : due - 1;
      }
    }
    return false;
  }

  // Runs of idle blocks and of long ones may alternate. The start of a block is enough to tell which it is.
  void tell_short_from_long() {
    const double limit = std::min(longest_ / 4, kShortBlock);
    std::map<U64, bool> is_short;
    for (const auto& [block, cost] : costs_) is_short[block] = cost - kStartCost <= limit;
    for (int number = 0; number < kEvenSamples; ++number) {
      const U64 block = probe(number);
      if (!is_short.contains(block)) is_short[block] = ends_within(limit, launch_, block, memory_);
    }
    for (auto low = is_short.begin(), high = std::next(low); high != is_short.end(); low = high++) {
      if (low->second == high->second) continue;
      trace(low->first);
      trace(high->first);
    }
  }

  // The search for steps is biased, so its samples go.
  void sample_evenly() {
    std::map<U64, Sample> even;
    for (int number = 0; number < kEvenSamples; ++number) {
      trace(probe(number));
      if (const auto found = samples_.find(probe(number)); found != samples_.end()) even.insert(*found);
    }
    if (!even.empty()) samples_ = std::move(even);
  }

  // Multiples of the golden ratio spread evenly over a grid, and over any period in it.
  U64 probe(int number) const {
    return static_cast<U64>(std::fmod((number + 1) * std::numbers::phi, 1) * static_cast<double>(launch_.blocks()));
  }

  // Near a far cheaper end, where a wrong guess costs little. Otherwise not just the middle, which would meet a
  // periodic grid at one phase.
  U64 block_between(U64 low, U64 high) {
    const U64 width = high - low, near = std::max<U64>(width / kFarCheaper, 1);
    if (costs_[low] * kFarCheaper < costs_[high]) return low + near;
    if (costs_[high] * kFarCheaper < costs_[low]) return high - near;
    return low + (width + 2) / 3 + random_() % std::max<U64>(width / 3, 1);
  }

  void trace(U64 block) {
    if (costs_.contains(block)) return;
    Trace trace = trace_block(launch_, block, memory_);
    spent_ += costs_[block] = trace.work.instructions + kStartCost;
    longest_ = std::max(longest_, costs_[block]);
    if (!trace.is_blind) keep(block, std::move(trace));
  }

  void keep(U64 block, Trace trace) {
    const auto kind = std::ranges::find_if(kinds_, [&](const Trace& each) {
      return std::abs(each.work.instructions / trace.work.instructions - 1) < kAlike;
    });
    samples_[block] = {trace.work, static_cast<std::size_t>(kind - kinds_.begin())};
    if (kind == kinds_.end()) kinds_.push_back(std::move(trace));
  }

  // The one with the greatest merit(width, least cost, greatest cost), if that is positive.
  template <class Merit>
  std::optional<std::pair<U64, U64>> best_gap(Merit merit) const {
    std::optional<std::pair<U64, U64>> best;
    double most = 0;
    for (auto low = costs_.begin(), high = std::next(low); high != costs_.end(); low = high++) {
      const auto [least, greatest] = std::minmax(low->second, high->second);
      const double own = merit(static_cast<double>(high->first - low->first - 1), least, greatest);
      if (own > most) best = {low->first, high->first};
      most = std::max(most, own);
    }
    return best;
  }

  std::optional<std::pair<U64, U64>> unsettled_gap() const {
    return best_gap([&](double width, double least, double greatest) {
      return greatest - least > std::max(kStep * greatest, kNegligible * longest_) ? width * (greatest - least) : 0;
    });
  }

  std::optional<std::pair<U64, U64>> cheapest_gap() const {
    return best_gap([](double width, double, double greatest) { return width / greatest; });
  }

  const Launch& launch_;
  GlobalMemory& memory_;
  std::map<U64, double> costs_;
  std::map<U64, Sample> samples_;
  std::vector<Trace> kinds_;
  std::minstd_rand random_;
  int probes_ = 0;
  double spent_ = 0;
  double longest_ = 0;
};

// What several blocks read is taken to come from DRAM once.
std::vector<TensorTraffic> traffic_of(const Launch& launch, const GlobalMemory& memory, const Card& card,
                                      LaunchTiming& total) {
  std::vector<TensorTraffic> traffic;
  const bool is_one_wave = launch.blocks() <= static_cast<U64>(launch.resident_blocks) * card.sms;
  for (std::size_t index = 0; const Tensor& tensor : memory.tensors()) {
    const double read = total.work.read_bytes[index], written = total.work.written_bytes[index];
    const double missed = std::min(read, tensor.dram_bytes), evicted = std::min(written, tensor.dram_bytes);
    // The blocks of one wave all wait for the first read of a small tensor.
    const bool hits = missed == 0 || (read > kOftenRead * missed && (missed > kSmallTensorBytes || !is_one_wave));
    traffic.push_back(
        {hits ? card.l2_latency : card.dram_latency, missed / std::max(read, 1.0), evicted / std::max(written, 1.0)});
    total.dram_read_bytes += missed;
    total.dram_write_bytes += evicted;
    ++index;
  }
  return traffic;
}

// A block has as much company as if the launch's work were all in blocks like it.
Company company_of(const Launch& launch, const Card& card, const Work& total, const Work& own) {
  const double peers = std::min(total.instructions / own.instructions, static_cast<double>(launch.blocks()));
  const double each_sm = std::max(std::ceil(peers / card.sms - kAlike), 1.0);
  const double resident = std::min<double>(each_sm, launch.resident_blocks);
  const double generations =
      std::min({each_sm / resident, kMostGenerations, kMostTimedInstructions / (resident * own.instructions)});
  return {static_cast<int>(resident), std::max(static_cast<int>(generations), 1), each_sm / resident,
          std::clamp<double>(peers / resident, 1, card.sms)};
}

// Sets the launch's cycles and its critical timing. Each block starts where one has ended.
void run_blocks(const Launch& launch, const Sampler& sampler, const Card& card,
                const std::vector<TensorTraffic>& traffic, LaunchTiming& total) {
  const std::vector<Trace>& kinds = sampler.kinds();
  std::vector<Timing> timings;
  for (const Trace& kind : kinds) {
    Company company = company_of(launch, card, total.work, kind.work);
    company.tensors = traffic;
    timings.push_back(time_blocks(launch.code, kind, card, company));
  }
  const auto cycles_of = [&](const Sample& sample) {
    return timings[sample.kind].cycles * sample.work.instructions / kinds[sample.kind].work.instructions;
  };

  // When each place on an SM is free, and how much of that time each kind took.
  std::multiset<std::pair<double, std::vector<double>>> places;
  for (int count = 0; count < launch.resident_blocks * card.sms; ++count)
    places.emplace(0, std::vector<double>(kinds.size()));
  sampler.for_each_block([&](const Sample& low, const Sample& high, double share) {
    auto place = places.extract(places.begin());
    const double cycles = std::lerp(cycles_of(low), cycles_of(high), share);
    place.value().first += cycles;
    place.value().second[(share < 0.5 ? low : high).kind] += cycles;
    places.insert(std::move(place));
  });
  const auto& [end, by_kind] = *places.rbegin();
  total.cycles = end;
  total.critical = std::move(timings[std::ranges::max_element(by_kind) - by_kind.begin()]);
}

}  // namespace

LaunchTiming time_launch(const Launch& launch, GlobalMemory& memory, const Card& card, double budget) {
  Sampler sampler(launch, memory);
  sampler.sample(budget);
  LaunchTiming total{.traced_blocks = sampler.traced_blocks()};
  sampler.for_each_block([&](const Sample& low, const Sample& high, double share) {
    total.work.add(low.work, 1 - share);
    total.work.add(high.work, share);
  });
  const std::vector<TensorTraffic> traffic = traffic_of(launch, memory, card, total);
  run_blocks(launch, sampler, card, traffic, total);

  // The power limit slows the SMs but not DRAM, which so moves more in each of their cycles.
  total.slowdown = 1 + card.throttle * (total.work.flops - total.work.fp8_flops / 2) / card.sms / total.cycles;
  const double dram_share = (total.dram_read_bytes + total.dram_write_bytes) / card.whole_dram_rate / total.cycles;
  if ((total.slowdown - 1) * dram_share * dram_share > kNegligibleGain) {
    Card slowed = card;
    slowed.whole_dram_rate *= total.slowdown;
    run_blocks(launch, sampler, slowed, traffic, total);
  }
  return total;
}

}  // namespace kernelgen::tracer
