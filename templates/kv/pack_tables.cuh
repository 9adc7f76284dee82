// kv_pack's tables and checksum. The runtime's headers include this file, so it includes none.
#pragma once

namespace kg::kv {

// The rows of one page that make a record.
struct PackEntry {
  int page;
  int first_row;
  int rows;
};

// A record has a part for each array of rows in the page. A part is the entry's rows, then zeros.
struct PackPart {
  int offset;  // in the page
  int row_bytes;
  int most_bytes;
  int end;  // in the record, in vectors
};

// What one launch does with the stream of all entries' records.
struct PackTask {
  long long first;  // in vectors
  long long vecs;
  long long unpacks;
  long long first_word;  // the index that checksum_term() gets for the first word; negative for no checksum
};

inline constexpr int kPackVecBytes = 16;

// The checksum is the sum of these terms, so it can be taken in any order. A term is output number `index` of
// SplitMix64 (Steele et al., 2014) seeded with the word: a bijection, so a change to one word always shows.
constexpr unsigned long long checksum_term(unsigned long long word, unsigned long long index) {
  auto bits = word + (index + 1) * 0x9E37'79B9'7F4A'7C15;
  bits = (bits ^ bits >> 30) * 0xBF58'476D'1CE4'E5B9;
  bits = (bits ^ bits >> 27) * 0x94D0'49BB'1331'11EB;
  return bits ^ bits >> 31;
}

}  // namespace kg::kv
