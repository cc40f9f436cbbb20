// Turns traces into tensor IR, through the importer and the lowerings that FX graphs use.
#pragma once

#include "aten/importer.h"
#include "capture/trace.h"

namespace kiln::capture {

struct Recorded {
  std::shared_ptr<const Trace> trace;
  int first_constant;   // where its constants start among the host's
  int first_place = 0;  // and its places
  // A trace may have gained a backward phase that the host has not kept the constants for.
  bool skips_backward = false;
};

// What the caller passes for an input of the graph.
struct Feed {
  Provenance provenance;
  int trace;
  int number;
  // If set, not the input itself but so many elements of its storage, starting so far after it.
  std::optional<std::pair<int64_t, int64_t>> span;
  bool is_written = false;
  // Whether the program may reach parts of the storage that no input covers.
  bool reaches_outside = false;
};

struct Imported {
  std::vector<Feed> feeds;
  Domain domain;
};

// Imports the first trace's forward phase, and then the backward phase of each trace that has one,
// each with a return of its own. All must have the same forward phase.
// A package's program holds for tensors of any size, and each result has memory of its own.
Imported import_traces(std::span<const Recorded> traces, aten::Importer& importer,
                       bool is_for_package = false);

}  // namespace kiln::capture
