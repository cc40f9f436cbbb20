// How a segment's steps use buffers and sizes: what a graph of it takes from outside.
#pragma once

#include <unordered_map>

#include "runtime/program.h"

namespace kiln {

struct SegmentUses {
  SegmentUses(const Program& program, const Segment& segment);

  // A tensor that exists before the segment's graph is launched.
  struct Outside {
    int id;
    bool is_created;  // by one of the segment's steps, which fills it
    bool is_baked;    // a library's kernel holds its address, which cannot be changed afterwards
    bool reaches_kernel = false;
  };

  struct Lifetime {
    int maker;  // the first step that uses it
    int first;  // stages
    int last;
    int outside = -1;      // its position there, if it has one
    bool escapes = false;  // a library's result that is used after the segment
  };

  // Each stage's first step, and then the segment's end. A stage's steps run at once, so their
  // buffers live through all of it.
  std::vector<int> stages;
  std::vector<Outside> outside;
  std::unordered_map<int, Lifetime> lifetimes;  // by buffer
  Exprs shaping_sizes;  // that decide the shapes of buffers and launches, or reach a library
  bool calls_library = false;
};

}  // namespace kiln
