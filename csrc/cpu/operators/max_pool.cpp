// The largest value in each window, and the number of the tap that it came from. ints: the window.
#include "cpu/simd/windows.h"

namespace stagebench::STAGEBENCH_ISA {
namespace {

// Calls visit(offsets, lanes, the first tap's number, for_each_tap) for each vector of each pixel's channels.
template <class Visit>
STAGEBENCH_INLINE void for_each_window(const Window& window, const Tensor& x, const Tensor& y, Visit visit) {
  const int64_t shape[] = {1, window.down.taps, window.across.taps}, stride[] = {0, window.across.taps, 1};
  const Tensor numbers{nullptr, shape, stride, false};
  const int64_t channels = x.shape[3];
  for_each_patch(window, x, numbers, y, [&](const Nest& pixels, const Nest taps) {
    // With constant counts, the loops over the taps unroll.
    const auto over_taps = [&](int64_t down, int64_t across) __attribute__((always_inline)) {
      const Vec first = splat(taps.first.other), next_row = splat(taps.step[0].other);
      const auto for_each_tap = [&](auto body) __attribute__((always_inline)) {
        Vec start = first;
        for (int64_t i = 0; i < down; ++i, start += next_row) {
          Vec number = start;
          for (int64_t j = 0; j < across; ++j, number += 1.0f) {
            body(i * taps.step[0].source + j * taps.step[1].source, number);
          }
        }
      };
      constexpr int64_t kBlock = 256;
      Offsets list[kBlock];
      for (int64_t done = 0; done < pixels.size(); done += kBlock) {
        const int64_t count = smaller(kBlock, pixels.size() - done);
        pixels.list(list, done, count);
        for_each_vector(channels, [&](int64_t c, int lanes) __attribute__((always_inline)) {
          for (int64_t i = 0; i < count; ++i) {
            visit(Offsets{list[i].source + c, list[i].other + c}, lanes, first, for_each_tap);
          }
        });
      }
    };
    taps.count[0] == 2 && taps.count[1] == 2 ? over_taps(2, 2) : over_taps(taps.count[0], taps.count[1]);
  });
}

// As in PyTorch, the first of equal maxima wins, and the last NaN beats everything.
void forward(const Instruction& instruction, const Frame& frame) {
  const auto [x, y, chosen] = tensors<3>(instruction, frame).each;
  const auto pool = [from = x.data, to = y.data, taps = chosen.data](
                        Offsets at, int lanes, Vec tap, auto each) __attribute__((always_inline)) {
    Vec largest = splat(-kInfinity);
    each([&](int64_t offset, Vec number) __attribute__((always_inline)) {
      const Vec value = load(from + at.source + offset);
      const IntVec wins = (value > largest) | (value != value);
      tap = wins ? number : tap, largest = wins ? value : largest;
    });
    store(to + at.other, largest, lanes);
    store(taps + at.other, tap, lanes);
  };
  for_each_window(window_of(instruction), x, y, pool);
}

bool overlaps(const Slide& slide) { return (slide.taps - 1) * slide.dilation >= slide.stride; }

// Whether each position of the source lies in just one window.
bool tiles(const Slide& slide, int64_t sources, int64_t results) {
  return slide.taps == slide.stride && slide.dilation == 1 &&
         sources + slide.padding <= results * slide.stride;
}

void backward(const Instruction& instruction, const Frame& frame) {
  const auto [dy, chosen, dx] = tensors<3>(instruction, frame).each;
  const Window& window = window_of(instruction);
  if (!tiles(window.down, dx.shape[1], dy.shape[1]) || !tiles(window.across, dx.shape[2], dy.shape[2])) {
    fill(dx.data, dx.shape[0] * dx.shape[1] * dx.shape[2] * dx.shape[3], 0.0f);
  }
  // A load that follows a partial store waits for it, so only overlapping windows read what is there.
  const bool adds = overlaps(window.down) || overlaps(window.across);
  const auto spread = [from = dy.data, to = dx.data, taps = chosen.data, adds](
                          Offsets at, int lanes, Vec, auto each) __attribute__((always_inline)) {
    const Vec gradient = load(from + at.other), tap = load(taps + at.other);
    each([&](int64_t offset, Vec number) __attribute__((always_inline)) {
      float* place = to + at.source + offset;
      const Vec before = adds ? load(place) : Vec{};
      store(place, tap == number ? before + gradient : before, lanes);
    });
  };
  for_each_window(window, dx, dy, spread);
}

bool fits(const Window& window, const Operand& y, const Operand& chosen) {
  return is_valid(window) && !window.transposed && laid_out_alike(y, chosen);
}

int64_t prepare(const Instruction& instruction) {
  return fits(window_of(instruction), instruction.operands[1], instruction.operands[2]) ? 0 : kInvalid;
}

int64_t prepare_backward(const Instruction& instruction) {
  const Operand* operands = instruction.operands;
  return is_dense(operands[2]) && fits(window_of(instruction), operands[0], operands[1]) ? 0 : kInvalid;
}

}  // namespace

extern const Operator kMaxPool{"max_pool", "nhwC->nyxC,nyxC", "n", kWindowInts, 0, prepare, forward, "n"};
extern const Operator kMaxPoolBackward{"max_pool_backward", "nyxC,nyxC->nhwC", "n", kWindowInts, 0,
                                       prepare_backward,    backward,          "n"};

}  // namespace stagebench::STAGEBENCH_ISA
