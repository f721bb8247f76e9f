// Everything that this instruction set offers the executor.
#include "cpu/kernel_table.h"
#include "cpu/simd/pairs.h"
#include "each_operator.h"  // written by library.cmake

namespace stagebench::STAGEBENCH_ISA {

#define DECLARE(name) extern const Operator name;
EACH_OPERATOR(DECLARE)

#define ADDRESS(name) &name,
constexpr const Operator* kOperators[] = {EACH_OPERATOR(ADDRESS) nullptr};

extern const char* const kElementwiseNames[];
extern const char* const kIntegerNames[];
void gather_rows(float* to, const float* from, int64_t width, const int64_t* rows, int64_t count);
void update(const Update&);
double sum_of_squares(const float* values, int64_t count);
double saturate_fma(int64_t rounds);

constinit const KernelTable kTable{kOperators, kElementwiseNames, kIntegerNames, gather_rows,
                                   update,     sum_of_squares,    saturate_fma,  multiplies_pairs};

}  // namespace stagebench::STAGEBENCH_ISA
