#include "checkpoints/format/untrusted_json.h"

#include <fmt/format.h>

namespace braid {
namespace {

using nlohmann::json;

bool nests_too_deeply(std::string_view text) {
  int depth = 0;
  bool in_string = false;
  for (size_t at = 0; at < text.size() && depth <= most_json_depth; ++at) {
    const char letter = text[at];
    if (letter == '"') {
      in_string = !in_string;
    }
    if (in_string && letter == '\\') {
      ++at;
    }
    if (!in_string && (letter == '[' || letter == '{')) {
      ++depth;
    }
    if (!in_string && (letter == ']' || letter == '}')) {
      --depth;
    }
  }
  return depth > most_json_depth;
}

Malformed misplaced(const json& value, std::string_view wanted) {
  constexpr size_t most_shown = 40;
  return Malformed(
      fmt::format("it has {} where {} belongs", value.dump(-1, ' ', true).substr(0, most_shown), wanted));
}

}  // namespace

json parse_object(std::string_view text) {
  if (std::ssize(text) > most_json_bytes) {
    throw Malformed(fmt::format("its JSON is over {} bytes", most_json_bytes));
  }
  if (nests_too_deeply(text)) {
    throw Malformed(fmt::format("its JSON is over {} levels deep", most_json_depth));
  }
  json document = json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (!document.is_object()) {
    throw Malformed("its JSON is garbled or cut short");
  }
  return document;
}

int64_t count_from(const json& value, int64_t most) {
  if (!value.is_number_unsigned() || value.get<uint64_t>() > static_cast<uint64_t>(most)) {
    throw misplaced(value, fmt::format("a whole number from 0 to {}", most));
  }
  return value;
}

Range range_from(const json& pair, int64_t most) {
  if (array_from(pair).size() != 2) {
    throw misplaced(pair, "a pair");
  }
  const int64_t end = count_from(pair[1], most);
  return {count_from(pair[0], end), end};
}

Shape shape_from(const json& sizes) {
  if (array_from(sizes).size() > most_dimensions) {
    throw misplaced(sizes, "a shape");
  }
  Shape shape;
  int64_t room = most_elements;
  for (const json& size : sizes) {
    room /= std::max<int64_t>(1, shape.emplace_back(count_from(size, room)));
  }
  return shape;
}

const json& array_from(const json& value) {
  if (!value.is_array()) {
    throw misplaced(value, "a list");
  }
  return value;  // NOLINT(bugprone-return-const-ref-from-parameter): callers pass parts of a document.
}

const json& object_from(const json& value) {
  if (!value.is_object()) {
    throw misplaced(value, "an object");
  }
  return value;  // NOLINT(bugprone-return-const-ref-from-parameter)
}

}  // namespace braid
