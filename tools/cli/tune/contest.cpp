#include "tools/cli/tune/contest.h"

#include <algorithm>
#include <map>
#include <utility>

#include "support/error.h"

namespace kernelgen::cli {
namespace {

// Clocks and the placement of tensors move a time by about this much, however steady its samples are.
constexpr double kLeastNoise = 0.02;

// The slowest samples tell of other work on the GPU, so the spread is taken below the median.
double spread_of(const harness::Timing& timing) { return 1 - timing.least_seconds / timing.median_seconds; }

Verdict verdict_at_one_shape(const harness::Timing& timing, const harness::Timing& usual) {
  const double noise = std::max({kLeastNoise, spread_of(timing), spread_of(usual)});
  const double change = timing.median_seconds / usual.median_seconds - 1;
  return change < -noise ? Verdict::kFaster : change > noise ? Verdict::kSlower : Verdict::kWithinNoise;
}

// Every shape weighs the same, whatever its size.
double relative_time(const Finding& finding) {
  double product = 1;
  for (const ShapeTime& time : finding.times) product *= time.seconds / time.default_seconds;
  return product;
}

class Contest {
 public:
  Contest(const TrialGround& ground, const Knob& knob, const Choices& others, const std::vector<TimedShape*>& shapes)
      : ground_(ground), knob_(knob), others_(others), shapes_(shapes) {}

  void judge(Finding& finding) {
    Choices choices = others_;
    choices[knob_.name] = finding.candidate;
    finding.times.clear();
    std::set<Verdict> verdicts;
    for (TimedShape* shape : shapes_) {
      if (!differs(*shape, choices)) continue;
      const harness::Timing usual = default_timing(*shape);
      ground_.log().progress(formatted("timing {} at {}", finding.name(), shape->text()));
      const auto [fault, timing] = shape->measure(choices);
      if (!fault.empty()) return finding.set_wrong(fault);
      finding.times.push_back({shape->text(), timing.median_seconds, usual.median_seconds});
      verdicts.insert(verdict_at_one_shape(timing, usual));
    }
    finding.verdict = verdicts.empty()                      ? Verdict::kSamePlan
                      : verdicts.contains(Verdict::kSlower) ? Verdict::kSlower
                      : verdicts.contains(Verdict::kFaster) ? Verdict::kFaster
                                                            : Verdict::kWithinNoise;
  }

  // The least of many times is likely a lucky one, and the GPU may have warmed up since the default was timed.
  void judge_afresh(Finding& finding) {
    stale_ = {shapes_.begin(), shapes_.end()};
    judge(finding);
  }

  std::vector<ShapeTime> default_times() const {
    std::vector<ShapeTime> times;
    for (const TimedShape* shape : shapes_) {
      const auto timed = default_timings_.find(shape);
      if (timed == default_timings_.end()) continue;
      times.push_back({shape->text(), timed->second.median_seconds, timed->second.median_seconds});
    }
    return times;
  }

  [[noreturn]] void fail_on_default(const std::string& fault) const {
    const std::string beside = others_.empty() ? "" : formatted(" beside {}", text_of(others_));
    fail(ErrorKind::kDevice, "nothing is stored, because the default {}{} is wrong {}", knob_.name, beside, fault);
  }

 private:
  bool differs(const TimedShape& shape, const Choices& choices) const {
    return shape.plan(choices) != shape.plan(others_) || shape.kernels_launched(others_).contains(knob_.kernel);
  }

  harness::Timing default_timing(TimedShape& shape) {
    if (stale_.erase(&shape) != 0) {
      const auto [fault, timing] = shape.measure(others_);
      if (!fault.empty()) fail_on_default(fault);
      default_timings_[&shape] = timing;
    }
    return default_timings_.at(&shape);
  }

  const TrialGround& ground_;
  const Knob& knob_;
  const Choices& others_;
  const std::vector<TimedShape*>& shapes_;
  std::set<const TimedShape*> stale_{shapes_.begin(), shapes_.end()};  // where the default is yet to be timed
  std::map<const TimedShape*, harness::Timing> default_timings_;
};

Finding* fastest_of(std::vector<Finding>& findings) {
  Finding* fastest = nullptr;
  for (Finding& finding : findings) {
    if (finding.verdict != Verdict::kFaster) continue;
    if (fastest == nullptr || relative_time(finding) < relative_time(*fastest)) fastest = &finding;
  }
  return fastest;
}

}  // namespace

std::vector<Finding> hold_contest(const TrialGround& ground, const Knob& knob, std::vector<Finding> findings,
                                  const Choices& others, const std::vector<TimedShape*>& shapes) {
  Contest contest(ground, knob, others, shapes);
  Finding& usual = findings.front();
  if (usual.verdict == Verdict::kWrong) contest.fail_on_default(usual.fault);
  for (Finding& finding : findings) {
    if (!finding.is_default && finding.verdict == Verdict::kRight) contest.judge(finding);
  }
  Finding* winner = nullptr;
  while ((winner = fastest_of(findings)) != nullptr) {
    contest.judge_afresh(*winner);
    if (winner->verdict == Verdict::kFaster) break;
  }
  usual.times = contest.default_times();
  usual.verdict = Verdict::kSlower;
  (winner != nullptr ? *winner : usual).verdict = Verdict::kChosen;
  return findings;
}

}  // namespace kernelgen::cli
