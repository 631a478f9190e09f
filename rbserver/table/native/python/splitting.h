// Sharing out the places of a batch among shards.
#pragma once

#include <vector>

#include "core/random.h"
#include "python/arrays.h"

namespace rb {

// Gives each of `places` to one of `shares` at random, and returns an int64 array for each.
inline nb::list assign_places(nb::handle places, std::vector<double> shares, u64 seed, u64 stream) {
  View view;
  if (!view_ids(places, view) || shares.empty()) throw nb::value_error("nothing to assign");
  for (size_t i = 1; i < shares.size(); ++i) shares[i] += shares[i - 1];
  Random random(seed, stream);
  std::vector<std::vector<i64>> hands(shares.size());
  for (const i64 place : std::span(reinterpret_cast<const i64*>(view.data), view.elements)) {
    const double point = random.fraction() * shares.back();
    hands[std::upper_bound(shares.begin(), shares.end() - 1, point) - shares.begin()].push_back(
        place);
  }
  const DType int64{kInt64, places.attr("dtype")};
  nb::list arrays;
  for (const std::vector<i64>& hand : hands) {
    const i64 size = hand.size();
    i64* to;
    arrays.append(make_array(false, int64, {&size, 1}, {}, to));
    std::ranges::copy(hand, to);
  }
  return arrays;
}

}  // namespace rb
