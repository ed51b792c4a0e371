#include "base.h"

#include <cstdarg>
#include <cstdio>

namespace sim {
namespace {

std::string expand(const char* pattern, va_list arguments) {
  va_list again;
  va_copy(again, arguments);
  std::string text(std::vsnprintf(nullptr, 0, pattern, arguments), '\0');
  std::vsnprintf(text.data(), text.size() + 1, pattern, again);
  va_end(again);
  return text;
}

}  // namespace

std::string format(const char* pattern, ...) {
  va_list arguments;
  va_start(arguments, pattern);
  std::string text = expand(pattern, arguments);
  va_end(arguments);
  return text;
}

void fault(const char* pattern, ...) {
  va_list arguments;
  va_start(arguments, pattern);
  Fault error{expand(pattern, arguments)};
  va_end(arguments);
  throw error;
}

}  // namespace sim
