// A chain of elementwise functions, run one block of the first-level cache at a time. A block is a rectangle
// of the last two axes. Steps read and write operands where they lie, if their columns are adjacent.
//
// Places are numbered: the input operands, the outputs, the reals, then temporaries.
// ints: the number of inputs and of places, then the Steps.
#include "cpu/simd/chain.h"

#include "cpu/simd/shuffle.h"
#include "cpu/simd/tensor.h"

namespace stagebench::STAGEBENCH_ISA {
namespace {

constexpr int kMaxPlaces = 128;
constexpr int64_t kBlock = 1024;
constexpr int64_t kRoom = kBlock + kSlack;  // of each place, in the scratch
constexpr int kStepInts = sizeof(Step) / sizeof(int64_t);

struct Program {
  int64_t inputs, places;
  const Step *steps, *end;

  explicit Program(const Instruction& instruction)
      : inputs(instruction.ints[0]),
        places(instruction.ints[1]),
        steps(reinterpret_cast<const Step*>(instruction.ints + 2)),
        end(steps + instruction.int_count / kStepInts) {}
};

// The last two axes of an operand. The stride of an axis of length 1 is the one that a dense matrix has.
struct Matrix {
  float* data;
  int64_t row_stride, column_stride;

  bool is_number() const { return !row_stride && !column_stride; }
  bool is_dense(int64_t columns) const { return column_stride == 1 && row_stride == columns; }
  bool is_transposed() const { return row_stride == 1 && column_stride > 1; }
};

// In the scratch, a block's rows are `pitch` floats apart.
struct Block {
  int64_t rows, columns, pitch;
};

void gather(Matrix from, Block block, float* to) {
  const auto [rows, columns, pitch] = block;
  const int64_t stride = from.column_stride;
  if (from.is_transposed()) return transpose(to, pitch, from.data, stride, columns, rows);
  const float* row = from.data;
  for (int64_t left = rows; left > 0; --left, row += from.row_stride, to += pitch) {
    int64_t i = 0;
    if (stride == 1) {
      for (; i < columns; i += kLanes) store(to + i, load(row + i));
    } else if (stride == 0) {
      for (; i < columns; i += kLanes) store(to + i, splat(*row));
    } else if (stride == 2) {
      for (; i < columns && 2 * (i + kLanes - columns) < kSlack; i += kLanes)
        store(to + i, shuffle<every_other_lane<0>>(load(row + 2 * i), load(row + 2 * i + kLanes)));
    }
    for (; i < columns; ++i) to[i] = row[i * stride];
  }
}

void scatter(const float* from, Block block, Matrix to) {
  const auto [rows, columns, pitch] = block;
  const int64_t stride = to.column_stride;
  if (to.is_transposed()) return transpose(to.data, stride, from, pitch, rows, columns);
  if (to.is_dense(columns) && pitch == columns) return copy(to.data, from, rows * columns);
  float* row = to.data;
  for (int64_t left = rows; left > 0; --left, row += to.row_stride, from += pitch) {
    if (stride == 1) {
      copy(row, from, columns);
    } else {
#pragma GCC unroll 4
      for (int64_t i = 0; i < columns; ++i) row[i * stride] = from[i];
    }
  }
}

// How an instruction is cut into blocks. Rows are either padded to whole vectors, or packed end to end, which
// wastes no lane but leaves only dense operands in place.
struct Tiling {
  int64_t rows, columns;  // of the whole
  int64_t height, width;  // of a block
  bool packed;
};

Tiling tiling_of(const Operand& shape, const Matrix* matrices, int operands, const Program& program) {
  const int64_t columns = shape.shape[shape.rank - 1],
                rows = shape.rank > 1 ? shape.shape[shape.rank - 2] : 1;
  if (rows == 1) return {1, columns, 1, kBlock, false};
  int64_t width = kBlock, copies = 0;
  for (int i = 0; i < operands; ++i) {
    if (matrices[i].is_transposed()) width = kBlock / 16;
    copies += !matrices[i].is_number() && !matrices[i].is_dense(columns);
  }
  if (columns >= width) return {rows, columns, kBlock / width, width, false};
  // The loads and stores for one row, as a guess at its time.
  const int64_t padded = round_up(columns, kLanes), steps = 2 * (program.end - program.steps);
  const int64_t outputs = operands - program.inputs;
  const bool packed = padded > columns && copies * padded + steps * columns < (outputs + steps) * padded;
  // A packed block that ends with a whole vector can write its outputs in place.
  const int64_t height = kBlock / (packed ? columns : padded);
  return {rows, columns, packed && height > kLanes ? height / kLanes * kLanes : height, columns, packed};
}

class Runner {
 public:
  Runner(const Instruction& instruction, const Frame& frame)
      : instruction_(instruction), program_(instruction), scratch_(frame.scratch) {
    for (int i = 0; i < instruction.operand_count; ++i) {
      const Operand& operand = instruction.operands[i];
      const int last = operand.rank - 1;
      const int64_t column_stride = operand.shape[last] > 1 ? operand.stride[last] : 1;
      const bool has_rows = last > 0 && operand.shape[last - 1] > 1;
      matrices_[i] = {tensor_of(operand, frame).data,
                      has_rows ? operand.stride[last - 1] : operand.shape[last] * column_stride,
                      column_stride};
    }
    for (int i = 0; i < instruction.real_count; ++i) {
      set_number(instruction.operand_count + i, instruction.reals[i]);
    }
  }

  void run(const Frame& frame) {
    const Operand& whole = instruction_.operands[0];
    const Tiling tiling = tiling_of(whole, matrices_, instruction_.operand_count, program_);
    // The blocks along each axis, and the position of this one.
    const int outer_axes = larger(whole.rank - 2, 0);
    int64_t counts[kMaxRank], index[kMaxRank] = {}, blocks = 1;
    for (int axis = 0; axis < outer_axes; ++axis) blocks *= counts[axis] = whole.shape[axis];
    blocks *= counts[outer_axes] = tiling.rows <= tiling.height ? 1 : parts_of(tiling.rows, tiling.height);
    blocks *= counts[outer_axes + 1] =
        tiling.columns <= tiling.width ? 1 : parts_of(tiling.columns, tiling.width);
    const auto [first, end] = share_of(blocks, frame);
    for (int64_t axis = outer_axes + 1, rest = first; rest > 0; rest /= counts[axis--]) {
      index[axis] = rest % counts[axis];
    }
    for (int64_t left = end - first; left > 0; --left) {
      run_block(tiling, index, outer_axes);
      for (int axis = outer_axes + 1; axis >= 0 && ++index[axis] == counts[axis]; --axis) index[axis] = 0;
    }
  }

 private:
  float* room(int64_t place) const { return scratch_ + place * kRoom; }

  void set_number(int place, float number) {
    store(room(place), splat(number));
    places_[place] = {room(place), 0, 0};
  }

  void run_block(const Tiling& tiling, const int64_t* index, int outer_axes) {
    const int64_t row = index[outer_axes] * tiling.height, column = index[outer_axes + 1] * tiling.width;
    const int64_t rows = smaller(tiling.height, tiling.rows - row);
    const int64_t columns = smaller(tiling.width, tiling.columns - column);
    const Block block{rows, columns, tiling.packed ? columns : round_up(columns, kLanes)};
    const int64_t line = tiling.packed ? rows * columns : columns, lines = tiling.packed ? 1 : rows;
    const int64_t vectors = parts_of(line, kLanes);
    const bool downwards = vectors < 4 && lines > vectors;  // short rows make a poor inner loop
    const auto stream = [&](float* data, int64_t across, int64_t down) {
      return downwards ? Stream{data, down, across} : Stream{data, across, down};
    };

    const int operands = instruction_.operand_count;
    Matrix parts[kMaxPlaces];
    for (int i = 0; i < operands; ++i) {
      Matrix& part = parts[i] = matrices_[i];
      part.data += row * part.row_stride + column * part.column_stride;
      for (int axis = 0; axis < outer_axes; ++axis)
        part.data += index[axis] * instruction_.operands[i].stride[axis];
      const bool is_input = i < program_.inputs;
      const bool in_place = tiling.packed ? part.is_dense(columns) : part.column_stride == 1;
      if (in_place && (is_input || line % kLanes == 0)) {
        places_[i] = stream(part.data, kLanes, part.row_stride);
      } else if (is_input && part.is_number()) {
        set_number(i, *part.data);
      } else if (is_input && !part.column_stride && !tiling.packed) {
        gather(part, {rows, 1, kLanes}, room(i));
        places_[i] = stream(room(i), 0, kLanes);
      } else {
        if (is_input) gather(part, block, room(i));
        places_[i] = stream(room(i), kLanes, block.pitch);
      }
    }
    for (int64_t i = operands + instruction_.real_count; i < program_.places; ++i) {
      places_[i] = stream(room(i), kLanes, block.pitch);
    }

    const Extent extent = downwards ? Extent{lines, vectors} : Extent{vectors, lines};
    for (const Step* step = program_.steps; step < program_.end; ++step) {
      const Loop loop =
          step->function < kArithmeticCount ? arithmetic_loop(*step) : kFunctionLoops[step->function];
      loop(*step, places_, extent);
    }
    for (int64_t i = program_.inputs; i < operands; ++i) {
      if (places_[i].data == room(i)) scatter(room(i), block, parts[i]);
    }
  }

  const Instruction& instruction_;
  const Program program_;
  float* scratch_;
  Matrix matrices_[kMaxPlaces];
  Stream places_[kMaxPlaces];
};

void run(const Instruction& instruction, const Frame& frame) { Runner(instruction, frame).run(frame); }

int64_t prepare(const Instruction& instruction) {
  if (instruction.int_count % kStepInts != 2) return kInvalid;
  const Program program(instruction);
  const auto within = [](int64_t number, int64_t first, int64_t end) {
    return number >= first && number < end;
  };
  const int64_t operands = instruction.operand_count, temporaries = operands + instruction.real_count;
  bool valid = within(program.inputs, 0, operands) && within(program.places, temporaries, kMaxPlaces + 1);
  for (const Step* step = program.steps; step < program.end; ++step) {
    valid &= within(step->function, 0, kFunctionCount) && within(step->left, kAlone, kArithmeticCount) &&
             within(step->right, kAlone, kArithmeticCount);
    valid &=
        within(step->result, program.inputs, operands) || within(step->result, temporaries, program.places);
    for (const int64_t argument : step->arguments) valid &= within(argument, 0, program.places);
  }
  return valid ? program.places * kRoom : kInvalid;
}

}  // namespace

extern const Operator kElementwise{"elementwise", "*", "", -1, -1, prepare, run, kDividesItself};

}  // namespace stagebench::STAGEBENCH_ISA
