#include <charconv>

#include "data/tokenizers/pipeline/matcher.h"
#include "data/tokenizers/pipeline/stages.h"

namespace braid::data::text {
namespace {

using Tokens = std::vector<std::string>;
using Step = std::function<void(Tokens&)>;

size_t size_of(const Tokens& tokens) {
  size_t size = 0;
  for (const std::string& token : tokens) {
    size += token.size();
  }
  return size;
}

void fuse(Tokens& tokens) {
  std::string text;
  for (const std::string& token : tokens) {
    text += token;
  }
  tokens.assign(1, text);
}

void put_spaces_between(Tokens& tokens) {
  for (size_t i = 1; i < tokens.size(); ++i) {
    tokens[i].insert(0, 1, ' ');
  }
}

// An added token may have characters outside the alphabet, and then stands for itself.
std::string bytes_of(const std::string& token) {
  static const auto bytes = [] {
    std::unordered_map<char32_t, char> table;
    for (int byte = 0; byte < 256; ++byte) {
      table[byte_alphabet()[byte]] = static_cast<char>(byte);
    }
    return table;
  }();
  std::string result;
  for (size_t at = 0; at < token.size();) {
    const auto found = bytes.find(next_character(token, at));
    if (found == bytes.end()) {
      return token;
    }
    result += found->second;
  }
  return result;
}

void decode_byte_level(Tokens& tokens) {
  for (std::string& token : tokens) {
    token = bytes_of(token);
  }
  fuse(tokens);
  tokens[0] = repair_utf8(tokens[0]);
}

std::optional<char> byte_of(const std::string& token) {
  unsigned char byte = 0;
  if (token.size() != 6 || !token.starts_with("<0x") || !token.ends_with('>')) {
    return std::nullopt;
  }
  if (std::from_chars(&token[3], &token[5], byte, 16).ptr != &token[5]) {
    return std::nullopt;
  }
  return static_cast<char>(byte);
}

// Each byte of a run that is not valid as a whole becomes U+FFFD.
void byte_fallback(Tokens& tokens) {
  Tokens result;
  std::string run;
  const auto end_run = [&] {
    if (repair_utf8(run) != run) {
      result.insert(result.end(), run.size(), std::string(replacement_character));
    } else if (!run.empty()) {
      result.push_back(run);
    }
    run.clear();
  };
  for (std::string& token : tokens) {
    if (const std::optional<char> byte = byte_of(token)) {
      run += *byte;
    } else {
      end_run();
      result.push_back(std::move(token));
    }
  }
  end_run();
  tokens = std::move(result);
}

void clean_up(std::string& token) {
  static constexpr std::array<std::pair<std::string_view, std::string_view>, 11> changes = {
      {{" .", "."},
       {" ?", "?"},
       {" !", "!"},
       {" ,", ","},
       {" ' ", "'"},
       {" n't", "n't"},
       {" 'm", "'m"},
       {" do not", " don't"},
       {" 's", "'s"},
       {" 've", "'ve"},
       {" 're", "'re"}}};
  for (const auto& [from, to] : changes) {
    if (token.find(from) != std::string::npos) {
      token = replace_matches(token, literal_pattern(std::string(from)), to);
    }
  }
}

Step word_piece(const JsonValue& entry) {
  return
      [prefix = entry["prefix"].string_or("##"), cleans = entry["cleanup"].boolean_or(true)](Tokens& tokens) {
        for (size_t i = 0; i < tokens.size(); ++i) {
          std::string& token = tokens[i];
          if (i > 0 && token.starts_with(prefix)) {
            token.erase(0, prefix.size());
          } else if (i > 0) {
            token.insert(0, 1, ' ');
          }
          if (cleans) {
            clean_up(token);
          }
        }
      };
}

Step metaspace(const Metaspace& rules) {
  return [mark = literal_pattern(rules.replacement),
          prepends = rules.prepend != Metaspace::Prepend::never](Tokens& tokens) {
    for (size_t i = 0; i < tokens.size(); ++i) {
      tokens[i] = replace_matches(tokens[i], mark, i == 0 && prepends ? "" : " ");
    }
  };
}

Step word_ends(const JsonValue& entry) {
  return [suffix = literal_pattern(entry["suffix"].string())](Tokens& tokens) {
    for (std::string& token : tokens) {
      token = replace_matches(token, suffix, &token == &tokens.back() ? "" : " ");
    }
  };
}

Step replace_step(const JsonValue& entry) {
  return [pattern = pattern_from(entry["pattern"]), content = entry["content"].string()](Tokens& tokens) {
    for (std::string& token : tokens) {
      token = replace_matches(token, pattern, content);
    }
  };
}

Step strip_step(const JsonValue& entry) {
  const std::string content = entry["content"].string();
  if (count_characters(content) != 1) {
    throw entry["content"].error("it must be one character");
  }
  return [content, start = entry["start"].integer(0, INT32_MAX),
          stop = entry["stop"].integer(0, INT32_MAX)](Tokens& tokens) {
    for (std::string& token : tokens) {
      std::string_view kept = token;
      for (int i = 0; i < start && kept.starts_with(content); ++i) {
        kept.remove_prefix(content.size());
      }
      for (int i = 0; i < stop && kept.ends_with(content); ++i) {
        kept.remove_suffix(content.size());
      }
      token = std::string(kept);
    }
  };
}

Step step_from(const JsonValue& entry) {
  const std::string type = entry["type"].string();
  if (type == "ByteLevel") {
    return decode_byte_level;
  }
  if (type == "ByteFallback") {
    return byte_fallback;
  }
  if (type == "Fuse") {
    return fuse;
  }
  if (type == "WordPiece") {
    return word_piece(entry);
  }
  if (type == "Metaspace") {
    return metaspace(Metaspace(entry));
  }
  if (type == "BPEDecoder") {
    return word_ends(entry);
  }
  if (type == "Replace") {
    return replace_step(entry);
  }
  if (type == "Strip") {
    return strip_step(entry);
  }
  throw unsupported_value(
      entry["type"], "ByteLevel, ByteFallback, Fuse, WordPiece, Metaspace, BPEDecoder, Replace and Strip");
}

}  // namespace

Decoder decoder_from(const JsonValue& entry) {
  std::vector<Step> steps;
  if (!entry) {
    steps.emplace_back(put_spaces_between);
  }
  for (const JsonValue& step : steps_of(entry, "decoders")) {
    steps.push_back(step_from(step));
  }
  return [steps = std::move(steps)](Tokens tokens) {
    const size_t size = size_of(tokens);
    for (const Step& step : steps) {
      step(tokens);
      limit_growth(size, size_of(tokens));
    }
    fuse(tokens);
    return std::move(tokens[0]);
  };
}

}  // namespace braid::data::text
