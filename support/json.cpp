#include "support/json.h"

#include <nlohmann/json.hpp>
#include <optional>

namespace braid {
namespace {

bool nests_deeper_than(std::string_view text, int max_depth) {
  int64_t depth = 0;
  bool is_in_string = false;
  for (size_t at = 0; at < text.size(); ++at) {
    const char byte = text[at];
    if (byte == '"') {
      is_in_string = !is_in_string;
    } else if (is_in_string) {
      at += byte == '\\' ? 1 : 0;
    } else if (byte == ']' || byte == '}') {
      --depth;
    } else if ((byte == '[' || byte == '{') && ++depth > max_depth) {
      return true;
    }
  }
  return false;
}

// Searching for a value when it is wrong spares all the others the cost of carrying their paths.
std::optional<std::string> json_path_to(const nlohmann::json* wanted, const nlohmann::json& from) {
  if (wanted == &from) {
    return "";
  }
  if (!from.is_structured()) {
    return std::nullopt;
  }
  for (auto child = from.begin(); child != from.end(); ++child) {
    if (const auto rest = json_path_to(wanted, *child)) {
      return from.is_object() ? fmt::format(".{}{}", child.key(), *rest)
                              : fmt::format("[{}]{}", child - from.begin(), *rest);
    }
  }
  return std::nullopt;
}

// Bytes that are not UTF-8 become U+FFFD.
std::string json_text(const nlohmann::json& value) {
  return value.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

std::string describe_json(const nlohmann::json* value) {
  constexpr size_t max_shown_bytes = 80;
  if (value == nullptr) {
    return "missing";
  }
  if (value->is_string()) {
    const auto& text = value->get_ref<const std::string&>();
    return json_text(text.substr(0, max_shown_bytes)) + (text.size() > max_shown_bytes ? "..." : "");
  }
  if (value->is_array()) {
    return fmt::format("a list of {}", value->size());
  }
  return value->is_object() ? "an object" : json_text(*value);
}

// The library's message without its error code. It quotes the input, which may be long and not UTF-8.
std::string describe_json_error(const nlohmann::json::exception& error) {
  constexpr size_t max_shown_bytes = 200;
  const std::string_view message = error.what();
  const std::string reason(message.substr(message.find(' ') + 1, max_shown_bytes));
  return nlohmann::json::parse(json_text(reason)).get<std::string>();
}

Error json_error(const JsonOptions& options, std::string_view problem, bool has_own_advice = false) {
  const std::string prefix = options.subject.empty() ? "" : options.subject + ": ";
  const std::string suffix = has_own_advice || options.advice.empty() ? "" : "; " + options.advice;
  return bad_input("{}{}{}", prefix, problem, suffix);
}

}  // namespace

struct JsonValue::Document {
  Document(nlohmann::json parsed, JsonOptions given) : root(std::move(parsed)), options(std::move(given)) {}

  nlohmann::json root;
  JsonOptions options;
};

JsonValue JsonValue::parse(std::string_view text, const JsonOptions& options) {
  if (std::ssize(text) > options.max_bytes) {
    throw json_error(options, fmt::format("it has {} bytes of JSON, but at most {} are allowed", text.size(),
                                          options.max_bytes));
  }
  if (nests_deeper_than(text, options.max_depth)) {
    throw json_error(options, fmt::format("it nests more than {} levels deep", options.max_depth));
  }
  JsonValue root;
  try {
    root = from(nlohmann::json::parse(text), options);
  } catch (const nlohmann::json::exception& error) {
    throw json_error(options, fmt::format("it is not valid JSON ({})", describe_json_error(error)));
  }
  if (!root.is_object()) {
    throw root.error("it must be an object");
  }
  return root;
}

JsonValue JsonValue::parse_or_null(std::string_view text, const JsonOptions& options) {
  if (std::ssize(text) > options.max_bytes || nests_deeper_than(text, options.max_depth)) {
    return {};
  }
  nlohmann::json document = nlohmann::json::parse(text, nullptr, /*allow_exceptions=*/false);
  return document.is_object() ? from(std::move(document), options) : JsonValue();
}

JsonValue JsonValue::from(nlohmann::json document, const JsonOptions& options) {
  JsonValue root;
  root.document_ = std::make_shared<const Document>(std::move(document), options);
  root.value_ = &root.document_->root;
  return root;
}

JsonValue::operator bool() const { return !raw().is_null(); }
bool JsonValue::is_bool() const { return raw().is_boolean(); }
bool JsonValue::is_integer() const { return raw().is_number_integer(); }
bool JsonValue::is_number() const { return raw().is_number(); }
bool JsonValue::is_string() const { return raw().is_string(); }
bool JsonValue::is_list() const { return raw().is_array(); }
bool JsonValue::is_object() const { return raw().is_object(); }

JsonValue JsonValue::child(const nlohmann::json* value) const {
  JsonValue result;
  result.document_ = document_;
  result.value_ = value;
  return result;
}

bool JsonValue::has(std::string_view key) const { return (*this)[key].value_ != nullptr; }

JsonValue JsonValue::operator[](std::string_view key) const {
  if (*this && !is_object()) {
    throw error("it must be an object");
  }
  if (const auto found = raw().find(key); found != raw().end()) {
    return child(&*found);
  }
  JsonValue missing = child(nullptr);
  missing.ancestor_ = value_ != nullptr ? value_ : ancestor_;
  missing.missing_path_ = fmt::format("{}.{}", missing_path_, key);
  return missing;
}

void JsonValue::each_member(const std::function<void(const std::string&, const JsonValue&)>& visit) const {
  if (*this && !is_object()) {
    throw error("it must be an object");
  }
  for (auto member = raw().begin(); member != raw().end(); ++member) {
    visit(member.key(), child(&*member));
  }
}

size_t JsonValue::size() const {
  if (*this && !is_list()) {
    throw error("it must be a list");
  }
  return raw().size();
}

JsonValue JsonValue::at(size_t index) const {
  if (index >= size()) {
    throw error(fmt::format("it must be a list of at least {}", index + 1));
  }
  return child(&raw()[index]);
}

std::vector<JsonValue> JsonValue::items() const {
  std::vector<JsonValue> result(size());
  for (size_t index = 0; index < result.size(); ++index) {
    result[index] = child(&raw()[index]);
  }
  return result;
}

JsonValue JsonValue::required() const {
  if (!*this) {
    throw error("it must have a value");
  }
  return *this;
}

bool JsonValue::boolean() const {
  if (!is_bool()) {
    throw error("it must be true or false");
  }
  return raw().get<bool>();
}

int64_t JsonValue::integer(int64_t min, int64_t max) const {
  const bool overflows = raw().is_number_unsigned() && raw().get<uint64_t>() > uint64_t{INT64_MAX};
  if (!is_integer() || overflows || raw().get<int64_t>() < min || raw().get<int64_t>() > max) {
    const bool is_bounded = min != INT64_MIN || max != INT64_MAX;
    throw error(is_bounded ? fmt::format("it must be a whole number from {} to {}", min, max)
                           : "it must be a whole number that fits in 64 bits");
  }
  return raw().get<int64_t>();
}

double JsonValue::number() const {
  if (!is_number()) {
    throw error("it must be a number");
  }
  return raw().get<double>();
}

const std::string& JsonValue::string() const {
  if (!is_string()) {
    throw error("it must be a string");
  }
  return raw().get_ref<const std::string&>();
}

bool JsonValue::boolean_or(bool fallback) const { return *this ? boolean() : fallback; }

int64_t JsonValue::integer_or(int64_t fallback, int64_t min, int64_t max) const {
  return *this ? integer(min, max) : fallback;
}

double JsonValue::number_or(double fallback) const { return *this ? number() : fallback; }

std::string JsonValue::string_or(std::string_view fallback) const {
  return *this ? string() : std::string(fallback);
}

std::string JsonValue::dump() const { return json_text(raw()); }

const nlohmann::json& JsonValue::raw() const {
  static const nlohmann::json null;
  return value_ != nullptr ? *value_ : null;
}

std::string JsonValue::path() const {
  std::string path;
  if (document_) {
    path = json_path_to(value_ != nullptr ? value_ : ancestor_, document_->root).value_or("");
  }
  path += missing_path_;
  return path.starts_with('.') ? path.substr(1) : path;
}

Error JsonValue::error(std::string_view rule) const {
  const std::string where = path();
  return json_error(
      document_ ? document_->options : JsonOptions(),
      fmt::format("{} is {}, but {}", where.empty() ? "the document" : where, describe_json(value_), rule),
      /*has_own_advice=*/rule.find(';') != std::string_view::npos);
}

}  // namespace braid
