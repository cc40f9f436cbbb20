// The loops of attention are in the preludes. A kernel only says where its tensors are.
#pragma once

#include "ir/target_traits.h"
#include "loop/source.h"
#include "targets/cuda/attention/call.h"

namespace kiln::cuda {

class AttentionWriter {
 public:
  explicit AttentionWriter(const ir::Node& call);

  const AttentionCall& call() const { return call_; }
  loop::SourceWriter& out() { return out_; }
  const ir::Node* buffer(const Argument& operand) const { return node_.operands[operand.number]; }
  // Gives null for one that nothing reads.
  const ir::Node* result(int number) const;
  // How many heads of queries share each of so many.
  Expr group_of(Expr heads) const;

  std::string_view bias_type() const;
  // A growing cache's two lengths may be different symbols.
  void require_equal_lengths();

  // These give expressions of the preludes' types.
  std::string number(Expr e);
  std::string scale() const;
  std::string heads(const Argument& operand, std::string_view type);
  std::string result_heads(int number, std::string_view type);
  std::string sight();
  std::string saved_numbers();

  // Defines `modifier`.
  void write_modifier();

 private:
  std::string heads(const ir::Node* value, const Layout& layout, const std::string& type,
                    bool is_written);
  void write_function(std::string_view name, const Argument& function);

  const ir::Node& node_;
  AttentionCall call_;
  loop::SourceWriter out_;
};

loop::Source write_tiled_attention(const ir::Node& call);
loop::Source write_pipelined_attention(const ir::Node& call, const TargetTraits& target);

}  // namespace kiln::cuda
