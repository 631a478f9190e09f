// The shared priority tree: sums to draw by, and minima for importance weights. It has no lock.
//
// A leaf is one word, {lap tag, float32 mass}; the tag ties the mass to one row of its slot.
// Parents are recomputed from their children, never adjusted, and are exact once writers rest.
#pragma once

#include <bit>
#include <cfloat>
#include <cmath>
#include <span>

#include "core/lanes.h"
#include "core/power.h"
#include "core/ring.h"

namespace rb {

namespace leaf {
inline u64 make(u32 tag, float mass) { return u64{tag} << 32 | std::bit_cast<u32>(mass); }
inline u32 tag(u64 leaf) { return leaf >> 32; }
inline float mass(u64 leaf) { return std::bit_cast<float>(static_cast<u32>(leaf)); }
}  // namespace leaf

// A slot that a sampler picked and, for a prioritized one, the leaf that it was picked by.
struct Draw {
  u64 slot;
  u64 leaf;
};

class Tree {
 public:
  static constexpr u64 kFanout = 8;

  struct Node {
    double sum;
    u32 least;
    bool operator==(const Node&) const = default;
  };

  // The leaves, then each level's sums, then each level's minima, all padded to whole groups.
  static size_t bytes_for(u64 capacity) {
    size_t bytes = padded(capacity) * sizeof(u64);
    do {
      capacity = padded(capacity) / kFanout;
      bytes += padded(capacity) * (sizeof(double) + sizeof(u32));
    } while (capacity > 1);
    return bytes;
  }

  Tree(const Ring& ring, char* memory, double alpha, double eps)
      : ring_(ring), leaves_(reinterpret_cast<atomic<u64>*>(memory)), alpha_(alpha), eps_(eps) {
    u64 count = ring.capacity;
    memory += padded(count) * sizeof(u64);
    do {
      count = padded(count) / kFanout;
      levels_.push_back({reinterpret_cast<atomic<double>*>(memory), nullptr, count});
      memory += padded(count) * sizeof(double);
    } while (count > 1);
    for (Level& level : levels_) {
      level.least = reinterpret_cast<atomic<u32>*>(memory);
      memory += padded(level.count) * sizeof(u32);
    }
  }

  // Marks this client as changing the tree, so that its death is followed by a repair.
  class Change {
   public:
    explicit Change(const Tree& tree) : state_(tree.own_state()) { state_.fetch_add(1); }
    ~Change() { state_.fetch_sub(1); }
    Change(const Change&) = delete;

   private:
    atomic<u64>& state_;
  };

  // False if a priority is negative, not finite, or too large for a float32 mass.
  bool masses_of(std::span<const double> priorities, float* masses) const {
    for (size_t first = 0; first < priorities.size(); first += kRound) {
      const size_t count = std::min(kRound, priorities.size() - first);
      double powers[kRound];
      for (size_t i = 0; i < count; ++i) {
        powers[i] = priorities[first + i] + eps_;
        if (!(priorities[first + i] >= 0 && powers[i] <= DBL_MAX)) return false;
      }
      raise_all({powers, count}, alpha_);
      for (size_t i = 0; i < count; ++i) {
        if (powers[i] > FLT_MAX) return false;
        const bool positive = priorities[first + i] + eps_ > 0;
        masses[first + i] = std::max<float>(positive ? FLT_MIN : 0, powers[i]);
      }
    }
    return true;
  }

  // NaN for a priority that `masses_of` refuses.
  float mass_of(double priority) const {
    float mass;
    return masses_of({&priority, 1}, &mass) ? mass : NAN;
  }

  bool has_exponent(double alpha, double eps) const { return alpha == alpha_ && eps == eps_; }

  double max_priority() const {
    const u64 word = ring_.control->max_priority.load(kRelaxed);
    return word ? std::bit_cast<double>(word - 1) : 1.0;
  }

  // Non-negative doubles order as their bits do.
  void note_priority(double priority) const {
    raise_to(ring_.control->max_priority, std::bit_cast<u64>(std::fabs(priority)) + 1);
  }

  u32 tag_of(i64 id) const { return static_cast<u64>(id) / ring_.capacity + 1; }
  bool is_tag_of(u32 tag, const Seen& row) const {  // Mostly without a division.
    return u32(tag - 1) * ring_.capacity + row.slot == u64(row.id) || tag == tag_of(row.id);
  }
  atomic<u64>& leaf_at(u64 slot) const { return leaves_[slot]; }
  size_t depth() const { return levels_.size(); }
  Node node(size_t depth, u64 index) const {
    return {levels_[depth].sums[index].load(kAcquire), levels_[depth].least[index].load(kRelaxed)};
  }
  double total() const { return levels_.back().sums[0].load(kRelaxed); }
  float least_mass() const { return std::bit_cast<float>(levels_.back().least[0].load(kRelaxed)); }

  // Sets a mass, unless the slot has passed to another row than `tag`'s.
  bool set_if_tagged(u64 slot, u32 tag, float mass) const {
    u64 seen = leaves_[slot].load(kRelaxed);
    while (leaf::tag(seen) == tag) {
      RB_STEP("about to update");
      if (leaves_[slot].compare_exchange_weak(seen, leaf::make(tag, mass))) return true;
    }
    return false;
  }

  [[gnu::always_inline]] void prefetch_path(u64 slot) const {
    __builtin_prefetch(&leaves_[slot], 1);
    for (size_t depth = 0; depth < std::min<size_t>(levels_.size(), 2); ++depth) {
      slot /= kFanout;
      __builtin_prefetch(&levels_[depth].sums[slot], 1);
      __builtin_prefetch(&levels_[depth].least[slot], 1);
    }
  }

  // Brings the ancestors of `nodes` (slots, on entry) up to date. The caller holds a Change.
  void propagate(std::vector<u64>& nodes) const {
    for (size_t depth = 0; depth < levels_.size(); ++depth) {
      if (nodes.size() >= levels_[depth].count) return rebuild_from(depth);
      size_t count = 0;
      for (u64 last = ~u64{0}; const u64 child : nodes) {
        if (child / kFanout != last) nodes[count++] = last = child / kFanout;
      }
      nodes.resize(count);
      settle(depth, nodes.size(), [each = nodes.data()](size_t i) { return each[i]; });
    }
  }

  // Finds the leaf at each point of the running total. While the tree changes, a parent may
  // promise more than its children hold. A point in that excess gets no mass, and is drawn again.
  void descend(std::span<double> points, Draw* draws) const {
    using namespace lanes;
    const double rounding = total() * 0x1p-46;
    for (size_t i = 0; i < points.size(); ++i) draws[i].slot = 0;
    for (size_t depth = levels_.size() - 1; depth-- > 0;) {
      const Level level = levels_[depth];
      const void* below = depth ? static_cast<void*>(levels_[depth - 1].sums) : leaves_;
      const auto of_node = [&](u64 node) {
        return starts_of(load<Group>(&level.sums[node * kFanout]));
      };
      const auto step = [&](size_t i, const Group& group) {
        const u64 slot =
            std::min(draws[i].slot * kFanout + pick(points[i], group), level.count - 1);
        __builtin_prefetch(static_cast<const u64*>(below) + slot * kFanout);
        draws[i].slot = slot;
      };
      if (const u64 nodes = levels_[depth + 1].count; nodes <= std::min(kRound, points.size())) {
        Group starts[kRound];  // Near the root, many points share each node.
        for (u64 node = 0; node < nodes; ++node) starts[node] = of_node(node);
        for (size_t i = 0; i < points.size(); ++i) step(i, starts[draws[i].slot]);
      } else {
        for (size_t i = 0; i < points.size(); ++i) step(i, of_node(draws[i].slot));
      }
    }
    for (size_t i = 0; i < points.size(); ++i) {
      const u64 first = draws[i].slot * kFanout;
      const auto [low, high] = masses(&leaves_[first]);
      const u64 child = pick(points[i], starts_of(widen(low, high)));
      const u64 slot = std::min(first + child, ring_.capacity - 1);
      const u64 word = leaves_[slot].load(kRelaxed);
      draws[i] = {slot, points[i] <= leaf::mass(word) + rounding ? word : 0};
      if (!ring_.is_backed(slot)) draws[i] = {0, 0};  // A parent lags, or nothing has any mass.
    }
  }

  // Takes the mass off a slot that a draw found dead: cleared, or held by a dead writer.
  void mend(u64 slot) const {
    const Change change(*this);
    if (!drop_if_dead(slot, true)) return;
    std::vector<u64> nodes{slot};
    propagate(nodes);
  }

  // Takes the mass off cleared rows and recomputes every parent. The caller holds a Change.
  void rebuild() const {
    for (u64 slot = 0; slot < ring_.capacity; ++slot) drop_if_dead(slot, false);
    rebuild_from(0);
  }

  // Repairs after the last holder of this client's number, who left `changes` unfinished.
  void repair_inherited(u32 changes) const {
    rebuild();
    own_state().fetch_sub(changes);
  }

  // Repairs after clients that died while changing the tree.
  void repair_after_dead(const auto& before_long_work) const {
    const u64 used = std::min(ring_.control->clients_used.load(), kMaxClients);
    for (u64 number = 0; number < used; ++number) {
      atomic<u64>& state = ring_.clients[number].state;
      u64 seen = state.load();
      if (static_cast<u32>(seen) == 0 || !ring_.number_is_free(number)) continue;
      before_long_work();
      const Change change(*this);  // First, so that the debt is never nobody's.
      if (state.compare_exchange_strong(seen, seen >> 32 << 32)) rebuild();
    }
  }

 private:
  static constexpr size_t kRound = 64;

  struct Level {
    atomic<double>* sums;
    atomic<u32>* least;  // The bits of the smallest positive mass below; 0 if there is none.
    u64 count;
  };

  static u64 padded(u64 count) { return (count + kFanout - 1) / kFanout * kFanout; }

  atomic<u64>& own_state() const { return ring_.clients[stamp::client(ring_.owner)].state; }

  static Node compute(const atomic<u64>* leaves, u64 node) {
    const auto [low, high] = lanes::masses(&leaves[node * kFanout]);
    return {lanes::sum(lanes::widen(low, high)), lanes::least_positive(low, high)};
  }

  static Node compute(const Level& below, u64 node) {
    using namespace lanes;
    const atomic<u32>* least = &below.least[node * kFanout];
    return {sum(load<Group>(&below.sums[node * kFanout])),
            least_positive(load<Floats>(least), load<Floats>(least + 4))};
  }

  // Stores parents until a whole round finds them right. One store is not enough: it may be
  // computed from children that a racing client has since changed, and land after that client's.
  // Rounds are short, or other clients' changes would keep a long one from ever finding rest.
  template <class NodeAt>
  void settle(size_t depth, size_t count, NodeAt node_at) const {
    for (size_t first = 0; first < count; first += kRound) {
      const size_t end = std::min(first + kRound, count);
      depth ? settle_round(levels_[depth], levels_[depth - 1], first, end, node_at)
            : settle_round(levels_[0], leaves_, first, end, node_at);
    }
  }

  static void settle_round(Level level, auto children, size_t first, size_t end, auto node_at) {
    for (bool stored = true; stored;) {
      stored = false;
      std::atomic_thread_fence(std::memory_order_seq_cst);  // Earlier stores precede these loads.
      for (size_t i = first; i < end; ++i) {
        const u64 node = node_at(i);
        const Node fresh = compute(children, node);
        const double sum = level.sums[node].load(kRelaxed);
        if (std::bit_cast<u64>(sum) == std::bit_cast<u64>(fresh.sum) &&
            level.least[node].load(kRelaxed) == fresh.least) {
          continue;
        }
        RB_STEP("parent computed");
        level.sums[node].store(fresh.sum, kRelaxed);
        level.least[node].store(fresh.least, kRelaxed);
        RB_STEP("parent stored");
        stored = true;
      }
    }
  }

  void rebuild_from(size_t depth) const {
    for (; depth < levels_.size(); ++depth) {
      settle(depth, levels_[depth].count, [](size_t i) { return i; });
    }
  }

  // The leaf is loaded first, so the swap fails if a newer row has come to the slot since.
  bool drop_if_dead(u64 slot, bool probe_holder) const {
    u64 seen = leaves_[slot].load(kAcquire);
    if (static_cast<u32>(seen) == 0) return false;
    const u64 floor = ring_.floor(), cursor = ring_.control->cursor.load() & kIdMask;
    const u32 laps_ago = tag_of(cursor) - leaf::tag(seen);
    bool dead = laps_ago > (cursor - floor) / ring_.capacity;
    if (!dead && probe_holder) {
      const u64 now = ring_.at(slot).stamp.load(kAcquire);
      dead = stamp::held(now) && ring_.holder_is_dead(now) &&
             ring_.at(slot).stamp.load() == now;  // Or else it published, and then left.
      const i64 id = (ring_.at(slot).id_plus_one.load(kRelaxed) & kIdMask) - 1;
      dead |= id >= 0 && id < ring_.evicted() && leaf::tag(seen) == tag_of(id);
    }
    return dead && leaves_[slot].compare_exchange_strong(seen, 0);
  }

  const Ring& ring_;
  atomic<u64>* leaves_;
  std::vector<Level> levels_;  // The parents, lowest first.
  double alpha_, eps_;
};

}  // namespace rb
