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

struct Block {
  int64_t first, queries;
  int64_t keys;    // that any of these queries can see
  int64_t stride;  // of the block's [key, query] matrices
};

// Causal blocks are narrow, to skip more of the hidden half.
template <class Visit>
STAGEBENCH_INLINE void for_each_block(int64_t queries, int64_t keys, bool causal, Visit visit) {
  const int64_t size = causal ? kMaxQueries / 2 : kMaxQueries;
  for (int64_t first = 0; first < queries; first += size) {
    const int64_t count = smaller(size, queries - first);
    visit(Block{first, count, causal ? smaller(keys, first + count) : keys, round_up(count, kPadding)});
  }
}

// products[key, query] = scale * by_key[key] . by_query[query]
void multiply_all_pairs(const Block& block, Rows by_key, Rows by_query, int64_t width, float scale,
                        float* products, float* scratch) {
  transpose(scratch, block.stride, by_query.data, by_query.stride, block.queries, width, scale, true);
  gemm({block.keys,
        round_up(block.queries, kLanes),
        width,
        {by_key.data, by_key.stride, 1},
        {scratch, block.stride},
        {products, block.stride}});
}

// out[query] = the sum over keys of weights[key, query] * by_key[key]
void mix_keys(const Block& block, const float* weights, Rows by_key, int64_t width, Rows out) {
  gemm({block.queries, width, block.keys, {weights, 1, block.stride}, by_key, out});
}

// out[key] (+)= the sum over queries of weights[key, query] * by_query[query]
void mix_queries(const Block& block, const float* weights, Rows by_query, int64_t width, Rows out,
                 bool accumulate) {
  gemm({block.keys, width, block.queries, {weights, block.stride, 1}, by_query, out, accumulate});
}

void softmax_columns(const Block& block, float* scores, Rows mask, bool causal, bool empty_is_zero) {
  const int64_t stride = block.stride, keys = block.keys;
  for (int64_t query = 0; query < block.queries; query += kLanes) {
    float* column = scores + query;
    if (mask.data) {
      for (int64_t key = 0; key < keys; ++key) {
        store(column + key * stride,
              load(column + key * stride) + load(mask.data + key * mask.stride + query));
      }
    }
    const IntVec positions = lane_numbers() + static_cast<int32_t>(block.first + query);
    for (int64_t key = block.first + query + 1; causal && key < keys; ++key) {
      store(column + key * stride,
            positions < static_cast<int32_t>(key) ? splat(-kInfinity) : load(column + key * stride));
    }
    Vec largest = load(column + (keys - 1) * stride), other = largest;
    for (int64_t key = 0; key + 1 < keys; key += 2) {
      largest = at_least(largest, load(column + key * stride));
      other = at_least(other, load(column + (key + 1) * stride));
    }
    largest = at_least(largest, other);
    if (empty_is_zero) largest = largest == -kInfinity ? Vec{} : largest;
    Vec total{};
    for (int64_t key = 0; key < keys; ++key) {
      const Vec weight = exp_no_overflow(load(column + key * stride) - largest);
      store(column + key * stride, weight);
      total += weight;
    }
    const Vec scale = total == 0.0f ? Vec{} : 1.0f / total;
    for (int64_t key = 0; key < keys; ++key)
      store(column + key * stride, load(column + key * stride) * scale);
  }
}

// Turns the gradient of the weights into that of the unscaled scores, in place.
void softmax_columns_backward(const Block& block, const float* weights, float* gradient, float scale) {
  const int64_t end = block.keys * block.stride, stride = block.stride;
  for (int64_t query = 0; query < block.queries; query += kLanes) {
    Vec even{}, odd{};
    int64_t at = query;
    for (; at + stride < end; at += 2 * stride) {
      even += load(weights + at) * load(gradient + at);
      odd += load(weights + at + stride) * load(gradient + at + stride);
    }
    if (at < end) even += load(weights + at) * load(gradient + at);
    const Vec expected = even + odd;
    for (at = query; at < end; at += stride) {
      store(gradient + at, load(weights + at) * scale * (load(gradient + at) - expected));
    }
  }
}

// Returns `values` itself without dropout, and otherwise `dropped`.
const float* apply_dropout(const Block& block, const float* values, Rows factors, float* dropped) {
  if (!factors.data) return values;
  for (int64_t key = 0; key < block.keys; ++key) {
    for (int64_t query = 0; query < block.queries; query += kLanes) {
      const int64_t at = key * block.stride + query;
      store(dropped + at, load(values + at) * load(factors.data + key * factors.stride + query));
    }
  }
  return dropped;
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
  const Tensors<7> all = tensors<7>(instruction, frame);
  const Tensor &q = all.each[0], &k = all.each[1], &v = all.each[2], &mask = all.each[3],
               &dropout = all.each[4], &out = all.each[5], &saved = all.each[6];
  const bool causal = instruction.ints[0];
  for (int64_t batch = 0; batch < q.shape[0]; ++batch) {
    for (int64_t head = 0; head < q.shape[1]; ++head) {
      const Head at{batch, head};
      for_each_block(q.shape[2], k.shape[2], causal, [&](const Block& block) {
        float* weights = saved.at(batch, head) + block.first * k.shape[2];
        multiply_all_pairs(block, at.rows(k), at.rows(q, block.first), q.shape[3], instruction.reals[0],
                           weights, frame.scratch);
        softmax_columns(block, weights, at.columns(mask, block.first), causal, instruction.ints[1]);
        const float* used = apply_dropout(block, weights, at.columns(dropout, block.first), frame.scratch);
        mix_keys(block, used, at.rows(v), v.shape[3], at.rows(out, block.first));
      });
    }
  }
}

void backward(const Instruction& instruction, const Frame& frame) {
  const Tensors<9> all = tensors<9>(instruction, frame);
  const Tensor &q = all.each[0], &k = all.each[1], &v = all.each[2], &dropout = all.each[3],
               &saved = all.each[4], &dout = all.each[5], &dq = all.each[6], &dk = all.each[7],
               &dv = all.each[8];
  const bool causal = instruction.ints[0];
  const int64_t keys = k.shape[2], width = q.shape[3], value_width = v.shape[3];
  float* gradient = frame.scratch;
  float* packed = gradient + keys * kMaxQueries;
  for (int64_t batch = 0; batch < q.shape[0]; ++batch) {
    for (int64_t head = 0; head < q.shape[1]; ++head) {
      const Head at{batch, head};
      for (int64_t key = 0; causal && key < keys; ++key) {
        fill(dk.at(batch, head, key), width, 0.0f);
        fill(dv.at(batch, head, key), value_width, 0.0f);
      }
      for_each_block(q.shape[2], keys, causal, [&](const Block& block) {
        const float* weights = saved.at(batch, head) + block.first * keys;
        const Rows factors = at.columns(dropout, block.first), upstream = at.rows(dout, block.first);
        const bool accumulate = causal || block.first > 0;
        const float* used = apply_dropout(block, weights, factors, gradient);
        mix_queries(block, used, upstream, value_width, at.rows(dv), accumulate);
        multiply_all_pairs(block, at.rows(v), upstream, value_width, 1.0f, gradient, packed);
        apply_dropout(block, gradient, factors, gradient);
        softmax_columns_backward(block, weights, gradient, instruction.reals[0]);
        mix_queries(block, gradient, at.rows(q, block.first), width, at.rows(dk), accumulate);
        mix_keys(block, gradient, at.rows(k), width, at.rows(dq, block.first));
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
                                         "bhlD,bhsD,bhsE,bhsL?,bhP,bhlE->bhlD,bhsD,bhsE",
                                         "b",
                                         2,
                                         1,
                                         prepare<4>,
                                         backward,
                                         "bh"};

}  // namespace stagebench::STAGEBENCH_ISA
