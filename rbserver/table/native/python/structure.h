// Taking a row's containers apart and putting them together, without a Python loop.
#pragma once

#include <nanobind/nanobind.h>

#include <vector>

#include "python/gil.h"

namespace rb {

namespace nb = nanobind;

class Structure {
 public:
  // `spec` is None for a leaf, or (kind, keys, children) with a kind of "dict", "list" or "tuple".
  explicit Structure(nb::handle spec) {
    if (spec.is_none()) return;
    const nb::str kind = nb::cast<nb::str>(spec[0]);
    kind_ = kind.equal(nb::str("dict")) ? kDict : kind.equal(nb::str("list")) ? kList : kTuple;
    leaves_ = 0;
    const nb::object keys = spec[1], children = spec[2];
    for (size_t i = 0; i < nb::len(children); ++i) {
      PyObject* key = nb::object(keys[i]).release().ptr();
      if (PyUnicode_CheckExact(key)) PyUnicode_InternInPlace(&key);
      keys_.push_back(nb::steal(key));
      leaves_ += children_.emplace_back(nb::object(children[i])).leaves_;
    }
  }

  // The leaves in order, or None unless `tree` has exactly this structure in plain containers.
  // An instance of exactly `tensordict` stands for the dict inside it.
  nb::object flatten(nb::handle tree, nb::handle tensordict) const {
    nb::object leaves = nb::steal(PyList_New(leaves_));
    if (!leaves) throw nb::python_error();
    size_t next = 0;
    return collect(tree.ptr(), tensordict, leaves.ptr(), next) ? leaves : nb::none();
  }

  // Unless `wrap` is None, each dict is replaced by `wrap(dict, shape)`.
  nb::object build(const nb::list& leaves, nb::handle wrap, nb::handle shape) const {
    if (leaves.size() < leaves_) throw nb::value_error("too few leaves");
    size_t next = 0;
    return assemble(leaves, wrap, shape, next);
  }

 private:
  enum Kind { kLeaf, kDict, kList, kTuple };

  bool collect(PyObject* node, nb::handle tensordict, PyObject* leaves, size_t& next) const {
    if (kind_ == kLeaf) {
      PyList_SET_ITEM(leaves, next++, Py_NewRef(node));
      return true;
    }
    nb::object container = nb::borrow(node);
    if (kind_ == kDict && container.type().is(tensordict)) {
      static PyObject* const name = PyUnicode_InternFromString("_tensordict");
      container = nb::getattr(container, name, nb::none());
      node = container.ptr();
      if (!PyDict_Check(node)) return false;
    } else if (kind_ == kDict ? !PyDict_CheckExact(node) && !PyODict_CheckExact(node)
                              : !PyList_CheckExact(node) && !PyTuple_Check(node)) {
      return false;
    }
    for (size_t i = 0;; ++i) {
      const size_t size = kind_ == kDict ? PyDict_GET_SIZE(node) : PySequence_Fast_GET_SIZE(node);
      if (size != children_.size()) return false;
      if (i == size) return true;
      PyObject* child =
          kind_ == kDict ? PyDict_GetItem(node, keys_[i].ptr()) : PySequence_Fast_GET_ITEM(node, i);
      if (!child || !children_[i].collect(child, tensordict, leaves, next)) return false;
    }
  }

  nb::object assemble(const nb::list& leaves, nb::handle wrap, nb::handle shape,
                      size_t& next) const {
    if (kind_ == kLeaf) return leaves[next++];
    if (kind_ == kDict) {
      nb::dict dict;
      for (size_t i = 0; i < children_.size(); ++i) {
        dict[keys_[i]] = children_[i].assemble(leaves, wrap, shape, next);
      }
      return wrap.is_none() ? dict : parking_at_exit([&] { return wrap(dict, shape); });
    }
    nb::list list;
    for (const Structure& child : children_) list.append(child.assemble(leaves, wrap, shape, next));
    if (kind_ == kList) return list;
    return nb::tuple(nb::handle(list));
  }

  Kind kind_ = kLeaf;
  size_t leaves_ = 1;
  std::vector<nb::object> keys_;
  std::vector<Structure> children_;
};

}  // namespace rb
