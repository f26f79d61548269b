#include "data/chat/jinja/from_json.h"

#include <algorithm>
#include <nlohmann/json.hpp>

namespace braid::data::text::jinja {
namespace {

// The library's message, without its own idea of the place and without its copy of the input.
std::string reason_in(std::string_view message) {
  const size_t dash = message.find(" - ");
  if (dash == std::string_view::npos) {
    return "it has a number that is too large";
  }
  message.remove_prefix(dash + 3);
  return repair_utf8(message.substr(0, message.find(';')));
}

class ValueBuilder final : public nlohmann::json_sax<nlohmann::json> {
 public:
  Value result() const { return open_.front().items.front(); }

  bool null() override { return add(Value::none()); }
  bool boolean(bool value) override { return add(Value::boolean(value)); }
  bool number_integer(int64_t value) override { return add(Value::integer(value)); }
  bool number_unsigned(uint64_t value) override {
    return add(value <= INT64_MAX ? Value::integer(static_cast<int64_t>(value))
                                  : Value::long_integer(static_cast<double>(value), std::to_string(value)));
  }
  bool number_float(double value, const std::string& text) override {
    return add(text.find_first_of(".eE") == std::string::npos ? Value::long_integer(value, text)
                                                              : Value::real(value));
  }
  bool string(std::string& value) override { return add(Value::string(value)); }
  bool binary(binary_t& /*value*/) override { return false; }

  bool start_array(size_t /*size*/) override { return open(); }
  bool start_object(size_t /*size*/) override { return open(); }

  bool key(std::string& name) override {
    std::vector<std::string>& keys = open_.back().keys;
    if (keys.size() == max_members) {
      throw bad_input("an object has more than {} keys", max_members);
    }
    if (std::ranges::count(keys, name) > 0) {
      throw bad_input("an object has the key {} twice", excerpt(name));
    }
    keys.push_back(name);
    return true;
  }

  bool end_array() override { return close(Value::list(std::move(open_.back().items))); }

  bool end_object() override {
    auto& [keys, items] = open_.back();
    Members members;
    for (size_t index = 0; index < keys.size(); ++index) {
      members.emplace_back(std::move(keys[index]), items[index]);
    }
    return close(Value::dict(members));
  }

  bool parse_error(size_t position, const std::string& /*token*/,
                   const nlohmann::json::exception& error) override {
    throw NotJson(std::max<size_t>(position, 1) - 1, reason_in(error.what()));
  }

 private:
  struct Container {
    std::vector<std::string> keys;
    List items;
  };

  bool add(Value value) {
    limit_weight(++count_ * item_weight);
    open_.back().items.push_back(std::move(value));
    return true;
  }

  bool open() {
    if (std::ssize(open_) > max_value_depth) {
      throw bad_input("a value nests more than {} deep", max_value_depth);
    }
    open_.emplace_back();
    return true;
  }

  bool close(Value value) {
    open_.pop_back();
    return add(std::move(value));
  }

  std::vector<Container> open_ = std::vector<Container>(1);
  size_t count_ = 0;
};

}  // namespace

Value from_json(std::string_view text) {
  // The library takes one for the end of its input.
  if (const size_t nul = text.find('\0'); nul != std::string_view::npos) {
    throw NotJson(nul, "it has a NUL byte");
  }
  ValueBuilder builder;
  nlohmann::json::sax_parse(text, &builder);
  return builder.result();
}

}  // namespace braid::data::text::jinja
