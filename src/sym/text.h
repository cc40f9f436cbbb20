// The printed form of expressions: `2*s0*i1 + div(i0, 4) + -1`.
#pragma once

#include "base/scanner.h"
#include "sym/condition.h"

namespace kiln::sym {

void append(std::string& out, Expr e);

// Prints `e`, letting `special` spell any subexpression; it returns an empty string to decline.
std::string print(Expr e, const std::function<std::string(Expr)>& special);

// `variable` gives the index variable of a role and number, or null if there is none.
using VariableLookup = std::function<Expr(Role, int64_t)>;
Expr parse(Scanner& in, Context& context, const VariableLookup& variable = {});

// Such as `s0 + -2 >= 0`.
void append(std::string& out, const Condition& condition);
Condition parse_condition(Scanner& in, Context& context);

// A line for each of the context's sizes: `size s0 from 2 to 1024 hint 8`.
std::string print_sizes(const Context& context);
void parse_sizes(Scanner& in, Context& context);

}  // namespace kiln::sym
