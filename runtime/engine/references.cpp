#include "runtime/engine/references.h"

#include <ATen/ops/tensor.h>
#include <fmt/format.h>

#include <bit>

#include "parallel/nn/layers/preference.h"

namespace braid::runtime {
namespace {

constexpr std::string_view reference_file_prefix = "dpo-reference-";
constexpr const char* reference_model_file = "dpo-model";

// A file is an array of these.
struct SavedPair {
  int64_t index = 0;
  std::array<double, 2> log_probabilities{};
};

std::string file_name_of(const Dataset& data) {
  return fmt::format("{}{}-{}", reference_file_prefix, data.size(), data.fingerprint());
}

}  // namespace

int64_t References::size() const {
  int64_t pairs = 0;
  for (const auto& [data, table] : by_dataset_) {
    pairs += std::ssize(*table);
  }
  return pairs;
}

bool References::has(const data::Draw& draw) const { return table_of(*draw.data).contains(draw.index); }

void References::add(const std::vector<data::Draw>& draws, const std::vector<double>& values) {
  for (size_t place = 0; place < draws.size(); ++place) {
    table_of(*draws[place].data)
        .try_emplace(draws[place].index, std::array{values[2 * place], values[2 * place + 1]});
  }
}

void References::attach_to(data::Batch& batch, const std::vector<data::Draw>& draws) const {
  for (MicroBatch& micro : batch.micro_batches) {
    if (micro.is_padding) {
      continue;
    }
    std::vector<double> values;
    for (const int64_t place : micro.places) {
      std::ranges::copy(table_of(*draws[place].data).at(draws[place].index), std::back_inserter(values));
    }
    micro.fields[reference_field] = at::tensor(values, at::kDouble);
  }
}

FileSet References::files() const {
  FileSet files{{reference_model_file, model_}};
  for (const auto& [data, table] : by_dataset_) {
    std::string bytes;
    for (const auto& [index, values] : *table) {
      const auto record = std::bit_cast<std::array<char, sizeof(SavedPair)>>(SavedPair{index, values});
      bytes.append(record.data(), record.size());
    }
    files[file_name_of(*data)] = std::move(bytes);
  }
  return files;
}

void References::restore(const FileSet& files) {
  for (const auto& [name, bytes] : files) {
    if (name == reference_model_file) {
      model_ = bytes;
    }
    if (!name.starts_with(reference_file_prefix)) {
      continue;
    }
    Table& table = tables_[name];
    for (size_t at = 0; at + sizeof(SavedPair) <= bytes.size(); at += sizeof(SavedPair)) {
      std::array<char, sizeof(SavedPair)> record{};
      bytes.copy(record.data(), record.size(), at);
      const auto pair = std::bit_cast<SavedPair>(record);
      table[pair.index] = pair.log_probabilities;
    }
  }
}

void References::forget_pairs() {
  by_dataset_.clear();
  tables_.clear();
}

References::Table& References::table_of(const Dataset& data) const {
  Table*& table = by_dataset_[&data];
  if (table == nullptr) {
    table = &tables_[file_name_of(data)];
  }
  return *table;
}

}  // namespace braid::runtime
