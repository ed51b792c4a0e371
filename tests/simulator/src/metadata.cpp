#include "metadata.h"

namespace sim {
namespace {

std::string_view take(std::string_view& bytes, u64 count) {
  if (count > bytes.size()) fault("the code object's metadata is cut short");
  const std::string_view taken = bytes.substr(0, count);
  bytes.remove_prefix(count);
  return taken;
}

u64 take_number(std::string_view& bytes, int size) {
  u64 number = 0;
  for (u8 byte : take(bytes, size)) number = number << 8 | byte;
  return number;
}

}  // namespace

Metadata Metadata::parse(std::string_view& bytes) {
  Metadata value;
  const u32 tag = take_number(bytes, 1);
  u64 items = 0;
  if (tag < 0x80) {
    value.number = tag;
  } else if (tag < 0xa0) {
    items = tag < 0x90 ? 2 * (tag & 15) : tag & 15;
  } else if (tag < 0xc0) {
    value.text = take(bytes, tag & 31);
  } else if (tag == 0xc0 || tag == 0xc2 || tag == 0xc3) {
    value.number = tag == 0xc3;
  } else if (tag >= 0xcc && tag <= 0xcf) {
    value.number = take_number(bytes, 1 << (tag - 0xcc));
  } else if (tag >= 0xd9 && tag <= 0xdb) {
    value.text = take(bytes, take_number(bytes, 1 << (tag - 0xd9)));
  } else if (tag >= 0xdc && tag <= 0xdf) {
    items = take_number(bytes, tag & 1 ? 4 : 2) * (tag >= 0xde ? 2 : 1);
  } else {
    fault("the code object's metadata has the unknown tag 0x%x", tag);
  }
  while (items--) value.items.push_back(parse(bytes));
  return value;
}

const Metadata& Metadata::operator[](std::string_view key) const {
  static const Metadata kMissing;
  for (std::size_t i = 0; i + 1 < items.size(); i += 2) {
    if (items[i].text == key) return items[i + 1];
  }
  return kMissing;
}

}  // namespace sim
