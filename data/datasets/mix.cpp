#include "data/datasets/mix.h"

#include <numeric>
#include <set>

namespace braid::data {
namespace {

// The fractional parts of the golden ratio's multiples cover the range from 0 to 1 more evenly than any
// other sequence. Each source's share of any run of samples is then within a few samples of its weight.
size_t source_at(int64_t position, const std::vector<Mix::Source>& sources) {
  double total = 0;
  for (const Mix::Source& source : sources) {
    total += source.weight.value_or(1);
  }
  double point =
      total *
      std::ldexp(static_cast<double>(static_cast<uint64_t>(position) * 0x9E3779B97F4A7C15U >> 11U), -53);
  size_t source = 0;
  for (; source + 1 < sources.size() && point >= sources[source].weight.value_or(1); ++source) {
    point -= sources[source].weight.value_or(1);
  }
  return source;
}

// Drawing from that source makes all of them end their epochs together.
size_t source_furthest_behind(const std::vector<int64_t>& cursors, const std::vector<Mix::Source>& sources) {
  const auto progress = [&](size_t source) {
    const int64_t size = sources[source].data->size();
    const auto [epoch, offset] = std::div(cursors.at(source), size);
    return std::pair(epoch, (static_cast<double>(offset) + 0.5) / static_cast<double>(size));
  };
  size_t furthest = 0;
  for (size_t source = 1; source < sources.size(); ++source) {
    if (progress(source) < progress(furthest)) {
      furthest = source;
    }
  }
  return furthest;
}

template <class Answer>
std::vector<Answer> ask_each_dataset(std::span<const Draw> draws,
                                     std::vector<Answer> (Dataset::*ask)(const std::vector<SampleUse>&)
                                         const) {
  std::vector<Answer> answers(draws.size());
  std::set<const Dataset*> asked;
  for (const Draw& first : draws) {
    if (!asked.insert(first.data).second) {
      continue;
    }
    std::vector<size_t> places;
    std::vector<SampleUse> samples;
    for (size_t place = 0; place < draws.size(); ++place) {
      if (draws[place].data == first.data) {
        places.push_back(place);
        samples.push_back({.index = draws[place].index, .key = draws[place].key});
      }
    }
    std::vector<Answer> own = (first.data->*ask)(samples);
    for (size_t index = 0; index < places.size(); ++index) {
      answers[places[index]] = std::move(own.at(index));
    }
  }
  return answers;
}

}  // namespace

std::vector<Values> load_all(std::span<const Draw> draws) {
  return ask_each_dataset(draws, &Dataset::load_all);
}

std::vector<Lengths> lengths_of_all(std::span<const Draw> draws) {
  return ask_each_dataset(draws, &Dataset::lengths_of_all);
}

double Mix::share_of(size_t source) const {
  const auto weight = [](const Source& each) { return each.weight.value_or(each.data->size()); };
  double total = 0;
  for (const Source& each : sources) {
    total += weight(each);
  }
  return weight(sources[source]) / total;
}

int64_t Mix::size() const {
  int64_t samples = 0;
  for (const Source& source : sources) {
    samples += source.data->size();
  }
  return samples;
}

std::vector<Draw> Mix::draw(std::vector<int64_t>& cursors, int64_t count, bool shuffle, uint64_t seed) const {
  const RandomKey first_order = RandomKey(seed).with("order");
  const RandomKey keys = RandomKey(seed).with("samples");
  const int64_t start = std::accumulate(cursors.begin(), cursors.end(), int64_t{0});
  std::vector<Draw> draws;
  draws.reserve(count);
  for (int64_t position = start; position < start + count; ++position) {
    const size_t source =
        sources.front().weight ? source_at(position, sources) : source_furthest_behind(cursors, sources);
    const RandomKey order =
        source == 0 ? first_order : first_order.with("source").with(static_cast<int64_t>(source));
    const Dataset& data = *sources[source].data;
    const auto [epoch, offset] = std::div(cursors.at(source)++, data.size());
    draws.push_back(
        {&data, shuffle ? order.with(epoch).permute(offset, data.size()) : offset, keys.with(position)});
  }
  return draws;
}

std::vector<Draw> draw_in_order(const std::vector<std::unique_ptr<Dataset>>& sets, Range positions,
                                uint64_t seed) {
  const RandomKey keys = RandomKey(seed).with("validation");
  std::vector<Draw> draws;
  int64_t first = 0;
  for (const auto& data : sets) {
    const Range common = intersect(positions, {first, first + data->size()});
    for (int64_t offset = common.begin; offset < common.end; ++offset) {
      draws.push_back({data.get(), offset - first, keys.with(offset)});
    }
    first += data->size();
  }
  return draws;
}

}  // namespace braid::data
