// For prioritized slices, when much of the mass lies on episodes that are too short to give one.
#pragma once

#include <utility>
#include <vector>

#include "core/random.h"
#include "core/tree.h"

namespace rb {

// One reader's view of the masses, less those of the rows that it has found to start no slice.
// Only the sums of blocks of slots are its own. A block is summed again when its node in the shared
// tree has changed, and draws within a block go by the shared leaves.
class Remainder {
 public:
  Remainder(const Ring& ring, const Tree& tree)
      : floor_(ring.floor()),
        era_(ring.control->mark_updates.load()),
        cursor_(cursor_of(ring)),
        depth_(std::min<size_t>(2, tree.depth() - 1)),
        block_slots_(Tree::kFanout << 3 * depth_),
        excluded_(ring.capacity),
        blocks_((ring.capacity + block_slots_ - 1) / block_slots_),
        totals_(blocks_.size()) {}

  // A clear or a rewritten end flag may have changed any episode.
  bool outdated(const Ring& ring) const {
    return floor_ != ring.floor() || era_ != ring.control->mark_updates.load();
  }

  // Takes in what has changed since the last call.
  void catch_up(const Ring& ring, const Tree& tree) {
    for (const u64 slot : for_now_) mark(slot, false);
    for_now_.clear();
    const i64 cursor = cursor_of(ring);
    for (i64 id = std::max<i64>(cursor_, cursor - ring.capacity); id < cursor; ++id) {
      mark(ring.slot_of(id), false);
    }
    cursor_ = cursor;
    // Mass that moves between an excluded row and another may leave their node as it was.
    for (int i = 0; i < 4; ++i) touch(turn_++ % blocks_.size());
    for (u64 block = 0; block < blocks_.size(); ++block) {
      const Tree::Node node = tree.node(depth_, block);
      if (!(node == blocks_[block].node)) blocks_[block].node = node, touch(block);
    }
  }

  // An episode that may yet grow is left out of this call alone. Returns whether any row is news.
  bool exclude(const Ring& ring, std::span<const Seen> rows, bool for_good) {
    bool news = false;
    for (const Seen& row : rows) {
      news |= mark(row.slot, true);
      if (!for_good || row.id < cursor_ - i64(ring.capacity)) for_now_.push_back(row.slot);
    }
    return news;
  }

  // False if no mass remains.
  bool draw(const Tree& tree, Random& random, std::span<Draw> draws) {
    if (std::exchange(stale_, false)) add_up(tree);
    if (!(totals_.back() > 0)) return false;
    for (Draw& draw : draws) {
      const auto found =
          std::upper_bound(totals_.begin(), totals_.end() - 1, random.fraction() * totals_.back());
      const u64 block = found - totals_.begin();
      double point = random.fraction() * blocks_[block].sum;
      draw = {block * block_slots_, 0};
      for (u64 slot = draw.slot; slot < end_of(block); ++slot) {
        const u64 word = tree.leaf_at(slot).load(kRelaxed);
        if (excluded_[slot] || (point -= leaf::mass(word)) >= 0) continue;
        draw = {slot, word};
        break;
      }
    }
    return true;
  }

 private:
  struct Block {
    Tree::Node node{};  // As it was before `sum` was made.
    double sum = 0;
    bool stale = true;
  };

  static i64 cursor_of(const Ring& ring) { return ring.control->cursor.load() & kIdMask; }
  u64 end_of(u64 block) const { return std::min((block + 1) * block_slots_, excluded_.size()); }
  void touch(u64 block) { blocks_[block].stale = stale_ = true; }

  bool mark(u64 slot, bool excluded) {
    if (excluded_[slot] == excluded) return false;
    excluded_[slot] = excluded;
    return touch(slot / block_slots_), true;
  }

  void add_up(const Tree& tree) {
    double total = 0;
    for (u64 number = 0; number < blocks_.size(); ++number) {
      if (Block& block = blocks_[number]; std::exchange(block.stale, false)) {
        block.sum = 0;
        for (u64 slot = number * block_slots_; slot < end_of(number); ++slot) {
          if (!excluded_[slot]) block.sum += leaf::mass(tree.leaf_at(slot).load(kRelaxed));
        }
      }
      totals_[number] = total += blocks_[number].sum;
    }
  }

  const i64 floor_, era_;
  i64 cursor_;
  const size_t depth_;
  const u64 block_slots_;
  std::vector<bool> excluded_;
  std::vector<u64> for_now_;
  std::vector<Block> blocks_;
  std::vector<double> totals_;  // Running.
  u64 turn_ = 0;
  bool stale_ = true;
};

}  // namespace rb
