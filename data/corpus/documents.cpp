#include "data/corpus/documents.h"

#include <algorithm>

#include "support/error.h"

namespace braid::data {
namespace {

class WrappedTokens : public TokenSource {
 public:
  explicit WrappedTokens(std::shared_ptr<const TokenSource> source) : source_(std::move(source)) {}

  int64_t size() const override { return source_->size(); }
  void read(int64_t start, std::span<int64_t> tokens) const override { source_->read(start, tokens); }

 private:
  std::shared_ptr<const TokenSource> source_;
};

class DelimitedDocuments final : public WrappedTokens {
 public:
  DelimitedDocuments(std::shared_ptr<const TokenSource> source, Token end)
      : WrappedTokens(std::move(source)), end_token_(end) {}

  std::vector<int64_t> document_starts(int64_t begin, int64_t end) const override {
    std::vector<int64_t> starts = TokenSource::document_starts(begin, end);
    const int64_t first = std::max<int64_t>(1, begin);
    std::vector<int64_t> previous(std::max<int64_t>(0, end - first));
    read(first - 1, previous);
    for (int64_t position = first; position < end; ++position) {
      if (previous[position - first] == end_token_) {
        starts.push_back(position);
      }
    }
    return starts;
  }

 private:
  Token end_token_;
};

class IndexedDocuments final : public WrappedTokens {
 public:
  IndexedDocuments(std::shared_ptr<const TokenSource> source, DocumentIndex index)
      : WrappedTokens(std::move(source)), index_(std::move(index)) {}

  std::vector<int64_t> document_starts(int64_t begin, int64_t end) const override {
    std::vector<int64_t> starts = TokenSource::document_starts(begin, end);
    int64_t last = begin;
    for (int64_t entry = first_entry_from(begin); entry < index_.size; ++entry) {
      const int64_t position = index_.position(entry);
      if (position < last || position > size()) {
        throw bad_input("{}", index_.complaint);
      }
      if (position >= end) {
        break;
      }
      // An empty document starts where the next one does.
      if (starts.empty() || starts.back() < position) {
        starts.push_back(position);
      }
      last = position;
    }
    return starts;
  }

 private:
  int64_t first_entry_from(int64_t position) const {
    int64_t low = 0;
    int64_t high = index_.size;
    while (low < high) {
      const int64_t middle = low + (high - low) / 2;
      if (index_.position(middle) < position) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return low;
  }

  DocumentIndex index_;
};

}  // namespace

std::shared_ptr<const TokenSource> with_documents_ended_by(std::shared_ptr<const TokenSource> source,
                                                           Token end) {
  return std::make_shared<DelimitedDocuments>(std::move(source), end);
}

std::shared_ptr<const TokenSource> with_document_index(std::shared_ptr<const TokenSource> source,
                                                       DocumentIndex index) {
  return std::make_shared<IndexedDocuments>(std::move(source), std::move(index));
}

}  // namespace braid::data
