#include "specs/metadata.h"

#include <cstring>

#include "support/error.h"

namespace kernelgen {

std::int64_t IndexTensor::at(std::int64_t row, std::int64_t column) const {
  const auto read = [&](auto value) -> std::int64_t {
    std::memcpy(&value, data_ + row * layout_.byte_stride(0) + column * layout_.byte_stride(1), sizeof value);
    return value;
  };
  return layout_.dtype == DType::kInt64 ? read(std::int64_t{}) : read(std::int32_t{});
}

void HostMetadata::check_offsets(std::string_view offsets_name, std::string_view rows_name) const {
  check_offset_range(offsets_name, rows_name, 0, call_[offsets_name].sizes[0]);
}

void HostMetadata::check_offsets_of(std::int64_t sequence, std::string_view offsets_name,
                                    std::string_view rows_name) const {
  check_offset_range(offsets_name, rows_name, sequence, sequence + 2);
}

bool HostMetadata::has_queries(std::int64_t sequence) const {
  const IndexTensor offsets = (*this)["cu_seqlens_q"];
  return offsets.at(sequence + 1) != offsets.at(sequence);
}

void HostMetadata::check_offset_range(std::string_view offsets_name, std::string_view rows_name, std::int64_t first,
                                      std::int64_t end) const {
  const IndexTensor offsets = (*this)[offsets_name];
  const std::int64_t rows = call_[rows_name].sizes[0];
  for (std::int64_t i = first; i < end; ++i) {
    const std::int64_t offset = offsets.at(i);
    if (offset < 0) refuse("{}[{}] is {}, but an offset cannot be negative", offsets_name, i, offset);
    if (offset > rows) refuse("{}[{}] is {}, but {} has {} rows", offsets_name, i, offset, rows_name, rows);
    if (i > first && offset < offsets.at(i - 1)) {
      refuse("{}[{}] is {}, but the offset before it is {}; offsets cannot decrease", offsets_name, i, offset,
             offsets.at(i - 1));
    }
  }
}

}  // namespace kernelgen
