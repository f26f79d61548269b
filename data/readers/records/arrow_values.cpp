#include "data/readers/records/arrow_values.h"

#include <arrow/array.h>
#include <arrow/extension_type.h>
#include <arrow/record_batch.h>
#include <arrow/scalar.h>
#include <arrow/type_traits.h>
#include <arrow/visit_array_inline.h>

#include "data/chat/jinja/from_json.h"
#include "data/readers/records/arrow_support.h"

namespace braid::data {
namespace {

// Converts one element of an array.
class ElementConverter {
 public:
  RecordValue convert(const arrow::Array& array, int64_t index) {
    text::jinja::limit_weight(weight_ += text::jinja::item_weight);
    if (array.IsNull(index)) {
      return RecordValue::none();
    }
    index_ = index;
    require_ok(arrow::VisitArrayInline(array, this), "a value");
    return value_;
  }

  template <class Array>
  arrow::Status Visit(const Array& array) {  // NOLINT(readability-identifier-naming): Arrow calls it so.
    value_ = element_of(array, index_);
    return arrow::Status::OK();
  }

  std::string checked_name(const std::string& name) {
    text::require_utf8(name, "the name of a field");
    weight_ += name.size();
    return name;
  }

 private:
  template <class Array>
  RecordValue element_of(const Array& array, int64_t index) {
    using Type = Array::TypeClass;
    if constexpr (std::is_same_v<Type, arrow::BooleanType>) {
      return RecordValue::boolean(array.Value(index));
    } else if constexpr (arrow::is_integer_type<Type>::value) {
      return RecordValue::integer(static_cast<int64_t>(array.Value(index)));
    } else if constexpr (std::is_same_v<Type, arrow::DoubleType> || std::is_same_v<Type, arrow::FloatType>) {
      return RecordValue::real(array.Value(index));
    } else if constexpr (arrow::is_base_binary_type<Type>::value ||
                         arrow::is_binary_view_like_type<Type>::value) {
      return from_bytes(array.GetView(index), Type::is_utf8);
    } else if constexpr (std::is_same_v<Type, arrow::MapType>) {
      return from_map(array, index);
    } else if constexpr (arrow::is_list_like_type<Type>::value || arrow::is_list_view_type<Type>::value) {
      text::jinja::List items;
      for (int64_t item = 0; item < array.value_length(index); ++item) {
        items.push_back(convert(*array.values(), array.value_offset(index) + item));
      }
      return RecordValue::list(std::move(items));
    } else if constexpr (std::is_same_v<Type, arrow::StructType>) {
      return from_struct(array, index);
    } else if constexpr (std::is_same_v<Type, arrow::DictionaryType>) {
      return convert(*array.dictionary(), array.GetValueIndex(index));
    } else if constexpr (std::is_same_v<Type, arrow::ExtensionType>) {
      const RecordValue stored = convert(*array.storage(), index);
      const bool is_json = array.extension_type()->extension_name() == "arrow.json";
      return is_json ? text::jinja::from_json(stored.as_string()) : stored;
    } else {
      return from_bytes(value_of(array.GetScalar(index), "a value")->ToString(), false);
    }
  }

  RecordValue from_bytes(std::string_view bytes, bool is_text) {
    if (is_text) {
      text::require_utf8(bytes, "a string");
    }
    if (!is_text && text::valid_utf8_length(bytes) < bytes.size()) {
      return RecordValue::dict({{"bytes", RecordValue::integer(std::ssize(bytes))}});
    }
    weight_ += bytes.size();
    if (weight_ > max_record_bytes) {
      throw bad_input("the record is over the limit of {}; split long ones", format_bytes(max_record_bytes));
    }
    return RecordValue::string(bytes);
  }

  RecordValue from_struct(const arrow::StructArray& array, int64_t index) {
    text::jinja::Members members;
    for (int field = 0; field < array.num_fields(); ++field) {
      const RecordValue value = convert(*array.field(field), index);
      if (value.is_given()) {
        members.emplace_back(checked_name(array.type()->field(field)->name()), value);
      }
    }
    return RecordValue::dict(members);
  }

  RecordValue from_map(const arrow::MapArray& array, int64_t index) {
    text::jinja::Members members;
    for (int64_t item = array.value_offset(index); item < array.value_offset(index + 1); ++item) {
      const std::string key = to_text(convert(*array.keys(), item));
      members.emplace_back(key, convert(*array.items(), item));
    }
    return RecordValue::dict(members);
  }

  int64_t index_ = 0;
  RecordValue value_;
  size_t weight_ = 0;
};

}  // namespace

RecordValue record_in(const arrow::RecordBatch& batch, int64_t row) {
  ElementConverter converter;
  text::jinja::Members members;
  for (int column = 0; column < batch.num_columns(); ++column) {
    members.emplace_back(converter.checked_name(batch.column_name(column)),
                         converter.convert(*batch.column(column), row));
  }
  return RecordValue::dict(members);
}

}  // namespace braid::data
