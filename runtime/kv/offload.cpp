#include "runtime/kv/offload.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "runtime/api/dlpack_dtype.h"
#include "runtime/kv/sequence.h"
#include "specs/shape_check.h"
#include "support/bytes.h"
#include "support/hash.h"

namespace kernelgen::kv {
namespace {

constexpr std::array kMagic = {'K', 'G', 'K', 'V', 'S', 'A', 'V', 'E'};
constexpr std::uint32_t kVersion = 1;
constexpr std::int64_t kHeaderAlignment = 64;
constexpr std::size_t kChecksumBytes = sizeof(std::uint64_t);

// The magic and the version stay where they are in every later format.
struct Preamble {
  std::array<char, 8> magic;
  std::uint32_t version;
  std::uint32_t unused;
  std::uint64_t total_bytes;
  std::uint64_t description_bytes;
  std::uint64_t description_hash;
};

std::size_t header_bytes(std::size_t description_bytes) {
  return round_up(static_cast<std::int64_t>(sizeof(Preamble) + description_bytes), kHeaderAlignment);
}

template <class Value>
Value read_at(std::span<const std::byte> bytes, std::size_t offset) {
  Value value{};
  std::memcpy(&value, bytes.data() + offset, sizeof value);
  return value;
}

// This text is part of the format. It names all that gives a record its size and its meaning.
std::string identity_of(const Pool& pool, int layer) {
  const NamedViews& views = pool.tensors(layer);
  if (pool.is_shared(layer)) return formatted("reads layer {}", views.begin()->second.origin().layer);
  const Retention& retention = pool.retention(pool.group_of(layer));
  std::string text = retention.recurrent ? "recurrent" : "full";
  if (retention.window != 0) text = formatted("window {}", retention.window);
  for (const auto& [name, view] : views) {
    const kernelgen_tensor& tensor = *view.get();
    text += formatted("; {} {} [{}]", name, name_of(dtype_from_dlpack(tensor.dtype).value()),
                      joined(std::span(tensor.shape + 1, tensor.ndim - 1)));
    const auto& [field, value] = view.origin().convention;
    if (!field.empty()) text += formatted(" {}={}", field, value);
  }
  return text;
}

std::string printable(std::string_view text) {
  constexpr std::size_t kMostCharacters = 400;
  std::string shown(text.substr(0, kMostCharacters));
  std::ranges::replace_if(shown, [](char character) { return character < ' ' || character > '~'; }, '?');
  return shown;
}

[[noreturn]] void refuse_damage(std::string_view what) { refuse("the saved sequence is damaged: {}", what); }

}  // namespace

SavedFormat::SavedFormat(const Pool& pool, const Transfers& transfers) : pool_(pool), transfers_(transfers) {
  for (int layer = 0; layer < pool.layer_count(); ++layer) layers_.push_back(identity_of(pool, layer));
}

std::vector<std::int64_t> SavedFormat::page_counts(const SequenceHeader& header) const {
  std::vector<std::int64_t> counts(pool_.group_count());
  for (int group = 0; group < pool_.group_count(); ++group) {
    counts[group] = entries_for(pool_, group, header.length) - header.first_entries[group];
  }
  return counts;
}

std::vector<std::vector<Transfers::Entry>> SavedFormat::entries(const SequenceHeader& header,
                                                                std::span<const std::vector<Page>> pages) const {
  const std::int64_t page_size = pool_.page_size();
  std::vector<std::vector<Transfers::Entry>> all(pages.size());
  for (int group = 0; group < pool_.group_count(); ++group) {
    for (const Page page : pages[group]) all[group].push_back({page, 0, static_cast<int>(page_size)});
    if (!all[group].empty()) all[group].back().rows = static_cast<int>((header.length - 1) % page_size + 1);
  }
  return all;
}

std::string SavedFormat::description_of(const SequenceHeader& header) const {
  ByteWriter writer;
  writer.put(pool_.page_size());
  writer.put(std::uint64_t{layers_.size()});
  for (const std::string& layer : layers_) writer.put_string(layer);
  writer.put(header.length);
  for (const std::int64_t first : header.first_entries) writer.put(first);
  writer.put_string(header.salt);
  writer.put_string({reinterpret_cast<const char*>(header.token_ids.data()), std::span(header.token_ids).size_bytes()});
  return writer.bytes();
}

SequenceHeader SavedFormat::read_description(std::string_view description) const {
  ByteReader reader(description);
  if (const auto page_size = reader.get<std::int64_t>(); page_size != pool_.page_size()) {
    refuse("the saved sequence is of other layers: its page_size is {}, but the pool's is {}", page_size,
           pool_.page_size());
  }
  if (const auto count = reader.get<std::uint64_t>(); count != layers_.size()) {
    refuse("the saved sequence is of other layers: it has {}, but the pool has {}", count, layers_.size());
  }
  for (std::size_t layer = 0; layer < layers_.size(); ++layer) {
    if (const std::string_view saved = reader.get_string(); saved != layers_[layer]) {
      refuse(R"(the saved sequence is of other layers: its layer {} is "{}", but the pool's is "{}")", layer,
             printable(saved), layers_[layer]);
    }
  }

  SequenceHeader header;
  header.length = in_range("the saved sequence is damaged: its length", reader.get<std::int64_t>(), 0, kMaxCount);
  for (int group = 0; group < pool_.group_count(); ++group) {
    const Retention& retention = pool_.retention(group);
    header.first_entries.push_back(
        in_range(formatted("the saved sequence is damaged: its first page in {}", group_name(retention)),
                 reader.get<std::int64_t>(), 0, retention.first_read(header.length) / pool_.page_size()));
  }
  header.salt = reader.get_string();
  const std::string_view ids = reader.get_string();
  if (ids.size() % sizeof(std::int32_t) != 0 || !reader.at_end()) refuse_damage("its header has bytes left over");
  header.token_ids.resize(ids.size() / sizeof(std::int32_t));
  std::ranges::copy(ids, reinterpret_cast<char*>(header.token_ids.data()));
  return header;
}

std::size_t SavedFormat::total_bytes(const SequenceHeader& header, std::size_t description_bytes) const {
  const std::vector<std::int64_t> counts = page_counts(header);
  std::size_t total = header_bytes(description_bytes) + kChecksumBytes;
  for (int group = 0; group < pool_.group_count(); ++group) {
    std::size_t bytes = 0;
    if (__builtin_mul_overflow(counts[group], transfers_.record_bytes(group), &bytes) ||
        __builtin_add_overflow(total, bytes, &total)) {
      refuse_damage("its pages are larger than any memory");
    }
  }
  return total;
}

std::size_t SavedFormat::total_bytes(const SequenceHeader& header) const {
  return total_bytes(header, description_of(header).size());
}

std::vector<std::byte> SavedFormat::encode(const SequenceHeader& header) const {
  const std::string description = description_of(header);
  const Preamble preamble{
      kMagic, kVersion, 0, total_bytes(header, description.size()), description.size(), quick_hash(description)};
  std::vector<std::byte> bytes(header_bytes(description.size()));
  std::memcpy(bytes.data(), &preamble, sizeof preamble);
  std::ranges::copy(std::as_bytes(std::span(description)), bytes.begin() + sizeof preamble);
  return bytes;
}

SequenceHeader SavedFormat::decode(std::span<const std::byte> saved) const {
  if (saved.size() < sizeof(Preamble)) refuse("the saved sequence is cut short: it has only {} bytes", saved.size());
  const auto preamble = read_at<Preamble>(saved, 0);
  if (preamble.magic != kMagic) {
    refuse("the bytes do not start as a saved sequence does: they are damaged, or their save has not finished");
  }
  if (preamble.version != kVersion) {
    refuse("the saved sequence has format version {}, but this kernelgen reads only {}", preamble.version, kVersion);
  }
  if (saved.size() != preamble.total_bytes) {
    refuse("the saved sequence is {} or damaged: it has {} bytes, but its header says {}",
           saved.size() < preamble.total_bytes ? "cut short" : "too long", saved.size(), preamble.total_bytes);
  }
  const std::string_view description = std::string_view(reinterpret_cast<const char*>(saved.data()), saved.size())
                                           .substr(sizeof preamble, preamble.description_bytes);
  if (description.size() != preamble.description_bytes || quick_hash(description) != preamble.description_hash) {
    refuse_damage("its header does not match its hash");
  }
  SequenceHeader header;
  try {
    header = read_description(description);
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kIo) throw;
    refuse_damage("its header ends too soon");
  }
  if (const std::size_t total = total_bytes(header, description.size()); total != saved.size()) {
    refuse_damage(formatted("its {} tokens take {} bytes, but it has {}", header.length, total, saved.size()));
  }
  return header;
}

const std::byte* SavedFormat::checked_records(std::span<const std::byte> saved) {
  const std::size_t summed = saved.size() - kChecksumBytes;
  if (checksum_of(saved.first(summed)) != read_at<std::uint64_t>(saved, summed)) {
    refuse_damage("it does not match its checksum, unless its save has yet to finish");
  }
  return saved.data() + header_bytes(read_at<Preamble>(saved, 0).description_bytes);
}

}  // namespace kernelgen::kv
