// Reads and writes rows of a table by their numbers. A number out of range is a fault, and stands for row 0.
#include "cpu/simd/tensor.h"

namespace stagebench::STAGEBENCH_ISA {

// The data set lies outside the arena, so nothing is over-read.
void gather_rows(float* to, const float* from, int64_t width, const int64_t* rows, int64_t count) {
  for (int64_t row = 0; row < count; ++row, to += width) {
    const float* source = from + rows[row] * width;
    for_each_vector(width, [&](int64_t i, int lanes) { store(to + i, load(source + i, lanes), lanes); });
  }
}

namespace {

// One matrix of a tensor. As a local copy, it stays in registers while the loop writes to memory.
struct Rows {
  float* data;
  int64_t count, stride;

  Rows(const Tensor& tensor, int64_t outer)
      : data(tensor.at(outer)), count(tensor.shape[1]), stride(tensor.stride[1]) {}

  STAGEBENCH_INLINE float* operator[](int64_t row) const { return data + row * stride; }

  STAGEBENCH_INLINE float* named_by(const float* place, const Frame& frame) const {
    return (*this)[index_at(place, count, frame)];
  }

  void clear(int64_t width) const {
    if (stride == width) return fill(data, count * width, 0.0f);
    for (int64_t row = 0; row < count; ++row) fill((*this)[row], width, 0.0f);
  }
};

// Calls body(table[o, index[o, j]], listed[o, j]) in the order of the index.
template <class Body>
STAGEBENCH_INLINE void for_each_entry(const Tensor& table, const Tensor& index, const Tensor& listed,
                                      const Frame& frame, Body body) {
  for (int64_t o = 0; o < index.shape[0]; ++o) {
    const Rows rows(table, o), numbers(index, o), entries(listed, o);
    for (int64_t j = 0; j < numbers.count; ++j) body(rows.named_by(numbers[j], frame), entries[j]);
  }
}

// Applies plus_term(j)(sum, column) to the row of `sums` that targets[j] names, in the order of j.
template <class Term>
STAGEBENCH_INLINE void add_by_target(Rows sums, Rows targets, int64_t width, const Frame& frame,
                                     Term plus_term) {
  if (width > kLanes) {
    for (int64_t j = 0; j < targets.count; ++j) {
      float* row = sums.named_by(targets[j], frame);
      const auto plus = plus_term(j);
      for_each_vector(width, [&](int64_t i, int lanes) { store(row + i, plus(load(row + i), i), lanes); });
    }
    return;
  }
  // A short row stays in a register while its number repeats, since its load would wait for its last store.
  float* row = sums[0];
  Vec sum = load(row);
  for (int64_t j = 0; j < targets.count; ++j) {
    if (float* next = sums.named_by(targets[j], frame); next != row) {
      const Vec before = load(next);
      store(row, sum, width);
      row = next, sum = before;
    }
    sum = plus_term(j)(sum, 0);
  }
  store(row, sum, width);
}

// picked[o, j] = table[o, index[o, j]], which serves embeddings, class labels and permutations alike.
void lookup(const Instruction& instruction, const Frame& frame) {
  const auto [table, index, picked] = tensors<3>(instruction, frame).each;
  const int64_t width = table.shape[2] * (1 + instruction.operands[0].integer);
  if (width == 1) {
    for_each_entry(table, index, picked, frame, [](const float* row, float* entry) { *entry = *row; });
  } else {
    for_each_entry(table, index, picked, frame,
                   [=](const float* row, float* entry) { copy(entry, row, width); });
  }
}

// sums[o, index[o, j]] += terms[o, j], from zero.
void lookup_backward(const Instruction& instruction, const Frame& frame) {
  const auto [terms, index, sums] = tensors<3>(instruction, frame).each;
  const int64_t width = sums.shape[2];
  for (int64_t o = 0; o < index.shape[0] && !sums.accumulate; ++o) Rows(sums, o).clear(width);
  if (width == 1) {
    for_each_entry(sums, index, terms, frame, [](float* row, const float* term) { *row += *term; });
  } else {
    for (int64_t o = 0; o < index.shape[0]; ++o) {
      const Rows rows(terms, o);
      add_by_target(Rows(sums, o), Rows(index, o), width, frame, [&](int64_t j) {
        return [term = rows[j]](Vec sum, int64_t i) { return sum + load(term + i); };
      });
    }
  }
}

// sums[o, targets[o, j]] += weights[o, j] table[o, sources[o, j]], from zero. Absent weights are 1.
void sparse_product(const Instruction& instruction, const Frame& frame) {
  const auto [table, sources, weights, targets, sums] = tensors<5>(instruction, frame).each;
  const int64_t width = sums.shape[2], weight_stride = weights ? weights.stride[1] : 0;
  constexpr float kOne = 1;
  for (int64_t o = 0; o < sums.shape[0]; ++o) {
    const Rows from(table, o), to(sums, o), source(sources, o), target(targets, o);
    const float* weight = weights ? weights.at(o) : &kOne;
    to.clear(width);
    add_by_target(to, target, width, frame, [&](int64_t j) {
      return [row = from.named_by(source[j], frame), scale = splat(weight[j * weight_stride])](
                 Vec sum, int64_t i) { return sum + scale * load(row + i); };
    });
  }
}

enum Combination { kReplace, kAdd, kMultiply, kLargest, kSmallest, kCombinations };

// For a vector or an integer. A NaN on either side stays.
template <Combination How, class T>
STAGEBENCH_INLINE T combined(T old, T fresh) {
  if constexpr (How == kReplace) return fresh;
  if constexpr (How == kAdd) return old + fresh;
  if constexpr (How == kMultiply) return old * fresh;
  if constexpr (How == kLargest) return ((fresh > old) | (fresh != fresh)) ? fresh : old;
  if constexpr (How == kSmallest) return ((fresh < old) | (fresh != fresh)) ? fresh : old;
}

template <Combination How, class Integer>
void combine(const Instruction& instruction, const Frame& frame) {
  const auto [base, index, entries, result] = tensors<4>(instruction, frame).each;
  const int64_t width = result.shape[2];
  if (instruction.operands[0].integer) {
    for_each_entry(result, index, entries, frame, [=](float* row, const float* entry) {
      for (int64_t i = 0; i < 2 * width; i += 2) {
        write(row + i, combined<How>(read<Integer>(row + i), read<Integer>(entry + i)));
      }
    });
  } else {
    for_each_entry(result, index, entries, frame, [=](float* row, const float* entry) {
      for_each_vector(width, [&](int64_t i, int lanes) {
        store(row + i, combined<How>(load(row + i), load(entry + i)), lanes);
      });
    });
  }
}

// The base, with entries[o, j] combined into its row index[o, j], in order. ints: the Combination.
void scatter(const Instruction& instruction, const Frame& frame) {
  const auto [base, index, entries, result] = tensors<4>(instruction, frame).each;
  const int64_t width = result.shape[2] * (1 + instruction.operands[0].integer);
  for (int64_t o = 0; o < result.shape[0]; ++o) {
    const Rows from(base, o), to(result, o);
    const int64_t together = from.stride == width && to.stride == width ? to.count : 1;
    for (int64_t row = 0; row < to.count; row += together) copy(to[row], from[row], together * width);
  }
  // Sums and products wrap around, which is defined only without a sign.
  constexpr decltype(&scatter) kKernels[] = {combine<kReplace, int64_t>, combine<kAdd, uint64_t>,
                                             combine<kMultiply, uint64_t>, combine<kLargest, int64_t>,
                                             combine<kSmallest, int64_t>};
  kKernels[instruction.ints[0]](instruction, frame);
}

int64_t prepare_scatter(const Instruction& instruction) {
  const bool known = instruction.ints[0] >= 0 && instruction.ints[0] < kCombinations;
  const bool alike = instruction.operands[0].integer == instruction.operands[2].integer;
  return known && alike ? same_types(instruction) : kInvalid;
}

}  // namespace

extern const Operator kLookup{"lookup", "onC~,oj#->ojC~", "oj", 0, 0, same_types, lookup};
extern const Operator kLookupBackward{"lookup_backward", "ojC,oj#->onC",  "oj", 0, 0,
                                      no_scratch,        lookup_backward, "oC"};
extern const Operator kScatter{"scatter", "onC~,oj#,ojC~->onC~", "o", 1, 0, prepare_scatter, scatter, "oC"};
extern const Operator kSparseProduct{"sparse_product", "onC,oj#,oj?,oj#->omC", "o", 0, 0,
                                     no_scratch,       sparse_product,         "oC"};

}  // namespace stagebench::STAGEBENCH_ISA
