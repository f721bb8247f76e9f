// Dense attention, a block of queries at a time. Scores are held as [key, query], so that the softmax
// runs down the columns and needs no sums across lanes. The mask and the dropout factors come that way too.
//
// ints: causal; whether a query with no keys gives zeros rather than NaN. reals: the scale.
#include "cpu/simd/gemm.h"
#include "cpu/simd/math.h"
#include "cpu/simd/shuffle.h"
#include "cpu/simd/tensor.h"

namespace stagebench::STAGEBENCH_ISA {
namespace {

constexpr int64_t kMaxQueries = 64;
constexpr int64_t kPadding = 16;  // the same on every instruction set, as the plan sizes the saved weights

// Some queries, with the keys that any of them can see.
struct Span {
  int64_t first, queries, keys;
};

// Under a causal mask, a block's matrices are only defined on a staircase with treads of kPadding queries.
struct Block : Span {
  int64_t stride;  // of its [key, query] matrices
  bool causal;

  // Calls visit(span, its first column) for each tread.
  template <class Visit>
  STAGEBENCH_INLINE void for_each_tread(Visit visit) const {
    const int64_t size = causal ? kPadding : queries;
    for (int64_t column = 0; column < queries; column += size) {
      const int64_t count = smaller(size, queries - column);
      visit(Span{first + column, count, causal ? smaller(keys, first + column + count) : keys}, column);
    }
  }
};

template <class Visit>
STAGEBENCH_INLINE void for_each_block(int64_t queries, int64_t keys, bool causal, Visit visit) {
  for (int64_t first = 0; first < queries; first += kMaxQueries) {
    const int64_t count = smaller(kMaxQueries, queries - first);
    visit(Block{
        {first, count, causal ? smaller(keys, first + count) : keys}, round_up(count, kPadding), causal});
  }
}

STAGEBENCH_INLINE Rows from_row(Rows rows, int64_t row) {
  return {rows.data + row * rows.stride, rows.stride};
}

STAGEBENCH_INLINE Rows from_column(Rows rows, int64_t column) {
  return {rows.data ? rows.data + column : nullptr, rows.stride};
}

// products[key, query] = (scale * by_key[key] . by_query[query] + bias[query]) * factors[key, query]
void multiply_all_pairs(const Span& span, Rows by_key, Rows by_query, int64_t width, float scale,
                        Rows products, float* scratch, const float* bias = nullptr, Rows factors = {}) {
  const int64_t columns = round_up(span.queries, kLanes);
  transpose(scratch, columns, by_query.data, by_query.stride, span.queries, width, scale, true);
  gemm({.m = span.keys,
        .n = columns,
        .k = width,
        .a = {by_key.data, by_key.stride, 1},
        .b = {scratch, columns},
        .c = products,
        .bias = bias,
        .gate = factors,
        .gate_multiplies = true});
}

// out[query] = the sum over keys of weights[key, query] * by_key[key]
void mix_keys(const Span& span, Rows weights, Rows by_key, int64_t width, Rows out) {
  gemm({span.queries, width, span.keys, {weights.data, 1, weights.stride}, by_key, out});
}

// out[key] += the sum over queries of weights[key, query] * by_query[query]. The first block that sees a key
// starts its sum.
void mix_queries(const Block& block, Rows weights, Rows by_query, int64_t width, Rows out) {
  const auto mix = [&](int64_t key, int64_t end, int64_t column, bool accumulate) {
    if (key >= end) return;
    gemm({end - key,
          width,
          block.queries - column,
          {from_row(weights, key).data + column, weights.stride, 1},
          from_row(by_query, column),
          from_row(out, key),
          accumulate});
  };
  if (!block.causal) return mix(0, block.keys, 0, block.first > 0);
  mix(0, smaller(block.first, block.keys), 0, true);
  block.for_each_tread(
      [&](const Span& tread, int64_t column) { mix(tread.first, tread.keys, column, false); });
}

// Calls visit(key, query) for each vector of a span's matrix.
template <class Visit>
STAGEBENCH_INLINE void for_each_pair(const Span span, Visit visit) {
  for (int64_t query = 0; query < span.queries; query += kLanes) {
    for (int64_t key = 0; key < span.keys; ++key) visit(key, query);
  }
}

// Of `Vectors` vectors of queries from that position on.
template <int Vectors>
STAGEBENCH_INLINE void softmax_columns(Rows scores, int64_t keys, int64_t position, bool causal,
                                       bool empty_is_zero) {
  const auto for_each_score = [&](int64_t first, int64_t end, auto visit) __attribute__((always_inline)) {
    float* row = scores.data + first * scores.stride;
#pragma GCC unroll 2
    for (int64_t key = first; key < end; ++key, row += scores.stride) {
#pragma GCC unroll 4
      for (int j = 0; j < Vectors; ++j) visit(row + j * kLanes, j);
    }
  };
  Vec largest[Vectors], totals[Vectors] = {};
  IntVec ahead[Vectors];  // how far each query lies beyond the key
  for (int j = 0; j < Vectors; ++j) largest[j] = splat(-kInfinity), ahead[j] = lane_numbers() + j * kLanes;
  const int64_t seen_by_all = causal ? smaller(keys, position + 1) : keys;
  for_each_score(0, seen_by_all, [&](float* at, int j) { largest[j] = at_least(largest[j], load(at)); });
  for_each_score(seen_by_all, keys, [&](float* at, int j) {
    const Vec score = ahead[j] > 0 ? load(at) : splat(-kInfinity);
    store(at, score);
    largest[j] = at_least(largest[j], score), ahead[j] -= 1;
  });
  for (int j = 0; j < Vectors && empty_is_zero; ++j)
    largest[j] = largest[j] == -kInfinity ? Vec{} : largest[j];
  for_each_score(0, keys, [&](float* at, int j) {
    const Vec weight = softmax_weight(load(at) - largest[j]);
    store(at, weight);
    totals[j] += weight;
  });
  for (int j = 0; j < Vectors; ++j) totals[j] = totals[j] == 0.0f ? Vec{} : 1.0f / totals[j];
  for_each_score(0, keys, [&](float* at, int j) { store(at, load(at) * totals[j]); });
}

void softmax(const Span& span, Rows scores, Rows mask, bool causal, bool empty_is_zero) {
  if (mask.data) {
    for_each_pair(span, [=](int64_t key, int64_t query) {
      float* at = from_row(scores, key).data + query;
      store(at, load(at) + load(from_row(mask, key).data + query));
    });
  }
  for (int64_t query = 0; query < span.queries; query += 2 * kLanes) {
    (span.queries - query > kLanes ? softmax_columns<2> : softmax_columns<1>)(from_column(scores, query),
                                                                              span.keys, span.first + query,
                                                                              causal, empty_is_zero);
  }
}

// Returns `weights` itself without dropout, and otherwise `dropped`.
Rows after_dropout(const Span& span, Rows weights, Rows factors, Rows dropped) {
  if (!factors.data) return weights;
  for_each_pair(span, [=](int64_t key, int64_t query) {
    store(from_row(dropped, key).data + query,
          load(from_row(weights, key).data + query) * load(from_row(factors, key).data + query));
  });
  return dropped;
}

// The gradient of the unscaled scores is scale * weights * (the weights' gradient - its mean under them), and
// that mean is the product of a query's output with its gradient.
void scores_gradient(const Span& span, Rows weights, Rows factors, Rows v, Rows out, Rows dout, int64_t width,
                     float scale, Rows gradient, float* scratch) {
  float offsets[kMaxQueries];
  for_each_vector(span.queries, [&](int64_t query, int rows) __attribute__((always_inline)) {
    const Vec means = sum_rows(rows, width, [&](int i, int64_t c) __attribute__((always_inline)) {
      return load(from_row(out, query + i).data + c) * load(from_row(dout, query + i).data + c);
    });
    store(offsets + query, means * -scale);
  });
  if (!factors.data)
    return multiply_all_pairs(span, v, dout, width, scale, gradient, scratch, offsets, weights);
  multiply_all_pairs(span, v, dout, width, scale, gradient, scratch, nullptr, factors);
  for_each_pair(span, [&, weights, gradient](int64_t key, int64_t query) {
    float* at = from_row(gradient, key).data + query;
    store(at, (load(at) + load(offsets + query)) * load(from_row(weights, key).data + query));
  });
}

struct Head {
  int64_t batch, head;

  Rows rows(const Tensor& tensor, int64_t first = 0) const {
    return {tensor.at(batch, head, first), tensor.stride[2]};
  }
  Rows columns(const Tensor& tensor, int64_t first) const {
    return {tensor.at(batch, head, 0, first), tensor.stride[2]};
  }
};

void forward(const Instruction& instruction, const Frame& frame) {
  const auto [q, k, v, mask, dropout, out, saved] = tensors<7>(instruction, frame).each;
  const bool causal = instruction.ints[0];
  for (int64_t batch = 0; batch < q.shape[0]; ++batch) {
    for (int64_t head = 0; head < q.shape[1]; ++head) {
      const Head at{batch, head};
      for_each_block(q.shape[2], k.shape[2], causal, [&](const Block& block) {
        block.for_each_tread([&](const Span& tread, int64_t column) {
          const Rows weights{saved.at(batch, head) + block.first * k.shape[2] + column, block.stride};
          multiply_all_pairs(tread, at.rows(k), at.rows(q, tread.first), q.shape[3], instruction.reals[0],
                             weights, frame.scratch);
          softmax(tread, weights, at.columns(mask, tread.first), causal, instruction.ints[1]);
          const Rows used =
              after_dropout(tread, weights, at.columns(dropout, tread.first), {frame.scratch, block.stride});
          mix_keys(tread, used, at.rows(v), v.shape[3], at.rows(out, tread.first));
        });
      });
    }
  }
}

void backward(const Instruction& instruction, const Frame& frame) {
  const auto [q, k, v, dropout, saved, dout, out, dq, dk, dv] = tensors<10>(instruction, frame).each;
  const bool causal = instruction.ints[0];
  const int64_t keys = k.shape[2], width = q.shape[3], value_width = v.shape[3];
  float* packed = frame.scratch + keys * kMaxQueries;
  for (int64_t batch = 0; batch < q.shape[0]; ++batch) {
    for (int64_t head = 0; head < q.shape[1]; ++head) {
      const Head at{batch, head};
      for (int64_t key = q.shape[2]; causal && key < keys; ++key) {  // no query sees these
        fill(dk.at(batch, head, key), width, 0.0f);
        fill(dv.at(batch, head, key), value_width, 0.0f);
      }
      for_each_block(q.shape[2], keys, causal, [&](const Block& block) {
        const Rows weights{saved.at(batch, head) + block.first * keys, block.stride};
        const Rows gradient{frame.scratch, block.stride}, factors = at.columns(dropout, block.first);
        block.for_each_tread([&](const Span& tread, int64_t column) {
          after_dropout(tread, from_column(weights, column), from_column(factors, column),
                        from_column(gradient, column));
        });
        mix_queries(block, factors.data ? gradient : weights, at.rows(dout, block.first), value_width,
                    at.rows(dv));
        block.for_each_tread([&](const Span& tread, int64_t column) {
          const Rows these = from_column(gradient, column);
          scores_gradient(tread, from_column(weights, column), from_column(factors, column), at.rows(v),
                          at.rows(out, tread.first), at.rows(dout, tread.first), value_width,
                          instruction.reals[0], these, packed);
          mix_keys(tread, these, at.rows(k), width, at.rows(dq, tread.first));
        });
        mix_queries(block, gradient, at.rows(q, block.first), width, at.rows(dk));
      });
    }
  }
}

template <int Saved>
int64_t prepare(const Instruction& instruction) {
  const Operand &q = instruction.operands[0], &v = instruction.operands[2];
  if (instruction.operands[Saved].shape[2] != v.shape[2] * round_up(q.shape[2], kPadding)) return kInvalid;
  return (v.shape[2] + larger(q.shape[3], v.shape[3])) * kMaxQueries;
}

}  // namespace

extern const Operator kAttention{
    "attention", "bhlD,bhsD,bhsE,bhsL?,bhsL?->bhlE,bhP", "b", 2, 1, prepare<6>, forward, "bh"};
extern const Operator kAttentionBackward{"attention_backward",
                                         "bhlD,bhsD,bhsE,bhsL?,bhP,bhlE,bhlE->bhlD,bhsD,bhsE",
                                         "b",
                                         2,
                                         1,
                                         prepare<4>,
                                         backward,
                                         "bh"};

}  // namespace stagebench::STAGEBENCH_ISA
