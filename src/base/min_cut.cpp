#include "base/min_cut.h"

#include <algorithm>

namespace kiln {

void FlowNetwork::connect(int from, int to, int64_t capacity) {
  edges_from_[from].push_back(static_cast<int>(edges_.size()));
  edges_.push_back({to, capacity});
  edges_from_[to].push_back(static_cast<int>(edges_.size()));
  edges_.push_back({from, 0});
}

std::vector<int> FlowNetwork::distances_to(int sink) const {
  std::vector<int> distances(edges_from_.size(), -1);
  std::vector<int> queue{sink};
  distances[sink] = 0;
  for (size_t next = 0; next < queue.size(); ++next) {
    for (const int edge : edges_from_[queue[next]]) {
      const int other = edges_[edge].to;
      if (distances[other] >= 0 || edges_[edge ^ 1].spare == 0) continue;
      distances[other] = distances[queue[next]] + 1;
      queue.push_back(other);
    }
  }
  return distances;
}

// Takes any path that gets nearer at each step, so the source's long paths need no round of their
// own.
void FlowNetwork::saturate(int source, int sink, std::vector<int>& distances) {
  std::vector<size_t> tried(edges_from_.size());
  std::vector<int> path;
  for (int at = source;; at = path.empty() ? source : edges_[path.back()].to) {
    if (at == sink) {
      int64_t flow = kUncuttable;
      for (const int edge : path) flow = std::min(flow, edges_[edge].spare);
      for (const int edge : path) {
        edges_[edge].spare -= flow;
        edges_[edge ^ 1].spare += flow;
      }
      path.clear();
      continue;
    }
    const auto leads_on = [&](const Edge& edge) {
      return edge.spare > 0 && distances[edge.to] >= 0 && edge.to != source &&
             (at == source || distances[edge.to] < distances[at]);
    };
    const std::vector<int>& edges = edges_from_[at];
    while (tried[at] < edges.size() && !leads_on(edges_[edges[tried[at]]])) ++tried[at];
    if (tried[at] < edges.size()) {
      path.push_back(edges[tried[at]]);
    } else if (at == source) {
      return;
    } else {
      distances[at] = -1;
      path.pop_back();
    }
  }
}

std::vector<bool> FlowNetwork::cut(int source, int sink) {
  std::vector<int> distances = distances_to(sink);
  for (; distances[source] >= 0; distances = distances_to(sink)) saturate(source, sink, distances);
  std::vector<bool> is_beyond(distances.size());
  for (size_t vertex = 0; vertex < distances.size(); ++vertex)
    is_beyond[vertex] = distances[vertex] >= 0;
  return is_beyond;
}

}  // namespace kiln
