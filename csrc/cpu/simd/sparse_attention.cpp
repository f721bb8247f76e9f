#include "cpu/sparse_attention.h"

#include "cpu/simd/math.h"
#include "cpu/simd/sparse_attention_products.h"

namespace stagebench::STAGEBENCH_ISA {
namespace {

using namespace sparse;

// A query whose largest score is within this of 0 needs no shift: exp(40) summed over 2^31 keys is
// finite, and what underflows is below exp(-47) of the largest term.
constexpr float kSafeScore = 40.0f;

constexpr int64_t kCachedFloats = 1 << 14;

template <class T>
STAGEBENCH_INLINE Rows<T> rows_of(const HeadsView<T>& view, HeadPart part) {
  return {view.data + part.sample * view.batch_stride + part.head * view.head_stride, view.position_stride};
}

template <class T>
STAGEBENCH_INLINE T* pairs_of(const PairsView<T>& view, HeadPart part, int64_t first) {
  return view.data ? view.data + part.sample * view.batch_stride + part.head * view.head_stride + first
                   : nullptr;
}

STAGEBENCH_INLINE float* weights_of(const SparseAttention& call, HeadPart part) {
  return call.weights + (part.sample * call.heads + part.head) * call.pattern.pairs;
}

// Whether rows are picked too far apart, and from too large a head, to be found in the nearest caches.
STAGEBENCH_INLINE bool is_scattered(const SparseAttention& call) {
  const int64_t positions = larger(call.pattern.queries, call.pattern.keys);
  return positions * call.key_dim > kCachedFloats && call.pattern.pairs < positions * positions / 32;
}

STAGEBENCH_INLINE PairList pairs_between(const SparsePattern& pattern, int64_t begin, int64_t end) {
  const int64_t first = pattern.query_starts[begin];
  return {pattern.pair_queries + first, pattern.pair_keys + first, first, pattern.query_starts[end] - first};
}

STAGEBENCH_INLINE Neighbours keys_of(const SparsePattern& pattern, HeadPart part) {
  return {pattern.query_starts, pattern.pair_keys, nullptr, part.begin, part.end};
}

// Calls body(pairs) for each block of the part's queries.
template <class Body>
STAGEBENCH_INLINE void for_each_block(const SparsePattern& pattern, HeadPart part, Body body) {
  for (int64_t begin = part.begin; begin < part.end; begin += kSparseQueryBlock) {
    body(pairs_between(pattern, begin, smaller(begin + kSparseQueryBlock, part.end)));
  }
}

// Turns dot products into scores in place, and says whether all of them are safe to exponentiate.
STAGEBENCH_INLINE bool scale_and_bias(float* scores, int64_t count, float scale, const float* bias) {
  Vec extreme{};
  for_each_vector(count, [&](int64_t pair, int lanes) {
    Vec score = load(scores + pair, lanes) * scale;
    if (bias) score += load(bias + pair, lanes);
    store(scores + pair, score, lanes);
    extreme = at_least(abs(score), extreme);
  });
  return max_lanes(extreme)[0] <= kSafeScore;
}

// Subtracts their largest score from the queries that need it. The others keep their bits, so no query's
// result depends on its neighbours in the block.
void shift_scores(float* scores, PairList pairs, float* scratch) {
  reduce_by_query(
      pairs.queries, pairs.count, scratch,
      [&](int64_t pair, int lanes) { return load(scores + pair, lanes); },
      [](Vec a, Vec b) { return at_least(a, b); },
      [&](int64_t pair, int lanes, Vec largest) {
        const Vec score = load(scores + pair, lanes);
        const IntVec unsafe = (abs(largest) > kSafeScore) & (largest != -kInfinity);
        store(scores + pair, unsafe ? score - largest : score, lanes);
      });
}

// A query whose scores are all -inf gets zero weights.
STAGEBENCH_INLINE void softmax(float* scores, PairList pairs, float* scratch) {
  for_each_vector(pairs.count, [&](int64_t pair, int lanes) {
    store(scores + pair, exp_no_overflow(load(scores + pair, lanes)), lanes);
  });
  reduce_by_query(
      pairs.queries, pairs.count, scratch,
      [&](int64_t pair, int lanes) { return load(scores + pair, lanes); }, [](Vec a, Vec b) { return a + b; },
      [&](int64_t pair, int lanes, Vec total) {
        store(scores + pair, load(scores + pair, lanes) / at_least(splat(0x1p-100f), total), lanes);
      });
}

// Turns the weights' gradients into those of the dot products, in place.
STAGEBENCH_INLINE void softmax_backward(float* grads, const float* weights, PairList pairs, float scale,
                                        float* grad_bias, float* scratch) {
  reduce_by_query(
      pairs.queries, pairs.count, scratch,
      [&](int64_t pair, int lanes) { return load(grads + pair, lanes) * load(weights + pair, lanes); },
      [](Vec a, Vec b) { return a + b; },
      [&](int64_t pair, int lanes, Vec mean) {
        const Vec grad_score = load(weights + pair, lanes) * (load(grads + pair, lanes) - mean);
        if (grad_bias) store(grad_bias + pair, load(grad_bias + pair, lanes) + grad_score, lanes);
        store(grads + pair, grad_score * scale, lanes);
      });
}

}  // namespace

// Each product covers the whole part before the next starts, so that one matrix at a time has the cache.
void sparse_forward_queries(const SparseAttention& call, const SparseAttentionForward& forward, HeadPart part,
                            float* scratch) {
  float* weights = weights_of(call, part);
  pair_dots(rows_of(call.q, part), rows_of(call.k, part), call.key_dim,
            pairs_between(call.pattern, part.begin, part.end), is_scattered(call), weights);
  for_each_block(call.pattern, part, [&](PairList pairs) {
    float* scores = weights + pairs.first;
    if (!scale_and_bias(scores, pairs.count, call.scale, pairs_of(forward.bias, part, pairs.first))) {
      shift_scores(scores, pairs, scratch + pairs.first);
    }
    softmax(scores, pairs, scratch + pairs.first);
  });
  weighted_sums<false>(keys_of(call.pattern, part), call.value_dim, is_scattered(call),
                       WeightedSum{weights, rows_of(call.v, part), rows_of(forward.out, part)});
}

void sparse_backward_queries(const SparseAttention& call, const SparseAttentionBackward& backward,
                             HeadPart part, float* scratch) {
  float* grad_dots = scratch + call.pattern.pairs;
  pair_dots(rows_of(backward.grad_out, part), rows_of(call.v, part), call.value_dim,
            pairs_between(call.pattern, part.begin, part.end), is_scattered(call), grad_dots);
  for_each_block(call.pattern, part, [&](PairList pairs) {
    softmax_backward(grad_dots + pairs.first, weights_of(call, part) + pairs.first, pairs, call.scale,
                     pairs_of(backward.grad_bias, part, pairs.first), scratch + pairs.first);
  });
  weighted_sums<false>(keys_of(call.pattern, part), call.key_dim, is_scattered(call),
                       WeightedSum{grad_dots, rows_of(call.k, part), rows_of(backward.grad_q, part)});
}

// Walks the transposed pattern, so each key's gradients are written once, and by one thread.
void sparse_backward_keys(const SparseAttention& call, const SparseAttentionBackward& backward, HeadPart part,
                          float* scratch) {
  const SparsePattern& pattern = call.pattern;
  const Neighbours queries{pattern.key_starts, pattern.by_key_queries, pattern.by_key_pairs, part.begin,
                           part.end};
  const WeightedSum grad_k{scratch + pattern.pairs, rows_of(call.q, part), rows_of(backward.grad_k, part)};
  const WeightedSum grad_v{weights_of(call, part), rows_of(backward.grad_out, part),
                           rows_of(backward.grad_v, part)};
  const bool prefetch = is_scattered(call);
  if (call.key_dim == call.value_dim && call.key_dim <= 4 * kLanes) {
    weighted_sums<true>(queries, call.key_dim, prefetch, grad_k, grad_v);
  } else {
    weighted_sums<true>(queries, call.value_dim, prefetch, grad_v);
    weighted_sums<true>(queries, call.key_dim, prefetch, grad_k);
  }
}

void sparse_attention_forward(const SparseAttention& call, const SparseAttentionForward& forward,
                              float* scratch) {
  for (int64_t sample = 0; sample < call.batch; ++sample) {
    for (int64_t head = 0; head < call.heads; ++head) {
      sparse_forward_queries(call, forward, {sample, head, 0, call.pattern.queries}, scratch);
    }
  }
}

void sparse_attention_backward(const SparseAttention& call, const SparseAttentionBackward& backward,
                               float* scratch) {
  for (int64_t sample = 0; sample < call.batch; ++sample) {
    for (int64_t head = 0; head < call.heads; ++head) {
      sparse_backward_queries(call, backward, {sample, head, 0, call.pattern.queries}, scratch);
      sparse_backward_keys(call, backward, {sample, head, 0, call.pattern.keys}, scratch);
    }
  }
}

}  // namespace stagebench::STAGEBENCH_ISA
