#include "tools/tracer/memory.h"

#include <algorithm>

#include "support/error.h"

namespace kernelgen::tracer {
namespace {

// A set of at most one value for each lane. Neighbours mostly repeat or ascend.
class Distinct {
 public:
  bool insert(U64 value) {
    if (count_ != 0 && values_[count_ - 1] == value) return false;
    if (value <= greatest_ && std::count(values_.begin(), values_.begin() + count_, value) != 0) return false;
    greatest_ = std::max(greatest_, value);
    values_[count_++] = value;
    return true;
  }
  int size() const { return count_; }

 private:
  Addresses values_;
  U64 greatest_ = 0;
  int count_ = 0;
};

int word_of(U64 address) { return static_cast<int>(address % kLineBytes / sizeof(U32)); }

bool reads_in_pairs(const Row& addresses, Mask lanes, int distance) {
  for (const int lane : Members(lanes)) {
    if (has(lanes, lane ^ distance) && addresses[lane] != addresses[lane ^ distance]) return false;
  }
  return true;
}

}  // namespace

int GlobalMemory::tensor_at(U64 address) const {
  const U64 index = (address >> kTensorShift) - 1;
  if (index >= tensors_.size()) refuse("the address {:#x} is in no tensor", address);
  return static_cast<int>(index);
}

bool GlobalMemory::is_unknown(U64 address) const {
  if (!tensors_[tensor_at(address)].keeps_stores) return false;
  const auto line = stored_.find(address / kLineBytes);
  return line == stored_.end() || !has(line->second.written, word_of(address));
}

U32 GlobalMemory::load(U64 address, int bytes) const {
  const Tensor& tensor = tensors_[tensor_at(address)];
  if (tensor.keeps_stores) {
    const auto line = stored_.find(address / kLineBytes);
    return line == stored_.end() ? 0 : line->second.words[word_of(address)];
  }
  const U64 offset = address & sim::low_bits(kTensorShift);
  U32 word = 0;
  if (offset + bytes <= tensor.contents.size()) std::memcpy(&word, &tensor.contents[offset], bytes);
  return word;
}

void GlobalMemory::store(U64 address, U32 word) {
  Line& line = stored_[address / kLineBytes];
  line.words[word_of(address)] = word;
  line.written |= bit(word_of(address));
}

Footprint Caches::access(const Addresses& addresses, Mask lanes, int lane_bytes, U32 fetch) {
  Footprint footprint;
  Distinct sectors, lines;
  U64 missed = 0;
  for (const int lane : Members(lanes)) {
    const U64 sector = addresses[lane] / kSectorBytes;
    if (!sectors.insert(sector)) continue;
    lines.insert(addresses[lane] / kLineBytes);
    if (fetch != 0) {
      Entry& entry = l1_[sector % l1_.size()];
      if (entry.sector == sector) {
        footprint.follows = std::max(footprint.follows, entry.fetch);
        continue;
      }
      entry = {sector, fetch};
    }
    ++footprint.sectors;
    missed = addresses[lane];
  }
  if (const U32 ahead = prefetch_of(missed)) {
    footprint.follows = ahead;
    footprint.is_prefetched = true;
  }
  footprint.wavefronts = std::max<U64>(lines.size(), std::popcount(lanes) * lane_bytes / kLineBytes);
  return footprint;
}

int Caches::prefetch(U64 address, U64 bytes, U32 fetch) {
  U64 added = 0;
  for (U64 line = address / kLineBytes; line * kLineBytes < address + bytes; ++line) {
    if (prefetched_.try_emplace(line, fetch).second) added += kLineBytes;
  }
  return static_cast<int>(std::min(added, sim::round_up(bytes, kSectorBytes)) / kSectorBytes);
}

U32 Caches::prefetch_of(U64 address) const {
  const auto found = prefetched_.find(address / kLineBytes);
  return found == prefetched_.end() ? 0 : found->second;
}

int shared_wavefronts(const Row& addresses, Mask lanes, int lane_bytes, bool may_pair) {
  const U32 unit = std::max(lane_bytes, 4);
  const int shift = std::countr_zero(unit);
  const U32 places = kLineBytes >> shift;
  const bool pairs =
      may_pair && unit > 4 && (reads_in_pairs(addresses, lanes, 1) || reads_in_pairs(addresses, lanes, 2));
  const U32 group = pairs ? 2 * places : places;
  int wavefronts = 0;
  for (U32 first = 0; first < kWarpSize; first += group) {
    Distinct units;
    sim::Lanes<U8> counts{};
    U8 most = 0;
    for (const int lane : Members(lanes & static_cast<Mask>(sim::low_bits(group) << first))) {
      const U32 index = addresses[lane] >> shift;
      if (units.insert(index)) most = std::max(most, ++counts[index & (places - 1)]);
    }
    wavefronts += most;
  }
  return wavefronts;
}

}  // namespace kernelgen::tracer
