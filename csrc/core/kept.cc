#include "core/kept.h"

#include <atomic>

#include "core/system.h"

namespace fusednorm {
namespace {

struct Holders {
  Index count = 0;
  std::shared_ptr<Kept> kept;
};

// Never destroyed, since a framework may free a graph after main().
auto* const all = new std::map<const void*, Holders>;
// A forked child gets a new one, since another thread of its parent may have had it locked.
std::mutex* all_mutex = [] {
  after_fork([] { all_mutex = new std::mutex; });
  return new std::mutex;
}();
std::atomic<Index> bytes_in_all{0};

}  // namespace

void hold(const void* address) {
  const std::lock_guard<std::mutex> lock(*all_mutex);
  Holders& holders = (*all)[address];
  if (holders.count++ == 0) holders.kept = std::make_shared<Kept>();
}

void release(const void* address) {
  const std::lock_guard<std::mutex> lock(*all_mutex);
  const auto found = all->find(address);
  if (found != all->end() && --found->second.count == 0) all->erase(found);
}

std::shared_ptr<Kept> Kept::at(const void* address) {
  const std::lock_guard<std::mutex> lock(*all_mutex);
  const auto found = all->find(address);
  return found == all->end() ? nullptr : found->second.kept;
}

Index Kept::total_bytes() { return bytes_in_all; }

Kept::Copy Kept::copy(const Layout& layout, Index bytes, const std::function<void(char*)>& fill) {
  // A layout goes by the input's size. A transposed convolution has one for each phase.
  constexpr std::size_t kMostLayouts = 6;
  const std::lock_guard<std::mutex> lock(mutex_);
  const auto found = copies_.find(layout);
  if (found == copies_.end()) {
    if (copies_.size() < kMostLayouts) copies_[layout] = nullptr;
    return nullptr;
  }
  if (!found->second) {
    auto* memory = new Scratch<char>(1, bytes, Fill::kNothing);
    bytes_in_all += bytes;
    const Copy made(memory, [bytes](const Scratch<char>* unused) {
      bytes_in_all -= bytes;
      delete unused;
    });
    prefer_huge_pages((*memory)[0], bytes);
    fill((*memory)[0]);
    found->second = made;
  }
  return found->second;
}

}  // namespace fusednorm
