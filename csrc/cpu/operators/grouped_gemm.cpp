// Products whose rows come in groups, each with a matrix of its own, as experts get their tokens.
// Group g ends before row ends[g], and rows after the last group belong to none.
#include "cpu/simd/gemm.h"
#include "cpu/simd/tensor.h"

namespace stagebench::STAGEBENCH_ISA {
namespace {

// Calls visit(group, first row, rows), and returns the end of the last group.
template <class Visit>
int64_t for_each_group(const Tensor& ends, int64_t rows, const Frame& frame, Visit visit) {
  int64_t first = 0;
  for (int64_t group = 0; group < ends.shape[0]; ++group) {
    int64_t end = index_at(ends.at(group), rows + 1, frame);
    if (end < first) *frame.fault = Fault::kIndexOutOfRange, end = first;
    visit(group, first, end - first);
    first = end;
  }
  return first;
}

// Each row of a, times its group's matrix.
void grouped_gemm(const Instruction& instruction, const Frame& frame) {
  const Tensors<4> all = tensors<4>(instruction, frame);
  const Tensor &a = all.each[0], &b = all.each[1], &ends = all.each[2], &c = all.each[3];
  const int64_t end =
      for_each_group(ends, a.shape[0], frame, [&](int64_t group, int64_t first, int64_t rows) {
        if (!rows) return;
        gemm({.m = rows,
              .n = c.shape[1],
              .k = a.shape[1],
              .a = {a.at(first), a.stride[0], a.stride[1]},
              .b = {b.at(group), b.stride[1]},
              .c = {c.at(first), c.stride[0]}});
      });
  for (int64_t row = end; row < c.shape[0]; ++row) fill(c.at(row), c.shape[1], 0);
}

// For each group, its rows of a, transposed, times its rows of b.
void grouped_outer(const Instruction& instruction, const Frame& frame) {
  const Tensors<4> all = tensors<4>(instruction, frame);
  const Tensor &a = all.each[0], &b = all.each[1], &ends = all.each[2], &c = all.each[3];
  for_each_group(ends, a.shape[0], frame, [&](int64_t group, int64_t first, int64_t rows) {
    if (rows) {
      gemm({.m = c.shape[1],
            .n = c.shape[2],
            .k = rows,
            .a = {a.at(first), a.stride[1], a.stride[0]},
            .b = {b.at(first), b.stride[0]},
            .c = {c.at(group), c.stride[1]}});
    } else {
      for (int64_t row = 0; row < c.shape[1]; ++row) fill(c.at(group, row), c.shape[2], 0);
    }
  });
}

}  // namespace

extern const Operator kGroupedGemm{"grouped_gemm", "mk,gkN,g#->mN", "", 0, 0, no_scratch, grouped_gemm, "N"};
extern const Operator kGroupedOuter{"grouped_outer", "mk,mN,g#->gkN", "", 0, 0,
                                    no_scratch,      grouped_outer,   "N"};

}  // namespace stagebench::STAGEBENCH_ISA
