#pragma once

#include <array>
#include <cstdint>
#include <memory>

#include "runtime/call_pattern.h"
#include "runtime/ready_launch.h"
#include "support/per_thread.h"

namespace kernelgen {

// The launch blocks that one thread used lately. Each thread has its own, so a hit takes no lock and an eviction can
// never pull a block from under another thread. Planning is cheap enough that threads need not share.
class LaunchCache {
 public:
  static constexpr std::size_t kSets = 128;
  static constexpr std::size_t kWays = 4;

  // The operator and the CUDA context stand for the spec, the target and the SM count.
  struct Owner {
    std::uint64_t operator_serial;
    const Driver* driver;
    std::uint64_t context_id;

    bool context_is_current() const {
      unsigned long long current = 0;
      return driver->context_get_id(nullptr, &current) == CUDA_SUCCESS && current == context_id;
    }
    bool operator==(const Owner&) const = default;
  };

  struct Entry {
    Owner owner;
    CallPattern pattern;
    ReadyLaunch launch;
  };

  struct Key {
    Key(const Owner& key_owner, const kernelgen_call& key_call)
        : owner(key_owner),
          call(key_call),
          hash(CallPattern::hash_of(call) + owner.operator_serial + 31 * owner.context_id) {}

    Owner owner;
    const kernelgen_call& call;
    std::uint64_t hash;
  };

  static LaunchCache& of_this_thread() { return PerThread<LaunchCache>::get(); }

  // Results are valid until the next insert. A hit also gives the call's addresses.
  Entry* find(const Key& key, CallAddresses& addresses);
  Entry& insert(const Key& key, const BoundCall& bound, ReadyLaunch launch);

  // The operator's latest entry, if it serves this call in the current CUDA context. The layers of a step repeat one
  // shape, so this is the usual hit. It needs no hash, and the pattern vouches for the context's device.
  Entry* find_latest(std::uint64_t operator_serial, const kernelgen_call& call, CallAddresses& addresses) {
    const auto [way, likely_next] = latest_[operator_serial % latest_.size()];
    if (!likely_next) return nullptr;
    Entry& entry = *way->entry;
    if (entry.owner.operator_serial != operator_serial || !entry.owner.context_is_current()) return nullptr;
    if (!entry.pattern.matches(call, addresses)) return nullptr;
    way->last_use = ++clock_;
    return &entry;
  }

 private:
  struct Way {
    std::uint64_t hash = 0;
    std::uint64_t last_use = 0;
    std::unique_ptr<Entry> entry;
  };

  struct Latest {
    Way* way = nullptr;
    bool likely_next = false;  // not while shapes take turns, when trying it would be wasted
  };

  Entry& use(Way& way, bool is_new);

  std::array<Latest, 64> latest_;  // by operator
  std::array<std::array<Way, kWays>, kSets> sets_;
  std::uint64_t clock_ = 0;
};

}  // namespace kernelgen
