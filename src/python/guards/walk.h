// Turns what can be reached from some objects into tokens.
#pragma once

#include <optional>

#include "python/guards/stamps.h"

namespace kiln::python::guards {

// For each token: whether any value will do, and whether a value starts there that calls replace.
enum Mark : uint8_t { kOpen = 1, kVolatile = 2 };
using Marks = std::vector<uint8_t>;

// What the code of a call can read. A container's items are always among that.
struct Reads {
  // The names of attributes, and the code of the functions whose closures and defaults count. If
  // this is null, everything is read, up to the modules of torch.nn.
  nb::handle names;
  // The objects whose every attribute is read: by id, or else by position among the walk's objects.
  nb::handle whole_ids;
  const std::vector<bool>* whole_positions = nullptr;
  bool weak_references_come_last = false;
  bool notes_spots = false;
  const Marks* marks = nullptr;
  // What the holders that a call has changed held before, by id: the items, and other contents.
  nb::handle old_items;
  nb::handle old_contents;
};

class Walk {
 public:
  static constexpr int kStart = -1;

  struct Key {
    PyObject* name;  // null for an item of a sequence
    Py_ssize_t index = 0;
    bool is_attribute = false;
    PyObject* holder = nullptr;  // a dict, a list, a tuple or a cell
    bool is_hidden = false;      // since it would mean nothing to the user
    int parent = kStart;
    uint64_t root = 0;  // tells apart the paths that start with the same key
    size_t first_token = 0;
  };

  // A number with its token, or a tensor with those of its sizes and strides. A log, an
  // lru_cache and a tensor that has been seen before have none.
  struct Spot {
    int path;
    PyObject* value;
    size_t begin;
    size_t count;
  };

  // Of arguments: it reads everything, and makes no stamps.
  explicit Walk(Types& types) : types_(types) {}
  // Of state. It notes where its tokens first differ from `expected`, until it is finished.
  Walk(Types& types, const Reads& reads, const Tokens* expected);
  Walk(Walk&&) = default;
  virtual ~Walk() = default;

  void visit(PyObject* object);
  // `given` is a tuple or a list.
  void visit_arguments(PyObject* given, PyObject* named);
  // One that has no holder.
  void visit_root(PyObject* object, uint64_t root);
  // Its items, as far as its form gives it any.
  void visit_inside(PyObject* object, const Rule& rule);
  // Of a value that is not `is_opened`, only the identity counts.
  void visit_entry(PyObject* dict, PyObject* name, bool is_opened = true,
                   PyObject* owner = nullptr);

  // Ends a walk of state, with what weak references lead to.
  void finish();

  // Takes in the values that are now in its volatile slots. Returns false if that takes a walk, or
  // if they are new and it may not change.
  bool refresh(const Tokens& expected, const Marks& marks, bool may_change);

  const Key& key(int path) const { return keys_[path]; }
  size_t key_count() const { return keys_.size(); }
  const Tokens& tokens() const { return tokens_; }
  // A hash of the tokens but for numbers and sizes.
  uint64_t family() const { return family_; }
  // The position of an object among `objects`, or -1.
  int position_of(PyObject* object) const;
  const std::vector<bool>& whole_positions() const { return is_whole_; }
  Stamps& stamps() { return *stamps_; }
  // What is no longer as this walk found it: the keys that lead there, and the rest of a Change.
  nb::list changes(nb::handle absent);
  virtual int traverse(visitproc visit, void* arg) const;

  // Those that have an identity, in the order that they were first reached.
  nb::list objects;
  // What the tokens hold the addresses of.
  nb::list anchors;
  // The modules of torch.nn that it stopped at.
  nb::list roots;
  // The keys that lead to the first difference, each with whether it names an attribute.
  nb::object difference = nb::none();
  std::vector<Spot> spots;
  // Whether it met a tensor that is not plain memory.
  bool has_unusual_tensor = false;
  // Whether it holds an object that the state holds only weakly, and so must not be kept for long.
  bool holds_weak_referent = false;

 protected:
  // What counts in place of an object that a holder has.
  virtual PyObject* original_of(PyObject* object) { return object; }
  // Gives the tuple whose items are walked for this one.
  virtual PyObject* items_for(PyObject* tuple) { return tuple; }
  // Told of each attribute of `holder`, a dict, and of the code of each function, that is not read.
  virtual void on_unread(PyObject* /*key*/, PyObject* /*holder*/, PyObject* /*owner*/) {}
  // Told of each arrival at an object whose rule says so. The name is null for an item.
  virtual void on_reported(PyObject* /*object*/, PyObject* /*name*/) {}

  void visit_closure_and_defaults(PyObject* function);
  bool is_read(PyObject* owner, PyObject* name);
  nb::list keys_to(int path) const;
  static nb::object dict_of(PyObject* object);

  Types& types_;
  Reads reads_;
  int path_ = kStart;  // to the object that is being visited
  std::vector<bool> is_whole_;
  nb::object kept_;

 private:
  // An item of a dict or a list that has no stamps of its own.
  struct VolatileSlot {
    PyObject* holder;
    PyObject* name;
    Py_ssize_t index;
    size_t stamp;
    nb::object value;
    int position;  // of a tensor among the objects
    size_t token = 0;
    bool is_shared = false;  // something else holds that tensor too
  };

  // A float's bits, or an integer that fits.
  static std::optional<int64_t> number_token(PyObject* object);
  bool can_be_volatile(PyObject* value);
  void visit_item(PyObject* value, const Key& key, size_t stamp);
  bool replace(VolatileSlot& slot, PyObject* value, const Tokens& expected, const Marks& marks);
  bool takes_stamps(PyObject* object) const { return stamps_ && object != volatile_value_; }
  static PyObject* as_found(nb::handle old, PyObject* holder, PyObject* present);
  void note_spot(PyObject* value, size_t count);

  void emit(int64_t token, bool shapes_family = true);
  void emit_identity(PyObject* object, bool shapes_family = true);
  PyObject* keep(nb::handle object);
  bool visit_value(PyObject* object);
  bool is_first_visit(PyObject* object);
  void visit_child(PyObject* child, Key key);

  void visit_attributes(PyObject* object, const Rule& rule);
  void visit_contents(PyObject* object, PyObject* getter, const Rule& rule);
  void visit_sequence(PyObject* sequence, bool is_list);
  void visit_dict(PyObject* dict, PyObject* owner);
  void visit_tensor(PyObject* tensor, const Rule& rule);
  void visit_function(PyObject* function);
  void visit_class(PyObject* type);
  void visit_bases(PyObject* type);
  bool are_alike(PyObject* a, PyObject* b);

  const Tokens* expected_ = nullptr;
  std::optional<Stamps> stamps_;
  Tokens tokens_;
  Tokens tensor_tokens_;  // It is reused from one tensor to the next.
  uint64_t family_ = 0;
  size_t depth_ = 0;
  uint64_t root_ = 0;
  std::vector<Key> keys_;
  std::vector<VolatileSlot> volatile_slots_;
  PyObject* volatile_value_ = nullptr;                      // that is being visited
  std::vector<std::pair<PyObject*, int>> weak_references_;  // with their paths
  std::unordered_map<PyObject*, int> positions_;            // once there are many objects
};

}  // namespace kiln::python::guards
