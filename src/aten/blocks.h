// Branches and loops. A recording runs each of their blocks once, in line, between these marks.
#pragma once

#include "ir/graph.h"

namespace kiln::aten {

// (condition)
inline constexpr std::string_view kBeginIf = "kiln.begin_if.default";
// (the first values) -> the values as each turn of the loop finds them
inline constexpr std::string_view kBeginWhile = "kiln.begin_while.default";
// (what the first branch gives, or the loop's condition)
inline constexpr std::string_view kNextBlock = "kiln.next_block.default";
// (what the second branch gives, or the loop's next values) -> the results
inline constexpr std::string_view kEndBlocks = "kiln.end_blocks.default";

inline bool begins_blocks(std::string_view op) { return op == kBeginIf || op == kBeginWhile; }

struct Outlined {
  std::unique_ptr<ir::Graph> graph;
  std::vector<std::unique_ptr<ir::Graph>> bodies;  // which may have blocks of their own
};

// Moves the outermost blocks of an imported graph into graphs of their own, and leaves calls of
// builtin::kIf and builtin::kWhile. Gives no graph if there are none.
Outlined outline_blocks(const ir::Graph& imported);

}  // namespace kiln::aten
