// The bytes of a saved sequence: a header, its pages' records, and a checksum. docs/serving.md gives the format.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/kv/transfer.h"

namespace kernelgen::kv {

// All of a sequence but its pages.
struct SequenceHeader {
  std::int64_t length = 0;
  std::vector<std::int64_t> first_entries;  // by group; above 0 only behind a window
  std::string salt;
  std::vector<Token> token_ids;
};

// Writes and reads the sequences of one pool's layers.
class SavedFormat {
 public:
  SavedFormat(const Pool& pool, const Transfers& transfers);

  std::size_t total_bytes(const SequenceHeader& header) const;
  std::vector<std::byte> encode(const SequenceHeader& header) const;

  // Refuses all that is wrong with the bytes, except for damage to the records. It takes far less time than that check.
  SequenceHeader decode(std::span<const std::byte> saved) const;
  // For bytes that decode() has accepted.
  static const std::byte* checked_records(std::span<const std::byte> saved);

  // The pages that the sequence has in each group.
  std::vector<std::int64_t> page_counts(const SequenceHeader& header) const;
  // The rows of those pages that are its own.
  std::vector<std::vector<Transfers::Entry>> entries(const SequenceHeader& header,
                                                     std::span<const std::vector<Page>> pages) const;

 private:
  std::string description_of(const SequenceHeader& header) const;
  SequenceHeader read_description(std::string_view description) const;
  std::size_t total_bytes(const SequenceHeader& header, std::size_t description_bytes) const;

  const Pool& pool_;
  const Transfers& transfers_;
  std::vector<std::string> layers_;  // the identity of each
};

}  // namespace kernelgen::kv
