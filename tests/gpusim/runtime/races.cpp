#include "races.h"

#include <algorithm>

#include "memory.h"

namespace gpusim {
namespace {

struct Access {
  uintptr_t end;
  Progress::value_type job;
  bool writes;
  std::string who;

  std::string described() const { return who + (writes ? " writes" : " reads"); }
};

// The accesses that a later one could race with.
struct Accesses {
  std::multimap<uintptr_t, Access> by_start;
  size_t longest = 0;
};
Accesses &submitted = forever<Accesses>(), &captured = forever<Accesses>();

void note(const Stream& stream, const void* pointer, size_t bytes, bool writes,
          const std::string& who) {
  const std::lock_guard lock(runtime_lock);
  if (!bytes || !is_on_device(pointer) || repeating_jobs) return;
  auto& [by_start, longest] = stream.capture.expired() ? submitted : captured;
  const uintptr_t start = uintptr_t(pointer);
  const Access now{start + bytes, *stream.progress.find(&stream), writes, who};
  auto entry = by_start.upper_bound(start - longest);
  while (entry != by_start.end() && entry->first < now.end) {
    const Access& old = entry->second;
    const bool ordered = includes(stream.progress, old.job);
    if (start < old.end && !ordered && (writes || old.writes)) {
      defer_finding("a race between streams: " + now.described() + " what " + old.described());
    }
    // Whatever would race with the old access then races with the new one too.
    const bool covered = start <= entry->first && old.end <= now.end && (writes || !old.writes);
    entry = ordered && covered ? by_start.erase(entry) : std::next(entry);
  }
  by_start.emplace(start, now);
  longest = std::max(longest, bytes);
}

}  // namespace

bool repeating_jobs;

void note_read(const Stream& stream, const void* start, size_t bytes, const std::string& who) {
  note(stream, start, bytes, false, who);
}

void note_write(const Stream& stream, const void* start, size_t bytes, const std::string& who) {
  note(stream, start, bytes, true, who);
}

void forget_accesses(const Progress& done) {
  std::erase_if(submitted.by_start, [&](auto& entry) { return includes(done, entry.second.job); });
  if (submitted.by_start.empty()) submitted.longest = 0;
}

void forget_captured_accesses() { captured = {}; }

}  // namespace gpusim
