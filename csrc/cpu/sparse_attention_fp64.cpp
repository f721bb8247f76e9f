// fp64 is for checking gradients rather than for speed, so it gets loops that need no instruction set.
#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "cpu/sparse_attention.h"

namespace stagebench::fp64 {
namespace {

template <class T>
T* row_of(const HeadsView<T>& view, HeadPart part, int64_t position) {
  return view.data + part.sample * view.batch_stride + part.head * view.head_stride +
         position * view.position_stride;
}

template <class T>
T* pairs_of(const PairsView<T>& view, HeadPart part) {
  return view.data ? view.data + part.sample * view.batch_stride + part.head * view.head_stride : nullptr;
}

double* weights_of(const SparseOperands<double>& call, HeadPart part) {
  return call.weights + (part.sample * call.heads + part.head) * call.pattern.pairs;
}

double dropout_factor(const SparseOperands<double>& call, HeadPart part, int64_t query, int64_t pair) {
  const auto [seeds, chance] = call.dropout;
  if (!seeds.data) return 1;
  const uint32_t slot = pair - call.pattern.query_starts[query];
  const float draw = dropout_bits(pairs_of(seeds, part)[query], slot) * 0x1p-24f;
  return draw < static_cast<float>(chance) ? 0 : 1 / (1 - chance);
}

double dot(const double* a, const double* b, int64_t count) {
  return std::transform_reduce(a, a + count, b, 0.0);
}

void add_scaled(double* to, double factor, const double* from, int64_t count) {
  for (int64_t i = 0; i < count; ++i) to[i] += factor * from[i];
}

// Scores that are all -inf give zero weights.
void softmax(double* scores, int64_t count) {
  double largest = std::numeric_limits<double>::lowest(), total = 0;
  for (int64_t i = 0; i < count; ++i) largest = std::max(largest, scores[i]);
  for (int64_t i = 0; i < count; ++i) total += scores[i] = std::exp(scores[i] - largest);
  if (total == 0) return;
  for (int64_t i = 0; i < count; ++i) scores[i] /= total;
}

}  // namespace

void sparse_forward_queries(const SparseOperands<double>& call, const SparseForward<double>& forward,
                            HeadPart part, double*) {
  const SparsePattern& pattern = call.pattern;
  const double* bias = pairs_of(forward.bias, part);
  double* weights = weights_of(call, part);
  for (int64_t query = part.begin; query < part.end; ++query) {
    const int64_t first = pattern.query_starts[query], end = pattern.query_starts[query + 1];
    for (int64_t pair = first; pair < end; ++pair) {
      const double* key = row_of(call.k, part, pattern.pair_keys[pair]);
      weights[pair] =
          call.scale * dot(row_of(call.q, part, query), key, call.key_dim) + (bias ? bias[pair] : 0);
    }
    softmax(weights + first, end - first);
    double* out = row_of(forward.out, part, query);
    std::fill_n(out, call.value_dim, 0.0);
    for (int64_t pair = first; pair < end; ++pair) {
      const double weight = weights[pair] * dropout_factor(call, part, query, pair);
      add_scaled(out, weight, row_of(call.v, part, pattern.pair_keys[pair]), call.value_dim);
    }
  }
}

void sparse_backward_queries(const SparseOperands<double>& call, const SparseBackward<double>& backward,
                             HeadPart part, double* grads) {
  const SparsePattern& pattern = call.pattern;
  const double* weights = weights_of(call, part);
  double* grad_bias = pairs_of(backward.grad_bias, part);
  for (int64_t query = part.begin; query < part.end; ++query) {
    const int64_t first = pattern.query_starts[query], end = pattern.query_starts[query + 1];
    for (int64_t pair = first; pair < end; ++pair) {
      const double* value = row_of(call.v, part, pattern.pair_keys[pair]);
      grads[pair] = dot(row_of(backward.grad_out, part, query), value, call.value_dim) *
                    dropout_factor(call, part, query, pair);
    }
    const double mean = dot(weights + first, grads + first, end - first);
    double* grad_q = row_of(backward.grad_q, part, query);
    std::fill_n(grad_q, call.key_dim, 0.0);
    for (int64_t pair = first; pair < end; ++pair) {
      const double grad_score = weights[pair] * (grads[pair] - mean);
      if (grad_bias) grad_bias[pair] += grad_score;
      grads[pair] = grad_score * call.scale;
      add_scaled(grad_q, grads[pair], row_of(call.k, part, pattern.pair_keys[pair]), call.key_dim);
    }
  }
}

void sparse_backward_keys(const SparseOperands<double>& call, const SparseBackward<double>& backward,
                          HeadPart part, double* grads) {
  const SparsePattern& pattern = call.pattern;
  const double* weights = weights_of(call, part);
  for (int64_t key = part.begin; key < part.end; ++key) {
    double* grad_k = row_of(backward.grad_k, part, key);
    double* grad_v = row_of(backward.grad_v, part, key);
    std::fill_n(grad_k, call.key_dim, 0.0);
    std::fill_n(grad_v, call.value_dim, 0.0);
    const auto add = [&](int64_t query, int64_t pair) {
      const double weight = weights[pair] * dropout_factor(call, part, query, pair);
      add_scaled(grad_k, grads[pair], row_of(call.q, part, query), call.key_dim);
      add_scaled(grad_v, weight, row_of(backward.grad_out, part, query), call.value_dim);
    };
    const PairLists& rest = pattern.rest_by_key;
    for (int64_t entry = rest.starts[key]; entry < rest.starts[key + 1]; ++entry) {
      add(rest.others[entry], rest.pairs[entry]);
    }
    const TileLists& tiles = pattern.tiles_by_key;
    const int64_t list = key / kTileSide;
    if (pattern.tiles == 0 || list == pattern.keys / kTileSide) continue;
    for (int64_t tile = tiles.starts[list]; tile < tiles.starts[list + 1]; ++tile) {
      for (int i = 0; i < kTileSide; ++i) {
        add(tiles.others[tile] + i, tiles.pairs[kTileSide * tile + i] + key % kTileSide);
      }
    }
  }
}

}  // namespace stagebench::fp64
