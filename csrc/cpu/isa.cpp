#include "cpu/isa.h"

#include <cstdlib>
#include <iterator>
#include <stdexcept>
#include <string>
#include <string_view>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace stagebench {
namespace {

#define STAGEBENCH_NAME(isa) #isa,
constexpr const char* kNames[] = {STAGEBENCH_EACH_ISA(STAGEBENCH_NAME)};

#if defined(__x86_64__)
constexpr unsigned long kFlushBits = 0x8040;  // FTZ and DAZ
unsigned long float_mode() { return _mm_getcsr(); }
void set_float_mode(unsigned long mode) { _mm_setcsr(mode); }
#elif defined(__aarch64__)
constexpr unsigned long kFlushBits = 1ul << 24;  // FZ
unsigned long float_mode() {
  unsigned long mode;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
void set_float_mode(unsigned long mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
#else
constexpr unsigned long kFlushBits = 0;
unsigned long float_mode() { return 0; }
void set_float_mode(unsigned long) {}
#endif

}  // namespace

int isa_count() { return std::size(kNames); }

const char* isa_name(int isa) { return kNames[isa]; }

bool isa_supported([[maybe_unused]] int isa) {
#if defined(__x86_64__)
  const std::string_view name = kNames[isa];
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (name == "avx2") return avx2;
  if (name == "avx512") {
    return avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
           __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
  }
#endif
  return true;
}

int active_isa() {
  const char* variable = std::getenv("STAGEBENCH_ISA");
  const std::string_view wanted = variable ? variable : "";
  std::string choices;
  for (int isa = 0; isa < isa_count(); ++isa) {
    if (!isa_supported(isa)) continue;
    if (wanted.empty() || wanted == kNames[isa]) return isa;
    choices += (choices.empty() ? "" : ", ") + std::string(kNames[isa]);
  }
  throw std::invalid_argument("STAGEBENCH_ISA is '" + std::string(wanted) +
                              "'; this machine has: " + choices);
}

FlushDenormals::FlushDenormals() : saved_(float_mode()) { set_float_mode(saved_ | kFlushBits); }

FlushDenormals::~FlushDenormals() { set_float_mode(saved_); }

}  // namespace stagebench
