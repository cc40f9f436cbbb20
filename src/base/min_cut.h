// The cheapest set of edges that separates a source from a sink, by Dinic's algorithm.
#pragma once

#include <cstdint>
#include <vector>

namespace kiln {

class FlowNetwork {
 public:
  static constexpr int64_t kUncuttable = INT64_MAX / 4;

  explicit FlowNetwork(int vertices) : edges_from_(vertices) {}
  void connect(int from, int to, int64_t capacity);
  // For each vertex, whether it is on the sink's side. Of equal cuts, the one nearest the sink.
  std::vector<bool> cut(int source, int sink);

 private:
  struct Edge {
    int to;
    int64_t spare;
  };

  // How many edges with spare capacity lead from each vertex to the sink; -1 if none do.
  std::vector<int> distances_to(int sink) const;
  void saturate(int source, int sink, std::vector<int>& distances);

  std::vector<Edge> edges_;  // each is followed or preceded by its reverse
  std::vector<std::vector<int>> edges_from_;
};

}  // namespace kiln
