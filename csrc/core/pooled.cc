#include "core/pooled.h"

#include <new>
#include <utility>

namespace fusednorm {
namespace {

// Sizes go in powers of two. AddressSanitizer has to see each block's true end, so it gets none.
#if defined(__SANITIZE_ADDRESS__)
constexpr std::size_t kLargest = 0;
#else
constexpr std::size_t kLargest = 1 << 18;
#endif
constexpr std::size_t kSmallest = 1 << 8, kMostBytes = 2 << 20;

struct FreeBlock {
  FreeBlock* next;
};

// It has no destructor, so that a block can still be given back while its thread ends.
struct Pool {
  FreeBlock* first[20];  // By the logarithm of their size.
  std::size_t bytes;
};
thread_local Pool pool;

struct Emptier {
  ~Emptier() {
    for (FreeBlock*& first : pool.first) {
      while (first) ::operator delete(std::exchange(first, first->next));
    }
    pool.bytes = kMostBytes;
  }
};

int logarithm(std::size_t bytes) { return 64 - __builtin_clzll((bytes - (bytes > 0)) | (kSmallest - 1)); }

}  // namespace

void* take_block(std::size_t bytes) {
  if (bytes >= kLargest) return ::operator new(bytes);
  const int size = logarithm(bytes);
  FreeBlock*& first = pool.first[size];
  if (!first) return ::operator new(std::size_t{1} << size);
  pool.bytes -= std::size_t{1} << size;
  return std::exchange(first, first->next);
}

void give_back_block(void* block, std::size_t bytes) noexcept {
  if (bytes >= kLargest || pool.bytes >= kMostBytes) return ::operator delete(block);
  thread_local Emptier emptier;
  const int size = logarithm(bytes);
  pool.first[size] = new (block) FreeBlock{pool.first[size]};
  pool.bytes += std::size_t{1} << size;
}

}  // namespace fusednorm
