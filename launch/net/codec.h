// Serialises messages as MessagePack. launch/codec.cpp lists each message's fields, and the types that these
// templates exist for, so that no other file has to compile the library.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <variant>

namespace braid::launch {

/// Equal messages give equal bytes. Strings may hold any bytes, and need not be UTF-8.
template <class Type>
std::string encode(const Type& message);

/// Empty if the bytes are malformed, or are those of another type.
template <class Type>
std::optional<Type> decode(std::string_view bytes);

/// Combines lambdas into a visitor for a variant.
template <class... Cases>
struct MessageVisitor : Cases... {
  using Cases::operator()...;
};
template <class... Cases>
MessageVisitor(Cases...) -> MessageVisitor<Cases...>;

/// Decodes a variant, and calls whichever of `cases` accepts its value. Malformed bytes are ignored.
template <class Variant, class... Cases>
void dispatch(std::string_view bytes, Cases... cases) {
  if (const std::optional<Variant> message = decode<Variant>(bytes)) {
    std::visit(MessageVisitor{cases...}, *message);
  }
}

}  // namespace braid::launch
