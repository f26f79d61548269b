#include "data/readers/records/labelled_texts.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>
#include <cmath>

#include "data/readers/records/side_fields.h"
#include "support/text.h"

namespace braid::data {
namespace {

// Those of GLUE, SuperGLUE, SNLI and transformers' pipelines.
constexpr std::array<std::pair<const char*, const char*>, 8> usual_text_pairs = {{{"premise", "hypothesis"},
                                                                                  {"sentence1", "sentence2"},
                                                                                  {"question1", "question2"},
                                                                                  {"question", "sentence"},
                                                                                  {"question", "passage"},
                                                                                  {"text1", "text2"},
                                                                                  {"text_a", "text_b"},
                                                                                  {"text", "text_pair"}}};
constexpr std::array usual_texts = {"text", "sentence"};
constexpr std::array usual_labels = {"label", "labels"};

std::optional<std::string> first_present(const Fields& fields, std::span<const char* const> names) {
  const auto found =
      std::ranges::find_if(names, [&](const char* name) { return fields.peek(name).is_defined(); });
  return found != names.end() ? std::optional<std::string>(*found) : std::nullopt;
}

std::optional<double> number_in(std::string_view text) {
  double number = 0;
  const auto [rest, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  const bool is_number = error == std::errc() && rest == text.data() + text.size() && std::isfinite(number);
  return is_number ? std::optional(number) : std::nullopt;
}

std::string label_text(const RecordValue& label, const std::string& field) {
  if (label.is_list() || label.is_dict()) {
    throw bad_input(R"("{}" is {}, but a record has exactly one class; give its index or its name. To train )"
                    "with several, export a module that computes its own loss",
                    field, type_of(label));
  }
  std::string text = label.is_given() ? trimmed(to_text(label)) : "";
  if (text.empty()) {
    throw bad_input(R"("{}" is {}, but each record needs a label; remove those that have none)", field,
                    label.is_given() ? "empty" : "null");
  }
  return text;
}

}  // namespace

MainColumns labelled_text_columns(const FieldNames& names) {
  MainColumns columns{.names = {usual_texts.begin(), usual_texts.end()},
                      .examples = R"("text", "sentence" or "label")",
                      .keys = "data.text_field and data.label_field"};
  columns.names.insert(columns.names.end(), usual_labels.begin(), usual_labels.end());
  for (const auto& [first, second] : usual_text_pairs) {
    columns.names.emplace_back(first);
  }
  for (const auto& name : {names.text, names.label}) {
    if (name) {
      columns.names.push_back(lower_case(*name));
    }
  }
  return columns;
}

ClassLabels::ClassLabels(int64_t classes, std::vector<std::string> names)
    : classes_(classes), names_(std::move(names)) {
  for (int32_t index = 0; index < std::min(classes_, std::ssize(names_)); ++index) {
    const std::string plain = lower_case(trimmed(names_[index]));
    by_plain_name_.emplace(plain, index);
    takes_indices_ = takes_indices_ && parse_integer(plain).value_or(index) == index;
  }
}

int32_t ClassLabels::class_of(const RecordValue& label, const std::string& field) const {
  const std::string text = label_text(label, field);
  if (const auto named = find_name(text, field)) {
    return *named;
  }
  const std::optional<double> number = number_in(text);
  if (const auto truth = truth_of(label); truth && !number && takes_indices_ && classes_ == 2) {
    return *truth ? 1 : 0;
  }
  if (!number) {
    throw bad_input(R"("{}" is {}, but the model's classes are {}; use those, or import the model with the )"
                    "data's names in --labels",
                    field, text::excerpt(text), describe());
  }
  if (*number != std::floor(*number)) {
    throw bad_input(R"("{}" is {}, a real number, but the model's classes are {}; for regression, export a )"
                    "module that computes its own loss",
                    field, *number, describe());
  }
  // pandas writes a column of integers as reals once it has had a gap.
  if (takes_indices_ && *number >= 0 && *number < static_cast<double>(classes_)) {
    return static_cast<int32_t>(*number);
  }
  if (const auto named = find_name(fmt::format("{:.0f}", *number), field)) {
    return *named;
  }
  throw bad_input(R"("{}" is {}, but the model's classes are {}; {})", field, *number, describe(),
                  *number == -1
                      ? "-1 usually marks a record without a label, as in GLUE's test sets, so use "
                        "another split or remove such records"
                      : "renumber the labels, or import the model with other --classes or --labels");
}

// A name that matches exactly comes before those that differ in case.
std::optional<int32_t> ClassLabels::find_name(const std::string& name, const std::string& field) const {
  std::vector<int32_t> similar;
  std::vector<int32_t> exact;
  const auto [begin, end] = by_plain_name_.equal_range(lower_case(name));
  for (const auto& [plain, index] : std::ranges::subrange(begin, end)) {
    (names_[index] == name ? exact : similar).push_back(index);
  }
  const std::vector<int32_t>& found = exact.empty() ? similar : exact;
  if (found.size() > 1) {
    throw bad_input(
        R"("{}" is {}, which names both of the model's classes {} and {}; give the index instead)", field,
        text::excerpt(name), found[0], found[1]);
  }
  return found.empty() ? std::nullopt : std::optional(found.front());
}

std::string ClassLabels::describe() const {
  constexpr size_t max_names = 8;
  std::string indices = fmt::format("0 to {}", classes_ - 1);
  if (names_.empty()) {
    return indices;
  }
  std::string list;
  for (size_t index = 0; index < std::min(names_.size(), max_names); ++index) {
    list += (index > 0 ? ", " : "") + text::excerpt(names_[index]);
  }
  list += names_.size() > max_names ? ", and more" : "";
  return takes_indices_ ? fmt::format("{}, named {}", indices, list) : "named " + list;
}

std::string ClassLabels::options() const { return fmt::format("{} {}", classes_, names_); }

LabelledTextConverter::LabelledTextConverter(const RecordValue& first, FieldNames names, ClassLabels labels)
    : names_(std::move(names)), labels_(std::move(labels)), first_(schema_of(Fields(first, "the record"))) {}

LabelledTextConverter::Schema LabelledTextConverter::schema_of(const Fields& fields) const {
  std::optional<std::string> text = names_.text;
  std::optional<std::string> text_pair = names_.text_pair;
  for (const auto& [first, second] : usual_text_pairs) {
    const bool is_present = fields.peek(first).is_defined() && fields.peek(second).is_defined();
    if (!text && is_present && text_pair.value_or(second) == second) {
      text = first;
      text_pair = second;
    }
  }
  text = text ? text : first_present(fields, usual_texts);
  if (!text) {
    throw bad_input(
        R"(the record has no "text", "sentence", or pair such as "premise" and "hypothesis" (it has {}); )"
        "set data.text_field, and for a pair data.text_pair_field",
        fields.names());
  }
  const std::optional<std::string> label = names_.label ? names_.label : first_present(fields, usual_labels);
  if (!label) {
    throw bad_input(
        R"(the record has no "label" or "labels" (it has {}), but the model is a classifier; set )"
        "data.label_field, or give records that have labels",
        fields.names());
  }
  return {.text = *text, .text_pair = text_pair, .label = *label};
}

std::string LabelledTextConverter::description() const {
  const std::string label = text::in_quotes(first_.label);
  const std::string first = text::in_quotes(first_.text);
  if (first_.text_pair) {
    return fmt::format("pairs of texts in {} and {}, with labels in {}", first,
                       text::in_quotes(*first_.text_pair), label);
  }
  return fmt::format("texts in {}, with labels in {}", first, label);
}

std::string LabelledTextConverter::options() const {
  const std::array names = {names_.text.value_or(""), names_.text_pair.value_or(""),
                            names_.label.value_or("")};
  return fmt::format("{} {}", names, labels_.options());
}

LabelledText LabelledTextConverter::convert(const RecordValue& value) const {
  Fields fields(value, "the record");
  const Schema schema = schema_of(fields);
  if (schema.text_pair.has_value() != has_pairs()) {
    throw bad_input(
        "the record has {} (its fields are {}), but the first has {}; correct it, or make each kind a "
        "corpus of a [[data.mix]]",
        has_pairs() ? "one text" : "two texts", fields.names(), has_pairs() ? "two" : "one");
  }
  LabelledText record{.text = fields.require_text(schema.text, "text_field")};
  if (schema.text_pair) {
    record.text_pair = fields.require_text(*schema.text_pair, "text_pair_field");
  }
  record.label = labels_.class_of(fields.require(schema.label, "label_field"), schema.label);
  for (const auto& [name, field] : fields.left()) {
    record.unused_fields.push_back(name);
  }
  return record;
}

}  // namespace braid::data
