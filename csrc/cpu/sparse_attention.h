// Attention over a fixed set of (query, key) pairs:
//   out[i] = sum over the keys j of query i of softmax_j(scale * q[i] . k[j] + bias[i, j]) * v[j].
// Only plain structs live here, so code that is compiled per instruction set may include it.
#pragma once

#include <cstdint>

#include "cpu/isa.h"

namespace stagebench {

// Pointers into a pattern's table, which kernels/attention/pattern_table.py builds and describes.
struct SparsePattern {
  int64_t queries, keys, pairs;
  const int32_t* query_starts;
  const int32_t* pair_queries;
  const int32_t* pair_keys;
  const int32_t* key_starts;
  const int32_t* by_key_queries;
  const int32_t* by_key_pairs;
};

// Throws std::invalid_argument unless the `size` integers are a table whose indices are all in range.
void check_pattern_table(const int32_t* table, int64_t size);

// The table must have passed the check.
SparsePattern view_pattern_table(const int32_t* table);

// [batch, head, position, dim], contiguous along dim. Strides count elements.
template <class T>
struct HeadsView {
  T* data;
  int64_t batch_stride, head_stride, position_stride;
};

// [batch, head, pair], contiguous along pair. A stride of 0 shares the values.
template <class T>
struct PairsView {
  T* data;
  int64_t batch_stride, head_stride;
};

template <class T>
struct SparseOperands {
  SparsePattern pattern;
  int64_t batch, heads, key_dim, value_dim;  // both dims are at least 1
  T scale;
  HeadsView<const T> q, k, v;
  T* weights;  // [batch, heads, pairs], contiguous: written by forward, read by backward
};

template <class T>
struct SparseForward {
  PairsView<const T> bias;  // null data: none
  HeadsView<T> out;
};

template <class T>
struct SparseBackward {
  HeadsView<const T> grad_out;
  HeadsView<T> grad_q, grad_k, grad_v;  // overwritten
  PairsView<T> grad_bias;               // added to; null data: not wanted
};

using SparseAttention = SparseOperands<float>;
using SparseAttentionForward = SparseForward<float>;
using SparseAttentionBackward = SparseBackward<float>;

// One head's scratch space holds this many values for each pair.
constexpr int64_t kSparseScratchPerPair = 2;

// Queries are processed in blocks of this many, which fixes the order of every sum.
constexpr int64_t kSparseQueryBlock = 64;

// The positions [begin, end) of one head, or of twins: that head and the next. For queries, `begin` is a
// multiple of kSparseQueryBlock. Twins need the scratch space of two heads.
struct HeadPart {
  int64_t sample, head, begin, end;
  int64_t heads;
};

// Narrow heads spend their time on walking the pattern, so twins share one walk.
// Who is a twin depends on the shapes alone, since the compiler may round twins differently.
constexpr int64_t kWidestTwinHead = 32;
constexpr int64_t kMostHeadsAtOnce = 2;
int64_t heads_at_once(const SparseAttention&);

// The first two do a whole pass on the calling thread, and allocate nothing. The others are their parts,
// for sharing between threads. Parts of one head may use the same scratch space at once, and a head's
// `backward_keys` reads what all its `backward_queries` left there.
#define STAGEBENCH_DECLARE_SPARSE_ATTENTION(isa)                                                          \
  namespace isa {                                                                                         \
  void sparse_attention_forward(const SparseAttention&, const SparseAttentionForward&, float* scratch);   \
  void sparse_attention_backward(const SparseAttention&, const SparseAttentionBackward&, float* scratch); \
  void sparse_forward_queries(const SparseAttention&, const SparseAttentionForward&, HeadPart, float*);   \
  void sparse_backward_queries(const SparseAttention&, const SparseAttentionBackward&, HeadPart, float*); \
  void sparse_backward_keys(const SparseAttention&, const SparseAttentionBackward&, HeadPart, float*);    \
  }
STAGEBENCH_EACH_ISA(STAGEBENCH_DECLARE_SPARSE_ATTENTION)
#undef STAGEBENCH_DECLARE_SPARSE_ATTENTION

// The same parts in fp64, as plain loops.
namespace fp64 {
void sparse_forward_queries(const SparseOperands<double>&, const SparseForward<double>&, HeadPart, double*);
void sparse_backward_queries(const SparseOperands<double>&, const SparseBackward<double>&, HeadPart, double*);
void sparse_backward_keys(const SparseOperands<double>&, const SparseBackward<double>&, HeadPart, double*);
}  // namespace fp64

// A whole pass in float or double, with the same bits on any number of threads.
template <class T>
void threaded_sparse_forward(const SparseOperands<T>&, const SparseForward<T>&, int threads);

// Each head of each sample needs a `grad_bias` of its own.
template <class T>
void threaded_sparse_backward(const SparseOperands<T>&, const SparseBackward<T>&, int threads);

}  // namespace stagebench
