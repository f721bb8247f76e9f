// The reduced QR decomposition of a matrix that is no wider than it is tall, by Householder reflections with
// LAPACK's signs. It takes no blocks, so it suits matrices that fit the cache.
#include "cpu/simd/tensor.h"

namespace stagebench::STAGEBENCH_ISA {
namespace {

// Rows of whole vectors, with zeros beyond the matrix's columns.
struct Padded {
  float* data;
  int64_t rows, width;

  float* row(int64_t number) const { return data + number * width; }
};

// Rows `first` and below get (1 - tau v v') from the left, in the Count vectors from that column on.
template <int Count>
void reflect_columns(const Padded& a, const float* v, float tau, int64_t first, int64_t column) {
  Vec sums[Count] = {};
  for (int64_t i = first; i < a.rows; ++i) {
    for (int j = 0; j < Count; ++j) sums[j] += v[i] * load(a.row(i) + column + j * kLanes);
  }
  for (Vec& sum : sums) sum *= tau;
  for (int64_t i = first; i < a.rows; ++i) {
    const float factor = v[i];
    float* row = a.row(i) + column;
    for (int j = 0; j < Count; ++j) store(row + j * kLanes, load(row + j * kLanes) - factor * sums[j]);
  }
}

// Columns before `first` are zero in those rows, or of no further use.
void reflect(const Padded& a, const float* v, float tau, int64_t first) {
  int64_t column = first / kLanes * kLanes;
  for (; column + 4 * kLanes <= a.width; column += 4 * kLanes) reflect_columns<4>(a, v, tau, first, column);
  for (; column + 2 * kLanes <= a.width; column += 2 * kLanes) reflect_columns<2>(a, v, tau, first, column);
  if (column < a.width) reflect_columns<1>(a, v, tau, first, column);
}

// Writes the reflection that clears column k below the diagonal, and returns the diagonal's new value.
float reflection(const Padded& a, int64_t k, float* v, float& tau) {
  double squares[4] = {};  // in which no float overflows or vanishes
  for (int64_t i = k + 1; i < a.rows; ++i) {
    const double x = v[i] = a.row(i)[k];
    squares[i % 4] += x * x;
  }
  const double below = squares[0] + squares[1] + squares[2] + squares[3], top = a.row(k)[k];
  v[k] = 1, tau = 0;
  if (below == 0) return top;
  const double diagonal = -__builtin_copysign(__builtin_sqrt(top * top + below), top);
  const double scale = 1 / (top - diagonal);
  for (int64_t i = k + 1; i < a.rows; ++i) v[i] *= scale;
  tau = (diagonal - top) / diagonal;
  return diagonal;
}

int64_t padded(int64_t columns) { return (columns + kLanes - 1) / kLanes * kLanes; }

void qr(const Instruction& instruction, const Frame& frame) {
  const auto [x, q, r] = tensors<3>(instruction, frame).each;
  const int64_t m = x.shape[0], n = x.shape[1];
  const Padded a{frame.scratch, m, padded(n)};
  float *vectors = a.row(m), *taus = vectors + n * m;
  fill(a.data, m * a.width, 0);
  for (int64_t i = 0; i < m; ++i) copy(a.row(i), x.at(i), n);
  for (int64_t k = 0; k < n; ++k) {
    const float diagonal = reflection(a, k, vectors + k * m, taus[k]);
    reflect(a, vectors + k * m, taus[k], k);
    copy(r.at(k), a.row(k), n);
    fill(r.at(k), k, 0);
    *r.at(k, k) = diagonal;
  }
  fill(a.data, m * a.width, 0);
  for (int64_t k = n - 1; k >= 0; --k) {
    a.row(k)[k] = 1;
    reflect(a, vectors + k * m, taus[k], k);
  }
  for (int64_t i = 0; i < m; ++i) copy(q.at(i), a.row(i), n);
}

int64_t prepare(const Instruction& instruction) {
  const int64_t m = instruction.operands[0].shape[0], n = instruction.operands[0].shape[1];
  return n <= m ? m * padded(n) + n * m + n : kInvalid;
}

}  // namespace

extern const Operator kQr{"qr", "mN->mN,nN", "", 0, 0, prepare, qr};

}  // namespace stagebench::STAGEBENCH_ISA
