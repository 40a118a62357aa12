#pragma once

// Marks a function that Python calls. Everything else in the library is hidden.
#define FUSEDNORM_EXPORT extern "C" __attribute__((visibility("default")))

namespace fusednorm {

constexpr const char* kOutOfMemory = "Out of memory for the kernel's workspace.";

}  // namespace fusednorm
