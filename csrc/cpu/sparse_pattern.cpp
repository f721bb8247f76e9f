// Reading a pattern's table, and checking that no index in it leads out of bounds.
#include <stdexcept>
#include <string>

#include "cpu/sparse_attention.h"

namespace stagebench {
namespace {

constexpr int64_t kHeader = 3;

void require(bool holds, const char* fault) {
  if (!holds) throw std::invalid_argument(std::string("not a valid attention pattern: ") + fault);
}

// These two run on every call, so they have no early exit, which would keep them from vectorising.
bool all_below(const int32_t* indices, int64_t count, int32_t limit) {
  int32_t outside = 0;
  for (int64_t i = 0; i < count; ++i) outside |= (indices[i] < 0) | (indices[i] >= limit);
  return !outside;
}

bool rises_to(const int32_t* starts, int64_t rows, int64_t last) {
  int32_t falls = 0;
  for (int64_t row = 0; row < rows; ++row) falls |= starts[row] > starts[row + 1];
  return !falls && starts[0] == 0 && starts[rows] == last;
}

}  // namespace

SparsePattern view_pattern_table(const int32_t* table) {
  SparsePattern pattern;
  pattern.queries = table[0];
  pattern.keys = table[1];
  pattern.pairs = table[2];
  pattern.query_starts = table + kHeader;
  pattern.pair_queries = pattern.query_starts + pattern.queries + 1;
  pattern.pair_keys = pattern.pair_queries + pattern.pairs;
  pattern.key_starts = pattern.pair_keys + pattern.pairs;
  pattern.by_key_queries = pattern.key_starts + pattern.keys + 1;
  pattern.by_key_pairs = pattern.by_key_queries + pattern.pairs;
  return pattern;
}

void check_pattern_table(const int32_t* table, int64_t size) {
  require(size >= kHeader && table[0] >= 0 && table[1] >= 0 && table[2] >= 0,
          "it does not start with three counts");
  const int64_t queries = table[0], keys = table[1], pairs = table[2];
  require(size == kHeader + (queries + 1) + (keys + 1) + 4 * pairs, "its size does not fit its counts");
  const SparsePattern pattern = view_pattern_table(table);
  require(rises_to(pattern.query_starts, queries, pairs), "the queries' offsets are out of order");
  require(rises_to(pattern.key_starts, keys, pairs), "the keys' offsets are out of order");
  require(
      all_below(pattern.pair_queries, pairs, queries) && all_below(pattern.by_key_queries, pairs, queries),
      "a query index is out of range");
  require(all_below(pattern.pair_keys, pairs, keys), "a key index is out of range");
  require(all_below(pattern.by_key_pairs, pairs, pairs), "a pair index is out of range");
}

}  // namespace stagebench
