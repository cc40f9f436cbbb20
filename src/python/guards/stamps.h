// Tells quickly that nothing has changed in the objects that a walk has seen. The walk keeps them,
// and all that they held, alive.
#pragma once

#include <span>

#include "python/guards/types.h"

namespace kiln::python::guards {

class Stamps {
 public:
  explicit Stamps(const Types& types) : types_(types) {}

  // The word at this position of the object. At position 0 it never holds.
  void add_field(PyObject* object, int position);
  void add_type(PyObject* object);
  void add_attributes(PyObject* object, PyObject* dict);
  // Any value will do where `items` has null.
  void add_dict(PyObject* dict, const std::vector<std::pair<PyObject*, PyObject*>>& items);
  // Null for an entry that is absent.
  void add_entry(PyObject* dict, PyObject* key, PyObject* value);
  void add_list(PyObject* list);
  void add_contents(PyObject* object, PyObject* getter, PyObject* contents);
  void add_tensor(PyObject* tensor, std::span<const int64_t> tokens);

  bool hold();

 private:
  struct Word {
    const intptr_t* at;
    intptr_t value;
  };
  struct Range {
    PyObject* object;
    uint32_t begin;
    uint32_t end;
  };
  struct Dict {
    Range range;  // of keys and values in turn
    bool is_whole;
    intptr_t version;
  };
  struct Contents {
    PyObject* object;
    PyObject* getter;
    PyObject* expected;
  };

  struct Tensors {
    std::vector<PyObject*> objects;
    Tokens tokens;
  };

  intptr_t version_of(PyObject* dict) const;
  bool has_items(const Dict& dict) const;
  bool has_items(const Range& list) const;
  bool have_tokens(const Tensors& tensors) const;
  // Brings `tensor_words_` up to date. Returns whether it was.
  bool read_tensors();

  const Types& types_;
  bool is_blind_ = false;
  std::vector<Word> words_;
  std::vector<std::pair<PyObject*, PyObject*>> attributes_;
  std::vector<Dict> dicts_;
  std::vector<Range> lists_;
  std::vector<PyObject*> items_;
  std::vector<Contents> contents_;
  // Tensors whose fields can be read, with the words that those held; and the others.
  Tensors readable_;
  std::vector<intptr_t> tensor_words_;
  Tensors unreadable_;
};

}  // namespace kiln::python::guards
