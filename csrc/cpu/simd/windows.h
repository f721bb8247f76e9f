// The geometry of windows that slide over [samples, height, width, channels].
//
// Nothing is padded. The results fall into patches in which the same taps of the window land inside the
// source: the interior, each edge and each corner, and for a transposed window each phase of its stride.
#pragma once

#include "cpu/simd/tensor.h"

namespace stagebench::STAGEBENCH_ISA {

// An offset into the source, and the matching one into the result (of a pixel) or the weights (of a tap).
struct Offsets {
  int64_t source, other;
};

// Three nested loops over offsets, the outermost first.
struct Nest {
  Offsets first;
  int64_t count[3];
  Offsets step[3];

  int64_t size() const { return count[0] * count[1] * count[2]; }

  // The same offsets in the same order, with as long an innermost loop as there is.
  Nest compacted() const {
    Nest nest = *this;
    for (int turn = 0; turn < 2; ++turn) {
      const Offsets span{nest.step[2].source * nest.count[2], nest.step[2].other * nest.count[2]};
      if (nest.count[2] == 1)
        nest.step[2] = nest.step[1];
      else if (nest.count[1] > 1 && (span.source != nest.step[1].source || span.other != nest.step[1].other))
        break;
      nest.count[2] *= nest.count[1];
      nest.count[1] = nest.count[0], nest.step[1] = nest.step[0];
      nest.count[0] = 1;
    }
    return nest;
  }

  // Writes `length` of its offsets, from that position on.
  void list(Offsets* to, int64_t position, int64_t length) const {
    if (length == 0) return;
    int64_t i = 0, j = 0, k = 0;
    if (position)
      k = position % count[2], j = position / count[2] % count[1], i = position / count[2] / count[1];
    for (const Offsets* const end = to + length; to < end; k = 0) {
      const Offsets inner = step[2];
      Offsets at{first.source + i * step[0].source + j * step[1].source + k * inner.source,
                 first.other + i * step[0].other + j * step[1].other + k * inner.other};
      for (const Offsets* const stop = to + smaller<int64_t>(count[2] - k, end - to); to < stop; ++to) {
        *to = at;
        at.source += inner.source, at.other += inner.other;
      }
      if (++j == count[1]) j = 0, ++i;
    }
  }
};

// Tap t joins position p of the result to p * stride - padding + t * dilation of the source. In a transposed
// window it is the other way round.
struct Slide {
  int64_t taps, stride, padding, dilation;
};

// The first ints of an instruction.
struct Window {
  Slide down, across;
  int64_t transposed;
};
constexpr int kWindowInts = sizeof(Window) / sizeof(int64_t);

STAGEBENCH_INLINE const Window& window_of(const Instruction& instruction) {
  return *reinterpret_cast<const Window*>(instruction.ints);
}

// Small enough that no offset overflows.
inline bool is_valid(const Slide& slide) {
  constexpr int64_t kMost = 1 << 20;
  return smaller(slide.taps, smaller(slide.stride, slide.dilation)) >= 1 && slide.padding >= 0 &&
         larger(larger(slide.taps, slide.stride), larger(slide.padding, slide.dilation)) <= kMost;
}

inline bool is_valid(const Window& window) { return is_valid(window.down) && is_valid(window.across); }

// Evenly spaced positions along one axis of the result, and the taps that all of them have.
struct Stretch {
  int64_t count, result, result_step, source, source_step;
  int64_t taps, tap, tap_step, reach;  // `reach`: how far the next tap lands from this one
};

// All positions of a phase, with all of its taps, wherever they land.
inline Stretch phase_of(const Slide& slide, bool transposed, int64_t phase, int64_t results) {
  const auto [taps, stride, padding, dilation] = slide;
  if (!transposed) return {results, 0, 1, -padding, stride, taps, 0, 1, dilation};
  int64_t tap = 0, period = 1;
  while (tap < taps && (phase + padding - tap * dilation) % stride) ++tap;
  while (period * dilation % stride) ++period;
  return {.count = (results - phase + stride - 1) / stride,
          .result = phase,
          .result_step = stride,
          .source = (phase + padding - tap * dilation) / stride,
          .source_step = 1,
          .taps = (taps - tap + period - 1) / period,
          .tap = tap,
          .tap_step = period,
          .reach = -period * dilation / stride};
}

template <class Visit>
void for_each_stretch(const Slide& slide, bool transposed, int64_t sources, int64_t results, Visit visit) {
  for (int64_t phase = 0; phase < (transposed ? smaller(slide.stride, results) : 1); ++phase) {
    const Stretch all = phase_of(slide, transposed, phase, results);
    Stretch current = all;
    current.count = 0;
    for (int64_t i = 0; i < all.count; ++i) {
      const auto landing = [&](int64_t tap) { return all.source + i * all.source_step + tap * all.reach; };
      const auto misses = [&](int64_t tap) { return landing(tap) < 0 || landing(tap) >= sources; };
      int64_t first = 0, end = all.taps;
      while (first < end && misses(first)) ++first;
      while (first < end && misses(end - 1)) --end;
      const int64_t tap = all.tap + first * all.tap_step;
      if (current.count > 0 && (tap != current.tap || end - first != current.taps)) {
        visit(current);
        current.count = 0;
      }
      if (current.count++ > 0) continue;
      current.result = all.result + i * all.result_step;
      current.source = first < end ? landing(first) : 0;
      current.tap = tap, current.taps = end - first;
    }
    visit(current);
  }
}

// Nothing bounds the stride of an axis of length 1.
STAGEBENCH_INLINE int64_t stride_of(const Tensor& tensor, int axis) {
  return tensor.shape[axis] > 1 ? tensor.stride[axis] : 0;
}

// Whether two operands of one shape can share their offsets. An absent one always can.
inline bool laid_out_alike(const Operand& one, const Operand& other) {
  for (int axis = 0; axis < smaller(one.rank, other.rank); ++axis) {
    if (one.shape[axis] > 1 && one.stride[axis] != other.stride[axis]) return false;
  }
  return true;
}

inline bool is_dense(const Operand& operand) {
  int64_t expected = 1;
  for (int axis = operand.rank - 1; axis >= 0; expected *= operand.shape[axis--]) {
    if (operand.shape[axis] > 1 && operand.stride[axis] != expected) return false;
  }
  return true;
}

// Calls visit(pixels, taps) for each patch. The weights are [channels, height, width, ...], and the
// taps include their channels.
template <class Visit>
void for_each_patch(const Window& window, const Tensor& source, const Tensor& weights, const Tensor& result,
                    Visit visit) {
  const int64_t from_y = stride_of(source, 1), from_x = stride_of(source, 2);
  const int64_t to_y = stride_of(result, 1), to_x = stride_of(result, 2);
  const int64_t tap_y = stride_of(weights, 1), tap_x = stride_of(weights, 2);
  for_each_stretch(window.down, window.transposed, source.shape[1], result.shape[1], [&](const Stretch& y) {
    for_each_stretch(
        window.across, window.transposed, source.shape[2], result.shape[2], [&](const Stretch& x) {
          const Nest pixels{{y.source * from_y + x.source * from_x, y.result * to_y + x.result * to_x},
                            {result.shape[0], y.count, x.count},
                            {{stride_of(source, 0), stride_of(result, 0)},
                             {y.source_step * from_y, y.result_step * to_y},
                             {x.source_step * from_x, x.result_step * to_x}}};
          const Nest taps{{0, y.tap * tap_y + x.tap * tap_x},
                          {y.taps, x.taps, weights.shape[0]},
                          {{y.reach * from_y, y.tap_step * tap_y},
                           {x.reach * from_x, x.tap_step * tap_x},
                           {1, stride_of(weights, 0)}}};
          visit(pixels.compacted(), taps);
        });
  });
}

}  // namespace stagebench::STAGEBENCH_ISA
