// How a sequence starts from the pool's cached prefixes, and adds to them.
#pragma once

#include <cstdint>
#include <span>

#include "runtime/kv/sequence.h"

namespace kernelgen::kv {

// Gives an empty sequence the longest cached prefix of its token ids, but for the last, whose logits the caller needs.
void reuse_prefix(Pool& pool, Sequence& sequence, std::int64_t rewind_margin);

// Caches the whole pages that are computed and have ids. It must come before a window gives them up.
void cache_pages(Pool& pool, Sequence& sequence);

// Caches the recurrent state after `position` tokens, if those have ids. It must come after cache_pages().
void cache_state(Pool& pool, Sequence& sequence, std::int64_t position, Page state);

// Whether the state at the start of a step must be cached, for cached states to be no more than an interval apart.
bool state_is_due(const Pool& pool, const Sequence& sequence, std::int64_t start);

// Before and after a sequence that ends gives up its pages. They leave its whole prefix cached, with the last pages
// as the least recently used, because a page is of no use without those before it.
void cache_all(Pool& pool, Sequence& sequence);
void touch_prefix(Pool& pool, const Sequence& sequence);

// Forgets the ids from `length` on, since the caller may now compute other tokens there.
void forget_tokens(Pool& pool, Sequence& sequence, std::int64_t length);

// Gives `child` the salt of `parent`, and the ids of its computed tokens.
void fork_prefix(Pool& pool, const Sequence& parent, Sequence& child);

}  // namespace kernelgen::kv
