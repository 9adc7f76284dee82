#pragma once

#include <cstddef>
#include <cstdint>

// libFuzzer's entry point. Parses the bytes as a mask and as a score, and throws if either breaks a promise.
// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size);
