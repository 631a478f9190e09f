// Mapped memory, as a Python buffer. Python's own mmap cannot choose an address, and huge pages
// need one that is aligned.
#pragma once

#include "platform/os.h"
#include "python/arrays.h"

namespace rb {

class Mapping {
 public:
  // `fd` is -1 for private zeros. `coherent` says that writing to the file is as good as storing.
  Mapping(size_t size, int fd, bool in_memory, bool coherent)
      : start_(os::map(size, fd, in_memory)), size_(size) {
    if (!start_) {
      PyErr_SetFromErrno(PyExc_OSError);
      throw nb::python_error();
    }
    if (coherent) fd_ = os::duplicate(fd);
  }
  Mapping(const Mapping&) = delete;
  ~Mapping() { os::unmap(start_, size_, fd_); }

  // False if the system cannot give a huge page there.
  bool make_huge(size_t offset) const {
    return offset < size_ && size_ - offset >= os::kHugePage && os::make_huge(start_ + offset);
  }

  static int lend(PyObject* self, Py_buffer* view, int flags) {
    if (!nb::inst_ready(self)) return PyErr_SetString(PyExc_BufferError, "not mapped"), -1;
    const Mapping& mapping = *nb::inst_ptr<Mapping>(self);
    return PyBuffer_FillInfo(view, self, mapping.start_, mapping.size_, 0, flags);
  }

  // It is valid while `view`, a memoryview, is held.
  static os::MappedFile file_behind(nb::handle view) {
    const nb::object source = nb::getattr(view, "obj", nb::none());
    if (!nb::isinstance<Mapping>(source)) return {};
    const Mapping& mapping = nb::cast<const Mapping&>(source);
    return {mapping.fd_, mapping.start_};
  }

 private:
  char* start_;
  size_t size_;
  int fd_ = -1;
};

}  // namespace rb
