#pragma once

#include <array>
#include <cstdint>
#include <memory>

#include "runtime/call_pattern.h"
#include "runtime/ready_launch.h"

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

    bool operator==(const Owner&) const = default;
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

  static LaunchCache& of_this_thread();

  // Results are valid until the next insert. A hit also gives the call's addresses.
  ReadyLaunch* find(const Key& key, CallAddresses& addresses);
  ReadyLaunch& insert(const Key& key, const BoundCall& bound, ReadyLaunch launch);

 private:
  struct Entry {
    Owner owner;
    CallPattern pattern;
    ReadyLaunch launch;
  };
  struct Way {
    std::uint64_t hash = 0;
    std::uint64_t last_use = 0;
    std::unique_ptr<Entry> entry;
  };

  std::array<std::array<Way, kWays>, kSets> sets_;
  std::uint64_t clock_ = 0;
};

}  // namespace kernelgen
