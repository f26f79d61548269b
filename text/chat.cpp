#include "text/chat.h"

#include <algorithm>
#include <ranges>

#include "text/jinja/interpreter.h"
#include "text/settings.h"

namespace braid {
namespace {

using text::Extent;
using text::jinja::Value;

constexpr size_t most_source_bytes = 1 << 20;

constexpr std::string_view chatml =
    "{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";

/// A noncharacter, which Unicode sets aside for such uses.
constexpr std::string_view marker = "\xEF\xB7\x90";

// Where an answer lies in the text of a conversation. What ends its turn is between `said.end` and
// `turn_end`.
struct Answer {
  Extent said;
  size_t turn_end;
};

size_t shared_start(const auto& a, const auto& b) {
  return std::mismatch(a.begin(), a.end(), b.begin(), b.end()).first - a.begin();
}

// Back to the start of a character.
size_t aligned(std::string_view whole, size_t at) {
  while (at < whole.size() && text::is_continuation(whole[at])) --at;
  return at;
}

}  // namespace

struct ChatTemplate::Parts {
  std::string subject;
  std::shared_ptr<const Tokenizer> tokenizer;
  text::jinja::Block program;
  text::jinja::Members constants;

  text::jinja::Rendering render(std::span<const Value> messages, bool invites_answer) const {
    text::jinja::Members variables = constants;
    variables.emplace_back("messages", Value::list({messages.begin(), messages.end()}));
    variables.emplace_back("add_generation_prompt", Value::boolean(invites_answer));
    return text::jinja::render(program, variables);
  }

  static Value value_of(std::string_view role, std::string_view content) {
    text::require_utf8(role, "a message's role");
    text::require_utf8(content, "a message");
    return Value::dict({{"role", Value::string(role)}, {"content", Value::string(content)}});
  }

  static std::vector<Value> values_of(std::span<const ChatMessage> messages) {
    std::vector<Value> values;
    for (const ChatMessage& message : messages) values.push_back(value_of(message.role, message.content));
    return values;
  }

  // A template may trim an answer, or write the last turn unlike the others. So the answer is not searched
  // for: it is what changes in the whole text when a marker takes its place. The turn's end is what follows
  // the marker when the conversation stops there. A template that leaves the answer out gives none.
  std::optional<Answer> locate(std::string_view whole, std::vector<Value> messages, size_t index) const {
    std::string mark(marker);
    for (int i = 0; whole.find(mark) != std::string_view::npos; ++i) {
      mark = fmt::format("{0}{1}{0}", marker, i);
    }
    messages[index] = value_of("assistant", mark);
    const std::string probe = render(messages, false).text;
    const size_t at = probe.find(mark);
    if (at == std::string::npos) return std::nullopt;

    const size_t begin = aligned(whole, shared_start(whole, std::string_view(probe).substr(0, at)));
    const std::string_view after = std::string_view(probe).substr(at + mark.size());
    const size_t kept = shared_start(std::views::reverse(whole.substr(begin)), std::views::reverse(after));
    const size_t end = aligned(whole, whole.size() - kept);

    const std::string stopped =
        index + 1 == messages.size() ? probe : render(std::span(messages).first(index + 1), false).text;
    const size_t last = stopped.find(mark);
    std::string_view closing =
        last == std::string::npos ? "" : std::string_view(stopped).substr(last + mark.size());
    closing = closing.substr(0, aligned(closing, shared_start(closing, whole.substr(end))));
    const size_t solid = text::trim_end(closing, text::is_space).size();
    return Answer{{begin, end}, end + (solid > 0 ? solid : closing.size())};
  }

  // A token that lies only partly in the answer counts as in it.
  void mark(std::string_view whole, const Answer& answer, MarkedTokens& marked) const {
    if (answer.turn_end == answer.said.begin) return;
    const std::vector<Token>& tokens = marked.tokens;
    const auto encode_up_to = [&](size_t end) { return tokenizer->encode(whole.substr(0, end)); };
    const size_t first = shared_start(tokens, encode_up_to(answer.said.begin));
    const std::vector<Token> said = encode_up_to(answer.said.end);
    const size_t closing = shared_start(tokens, said);
    const size_t end = std::min(tokens.size(), encode_up_to(answer.turn_end).size());
    for (size_t i = first; i < end; ++i) {
      marked.is_answer[i] = 1;
      if (i >= closing && std::ranges::binary_search(tokenizer->specials().all, tokens[i])) break;
    }
  }

  MarkedTokens encode(std::span<const ChatMessage> messages) const {
    const std::vector<Value> values = values_of(messages);
    const text::jinja::Rendering whole = render(values, false);
    MarkedTokens marked{.tokens = tokenizer->encode(whole.text)};
    marked.is_answer.resize(marked.tokens.size());
    for (const Extent& extent : whole.generated) mark(whole.text, {extent, extent.end}, marked);
    for (size_t i = 0; i < messages.size() && whole.generated.empty(); ++i) {
      if (messages[i].role != "assistant") continue;
      if (const std::optional<Answer> answer = locate(whole.text, values, i)) {
        mark(whole.text, *answer, marked);
      }
    }
    return marked;
  }
};

ChatTemplate::ChatTemplate(const std::string& source, std::string subject,
                           std::shared_ptr<const Tokenizer> tokenizer)
    : parts_(std::make_unique<Parts>(Parts{std::move(subject), std::move(tokenizer)})) {
  parts_->program = text::about(parts_->subject, [&] {
    if (source.size() > most_source_bytes) {
      throw bad_input("it has {} bytes, but a chat template may have {}; name the template's own file",
                      source.size(), most_source_bytes);
    }
    text::require_utf8(source, "it");
    return text::jinja::parse_template(source == "chatml" ? chatml : source);
  });
  parts_->constants = {{"tools", Value::none()}, {"documents", Value::none()}};
  for (const char* name : text::special_names) {
    if (const auto content = parts_->tokenizer->special_text(name)) {
      parts_->constants.emplace_back(name, Value::string(*content));
    }
  }
}

ChatTemplate::~ChatTemplate() = default;

std::string ChatTemplate::render(std::span<const ChatMessage> messages, bool invites_answer) const {
  return text::about(parts_->subject,
                     [&] { return parts_->render(Parts::values_of(messages), invites_answer).text; });
}

MarkedTokens ChatTemplate::encode(std::span<const ChatMessage> messages) const {
  return text::about(parts_->subject, [&] { return parts_->encode(messages); });
}

std::string_view jinja_source(std::string_view source) { return source == "chatml" ? chatml : source; }

}  // namespace braid
