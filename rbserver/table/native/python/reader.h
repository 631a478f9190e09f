// Every kind of sampler and window, and one handle's choice of them.
#pragma once

#include <variant>

#include "pick/fresh.h"
#include "pick/passes.h"
#include "pick/prioritized.h"
#include "pick/recent.h"
#include "pick/uniform.h"
#include "python/own_sampler.h"
#include "window/hindsight.h"
#include "window/nstep.h"
#include "window/offsets.h"
#include "window/row.h"
#include "window/slice.h"

namespace rb {

using AnySampler = std::variant<UniformSampler, PrioritizedSampler, PassSampler, RecentSampler,
                                FreshSampler, OwnSampler>;

template <class Kind>
struct Planned {
  using Window = Kind;
  using Args = typename Kind::Spec::Args;
  static constexpr const char* kName = Kind::Spec::kName;

  explicit Planned(const Args& args = {}) : spec(args) {}
  typename Kind::Spec spec;
};

using AnyWindow = std::variant<Planned<RowWindow>, Planned<SliceWindow>, Planned<NStepWindow>,
                               Planned<HindsightWindow>, Planned<OffsetsWindow>>;

struct HeldStaging : private Memory, Staging {
  explicit HeldStaging(nb::handle stamps)
      : Memory(stamps, 0, alignof(u64)),
        Staging({reinterpret_cast<const u64*>(data()), size() / sizeof(u64)}) {}
};

struct Reader : Progress {
  AnySampler sampler;
  AnyWindow window;
  bool joins_steps = false;  // Slices lie end to end, along one axis.
  nb::object staging;        // Null, or a mirror's HeldStaging, which takes one call at a time.

  std::unique_lock<Mutex> lock_with_gil() {
    LongWork work(0);
    return lock([&] { work.begin(); });
  }
};

}  // namespace rb
