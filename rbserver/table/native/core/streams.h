// Where each of one thread's streams has got to. Private to that thread.
#pragma once

#include <array>
#include <unordered_map>

#include "core/ring.h"

namespace rb {

struct Stream {
  i64 id = -1;  // -1 until its first row.
  i64 next_step = 0;
  i64 last_row = kNoRow;
  u64 last_write = 0;
};

// Sets the `next` link of a stream's last row, unless that row has been replaced.
inline void link_forward(const Ring& ring, i64 row, i64 next) {
  if (row == kNoRow || (ring.backing && !ring.is_backed(ring.slot_of(row)))) return;
  i64 open = open_end(row);
  RB_STEP("about to link");
  ring.links[ring.slot_of(row)].next.compare_exchange_strong(open, next, kRelease, kRelaxed);
}

class Streams {
 public:
  // Finds the streams of the envs `ids`, or of envs 0..count-1 if that is null. Refuses ids that
  // repeat, and an unnamed set of envs whose size has changed: either would join different envs.
  bool select(const i64* ids, size_t count, std::vector<Stream*>& selected) {
    if (!ids && unnamed_envs && unnamed_envs != count) return false;
    ++writes_;
    selected.resize(count);
    for (size_t i = 0; i < count; ++i) {
      Stream& stream = by_env[ids ? ids[i] : static_cast<i64>(i)];
      if (stream.last_write == writes_) return false;
      stream.last_write = writes_;
      selected[i] = &stream;
    }
    return true;
  }

  void cut(const Ring& ring, i64 env) {
    const auto found = by_env.find(env);
    if (found == by_env.end()) return;
    link_forward(ring, found->second.last_row, kCut);
    by_env.erase(found);
    ring.control->update_count.fetch_add(1);
  }

  void cut_all(const Ring& ring) {
    for (const auto& [env, stream] : by_env) link_forward(ring, stream.last_row, kCut);
    if (!by_env.empty()) ring.control->update_count.fetch_add(1);
    by_env.clear();
    unnamed_envs = 0;
  }

  // Env, stream id, next step and last row.
  using Tail = std::array<i64, 4>;

  // The tails of the envs `ids`, or of envs 0..count-1 if that is null.
  std::vector<Tail> tails(const i64* ids, size_t count) const {
    std::vector<Tail> found;
    for (size_t i = 0; i < count; ++i) {
      const auto entry = by_env.find(ids ? ids[i] : static_cast<i64>(i));
      if (entry == by_env.end()) continue;
      const Stream& stream = entry->second;
      found.push_back({entry->first, stream.id, stream.next_step, stream.last_row});
    }
    return found;
  }

  void set(const Tail& tail) {
    const auto [env, id, step, row] = tail;
    by_env[env] = {id < 0 ? -1 : id & kIdMask, step & kIdMask, row < 0 ? kNoRow : row & kIdMask};
  }

  size_t unnamed_envs = 0;  // The size of the last write that named no ids.
  std::unordered_map<i64, Stream> by_env;

 private:
  u64 writes_ = 0;
};

}  // namespace rb
