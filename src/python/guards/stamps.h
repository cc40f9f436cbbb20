// A shallow copy of the objects that a walk has seen. It tells quickly that none has changed, or
// else what has. The walk keeps them, and all that they held, alive.
#pragma once

#include <functional>
#include <span>

#include "python/guards/types.h"

namespace kiln::python::guards {

using Items = std::vector<std::pair<PyObject*, PyObject*>>;

struct Change {
  int path;
  // A dict, a list or a cell, if writing `old` to it would undo the change; a tensor; or an object
  // whose contents were `old`, with Ellipsis as the key.
  nb::handle container;
  nb::object key;    // in a dict
  nb::object old;    // null if there was nothing
  nb::handle owner;  // of a dict of attributes
};

// Each stamp is given the walk's number for the path that leads to its object.
class Stamps {
 public:
  explicit Stamps(const Types& types) : types_(types) {}

  // The word at this position of the object.
  void add_field(PyObject* object, int position, int path);
  // `dict_word` is as in the object's rule.
  void add_attributes(PyObject* object, PyObject* dict, int dict_word, int path);
  void add_cell(PyObject* cell, PyObject* content, int path);
  // Any value will do where `items` has null. `owner` is set if they are its attributes.
  void add_dict(PyObject* dict, const Items& items, PyObject* owner, int path);
  // Null for an entry that is absent.
  void add_entry(PyObject* dict, PyObject* key, PyObject* value, PyObject* owner, int path);
  void add_list(PyObject* list, const std::vector<PyObject*>& items, int path);
  // The number of the next key or item. A dict's keys and values take turns.
  size_t item_count() const { return items_.size(); }
  void replace_item(size_t number, PyObject* value) { items_[number] = value; }
  // What `getter` gives for the object. That changes only with the object's words at `fields`, if
  // there are any, or only with the dict `source`, if there is one.
  void add_contents(PyObject* object, PyObject* getter, PyObject* contents,
                    std::span<const int> fields, PyObject* source, int path);
  void add_tensor(PyObject* tensor, std::span<const int64_t> tokens, int path);

  // May also say no where only an equal value has replaced another.
  bool hold();

  struct Judge {
    std::function<bool(PyObject* a, PyObject* b)> are_alike;
    std::function<bool(PyObject* owner, PyObject* name)> is_read;
  };
  std::vector<Change> changes(const Judge& judge) const;

 private:
  struct Word {
    const intptr_t* at;
    intptr_t value;

    bool holds() const { return at != nullptr && *at == value; }
  };
  struct Range {
    PyObject* object;
    uint32_t begin;
    uint32_t end;
    int path;
  };
  struct Dict {
    Range range;  // of keys and values in turn
    PyObject* owner;
    bool is_one_entry;
  };
  struct Held {
    PyObject* object;
    PyObject* held;
    int path;
  };
  struct Contents {
    Held held;
    PyObject* getter;
    Word version;
  };
  struct Tensor {
    PyObject* object;
    Tokens tokens;
    int path;
  };

  Word version_of(PyObject* dict) const;
  bool has_items(const Dict& dict) const;
  bool has_items(const Range& list) const;
  bool have_tokens(std::span<const Tensor> tensors) const;
  // Brings `tensor_words_` up to date. Returns whether it was.
  bool read_tensors();
  void find_changes(const Dict& dict, const Judge& judge, std::vector<Change>& found) const;
  void find_changes(const Range& list, const Judge& judge, std::vector<Change>& found) const;

  const Types& types_;
  std::vector<Word> words_;
  // For each word, its path; or -1 where another stamp can say more about it.
  std::vector<int> word_paths_;
  std::vector<Held> attributes_;
  std::vector<Held> cells_;
  std::vector<Dict> dicts_;
  // Apart from the dicts, since most checks read nothing else of them.
  std::vector<Word> dict_versions_;
  std::vector<Range> lists_;
  std::vector<PyObject*> items_;
  std::vector<Contents> contents_;
  std::vector<Contents> empty_sets_;
  std::vector<Contents> contents_of_fields_;
  // Tensors whose fields can be read, with the words that those held; and the others.
  std::vector<Tensor> readable_;
  std::vector<intptr_t> tensor_words_;
  std::vector<Tensor> unreadable_;
};

}  // namespace kiln::python::guards
