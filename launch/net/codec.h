// Turns messages into bytes and back. Both ends run one version of Braid, so the bytes carry no names.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>
#include <variant>

#include "support/error.h"

namespace braid {
namespace codec {

/// A struct lists its members as `auto fields() { return std::tie(...); }`.
template <class T>
concept Record = requires(T value) { value.fields(); };
template <class T>
concept Plain = std::is_arithmetic_v<T> || std::is_enum_v<T>;
template <class T>
concept Container = requires(T value) { value.insert(value.end(), *value.begin()); };

/// Calls the one of several lambdas that takes a variant's value.
template <class... Cases>
struct Overloads : Cases... {
  using Cases::operator()...;
};
template <class... Cases>
Overloads(Cases...) -> Overloads<Cases...>;

template <class T>
struct Writable {
  using Type = T;
};
template <class Key, class Value>
struct Writable<std::pair<const Key, Value>> {
  using Type = std::pair<Key, Value>;
};

struct Writer {
  std::string bytes;

  void put(const Plain auto& value) { bytes.append(reinterpret_cast<const char*>(&value), sizeof(value)); }
  void put(const std::string& text) {
    put(text.size());
    bytes += text;
  }
  void put(const Container auto& items) {
    put(items.size());
    for (const auto& item : items) {
      put(item);
    }
  }
  template <Record T>
  void put(const T& record) {
    std::apply([this](const auto&... field) { (this->put(field), ...); }, const_cast<T&>(record).fields());
  }
  template <class A, class B>
  void put(const std::pair<A, B>& pair) {
    put(pair.first);
    put(pair.second);
  }
  template <class T>
  void put(const std::optional<T>& value) {
    put(value.has_value());
    if (value) {
      put(*value);
    }
  }
  template <class... T>
  void put(const std::variant<T...>& value) {
    put(value.index());
    std::visit([this](const auto& held) { this->put(held); }, value);
  }
};

struct Reader {
  std::string_view bytes;

  std::string_view take(size_t count) {
    if (count > bytes.size()) {
      throw failure("a message is cut short");
    }
    return std::exchange(bytes, bytes.substr(count)).substr(0, count);
  }
  template <class T>
  T next() {
    T value{};
    get(value);
    return value;
  }

  void get(Plain auto& value) { take(sizeof(value)).copy(reinterpret_cast<char*>(&value), sizeof(value)); }
  void get(std::string& text) { text = take(next<size_t>()); }
  template <Container T>
  void get(T& items) {
    for (auto count = next<size_t>(); count > 0; --count) {
      items.insert(items.end(), next<typename Writable<typename T::value_type>::Type>());
    }
  }
  void get(Record auto& record) {
    std::apply([this](auto&... field) { (this->get(field), ...); }, record.fields());
  }
  template <class A, class B>
  void get(std::pair<A, B>& pair) {
    get(pair.first);
    get(pair.second);
  }
  template <class T>
  void get(std::optional<T>& value) {
    if (next<char>() != 0) {
      value = next<T>();
    }
  }
  template <class... T>
  void get(std::variant<T...>& value) {
    auto index = next<size_t>();
    if (index >= sizeof...(T)) {
      throw failure("a message is of no known kind");
    }
    ((index-- == 0 ? void(value = next<T>()) : void()), ...);
  }
};

}  // namespace codec

template <class T>
std::string encode(const T& value) {
  codec::Writer writer;
  writer.put(value);
  return std::move(writer.bytes);
}

/// Empty if the bytes are not those of a `T`.
template <class T>
std::optional<T> decode(std::string_view bytes) {
  try {
    return codec::Reader{bytes}.next<T>();
  } catch (const Error&) {
    return std::nullopt;
  }
}

/// Decodes a variant, and calls the one of `cases` that takes what it holds. False if the bytes are no such
/// thing.
template <class Variant, class... Cases>
bool dispatch(std::string_view bytes, Cases... cases) {
  const std::optional<Variant> message = decode<Variant>(bytes);
  if (message) {
    std::visit(codec::Overloads{cases...}, *message);
  }
  return message.has_value();
}

}  // namespace braid
