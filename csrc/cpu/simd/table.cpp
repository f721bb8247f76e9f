#include "cpu/simd/math.h"
