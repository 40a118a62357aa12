// Rearranged weights, kept from call to call.
//
// Whoever *holds* an address promises that the memory there neither changes nor is freed until it
// is released. Each framework has a way to make sure of that: it then writes a changed weight
// elsewhere. So a kernel that is handed a held address knows the contents, and no copy is stale.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>

#include "core/scratch.h"

namespace fusednorm {

void hold(const void* address);
void release(const void* address);  // The last release frees what was kept.

// The copies of one held weight.
class Kept {
 public:
  using Layout = std::vector<Index>;  // All the numbers that a copy's contents depend on.
  using Copy = std::shared_ptr<const Scratch<char>>;

  static std::shared_ptr<Kept> at(const void* address);  // Null unless it is held.
  static Index total_bytes();

  // Null the first time that a layout is asked for: a weight that changes between any two calls
  // would not repay its copy.
  Copy copy(const Layout& layout, Index bytes, const std::function<void(char*)>& fill);

 private:
  std::mutex mutex_;
  std::map<Layout, Copy> copies_;
};

}  // namespace fusednorm
