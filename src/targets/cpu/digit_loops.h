// The loops in which a factor that is runs of nibbles multiplies a lone row as integers: see
// byte_fields.h. They cover the whole depth at once.
#pragma once

#include "targets/cpu/product_writer.h"

namespace kiln::cpu {

// The rows that are multiplied together.
inline constexpr int kRowsWithDigits = 4;

// Writes the row that lies staged at kPanels as digits, which follow it there. The units that
// digits cannot hold exactly get zeros, and are listed. The product will start at `first_row`.
void make_digits(ProductWriter& writer, const std::string& first_row);

// Calls its argument in a loop over the rows `r` that are multiplied together.
using EachRow = std::function<void(const std::function<void()>&)>;

// Sets each row's `totals`. Then it calls `multiply_as_floats` for each listed unit `u`.
void multiply_digits(ProductWriter& writer, const EachRow& each_row,
                     const std::function<void()>& multiply_as_floats);

}  // namespace kiln::cpu
