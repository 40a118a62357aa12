#include "core/arena.h"

#include <algorithm>
#include <atomic>

#include "core/system.h"

namespace fusednorm {
namespace {

// Fresh pages cost a fault each, so a few blocks wait here for the next run, on whichever thread.
// docs/serving.md states the bound.
constexpr Index kMostShelvedBytes = 32 << 20;
std::atomic<Scratch<char>*> shelf[4];

}  // namespace

Arena::Arena(Index expected) {
  for (auto& place : shelf) {
    if (!block_) block_.reset(place.exchange(nullptr));
  }
  if (block_ && block_->pitch() >= expected) return;
  block_ = std::make_unique<Scratch<char>>(1, expected, Fill::kNothing);
  prefer_huge_pages((*block_)[0], expected);
}

Arena::~Arena() {
  if (block_->pitch() > kMostShelvedBytes) return;
  for (auto& place : shelf) {
    if (block_) block_.reset(place.exchange(block_.release()));
  }
}

// It takes the first gap that is large enough, which is the likeliest to be in the cache.
void* Arena::allocate(Index bytes) {
  constexpr Index kLine = 64;
  bytes = round_up(bytes + 1, kLine);
  Index offset = 0;
  for (const auto& [start, place] : places_) {
    if (start - offset >= bytes) break;
    offset = start + place.bytes;
  }
  Block own;
  if (offset + bytes > block_->pitch()) {
    own = std::make_unique<Scratch<char>>(1, bytes, Fill::kNothing);
  }
  void* data = own ? (*own)[0] : (*block_)[0] + offset;
  places_[offset] = {bytes, data, std::move(own)};
  needed_ = std::max(needed_, offset + bytes);
  return data;
}

void Arena::free(void* data) {
  const auto has_it = [&](const auto& entry) { return entry.second.data == data; };
  const auto found = std::find_if(places_.begin(), places_.end(), has_it);
  if (found != places_.end()) places_.erase(found);
}

}  // namespace fusednorm
