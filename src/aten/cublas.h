// Products that the runtime gives to cuBLASLt, in the type of the op being lowered.
#pragma once

#include "aten/lowering.h"

namespace kiln::aten {

// alpha * left * right + beta * addend
struct CublasOperands {
  Argument left;
  Argument right;
  Argument addend;
  double alpha = 1;
  double beta = 0;
};

bool has_cublas(const Args& a);
Call cublas_call(const Args& a, CublasOperands operands, const Shape& result);

}  // namespace kiln::aten
