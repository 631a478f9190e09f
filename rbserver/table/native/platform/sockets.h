// A connected socket, whose transfers never wait.
#pragma once

#include <poll.h>
#include <sys/socket.h>

#include <span>
#include <stdexcept>

#include "platform/os.h"

namespace rb::os {

struct ConnectionEnded : std::runtime_error {
  explicit ConnectionEnded(const char* why = "the connection was lost") : runtime_error(why) {}
};

class Socket {
 public:
  // It has a descriptor of its own.
  explicit Socket(int fd) : fd_(duplicate(fd)) {
    if (fd_ < 0) throw ConnectionEnded("no descriptor is free");
  }
  Socket(const Socket&) = delete;
  ~Socket() { close(); }

  int fd() const { return fd_; }
  void close() {
    if (const int fd = fd_.exchange(-1); fd >= 0) ::close(fd);
  }

  // A turn moves only so much, so that one fast peer cannot keep a server from the others.
  void begin_turn() { turn_left_ = 4 << 20; }
  void end_turn() { turn_left_ = 0; }

  // These two return the bytes moved, which are 0 in place of a wait.
  size_t send(std::span<const char> bytes, bool more_follows) {
    const int flags = MSG_DONTWAIT | MSG_NOSIGNAL | (more_follows ? MSG_MORE : 0);
    return turn_left_ > 0 ? moved(::send(fd_, bytes.data(), bytes.size(), flags)) : 0;
  }
  size_t receive(std::span<char> into) {
    return turn_left_ > 0 ? moved(recv(fd_, into.data(), into.size(), MSG_DONTWAIT)) : 0;
  }

  // False after the timeout, or a signal.
  bool await(bool reading, bool writing, int timeout_ms) const {
    return has(reading * POLLIN | writing * POLLOUT, timeout_ms);
  }
  bool has_ended() const { return has(POLLRDHUP, 0); }

 private:
  bool has(int events, int timeout_ms) const {
    pollfd wanted{fd_, static_cast<short>(events), 0};
    return wanted.fd < 0 || poll(&wanted, 1, timeout_ms) > 0;
  }

  size_t moved(ssize_t count) {
    if (count > 0) return turn_left_ -= count, count;
    if (count < 0 && (errno == EAGAIN || errno == EINTR)) return 0;
    throw ConnectionEnded();
  }

  atomic<int> fd_;
  i64 turn_left_ = 0;
};

}  // namespace rb::os
