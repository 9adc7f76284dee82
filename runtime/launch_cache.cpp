#include "runtime/launch_cache.h"

#include <algorithm>
#include <utility>

#include "support/per_thread.h"

namespace kernelgen {

LaunchCache& LaunchCache::of_this_thread() { return PerThread<LaunchCache>::get(); }

ReadyLaunch* LaunchCache::find(const Key& key, CallAddresses& addresses) {
  for (Way& way : sets_[key.hash % kSets]) {
    if (way.hash == key.hash && way.entry && way.entry->owner == key.owner &&
        way.entry->pattern.matches(key.call, addresses)) {
      way.last_use = ++clock_;
      return &way.entry->launch;
    }
  }
  return nullptr;
}

ReadyLaunch& LaunchCache::insert(const Key& key, const BoundCall& bound, ReadyLaunch launch) {
  Way& oldest = *std::ranges::min_element(sets_[key.hash % kSets], {}, &Way::last_use);
  oldest = {key.hash, ++clock_, std::make_unique<Entry>(Entry{key.owner, {key.call, bound}, std::move(launch)})};
  return oldest.entry->launch;
}

}  // namespace kernelgen
