#include "data/tokenizers/json.h"

#include <nlohmann/json.hpp>

#include "data/tokenizers/characters/utf8.h"

namespace braid::text {
namespace {

constexpr int most_depth = 32;

void require_shallow(std::string_view text) {
  int depth = 0;
  bool is_quoted = false;
  for (size_t at = 0; at < text.size(); ++at) {
    const char byte = text[at];
    if (byte == '\\') {
      ++at;
    }
    if (byte == '"') {
      is_quoted = !is_quoted;
    }
    if (is_quoted) {
      continue;
    }
    if (byte == ']' || byte == '}') {
      --depth;
    }
    if ((byte == '[' || byte == '{') && ++depth > most_depth) {
      throw bad_input("it nests more than {} deep, as no tokenizer does; get the file again", most_depth);
    }
  }
}

// Searching for a value when it is wrong spares every other the cost of carrying its path.
std::optional<std::string> path_to(const nlohmann::json* wanted, const nlohmann::json& from) {
  if (wanted == &from) {
    return "";
  }
  if (!from.is_structured()) {
    return std::nullopt;
  }
  for (auto child = from.begin(); child != from.end(); ++child) {
    if (const auto rest = path_to(wanted, *child)) {
      return from.is_object() ? fmt::format(".{}{}", child.key(), *rest)
                              : fmt::format("[{}]{}", child - from.begin(), *rest);
    }
  }
  return std::nullopt;
}

std::string describe(const nlohmann::json* value) {
  if (value == nullptr) {
    return "missing";
  }
  if (value->is_string()) {
    return excerpt(value->get_ref<const std::string&>());
  }
  if (value->is_array()) {
    return fmt::format("a list of {}", value->size());
  }
  return value->is_object() ? "an object" : value->dump();
}

}  // namespace

Json Json::parse(std::string_view text) {
  require_shallow(text);
  Json document;
  try {
    document.root_ = std::make_shared<nlohmann::json>(nlohmann::json::parse(text));
  } catch (const nlohmann::json::exception& error) {
    const std::string_view reason = error.what();
    throw bad_input("it is not valid JSON ({}); get the file again",
                    repair_utf8(reason.substr(reason.find(' ') + 1, 200)));
  }
  document.value_ = document.root_.get();
  if (!document.value_->is_object()) {
    throw document.wrong("it must be an object");
  }
  return document;
}

Json::operator bool() const { return value_ != nullptr && !value_->is_null(); }
bool Json::is_text() const { return *this && value_->is_string(); }
bool Json::is_list() const { return *this && value_->is_array(); }
bool Json::has(std::string_view key) const { return (*this)[key].value_ != nullptr; }

Json Json::child(const nlohmann::json* value) const {
  Json result;
  result.root_ = root_;
  result.value_ = value;
  return result;
}

Json Json::operator[](std::string_view key) const {
  if (*this) {
    if (!value_->is_object()) {
      throw wrong("it must be an object");
    }
    if (const auto found = value_->find(key); found != value_->end()) {
      return child(&*found);
    }
  }
  Json missing = child(nullptr);
  missing.parent_ = value_ != nullptr ? value_ : parent_;
  missing.missing_path_ = fmt::format("{}.{}", missing_path_, key);
  return missing;
}

Json Json::at(size_t index) const {
  if (index >= size()) {
    throw wrong(fmt::format("it must be a list of at least {}", index + 1));
  }
  return child(&(*value_)[index]);
}

size_t Json::size() const {
  if (!*this) {
    return 0;
  }
  if (!is_list()) {
    throw wrong("it must be a list");
  }
  return value_->size();
}

std::vector<Json> Json::items() const {
  std::vector<Json> result(size());
  for (size_t i = 0; i < result.size(); ++i) {
    result[i] = at(i);
  }
  return result;
}

void Json::each_member(const std::function<void(const std::string&, const Json&)>& visit) const {
  if (!*this) {
    return;
  }
  if (!value_->is_object()) {
    throw wrong("it must be an object");
  }
  for (auto member = value_->begin(); member != value_->end(); ++member) {
    visit(member.key(), child(&*member));
  }
}

std::string Json::dump() const { return *this ? value_->dump() : "null"; }

const std::string& Json::text() const {
  if (!is_text()) {
    throw wrong("it must be a string");
  }
  return value_->get_ref<const std::string&>();
}

std::string Json::text_or(std::string_view otherwise) const {
  return *this ? text() : std::string(otherwise);
}

bool Json::flag_or(bool otherwise) const {
  if (!*this) {
    return otherwise;
  }
  if (!value_->is_boolean()) {
    throw wrong("it must be true or false");
  }
  return value_->get<bool>();
}

double Json::number() const {
  if (!*this || !value_->is_number()) {
    throw wrong("it must be a number");
  }
  return value_->get<double>();
}

int32_t Json::count() const {
  if (!*this || !value_->is_number_unsigned() || value_->get<uint64_t>() > INT32_MAX) {
    throw wrong(fmt::format("it must be a whole number from 0 to {}", INT32_MAX));
  }
  return value_->get<int32_t>();
}

Error Json::wrong(std::string_view rule) const {
  const std::string path =
      (root_ ? path_to(value_ != nullptr ? value_ : parent_, *root_).value_or("") : "") + missing_path_;
  return bad_input("{} is {}, but {}{}", path.empty() ? "the whole" : path.substr(1), describe(value_), rule,
                   rule.find(';') == std::string_view::npos ? "; correct the file, or get it again" : "");
}

Error Json::unsupported(std::string_view known) const {
  return wrong(fmt::format("only {} are supported; use another tokenizer, or train on token files", known));
}

}  // namespace braid::text
