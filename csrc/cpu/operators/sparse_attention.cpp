// Hands a plan's operands to the kernel behind `sparse_attention`. ints: the pattern's number. reals: the
// scale and the chance of dropout.
#include "cpu/sparse_attention.h"

#include "cpu/simd/tensor.h"

namespace stagebench::STAGEBENCH_ISA {
namespace {

template <class T>
HeadsView<T> heads(const Tensor& tensor) {
  return {tensor.data, tensor.stride[0], tensor.stride[1], tensor.stride[2]};
}

// Both directions begin with q, k and v. Patterns are bound after the plan is checked, hence the check here.
bool describe(const Instruction& instruction, const Frame& frame, const Tensor& seeds, const Tensor& weights,
              SparseAttention& attention) {
  const auto [q, k, v] = tensors<3>(instruction, frame).each;
  const int64_t number = instruction.ints[0];
  const SparsePattern* pattern =
      number >= 0 && number < frame.pattern_count ? frame.patterns + number : nullptr;
  if (!pattern || pattern->queries != q.shape[2] || pattern->keys != k.shape[2] ||
      pattern->pairs != weights.shape[2]) {
    *frame.fault = Fault::kWrongPattern;
    return false;
  }
  attention = {*pattern,
               q.shape[0],
               q.shape[1],
               q.shape[3],
               v.shape[3],
               instruction.reals[0],
               heads<const float>(q),
               heads<const float>(k),
               heads<const float>(v),
               weights.data,
               {{seeds.data, seeds.stride[0], seeds.stride[1]}, instruction.reals[1]}};
  return true;
}

void forward(const Instruction& instruction, const Frame& frame) {
  const auto [q, k, v, bias, seeds, out, weights] = tensors<7>(instruction, frame).each;
  SparseAttention attention;
  if (!describe(instruction, frame, seeds, weights, attention)) return;
  sparse_attention_forward(attention, {{bias.data, 0, bias.stride[0]}, heads<float>(out)}, frame.scratch);
}

void backward(const Instruction& instruction, const Frame& frame) {
  const auto [q, k, v, seeds, weights, dout, dq, dk, dv, dbias] = tensors<10>(instruction, frame).each;
  SparseAttention attention;
  if (!describe(instruction, frame, seeds, weights, attention)) return;
  for (int64_t head = 0; dbias && !dbias.accumulate && head < dbias.shape[0]; ++head) {
    fill(dbias.at(head), dbias.shape[1], 0.0f);
  }
  sparse_attention_backward(attention,
                            {heads<const float>(dout),
                             heads<float>(dq),
                             heads<float>(dk),
                             heads<float>(dv),
                             {dbias.data, 0, dbias.stride[0]}},
                            frame.scratch);
}

template <int Weights>
int64_t prepare(const Instruction& instruction) {
  const Operand& weights = instruction.operands[Weights];
  const int64_t heads = weights.shape[1], pairs = weights.shape[2];
  const bool contiguous = (heads == 1 || weights.stride[1] == pairs) &&
                          (weights.shape[0] == 1 || weights.stride[0] == heads * pairs);
  return contiguous ? kMostHeadsAtOnce * kSparseScratchPerPair * pairs : kInvalid;
}

}  // namespace

extern const Operator kSparseAttention{
    "sparse_attention", "bhlD,bhsD,bhsE,hP?,bhL?->bhlE,bhP", "b", 1, 2, prepare<6>, forward};
extern const Operator kSparseAttentionBackward{"sparse_attention_backward",
                                               "bhlD,bhsD,bhsE,bhL?,bhP,bhlE->bhlD,bhsD,bhsE,hP?",
                                               "b",
                                               1,
                                               2,
                                               prepare<4>,
                                               backward};

}  // namespace stagebench::STAGEBENCH_ISA
