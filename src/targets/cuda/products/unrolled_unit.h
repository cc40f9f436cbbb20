// Straight-line code for the elements of a factor that one thread takes at a time.
#pragma once

#include "loop/folding.h"
#include "targets/cuda/statements.h"

namespace kiln::cuda {

class UnrolledUnit {
 public:
  // Element k is `value` with the kernel's axes at places[k]. `name` tells its variables apart.
  UnrolledUnit(const loop::Kernel& kernel, int value, const std::vector<Exprs>& places,
               std::string name);

  // Where an element lies, if it is only loaded, as a number that grows with its address.
  std::optional<int64_t> position(size_t element) const;

  // Neighbours in memory are loaded together, into *packs*. Each has so many places.
  void declare_packs(int places, loop::SourceWriter& out) const;
  // Fills that place of each pack that needs no other value. The axes must be defined.
  void load_packs(const std::string& place, const LaunchShape& shape, loop::SourceWriter& out,
                  bool reads_once = false) const;
  void move_packs(const std::string& from, const std::string& to, loop::SourceWriter& out) const;
  // Asks the cache for the packs.
  void prefetch_packs(const LaunchShape& shape, loop::SourceWriter& out) const;
  // Whether all packs are of weights, which the program does not change.
  bool loads_only_weights() const;
  // Gives each pair of elements as a word of this 16-bit type.
  std::vector<std::string> write_pairs(const std::vector<std::array<size_t, 2>>& pairs, DType dtype,
                                       const std::string& place, const LaunchShape& shape,
                                       loop::SourceWriter& out) const;

 private:
  struct Pack {
    int first;  // the load at its start
    int bytes;
  };

  // An integer that is some bits of a pack, plus a constant.
  struct Field {
    size_t pack;
    int shift;
    int bits;
    bool is_signed;
    int64_t offset = 0;
    int raised = 0;  // by a shift to the left
  };

  void find_packs();
  void add_packs(const std::map<int64_t, int>& loads);
  std::optional<Field> as_field(int id) const;
  std::optional<Field> loaded(int value) const;
  std::string word_of(const Field& field, const std::string& place) const;
  std::string spell(int id, const Field& field, const std::string& place) const;

  // These give two values as a word, by arithmetic on pairs. They give nothing unless that is
  // exact.
  struct Pairing {
    DType dtype;
    const std::string& place;
  };
  std::optional<std::string> field_pair(int low, int high, Pairing how) const;
  std::optional<std::string> exact_pair(int low, int high, Pairing how) const;
  std::optional<std::string> rounded_pair(int low, int high, Pairing how) const;

  loop::Kernel unit_;
  std::string name_;
  std::vector<int> elements_;
  std::vector<int> needed_;
  std::vector<Pack> packs_;
  std::map<int, Field> fields_;  // by instruction
};

}  // namespace kiln::cuda
