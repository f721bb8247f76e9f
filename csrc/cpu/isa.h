// Which instruction sets this machine has, and which one is in use.
#pragma once

// Expands X(name) for each compiled instruction set, fastest first.
#if defined(__x86_64__)
#define STAGEBENCH_EACH_ISA(X) X(avx512) X(avx2) X(baseline)
#elif defined(__aarch64__)
#define STAGEBENCH_EACH_ISA(X) X(neon)
#else
#define STAGEBENCH_EACH_ISA(X) X(baseline)
#endif

namespace stagebench {

// Instruction sets are numbered in the order of STAGEBENCH_EACH_ISA.
int isa_count();
const char* isa_name(int isa);
bool isa_supported(int isa);

// The one that the environment variable STAGEBENCH_ISA names now, or else the fastest supported one.
// Throws std::invalid_argument if the named one is unknown or not supported.
int active_isa();

// Flushes denormals to zero on this thread for as long as it lives.
class FlushDenormals {
 public:
  FlushDenormals();
  ~FlushDenormals();
  FlushDenormals(const FlushDenormals&) = delete;
  FlushDenormals& operator=(const FlushDenormals&) = delete;

 private:
  unsigned long saved_;
};

}  // namespace stagebench
