// Finds the bytes whose fate depends on the order of a launch's programs.
//
// Programs run one after another, and report each element that they touch. Neighbouring elements
// are joined into a run, and history is kept for ranges of bytes. So the cost in memory follows
// the number of rows and tiles in a launch, and not its bytes.
#include <array>
#include <cstdint>
#include <map>
#include <optional>

namespace {

enum Kind : uint32_t { kLoad, kStore, kAtomic };  // As in prelude.h.
constexpr uint32_t kNobody = UINT32_MAX;

struct Access {
  uint32_t program = kNobody;
  Kind kind = kLoad;
  bool changes = false;  // It left another value than it found.
  bool operator==(const Access&) const = default;
};

struct Race {  // As in races.py.
  uintptr_t address;
  Access earlier, later;
};

// What the launch has done to a byte. A program ends before the next starts, so the first to make
// each kind of access is enough to tell whether any but the running one has.
struct History {
  std::array<uint32_t, 3> first_by_kind{kNobody, kNobody, kNobody};
  Access first_change;
  bool stores_differ = false;
  bool operator==(const History&) const = default;

  bool has(Kind kind) const { return first_by_kind[kind] != kNobody; }

  void add(const Access& access) {
    if (access.changes && has(kStore)) stores_differ = true;
    if (access.changes && !first_change.changes) first_change = access;
    if (!has(access.kind)) first_by_kind[access.kind] = access.program;
  }

  bool is_alike_in_any_order() const {
    bool only_atomics = !has(kLoad) && !has(kStore);
    bool only_stores_of_one_value = !has(kLoad) && !has(kAtomic) && !stores_differ;
    return !first_change.changes || only_atomics || only_stores_of_one_value;
  }

  std::optional<Access> racing_with(uint32_t program) const {
    if (is_alike_in_any_order()) return std::nullopt;
    if (first_change.program != program) return first_change;
    for (Kind kind : {kLoad, kStore, kAtomic})
      if (has(kind) && first_by_kind[kind] != program) return Access{first_by_kind[kind], kind};
    return std::nullopt;
  }
};

class Detector {
 public:
  void touch(const Access& access, uintptr_t address, uint32_t size) {
    if (address != run_end_ || access != run_access_) {
      record_run();
      run_start_ = address;
      run_access_ = access;
    }
    run_end_ = address + size;
  }

  std::optional<Race> first_race() {
    record_run();
    return race_;
  }

 private:
  // Each entry holds from its address up to the next entry's.
  using Ranges = std::map<uintptr_t, History>;

  Ranges::iterator split_at(uintptr_t address) {
    auto next = ranges_.upper_bound(address);
    return ranges_.try_emplace(next, address, std::prev(next)->second);
  }

  void record_run() {
    if (race_ || run_start_ == run_end_) return;
    auto first = split_at(run_start_), last = split_at(run_end_);
    for (auto range = first; range != last; ++range) {
      range->second.add(run_access_);
      if (auto earlier = range->second.racing_with(run_access_.program)) {
        race_ = Race{range->first, *earlier, run_access_};
        return;
      }
    }
    for (auto range = first, end = std::next(last); range != end;) {
      bool continues = std::prev(range)->second == range->second;
      range = continues ? ranges_.erase(range) : std::next(range);
    }
  }

  Ranges ranges_{{0, History{}}};
  Access run_access_;
  uintptr_t run_start_ = 0, run_end_ = 0;
  std::optional<Race> race_;
};

thread_local Detector detector;

}  // namespace

extern "C" {

void touch(uint32_t program, uintptr_t address, uint32_t size, Kind kind, bool changes) {
  detector.touch({program, kind, changes}, address, size);
}

// Forgets the launch. Returns whether it had a race, and if so writes the first to `race`.
bool end_launch(Race* race) {
  auto found = detector.first_race();
  detector = Detector();
  if (found) *race = *found;
  return found.has_value();
}
}
