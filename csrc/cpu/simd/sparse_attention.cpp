#include "cpu/sparse_attention.h"

#include "cpu/simd/math.h"
#include "cpu/simd/sparse_attention_tiles.h"

namespace stagebench::STAGEBENCH_ISA {
namespace {

using namespace sparse;

// A query whose largest score is within this of 0 needs no shift: exp(40) summed over 2^31 keys is
// finite, and what underflows is below exp(-47) of the largest term.
constexpr float kSafeScore = 40.0f;

constexpr int64_t kCachedFloats = 1 << 14;

template <class T>
STAGEBENCH_INLINE Rows<T> rows_of(const HeadsView<T>& view, HeadPart part) {
  return {view.data + part.sample * view.batch_stride + part.head * view.head_stride, view.position_stride,
          view.head_stride};
}

template <class T>
STAGEBENCH_INLINE PairValues<T> pairs_of(const PairsView<T>& view, HeadPart part) {
  return PairValues<T>{view.data, view.head_stride}.from(part.sample * view.batch_stride +
                                                         part.head * view.head_stride);
}

STAGEBENCH_INLINE PairValues<float> weights_of(const SparseAttention& call, HeadPart part) {
  return {call.weights + (part.sample * call.heads + part.head) * call.pattern.pairs, call.pattern.pairs};
}

// A head's scratch space holds the queries' totals, then the gradients of the dot products. Once the totals
// are spent, the weights after dropout take their place.
STAGEBENCH_INLINE PairValues<float> totals_in(float* scratch, const SparseAttention& call) {
  return {scratch, kSparseScratchPerPair * call.pattern.pairs};
}

STAGEBENCH_INLINE PairValues<float> gradients_in(float* scratch, const SparseAttention& call) {
  return totals_in(scratch, call).from(call.pattern.pairs);
}

// Whether rows are picked too far apart, and from too large a head, to be found in the nearest caches.
STAGEBENCH_INLINE bool is_scattered(const SparseAttention& call) {
  const int64_t positions = larger(call.pattern.queries, call.pattern.keys);
  return call.pattern.tiles == 0 && positions * call.key_dim > kCachedFloats &&
         call.pattern.pairs < positions * positions / 32;
}

STAGEBENCH_INLINE Neighbours neighbours_in(PairLists lists, HeadPart part) {
  return {lists.starts, lists.others, lists.pairs, part.begin, part.end};
}

template <class Body>
STAGEBENCH_INLINE void for_each_stretch(HeadPart part, int64_t length, Body body) {
  for (int64_t begin = part.begin; begin < part.end; begin += length) {
    body(HeadPart{part.sample, part.head, begin, smaller(begin + length, part.end), part.heads});
  }
}

// Calls body(pairs) for each block of the part's queries.
template <class Body>
STAGEBENCH_INLINE void for_each_block(const SparsePattern& pattern, HeadPart part, Body body) {
  for_each_stretch(part, kSparseQueryBlock, [&](HeadPart block) __attribute__((always_inline)) {
    const int32_t* starts = pattern.query_starts + block.begin;
    const int64_t rows = block.end - block.begin;
    body(Block{starts, pattern.pair_queries + starts[0], rows, starts[0], starts[rows] - starts[0]});
  });
}

// The positions that one product covers before the next starts. With few keys a query that is all of them, so
// that one matrix at a time has the cache. With tiles, the cache is better spent on the values per pair.
STAGEBENCH_INLINE int64_t stretch_length(const SparsePattern& pattern, HeadPart part) {
  return pattern.tiles ? kSparseQueryBlock : part.end - part.begin;
}

template <class Body>
STAGEBENCH_INLINE void for_each_whole_part(const SparseAttention& call, Body body) {
  const int64_t at_once = heads_at_once(call);
  for (int64_t sample = 0; sample < call.batch; ++sample) {
    for (int64_t head = 0; head < call.heads; head += at_once) {
      body(HeadPart{sample, head, 0, call.pattern.queries, smaller(at_once, call.heads - head)});
    }
  }
}

// Turns dot products into scores in place, and says whether all of them are safe to exponentiate.
template <int Heads>
STAGEBENCH_INLINE bool scale_and_bias(PairValues<float> scores, int64_t count, float scale,
                                      PairValues<const float> bias) {
  Vec extreme{};
  for_each_vector(count, [&](int64_t pair, int lanes) {
    for (int head = 0; head < Heads; ++head) {
      Vec score = load(scores[head] + pair, lanes) * scale;
      if (bias.data) score += load(bias[head] + pair, lanes);
      store(scores[head] + pair, score, lanes);
      extreme = at_least(abs(score), extreme);
    }
  });
  return max_lanes(extreme)[0] <= kSafeScore;
}

// Subtracts their largest score from the queries that need it. The others keep their bits, so no query's
// result depends on its neighbours in the block.
template <int Heads>
void shift_scores(PairValues<float> scores, Block pairs, PairValues<float> scratch) {
  reduce_by_query<Heads>(
      pairs, scratch, -kInfinity,
      [&](int head, int64_t pair, int lanes) { return load(scores[head] + pair, lanes); },
      [](Vec a, Vec b) { return at_least(a, b); },
      [&](int head, int64_t pair, int lanes, Vec largest) {
        const Vec score = load(scores[head] + pair, lanes);
        const IntVec unsafe = (abs(largest) > kSafeScore) & (largest != -kInfinity);
        store(scores[head] + pair, unsafe ? score - largest : score, lanes);
      });
}

// A query whose scores are all -inf gets zero weights.
template <int Heads>
STAGEBENCH_INLINE void softmax(PairValues<float> scores, Block pairs, PairValues<float> scratch) {
  for_each_vector(pairs.count, [&](int64_t pair, int lanes) {
    for (int head = 0; head < Heads; ++head) {
      store(scores[head] + pair, exp_no_overflow(load(scores[head] + pair, lanes)), lanes);
    }
  });
  reduce_by_query<Heads>(
      pairs, scratch, 0.0f,
      [&](int head, int64_t pair, int lanes) { return load(scores[head] + pair, lanes); },
      [](Vec a, Vec b) { return a + b; },
      [&](int head, int64_t pair, int lanes, Vec total) {
        float* at = scores[head] + pair;
        store(at, load(at, lanes) / at_least(splat(0x1p-100f), total), lanes);
      });
}

// Turns the weights' gradients into those of the dot products, in place.
template <int Heads>
STAGEBENCH_INLINE void softmax_backward(PairValues<float> grads, PairValues<float> weights, Block pairs,
                                        float scale, PairValues<float> grad_bias, PairValues<float> scratch) {
  reduce_by_query<Heads>(
      pairs, scratch, 0.0f,
      [&](int head, int64_t pair, int lanes) {
        return load(grads[head] + pair, lanes) * load(weights[head] + pair, lanes);
      },
      [](Vec a, Vec b) { return a + b; },
      [&](int head, int64_t pair, int lanes, Vec mean) {
        const Vec grad_score = load(weights[head] + pair, lanes) * (load(grads[head] + pair, lanes) - mean);
        if (grad_bias.data)
          store(grad_bias[head] + pair, load(grad_bias[head] + pair, lanes) + grad_score, lanes);
        store(grads[head] + pair, grad_score * scale, lanes);
      });
}

// to = from, with the pairs that dropout hits set to zero and the others scaled up.
void drop(const SparseAttention& call, HeadPart part, PairValues<float> from, PairValues<float> to) {
  const float chance = call.dropout.chance;
  const Vec kept = splat(1.0f / (1.0f - chance));
  const int32_t* starts = call.pattern.query_starts;
  for (int head = 0; head < part.heads; ++head) {
    for (int64_t query = part.begin; query < part.end; ++query) {
      const float seed = pairs_of(call.dropout.seeds, part)[head][query];
      const int64_t first = starts[query];
      for_each_vector(starts[query + 1] - first, [&](int64_t slot, int lanes) __attribute__((always_inline)) {
        const BitVec bits = dropout_bits(seed, (BitVec)lane_numbers() + static_cast<uint32_t>(slot));
        const Vec factor = __builtin_convertvector((IntVec)bits, Vec) * 0x1p-24f < chance ? Vec{} : kept;
        store(to[head] + first + slot, load(from[head] + first + slot, lanes) * factor, lanes);
      });
    }
  }
}

STAGEBENCH_INLINE PairValues<float> weights_after_dropout(const SparseAttention& call, HeadPart part,
                                                          float* scratch) {
  return call.dropout.seeds.data ? totals_in(scratch, call) : weights_of(call, part);
}

// dots[pair] = by_query[its query] . by_key[its key], for the pairs of the part's queries.
template <int Heads>
void dots_by_query(const SparseAttention& call, HeadPart part, Rows<const float> by_query,
                   Rows<const float> by_key, int64_t dim, PairValues<float> dots) {
  const SparsePattern& pattern = call.pattern;
  if (pattern.tiles == 0) {
    const int64_t first = pattern.query_starts[part.begin], count = pattern.query_starts[part.end] - first;
    const PairList pairs{pattern.pair_queries + first, pattern.pair_keys + first, first, count};
    return pair_dots<Heads>(by_query, by_key, dim, pairs, is_scattered(call), dots);
  }
  for (int head = 0; head < Heads; ++head) {
    tile_dots({pattern.tiles_by_query, part.begin, part.end}, by_query.of_head(head), by_key.of_head(head),
              dim, dots[head]);
  }
  constexpr int64_t kAtOnce = 256;
  const PairLists& rest = pattern.rest_by_query;
  int64_t query = part.begin;
  for (int64_t first = rest.starts[part.begin]; first < rest.starts[part.end]; first += kAtOnce) {
    const int64_t count = smaller(kAtOnce, rest.starts[part.end] - first);
    const int32_t* pairs = rest.pairs + first;
    int32_t queries[kAtOnce];
    float found[Heads * kAtOnce];
    for (int64_t i = 0; i < count; ++i) {
      while (rest.starts[query + 1] <= first + i) ++query;
      queries[i] = query;
    }
    pair_dots<Heads>(by_query, by_key, dim, {queries, rest.others + first, 0, count}, false,
                     {found, kAtOnce});
    for (int head = 0; head < Heads; ++head) {
      for (int64_t i = 0; i < count; ++i) dots[head][pairs[i]] = found[head * kAtOnce + i];
    }
  }
}

template <int Heads>
void sums_by_query(const SparseAttention& call, HeadPart part, int64_t dim, const WeightedSum& sum) {
  const SparsePattern& pattern = call.pattern;
  if (pattern.tiles == 0) {
    const Neighbours keys = neighbours_in({pattern.query_starts, pattern.pair_keys, nullptr}, part);
    return weighted_sums<Heads, false>(keys, dim, is_scattered(call), sum);
  }
  weighted_sums<Heads, true>(neighbours_in(pattern.rest_by_query, part), dim, false, sum);
  add_tile_sums<false>({pattern.tiles_by_query, part.begin, part.end}, Heads, dim, sum);
}

template <int Heads>
void forward_queries(const SparseAttention& call, const SparseAttentionForward& forward, HeadPart part,
                     float* scratch) {
  const PairValues<float> weights = weights_of(call, part), used = weights_after_dropout(call, part, scratch);
  dots_by_query<Heads>(call, part, rows_of(call.q, part), rows_of(call.k, part), call.key_dim, weights);
  for_each_block(call.pattern, part, [&](Block pairs) {
    const PairValues<float> scores = weights.from(pairs.first),
                            totals = totals_in(scratch, call).from(pairs.first);
    if (!scale_and_bias<Heads>(scores, pairs.count, call.scale,
                               pairs_of(forward.bias, part).from(pairs.first))) {
      shift_scores<Heads>(scores, pairs, totals);
    }
    softmax<Heads>(scores, pairs, totals);
  });
  if (call.dropout.seeds.data) drop(call, part, weights, used);
  sums_by_query<Heads>(call, part, call.value_dim, {used, rows_of(call.v, part), rows_of(forward.out, part)});
}

template <int Heads>
void backward_queries(const SparseAttention& call, const SparseAttentionBackward& backward, HeadPart part,
                      float* scratch) {
  const PairValues<float> grad_dots = gradients_in(scratch, call), weights = weights_of(call, part);
  dots_by_query<Heads>(call, part, rows_of(backward.grad_out, part), rows_of(call.v, part), call.value_dim,
                       grad_dots);
  if (call.dropout.seeds.data) drop(call, part, grad_dots, grad_dots);
  for_each_block(call.pattern, part, [&](Block pairs) {
    softmax_backward<Heads>(grad_dots.from(pairs.first), weights.from(pairs.first), pairs, call.scale,
                            pairs_of(backward.grad_bias, part).from(pairs.first),
                            totals_in(scratch, call).from(pairs.first));
  });
  if (call.dropout.seeds.data) drop(call, part, weights, weights_after_dropout(call, part, scratch));
  sums_by_query<Heads>(call, part, call.key_dim,
                       {grad_dots, rows_of(call.k, part), rows_of(backward.grad_q, part)});
}

// Walks the transposed pattern, so each key's gradients are written once, and by one thread.
template <int Heads>
void backward_keys(const SparseAttention& call, const SparseAttentionBackward& backward, HeadPart part,
                   float* scratch) {
  const SparsePattern& pattern = call.pattern;
  const Neighbours queries = neighbours_in(pattern.rest_by_key, part);
  const WeightedSum grad_k{gradients_in(scratch, call), rows_of(call.q, part),
                           rows_of(backward.grad_k, part)};
  const WeightedSum grad_v{weights_after_dropout(call, part, scratch), rows_of(backward.grad_out, part),
                           rows_of(backward.grad_v, part)};
  const bool prefetch = is_scattered(call);
  if (call.key_dim == call.value_dim && Heads * call.key_dim <= 4 * kLanes) {
    weighted_sums<Heads, true>(queries, call.key_dim, prefetch, grad_k, grad_v);
  } else {
    weighted_sums<Heads, true>(queries, call.value_dim, prefetch, grad_v);
    weighted_sums<Heads, true>(queries, call.key_dim, prefetch, grad_k);
  }
  if (pattern.tiles == 0) return;
  add_tile_sums<true>({pattern.tiles_by_key, part.begin, part.end}, Heads, call.value_dim, grad_v);
  add_tile_sums<true>({pattern.tiles_by_key, part.begin, part.end}, Heads, call.key_dim, grad_k);
}

}  // namespace

void sparse_forward_queries(const SparseAttention& call, const SparseAttentionForward& forward, HeadPart part,
                            float* scratch) {
  for_each_stretch(part, stretch_length(call.pattern, part), [&](HeadPart stretch) {
    (part.heads == 1 ? forward_queries<1> : forward_queries<2>)(call, forward, stretch, scratch);
  });
}

void sparse_backward_queries(const SparseAttention& call, const SparseAttentionBackward& backward,
                             HeadPart part, float* scratch) {
  for_each_stretch(part, stretch_length(call.pattern, part), [&](HeadPart stretch) {
    (part.heads == 1 ? backward_queries<1> : backward_queries<2>)(call, backward, stretch, scratch);
  });
}

void sparse_backward_keys(const SparseAttention& call, const SparseAttentionBackward& backward, HeadPart part,
                          float* scratch) {
  for_each_stretch(part, stretch_length(call.pattern, part), [&](HeadPart stretch) {
    (part.heads == 1 ? backward_keys<1> : backward_keys<2>)(call, backward, stretch, scratch);
  });
}

void sparse_attention_forward(const SparseAttention& call, const SparseAttentionForward& forward,
                              float* scratch) {
  for_each_whole_part(call, [&](HeadPart part) { sparse_forward_queries(call, forward, part, scratch); });
}

void sparse_attention_backward(const SparseAttention& call, const SparseAttentionBackward& backward,
                               float* scratch) {
  for_each_whole_part(call, [&](HeadPart part) {
    sparse_backward_queries(call, backward, part, scratch);
    part.end = call.pattern.keys;
    sparse_backward_keys(call, backward, part, scratch);
  });
}

}  // namespace stagebench::STAGEBENCH_ISA
