// The loop over time of a recurrent layer, which python/kiln/_symbolic/recurrence.py makes an op
// of.
#include "aten/lowering.h"

namespace kiln::aten {

void add_recurrence(Registry& ops) {
  ops.add_heavy("kiln.recur.default", [](const Args& a) {
    return a.heavy(Heavy::kRecurrence,
                   {{Role::kInput, 0},
                    {Role::kWeight, 1},
                    {Role::kBias, 2},
                    {Role::kHidden, 3},
                    {Role::kCell, 4}},
                   {a.size(5), a.size(6)});
  });
}

}  // namespace kiln::aten
