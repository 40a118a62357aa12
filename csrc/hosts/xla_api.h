// The few structures of XLA's foreign function interface that the handler reads, so that the
// library builds without jaxlib. tests/backend/test_native.py holds them to jaxlib's own header.
#pragma once

#include <cstddef>
#include <cstdint>

namespace fusednorm::xla {

enum DataType : int { kPred = 1, kS32 = 4, kS64 = 5, kU32 = 8, kF16 = 10, kF32 = 11, kF64 = 12, kBF16 = 16 };
enum Code : int { kInvalidArgument = 3, kResourceExhausted = 8 };
constexpr int kMetadataExtension = 1, kExecuteStage = 3, kStringAttribute = 4;

struct Extension {
  std::size_t struct_size;
  int type;
  Extension* next;
};

struct Version {
  std::size_t struct_size;
  Extension* extension_start;
  int major_version, minor_version;
};

struct Metadata {
  std::size_t struct_size;
  Version api_version;
  std::uint32_t traits;
};

struct MetadataExtension {
  Extension extension_base;
  Metadata* metadata;
};

struct Error;

struct ErrorArguments {
  std::size_t struct_size;
  Extension* extension_start;
  const char* message;
  Code errc;
};

struct Api {
  std::size_t struct_size;
  Extension* extension_start;
  Version api_version;
  const void* internal_api;
  Error* (*create_error)(ErrorArguments*);
};

struct Buffer {
  std::size_t struct_size;
  Extension* extension_start;
  DataType dtype;
  void* data;
  std::int64_t rank;
  std::int64_t* dims;
};

struct Buffers {
  std::size_t struct_size;
  Extension* extension_start;
  std::int64_t size;
  int* types;
  Buffer** items;
};

struct Text {
  const char* ptr;
  std::size_t len;
};

struct Attributes {
  std::size_t struct_size;
  Extension* extension_start;
  std::int64_t size;
  int* types;
  Text** names;
  void** attrs;
};

struct CallFrame {
  std::size_t struct_size;
  Extension* extension_start;
  const Api* api;
  void* ctx;
  int stage;
  Buffers args, rets;
  Attributes attrs;
};

}  // namespace fusednorm::xla
