// The binding of Messenger. _native.pyi documents it.
#pragma once

#include <list>

#include "python/arrays.h"
#include "python/gil.h"
#include "wire/messenger.h"

namespace rb {

class HeldMessenger : public Messenger {
 public:
  using Messenger::Messenger;

  bool send(nb::handle header, nb::handle frames) {
    std::list<Memory> held;
    std::vector<std::span<const char>> parts;
    size_t bytes = 0;
    const auto add = [&](nb::handle frame) {
      const Memory& memory = held.emplace_back(frame, 0, 1, PyBUF_SIMPLE);
      bytes += parts.emplace_back(memory.data(), memory.size()).size();
    };
    add(header);
    for (const nb::handle frame : frames) add(frame);
    Lent& lent = lent_.emplace_back(UINT64_MAX, std::move(held));
    lent.first = queue(parts);
    return push_for(bytes);
  }

  bool push_for(size_t bytes) {
    const bool is_done = (LongWork(bytes), push());
    return give_back(), is_done;
  }

  nb::object receive(int wait_ms) {
    if (!shake_hands()) return nb::none();  // With the GIL, so that no fork finds OpenSSL locked.
    std::vector<Frame> frames;
    {
      const LongWork work(wait_ms ? SIZE_MAX : awaited_bytes());
      frames = wait_ms ? pull_within(wait_ms) : pull(true);
    }
    return give_back(), message_of(frames);
  }

  nb::object receive_buffered() {
    std::vector<Frame> frames = has_more() ? pull(false) : std::vector<Frame>();
    return message_of(frames);
  }

 private:
  using Lent = std::pair<u64, std::list<Memory>>;  // Until so many parts are sent.

  void give_back() {
    while (!lent_.empty() && lent_.front().first <= parts_sent()) lent_.pop_front();
  }

  static nb::object message_of(std::vector<Frame>& frames) {
    if (frames.empty()) return nb::none();
    nb::list views;
    for (Frame& frame : std::span(frames).subspan(1)) {
      const nb::object view = nb::steal(PyMemoryView_FromObject(nb::cast(std::move(frame)).ptr()));
      if (!view) throw nb::python_error();
      views.append(view);
    }
    return nb::make_tuple(nb::bytes(frames[0].bytes().data(), frames[0].bytes().size()), views);
  }

  std::vector<Frame> pull_within(int wait_ms) {
    const i64 deadline = os::coarse_clock_ms() + wait_ms;
    for (i64 left = wait_ms; left > 0; left = deadline - os::coarse_clock_ms()) {
      const bool is_sending = !push();
      if (!has_more() && !socket.await(true, is_sending, left)) break;
      if (std::vector<Frame> frames = pull(true); !frames.empty()) return frames;
    }
    return {};
  }

  std::list<Lent> lent_;
};

inline int lend_frame(PyObject* self, Py_buffer* view, int flags) {
  if (!nb::inst_ready(self)) return PyErr_SetString(PyExc_BufferError, "not received"), -1;
  const std::span<char> bytes = nb::inst_ptr<Frame>(self)->bytes();
  return PyBuffer_FillInfo(view, self, bytes.data(), bytes.size(), 0, flags);
}

inline void bind_messenger(nb::module_& module) {
  static const PyType_Slot slots[] = {{Py_bf_getbuffer, reinterpret_cast<void*>(lend_frame)}, {}};
  nb::class_<Frame>(module, "Frame", nb::type_slots(slots));
  nb::exception<os::ConnectionEnded>(module, "ConnectionEnded", PyExc_ConnectionError);
  nb::class_<HeldMessenger>(module, "Messenger")
      .def("__init__",
           [](HeldMessenger* self, int fd, nb::bytes key, bool is_server, u32 frames, u64 bytes) {
             new (self) HeldMessenger(fd, {key.c_str(), key.size()}, is_server, frames, bytes);
           })
      .def("shake_hands", [](HeldMessenger& self) { return self.shake_hands(); })
      .def("send", &HeldMessenger::send)
      .def("push", [](HeldMessenger& self) { return self.push_for(SIZE_MAX); })
      .def("receive", &HeldMessenger::receive)
      .def(
          "await_socket",
          [](HeldMessenger& self, bool writing, int wait_ms) {
            return self.socket.await(!writing, writing, wait_ms);
          },
          nb::call_guard<LongWork>())
      .def("receive_buffered", &HeldMessenger::receive_buffered)
      .def("has_ended", [](const HeldMessenger& self) { return self.socket.has_ended(); })
      .def("fileno", [](const HeldMessenger& self) { return self.socket.fd(); })
      .def("close", [](HeldMessenger& self) { self.socket.close(); });
}

}  // namespace rb
