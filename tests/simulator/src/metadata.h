// The part of MessagePack that a code object's metadata uses.
#pragma once

#include <string_view>
#include <vector>

#include "base.h"

namespace sim {

struct Metadata {
  u64 number = 0;
  std::string_view text;
  std::vector<Metadata> items;  // a map's keys and values alternate

  static Metadata parse(std::string_view& bytes);

  // A missing key gives an empty value.
  const Metadata& operator[](std::string_view key) const;
};

}  // namespace sim
