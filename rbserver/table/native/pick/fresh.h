// Each new row once, oldest first. A pass's `position` is the next id to look at, less its `floor`.
#pragma once

#include "pick/drawing.h"

namespace rb {

class FreshSampler : public Sampler {
 public:
  static constexpr char kName[] = "fresh";
  using Args = std::tuple<>;

  explicit FreshSampler(Args) {}

  // A call that fails leaves the position as it was. With `one_pass`, it gives what there is.
  Status draw(Call& call, auto& window) {
    const Ring& ring = call.ring;
    const auto lock = call.reader.lock(call.before_long_work);
    const Pass pass = call.reader.pass;
    const i64 floor = ring.floor(), head = ring.head();
    const i64 oldest = std::max<i64>(ring.oldest(), head - ring.capacity);
    const bool goes_on = pass.floor == floor && pass.position <= u64(std::max(head, floor) - floor);
    if (floor != floor_ || starts_.kept.size() > kStreamsKept) starts_.kept.clear(), floor_ = floor;
    starts_.pending.clear();
    window.only_anchors(oldest, head);

    i64 id = std::max<i64>(floor + (goes_on ? pass.position : 0), oldest);
    std::vector<Draw> draws;
    do {
      draws.clear();
      for (u64 anchor; draws.size() < call.left() && id < head; ++id) {
        if (id % kRowsBetweenChecks == 0) call.go_on();
        Fate fate = fate_of(ring, id);
        if (fate == kUnderWay && call.reader.hasty) return kContended;
        if (fate == kUnderWay) fate = await(call, id, head);
        if (fate == kWritten && window.completed_by(ring.slot_of(id), starts_, anchor) &&
            window.matches(anchor)) {
          draws.push_back({anchor, 0});
        }
      }
      if (draws.size() < call.left() && !call.one_pass) return kStarved;
      for (size_t first = 0; first < draws.size(); first += kDrawsAtOnce) {
        const size_t count = std::min(kDrawsAtOnce, draws.size() - first);
        call.filled = fetch(ring, window, std::span(draws).subspan(first, count), call.filled);
        go_on_if_long(call, window);
      }
    } while (call.left() && draws.size());
    for (const auto& [stream, span] : starts_.pending) starts_.kept[stream] = span;
    call.reader.pass = {0, 0, u64(id - floor), floor};
    return kOk;
  }

  void forget(bool after_fork) {
    after_fork ? void(new (&starts_) EpisodeStarts) : starts_.kept.clear();
  }

 private:
  enum Fate { kWritten, kGone, kUnderWay };
  static constexpr size_t kStreamsKept = 1 << 20;

  // Another writer may have raised the head past a row that is not yet published, or not linked.
  Fate fate_of(const Ring& ring, i64 id) const {
    Seen row;
    const bool found = ring.see(ring.slot_of(id), ring.oldest(), row);
    const Fate unsure = id < overdue_ ? kGone : kUnderWay;
    if (row.id < id || (row.id == id && stamp::held(row.stamp))) return unsure;
    if (!found || row.id > id) return kGone;
    if (unsure == kGone || !(row.stamp & stamp::kLinked)) return kWritten;
    const i64 previous = ring.links[row.slot].previous.load(kRelaxed);
    const bool is_open =
        previous >= 0 && ring.links[ring.slot_of(previous)].next == open_end(previous);
    return is_open ? kUnderWay : kWritten;
  }

  // One wait covers every id below `head`: whoever has not written by then is dead or stopped.
  Fate await(const Call& call, i64 id, i64 head) {
    call.before_long_work();
    for (const i64 deadline = os::coarse_clock_ms() + kPatienceMs;; os::yield()) {
      if (os::coarse_clock_ms() >= deadline) overdue_ = head;
      if (const Fate fate = fate_of(call.ring, id); fate != kUnderWay) return fate;
    }
  }

  EpisodeStarts starts_;
  i64 floor_ = 0, overdue_ = 0;
};

}  // namespace rb
