// The loops that a chain of elementwise functions is made of. operators/chain.cpp runs them block by block.
#pragma once

#include "cpu/simd/vec.h"

namespace stagebench::STAGEBENCH_ISA {

// Where a block's vectors lie: the floats from one to the next, in two nested loops. A step of 0 repeats.
struct Stream {
  float* data;
  int64_t inner, outer;
};

// The turns of those two loops.
struct Extent {
  int64_t inner, outer;
};

// places[result] = function(a, b, c), of the places that `arguments` names. If the function is arithmetic,
// its sides may be too: function(left(a, b), right(c, d)), where kAlone stands for a bare a or c.
struct Step {
  int64_t function, left, right;
  int64_t arguments[4];
  int64_t result;
};

enum Arithmetic { kAlone = -1, kAdd, kSubtract, kMultiply, kDivide, kArithmeticCount };

using Loop = void (*)(const Step&, const Stream* places, Extent);

extern const Loop kFunctionLoops[];
extern const int64_t kFunctionCount;

Loop arithmetic_loop(const Step& step);

// The result may lie where an argument does.
template <class Formula>
STAGEBENCH_INLINE void sweep(const Step& step, const Stream* places, Extent extent, Formula formula) {
  Stream a = places[step.arguments[0]], b = places[step.arguments[1]], c = places[step.arguments[2]],
         d = places[step.arguments[3]], to = places[step.result];
  do {
    float *at_a = a.data, *at_b = b.data, *at_c = c.data, *at_d = d.data, *at = to.data;
    int64_t left = extent.inner;
    do {
      store(at, formula(load(at_a), load(at_b), load(at_c), load(at_d)));
      at_a += a.inner, at_b += b.inner, at_c += c.inner, at_d += d.inner, at += to.inner;
    } while (--left);
    a.data += a.outer, b.data += b.outer, c.data += c.outer, d.data += d.outer, to.data += to.outer;
  } while (--extent.outer);
}

}  // namespace stagebench::STAGEBENCH_ISA
