// Sums and maxima across lanes, for data that has one (query, key) pair in each lane.
#pragma once

#include "cpu/simd/shuffle.h"
#include "cpu/simd/tensor.h"

namespace stagebench::STAGEBENCH_ISA::sparse {

// A value for each pair of one head, and of the heads after it.
template <class T>
struct PairValues {
  T* data;  // null: there are none
  int64_t head_stride;

  STAGEBENCH_INLINE T* operator[](int head) const { return data + head * head_stride; }
  STAGEBENCH_INLINE PairValues from(int64_t pair) const {
    return {data ? data + pair : nullptr, head_stride};
  }
};

template <int Bit, int Flip>
constexpr int choose_by_bit(int lane) {
  return (lane ^ Flip) + (lane & Bit ? kLanes : 0);
}

// Lane i of the result is the sum over the lanes of term(i): about two shuffles a term, not log2(kLanes).
template <int Count = kLanes, class Term>
STAGEBENCH_INLINE Vec sum_each(Term term, int first = 0) {
  if constexpr (Count == 1) {
    return term(first);
  } else {
    constexpr int kHalf = Count / 2;
    const Vec low = sum_each<kHalf>(term, first), high = sum_each<kHalf>(term, first + kHalf);
    return shuffle<choose_by_bit<kHalf, 0>>(low, high) + shuffle<choose_by_bit<kHalf, kHalf>>(low, high);
  }
}

// Lanes beyond the vector's ends come from the second operand.
template <int Offset>
constexpr int offset_lane(int lane) {
  return Offset < 0 ? (lane + Offset + 2 * kLanes) % (2 * kLanes) : lane + Offset;
}

template <int Lane>
constexpr int fixed_lane(int) {
  return Lane;
}

template <int Lane, class V>
STAGEBENCH_INLINE V repeat_lane(V x) {
  return shuffle<fixed_lane<Lane>>(x, x);
}

constexpr IntVec kNoQuery = IntVec{} - 1;

// Each lane combined with all earlier lanes of the same query. A query's lanes are adjacent.
template <int Step = 1, class Combine>
STAGEBENCH_INLINE Vec scan_by_query(Vec x, IntVec query, Combine combine) {
  if constexpr (Step == kLanes) {
    return x;
  } else {
    const IntVec same = query == shuffle<offset_lane<-Step>>(query, kNoQuery);
    return scan_by_query<2 * Step>(same ? combine(x, shuffle<offset_lane<-Step>>(x, x)) : x, query, combine);
  }
}

// Each lane replaced by the last lane of the same query.
template <int Step = 1>
STAGEBENCH_INLINE Vec spread_last(Vec x, IntVec query) {
  if constexpr (Step == kLanes) {
    return x;
  } else {
    const IntVec same = query == shuffle<offset_lane<Step>>(query, kNoQuery);
    return spread_last<2 * Step>(same ? shuffle<offset_lane<Step>>(x, x) : x, query);
  }
}

// Lanes from `count` on get a query that no pair has.
STAGEBENCH_INLINE IntVec load_queries(const int32_t* from, int count) {
  IntVec queries = kNoQuery;
  if (count == kLanes) {
    __builtin_memcpy(&queries, from, sizeof(queries));
    return queries;
  }
  return lane_numbers() < count ? (IntVec)load(reinterpret_cast<const float*>(from), count) : kNoQuery;
}

// Full vectors throughout, however few keys a query has, and no branch on their number. Selects rather than
// products keep a NaN inside its query.
template <int Heads, class Value, class Combine, class Use>
STAGEBENCH_INLINE void reduce_short_rows(const int32_t* queries, int64_t pairs, PairValues<float> scratch,
                                         Value value, Combine combine, Use use) {
  Vec carry[Heads] = {};
  IntVec carry_query = kNoQuery;
  for_each_vector(pairs, [&](int64_t pair, int lanes) __attribute__((always_inline)) {
    const IntVec query = load_queries(queries + pair, lanes);
#pragma GCC unroll 2
    for (int head = 0; head < Heads; ++head) {
      Vec running = scan_by_query(value(head, pair, lanes), query, combine);
      running = query == carry_query ? combine(running, carry[head]) : running;
      store(scratch[head] + pair, spread_last(running, query), lanes);
      carry[head] = repeat_lane<kLanes - 1>(running);
    }
    carry_query = repeat_lane<kLanes - 1>(query);
  });

  // A query that runs on into the next vector has its total there.
  carry_query = kNoQuery;
  const auto finish = [&](int64_t pair, int lanes) __attribute__((always_inline)) {
    const IntVec query = load_queries(queries + pair, lanes);
#pragma GCC unroll 2
    for (int head = 0; head < Heads; ++head) {
      const Vec total = query == carry_query ? carry[head] : load(scratch[head] + pair, lanes);
      use(head, pair, lanes, total);
      carry[head] = repeat_lane<0>(total);
    }
    carry_query = repeat_lane<0>(query);
  };
  int64_t pair = pairs / kLanes * kLanes;
  if (pair < pairs) finish(pair, static_cast<int>(pairs - pair));
  while (pair > 0) finish(pair -= kLanes, kLanes);
}

// The pairs of some consecutive queries, which are counted from `first`.
struct Block {
  const int32_t* starts;   // of each query, and of the next
  const int32_t* queries;  // of each pair
  int64_t rows, first, count;
};

// From this many keys a query, a loop for each query is faster than the scan.
constexpr int64_t kLongRow = 32;

// Combines value(head, pair, lanes) over each query's pairs, then calls use(head, pair, lanes, total) with
// every lane holding its own query's total.
template <int Heads, class Value, class Combine, class Use>
STAGEBENCH_INLINE void reduce_by_query(Block block, PairValues<float> scratch, float identity, Value value,
                                       Combine combine, Use use) {
  if (block.count < kLongRow * block.rows) {
    return reduce_short_rows<Heads>(block.queries, block.count, scratch, value, combine, use);
  }
  for (int head = 0; head < Heads; ++head) {
    for (int64_t row = 0; row < block.rows; ++row) {
      const int64_t first = block.starts[row] - block.first,
                    count = block.starts[row + 1] - block.starts[row];
      Vec total = splat(identity);
      for_each_vector(count, [&](int64_t slot, int lanes) __attribute__((always_inline)) {
        total = combine(total, first_lanes(value(head, first + slot, lanes), lanes, identity));
      });
      total = fold_lanes(total, combine);
      for_each_vector(count, [&](int64_t slot, int lanes)
                                 __attribute__((always_inline)) { use(head, first + slot, lanes, total); });
    }
  }
}

}  // namespace stagebench::STAGEBENCH_ISA::sparse
