// Attention over a fixed set of (query, key) pairs:
//   out[i] = sum over the keys j of query i of softmax_j(scale * q[i] . k[j] + bias[i, j]) * v[j].
// Only plain structs live here, so code that is compiled per instruction set may include it.
#pragma once

#include <cstdint>

#include "cpu/isa.h"

namespace stagebench {

// A tile is a square of this many queries and keys, all of whose pairs attend.
constexpr int kTileSide = 4;

// Pairs, listed by query or by key. Position i owns the entries from starts[i] to starts[i + 1].
struct PairLists {
  const int32_t* starts;
  const int32_t* others;  // the position on the other side
  const int32_t* pairs;   // the pair's number
};

// Tiles, listed likewise. Every kTileSide positions have one list.
struct TileLists {
  const int32_t* starts;
  const int32_t* others;  // the first position on the other side
  const int32_t* pairs;   // for each of the tile's queries, the number of its first pair there
};

// Pointers into a pattern's table, which kernels/attention/pattern_table.py builds and describes.
struct SparsePattern {
  int64_t queries, keys, pairs, tiles;
  const int32_t* query_starts;
  const int32_t* pair_queries;
  const int32_t* pair_keys;
  PairLists rest_by_key;  // the pairs outside the tiles
  // The others exist only if there are tiles.
  PairLists rest_by_query;
  TileLists tiles_by_query, tiles_by_key;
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

// Each query has a seed in [0, 1), from which its pairs' draws follow as in kernels/attention/reference.py.
template <class T>
struct SparseDropout {
  PairsView<const float> seeds;  // [batch, head, query]; null data: no dropout
  T chance;
};

// 24 random bits for a query's pair number `slot`. It is static, since each instruction set needs its own
// copy.
template <class Bits>
static inline Bits dropout_bits(float seed, Bits slot) {
  Bits x = slot + (seed > 0 && seed < 1 ? static_cast<uint32_t>(seed * 0x1p24f) * 0x9e3779b1u : 0);
  x = (x ^ (x >> 16)) * 0x85ebca6bu;
  x = (x ^ (x >> 13)) * 0xc2b2ae35u;
  return x >> 8;
}

template <class T>
struct SparseOperands {
  SparsePattern pattern;
  int64_t batch, heads, key_dim, value_dim;  // both dims are at least 1
  T scale;
  HeadsView<const T> q, k, v;
  T* weights;  // [batch, heads, pairs], contiguous, before dropout: written by forward, read by backward
  SparseDropout<T> dropout;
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
