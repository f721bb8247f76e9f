// The time loop of one recurrent layer, in one direction. The products with the inputs, and all
// gradients of the weights, cover every time step at once and are left to `gemm`.
//
// ints: the cell; whether time runs backwards; for the gradient, whether the first hidden state needs one.
#include "cpu/simd/gemm.h"
#include "cpu/simd/math.h"
#include "cpu/simd/tensor.h"

namespace stagebench::STAGEBENCH_ISA {
namespace {

enum Cell { kGru, kLstm, kTanh, kRelu, kCellCount };
constexpr int64_t kGates[] = {3, 4, 1, 1};
constexpr int64_t kSaved[] = {4, 6, 1, 1};  // vectors of the hidden width that a step keeps for its gradient

// One vector of lanes in each of the `width`-long parts of a row.
struct Parts {
  float* first;
  int64_t width;
  int lanes;

  STAGEBENCH_INLINE Vec operator[](int part) const { return load(first + part * width); }
  STAGEBENCH_INLINE void set(int part, Vec value) const { store(first + part * width, value, lanes); }
};

template <Vec Activation(Vec)>
STAGEBENCH_INLINE void activate(float* gates, const float* input, const float* recurrent, int64_t first,
                                int64_t end) {
  for_each_vector(end - first, [&](int64_t i, int lanes) __attribute__((always_inline)) {
    store(gates + first + i, Activation(load(input + first + i) + load(recurrent + first + i)), lanes);
  });
}

// The gates that depend on nothing else go first, in short loops, whose iterations the processor can overlap.
template <Cell Kind>
STAGEBENCH_INLINE void open_gates(float* saved, const float* input, const float* recurrent, int64_t width) {
  if constexpr (Kind == kGru || Kind == kLstm) activate<sigmoid>(saved, input, recurrent, 0, 2 * width);
  if constexpr (Kind == kLstm) {
    activate<tanh>(saved, input, recurrent, 2 * width, 3 * width);
    activate<sigmoid>(saved, input, recurrent, 3 * width, 4 * width);
  }
}

// Returns the next hidden state. `memory` is the LSTM's cell state, updated in place.
template <Cell Kind>
STAGEBENCH_INLINE Vec cell_forward(Parts input, Parts recurrent, Vec hidden, Parts memory, Parts saved) {
  if constexpr (Kind == kGru) {
    const Vec carried = recurrent[2], candidate = tanh(input[2] + saved[0] * carried);
    saved.set(2, candidate), saved.set(3, carried);
    return candidate + saved[1] * (hidden - candidate);
  } else if constexpr (Kind == kLstm) {
    const Vec before = memory[0], after = saved[1] * before + saved[0] * saved[2], squashed = tanh(after);
    saved.set(4, before), saved.set(5, squashed);
    memory.set(0, after);
    return saved[3] * squashed;
  } else {
    const Vec sum = input[0] + recurrent[0], next = Kind == kTanh ? tanh(sum) : at_least(Vec{}, sum);
    saved.set(0, next);
    return next;
  }
}

// Returns the part of the previous hidden state's gradient that bypasses the recurrent weights.
template <Cell Kind>
STAGEBENCH_INLINE Vec cell_backward(Vec dnext, Vec hidden, Parts saved, Parts dmemory, Parts dinput,
                                    Parts drecurrent) {
  if constexpr (Kind == kGru) {
    const Vec reset = saved[0], update = saved[1], candidate = saved[2];
    const Vec dcandidate = dnext * (1.0f - update) * (1.0f - candidate * candidate);
    const Vec dreset = dcandidate * saved[3] * reset * (1.0f - reset);
    const Vec dupdate = dnext * (hidden - candidate) * update * (1.0f - update);
    dinput.set(0, dreset), dinput.set(1, dupdate), dinput.set(2, dcandidate);
    drecurrent.set(0, dreset), drecurrent.set(1, dupdate), drecurrent.set(2, dcandidate * reset);
    return dnext * update;
  } else if constexpr (Kind == kLstm) {
    const Vec write = saved[0], keep = saved[1], candidate = saved[2], read = saved[3];
    const Vec before = saved[4], squashed = saved[5];
    const Vec dafter = dmemory[0] + dnext * read * (1.0f - squashed * squashed);
    dinput.set(0, dafter * candidate * write * (1.0f - write));
    dinput.set(1, dafter * before * keep * (1.0f - keep));
    dinput.set(2, dafter * write * (1.0f - candidate * candidate));
    dinput.set(3, dnext * squashed * read * (1.0f - read));
    dmemory.set(0, dafter * keep);
  } else {
    const Vec next = saved[0];
    dinput.set(0, Kind == kTanh ? dnext * (1.0f - next * next) : (next <= 0.0f ? Vec{} : dnext));
  }
  return Vec{};
}

template <Cell Kind>
void forward_in_time(const Instruction& instruction, const Frame& frame) {
  const auto [inputs, weights, bias, first_hidden, first_memory, outputs, previous, saved, last_memory] =
      tensors<9>(instruction, frame).each;
  const int64_t batch = outputs.shape[0], length = outputs.shape[1], width = outputs.shape[2];
  const int64_t gates = kGates[Kind] * width;
  const Rows hidden{frame.scratch, round_up(width, kLanes)};
  const Rows recurrent{hidden.data + batch * hidden.stride, round_up(gates, kLanes)};
  for (int64_t row = 0; row < batch; ++row) {
    float* state = hidden.data + row * hidden.stride;
    first_hidden ? copy(state, first_hidden.at(row), width) : fill(state, width, 0.0f);
    if (Kind == kLstm) copy(last_memory.at(row), first_memory.at(row), width);
  }
  for (int64_t step = 0; step < length; ++step) {
    const int64_t time = instruction.ints[1] ? length - 1 - step : step;
    // From a state of zeros, one term of the product is as good as all.
    const int64_t depth = step == 0 && !first_hidden ? 1 : width;
    gemm({batch,
          gates,
          depth,
          {hidden.data, hidden.stride, 1},
          {weights.data, weights.stride[0]},
          recurrent,
          false,
          bias.data});
    for (int64_t row = 0; row < batch; ++row) {
      open_gates<Kind>(saved.at(row, time), inputs.at(row, time), recurrent.data + row * recurrent.stride,
                       width);
    }
    for (int64_t row = 0; row < batch; ++row) {
      float *state = hidden.data + row * hidden.stride, *products = recurrent.data + row * recurrent.stride;
      float *in = inputs.at(row, time), *out = outputs.at(row, time), *before = previous.at(row, time);
      float *keep = saved.at(row, time), *memory = Kind == kLstm ? last_memory.at(row) : state;
      for_each_vector(width, [&](int64_t i, int lanes) __attribute__((always_inline)) {
        const auto parts = [&](float* start) { return Parts{start + i, width, lanes}; };
        const Vec current = load(state + i);
        const Vec next = cell_forward<Kind>(parts(in), parts(products), current, parts(memory), parts(keep));
        store(before + i, current, lanes);
        store(out + i, next, lanes);
        store(state + i, next);
      });
    }
  }
}

template <Cell Kind>
void backward_in_time(const Instruction& instruction, const Frame& frame) {
  const auto [doutputs, dlast_memory, weights, previous, saved, dinputs, drecurrent, dhidden, dmemory] =
      tensors<9>(instruction, frame).each;
  const int64_t batch = previous.shape[0], length = previous.shape[1], width = previous.shape[2];
  const Tensor& dproducts = Kind == kGru ? drecurrent : dinputs;
  for (int64_t row = 0; row < batch; ++row) {
    fill(dhidden.at(row), width, 0.0f);
    if (Kind == kLstm)
      dlast_memory ? copy(dmemory.at(row), dlast_memory.at(row), width) : fill(dmemory.at(row), width, 0);
  }
  for (int64_t step = length - 1; step >= 0; --step) {
    const int64_t time = instruction.ints[1] ? length - 1 - step : step;
    for (int64_t row = 0; row < batch; ++row) {
      float *carried = dhidden.at(row), *dout = doutputs.at(row, time), *before = previous.at(row, time);
      float *kept = saved.at(row, time), *din = dinputs.at(row, time), *dproduct = dproducts.at(row, time);
      float* dcell = Kind == kLstm ? dmemory.at(row) : carried;
      for_each_vector(width, [&](int64_t i, int lanes) __attribute__((always_inline)) {
        const auto parts = [&](float* start) { return Parts{start + i, width, lanes}; };
        const Vec dnext = load(carried + i) + load(dout + i);
        store(carried + i,
              cell_backward<Kind>(dnext, load(before + i), parts(kept), parts(dcell), parts(din),
                                  parts(dproduct)),
              lanes);
      });
    }
    if (step == 0 && !instruction.ints[2]) return;
    gemm({batch,
          width,
          kGates[Kind] * width,
          {dproducts.at(0, time), dproducts.stride[0], 1},
          {weights.data, weights.stride[0]},
          {dhidden.data, dhidden.stride[0]},
          Kind == kGru});
  }
}

using Loop = void (*)(const Instruction&, const Frame&);

void forward(const Instruction& instruction, const Frame& frame) {
  constexpr Loop kLoops[] = {forward_in_time<kGru>, forward_in_time<kLstm>, forward_in_time<kTanh>,
                             forward_in_time<kRelu>};
  kLoops[instruction.ints[0]](instruction, frame);
}

void backward(const Instruction& instruction, const Frame& frame) {
  constexpr Loop kLoops[] = {backward_in_time<kGru>, backward_in_time<kLstm>, backward_in_time<kTanh>,
                             backward_in_time<kRelu>};
  kLoops[instruction.ints[0]](instruction, frame);
}

bool fits_cell(int64_t cell, const Operand& gates, const Operand& previous, const Operand& saved) {
  if (cell < 0 || cell >= kCellCount) return false;
  return gates.shape[2] == kGates[cell] * previous.shape[2] &&
         saved.shape[2] == kSaved[cell] * previous.shape[2];
}

int64_t prepare_forward(const Instruction& instruction) {
  const Operand* operands = instruction.operands;
  const int64_t cell = instruction.ints[0];
  if (!fits_cell(cell, operands[0], operands[6], operands[7])) return kInvalid;
  if (cell == kLstm && (operands[4].rank < 0 || operands[8].rank < 0)) return kInvalid;
  return operands[0].shape[0] *
         (round_up(operands[6].shape[2], kLanes) + round_up(operands[0].shape[2], kLanes));
}

int64_t prepare_backward(const Instruction& instruction) {
  const Operand* operands = instruction.operands;
  const int64_t cell = instruction.ints[0];
  if (!fits_cell(cell, operands[5], operands[3], operands[4])) return kInvalid;
  return (cell == kGru && operands[6].rank < 0) || (cell == kLstm && operands[8].rank < 0) ? kInvalid : 0;
}

}  // namespace

extern const Operator kRecurrent{
    "recurrent", "btG,hG,G?,bH?,bH?->btH,btH,btS,bH?", "b", 2, 0, prepare_forward, forward};
extern const Operator kRecurrentBackward{
    "recurrent_backward", "btH,bH?,gH,btH,btS->btG,btG?,bH,bH?", "b", 3, 0, prepare_backward, backward};

}  // namespace stagebench::STAGEBENCH_ISA
