// Reading a pattern's table, and checking that no index in it leads out of bounds.
#include <stdexcept>
#include <string>
#include <utility>

#include "cpu/sparse_attention.h"

namespace stagebench {
namespace {

constexpr int64_t kHeader = 4;
constexpr int64_t kTilePairs = kTileSide * kTileSide;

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

int64_t table_size(int64_t queries, int64_t keys, int64_t pairs, int64_t tiles) {
  const int64_t rest = pairs - kTilePairs * tiles;
  const int64_t always = kHeader + (queries + 1) + 2 * pairs + (keys + 1) + 2 * rest;
  const int64_t tile_lists = (queries / kTileSide + 1) + (keys / kTileSide + 1) + 2 * (1 + kTileSide) * tiles;
  return tiles ? always + (queries + 1) + 2 * rest + tile_lists : always;
}

void check(PairLists lists, int64_t owners, int64_t others, const SparsePattern& pattern) {
  const int64_t rest = pattern.pairs - kTilePairs * pattern.tiles;
  require(rises_to(lists.starts, owners, rest), "the offsets of a list of pairs are out of order");
  require(all_below(lists.others, rest, others), "a position is out of range");
  require(all_below(lists.pairs, rest, pattern.pairs), "a pair index is out of range");
}

void check(TileLists lists, int64_t owners, int64_t others, const SparsePattern& pattern) {
  constexpr int kOverhang = kTileSide - 1;
  require(rises_to(lists.starts, owners / kTileSide, pattern.tiles), "the tiles' offsets are out of order");
  require(all_below(lists.others, pattern.tiles, others - kOverhang) &&
              all_below(lists.pairs, kTileSide * pattern.tiles, pattern.pairs - kOverhang),
          "a tile is out of range");
}

}  // namespace

SparsePattern view_pattern_table(const int32_t* table) {
  SparsePattern pattern{};
  const int64_t queries = pattern.queries = table[0], keys = pattern.keys = table[1];
  const int64_t pairs = pattern.pairs = table[2], tiles = pattern.tiles = table[3];
  const int64_t rest = pairs - kTilePairs * tiles;
  table += kHeader;
  const auto take = [&](int64_t count) { return std::exchange(table, table + count); };
  pattern.query_starts = take(queries + 1);
  pattern.pair_queries = take(pairs);
  pattern.pair_keys = take(pairs);
  pattern.rest_by_key = {take(keys + 1), take(rest), take(rest)};
  if (tiles == 0) return pattern;
  pattern.rest_by_query = {take(queries + 1), take(rest), take(rest)};
  pattern.tiles_by_query = {take(queries / kTileSide + 1), take(tiles), take(kTileSide * tiles)};
  pattern.tiles_by_key = {take(keys / kTileSide + 1), take(tiles), take(kTileSide * tiles)};
  return pattern;
}

void check_pattern_table(const int32_t* table, int64_t size) {
  require(size >= kHeader && all_below(table, kHeader, INT32_MAX), "it does not start with four counts");
  const int64_t queries = table[0], keys = table[1], pairs = table[2], tiles = table[3];
  require(kTilePairs * tiles <= pairs && size == table_size(queries, keys, pairs, tiles),
          "its size does not fit its counts");
  const SparsePattern pattern = view_pattern_table(table);
  require(rises_to(pattern.query_starts, queries, pairs), "the queries' offsets are out of order");
  require(all_below(pattern.pair_queries, pairs, queries), "a query index is out of range");
  require(all_below(pattern.pair_keys, pairs, keys), "a key index is out of range");
  check(pattern.rest_by_key, keys, queries, pattern);
  if (tiles == 0) return;
  check(pattern.rest_by_query, queries, keys, pattern);
  check(pattern.tiles_by_query, queries, keys, pattern);
  check(pattern.tiles_by_key, keys, queries, pattern);
}

}  // namespace stagebench
