// Converts the records of sequence classification: a text or a pair of texts, and a label.
#pragma once

#include <map>

#include "data/readers/records/fields.h"

namespace braid::data {

struct LabelledText {
  std::string text;
  std::optional<std::string> text_pair;
  int32_t label = 0;
  std::vector<std::string> unused_fields;
};

/// The columns by which the header of a table of such records is found.
MainColumns labelled_text_columns(const FieldNames& names);

/// A model's classes, and the labels that stand for each: its index, or its name in any case.
///
/// If a name is another integer than its class's index, as with ratings from 1 to 5, only names count.
class ClassLabels {
 public:
  /// `names` are empty, or one for each class.
  ClassLabels(int64_t classes, std::vector<std::string> names);

  /// A label that stands for no class is bad input. `field` names it in the message.
  int32_t class_of(const RecordValue& label, const std::string& field) const;
  /// Everything that affects `class_of`.
  std::string options() const;

 private:
  std::optional<int32_t> find_name(const std::string& name, const std::string& field) const;
  std::string describe() const;

  int64_t classes_;
  std::vector<std::string> names_;
  std::multimap<std::string, int32_t> by_plain_name_;
  bool takes_indices_ = true;
};

/// Any number of threads may use one at once.
class LabelledTextConverter {
 public:
  /// A corpus's first record settles whether all have one text or two.
  LabelledTextConverter(const RecordValue& first, FieldNames names, ClassLabels labels);

  bool has_pairs() const { return first_.text_pair.has_value(); }
  /// Of the first record, such as: texts in "sentence", with labels in "label"
  std::string description() const;
  /// Everything that affects `convert`, for the cache's key.
  std::string options() const;

  LabelledText convert(const RecordValue& value) const;

 private:
  struct Schema {
    std::string text;
    std::optional<std::string> text_pair;
    std::string label;
  };

  Schema schema_of(const Fields& fields) const;

  FieldNames names_;
  ClassLabels labels_;
  Schema first_;
};

}  // namespace braid::data
