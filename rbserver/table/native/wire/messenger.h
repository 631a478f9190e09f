// Messages on a direct connection: a u32 count of frames, a u64 length for each, and their bytes.
#pragma once

#include <deque>
#include <optional>
#include <utility>
#include <vector>

#include "storage/pool.h"
#include "wire/tls.h"

namespace rb {

struct Frame {
  struct GiveBack {
    void operator()(pool::Block* block) const { pool::give_back(&block->owned); }
  };
  explicit Frame(size_t bytes) : block(pool::take(bytes)) {}
  Frame(Frame&&) = default;
  std::span<char> bytes() const { return {block->data(), block->bytes}; }

  std::unique_ptr<pool::Block, GiveBack> block;
};

// For one thread at a time. Nothing here waits, and after an exception it is of no more use.
class Messenger {
 public:
  static constexpr size_t kSmallestLent = 32 << 10;

  // An empty key is none. A longer message than the limits allow ends the connection.
  Messenger(int fd, std::string key, bool is_server, u32 most_frames, u64 most_bytes)
      : socket(fd), most_frames_(most_frames), most_bytes_(most_bytes) {
    if (!key.empty()) tls_.emplace(socket, std::move(key), is_server);
  }

  bool shake_hands() { return socket.begin_turn(), !tls_ || tls_->shake_hands(); }

  // Frames of `kSmallestLent` or more must stay as they are until `parts_sent` reaches the result.
  u64 queue(std::span<const std::span<const char>> frames) {
    const auto copy = [&](const void* start, size_t bytes) {
      if (unsent_.empty() || unsent_.back().lent.size()) unsent_.emplace_back();
      unsent_.back().copied.append(static_cast<const char*>(start), bytes);
    };
    const u32 count = frames.size();
    copy(&count, sizeof count);
    for (const auto& frame : frames) {
      const u64 bytes = frame.size();
      copy(&bytes, sizeof bytes);
    }
    for (const auto& frame : frames) {
      if (frame.size() >= kSmallestLent) {
        unsent_.push_back({{}, frame});
      } else if (frame.size()) {
        copy(frame.data(), frame.size());
      }
    }
    return parts_sent_ + unsent_.size();
  }

  u64 parts_sent() const { return parts_sent_; }

  // Whether all that was queued has gone to the socket.
  bool push() {
    for (socket.begin_turn(); !unsent_.empty(); unsent_.pop_front(), ++parts_sent_, sent_ = 0) {
      const auto& [copied, lent] = unsent_.front();
      const std::span<const char> bytes = lent.size() ? lent : std::span(copied);
      for (size_t count; sent_ < bytes.size(); sent_ += count) {
        const auto rest = bytes.subspan(sent_);
        if (!(count = tls_ ? tls_->write(rest) : socket.send(rest, unsent_.size() > 1)))
          return false;
      }
    }
    return !tls_ || tls_->flush();
  }

  // The next message's frames, or none until it is whole.
  std::vector<Frame> pull(bool from_socket) {
    for (from_socket ? socket.begin_turn() : socket.end_turn();;) {
      for (size_t count; !wanted_.empty(); wanted_ = wanted_.subspan(count)) {
        if (!(count = read(wanted_))) return {};
      }
      if (sizes_.empty()) {
        if (!count_ || count_ > most_frames_) throw too_long();
        sizes_.resize(count_);
        wanted_ = {reinterpret_cast<char*>(sizes_.data()), count_ * sizeof(u64)};
      } else if (frames_.size() < count_) {
        if (frames_.empty()) check_sizes();
        wanted_ = frames_.emplace_back(sizes_[frames_.size()]).bytes();
      } else {
        sizes_.clear(), wanted_ = count_bytes();
        return std::exchange(frames_, {});
      }
    }
  }

  // Whether bytes have been read ahead, of which the socket will give no sign.
  bool has_more() const { return tls_ ? tls_->has_more() : !ahead_.empty(); }
  size_t awaited_bytes() const { return wanted_.size(); }

  os::Socket socket;

 private:
  static constexpr size_t kAheadBytes = 16 << 10;

  struct Part {  // It has one or the other.
    std::string copied;
    std::span<const char> lent;
  };

  static os::ConnectionEnded too_long() { return os::ConnectionEnded("a message is too long"); }
  std::span<char> count_bytes() { return {reinterpret_cast<char*>(&count_), sizeof count_}; }

  void check_sizes() const {
    for (u64 left = most_bytes_; const u64 size : sizes_) {
      if (size > left) throw too_long();
      left -= size;
    }
  }

  size_t read(std::span<char> into) {
    if (tls_) return tls_->read(into);
    if (ahead_.empty() && into.size() >= kAheadBytes) return socket.receive(into);
    if (ahead_.empty()) ahead_ = {buffer_, socket.receive(buffer_)};
    const size_t count = std::min(into.size(), ahead_.size());
    std::copy_n(ahead_.data(), count, into.data());
    return ahead_ = ahead_.subspan(count), count;
  }

  const u32 most_frames_;
  const u64 most_bytes_;
  std::optional<Tls> tls_;
  std::deque<Part> unsent_;
  size_t sent_ = 0;  // Of the first part.
  u64 parts_sent_ = 0;
  u32 count_ = 0;
  std::vector<u64> sizes_;
  std::vector<Frame> frames_;
  std::span<char> wanted_ = count_bytes(), ahead_;
  char buffer_[kAheadBytes];
};

}  // namespace rb
