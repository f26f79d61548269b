#include "data/chat/chat.h"

#include <fmt/chrono.h>

#include <ctime>

#include "data/chat/loss_mask.h"
#include "data/tokenizers/input_checks.h"

namespace braid::data {
namespace {

constexpr size_t max_source_bytes = 1 << 20;

// Calls and their results are in the tags that Hermes and Qwen use.
constexpr std::string_view chatml = R"(
{%- if tools %}
  {{- '<|im_start|>system\n<tools>\n' + tools | map('tojson') | join('\n') + '\n</tools><|im_end|>\n' }}
{%- endif %}
{%- for message in messages %}
  {{- '<|im_start|>' + message.role + '\n' }}
  {%- if message.reasoning_content %}
    {{- '<think>\n' + message.reasoning_content + '\n</think>\n' }}
  {%- endif %}
  {{- message.content if message.content is string }}
  {%- for call in message.tool_calls or [] %}
    {%- set call = call.function or call %}
    {{- '\n' if message.content or not loop.first }}
    {{- '<tool_call>\n' + {'name': call.name, 'arguments': call.arguments or {}} | tojson + '\n</tool_call>' }}
  {%- endfor %}
  {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
  {{- '<|im_start|>assistant\n' }}
{%- endif %})";

}  // namespace

struct ChatTemplate::Parts {
  Parts(std::string_view source, std::string name, std::shared_ptr<const Tokenizer> its_tokenizer,
        const std::string& date)
      : subject(std::move(name)),
        tokenizer(std::move(its_tokenizer)),
        renderer(source, *tokenizer, date),
        mask_builder(renderer, *tokenizer) {}

  std::string subject;
  std::shared_ptr<const Tokenizer> tokenizer;
  text::ChatRenderer renderer;
  text::ChatMaskBuilder mask_builder;
};

ChatTemplate::ChatTemplate(const std::string& source, std::string subject,
                           std::shared_ptr<const Tokenizer> tokenizer, const std::string& date) {
  parts_ = text::with_subject(subject, [&] {
    if (source.size() > max_source_bytes) {
      throw bad_input("it has {} bytes, but a chat template may have {}; name the template's own file",
                      source.size(), max_source_bytes);
    }
    text::require_utf8(source, "it");
    return std::make_unique<const Parts>(jinja_source(source), subject, std::move(tokenizer), date);
  });
}

ChatTemplate::~ChatTemplate() = default;

std::string ChatTemplate::render(const Chat& chat, bool add_generation_prompt) const {
  return text::with_subject(parts_->subject, [&] {
    const text::ChatInput input = parts_->renderer.input_for(chat);
    return parts_->renderer.render(input, input.messages, add_generation_prompt).text;
  });
}

EncodedChat ChatTemplate::encode(const Chat& chat, std::optional<Token> end, int64_t max_tokens) const {
  return text::with_subject(parts_->subject,
                            [&] { return parts_->mask_builder.encode(chat, end, max_tokens); });
}

std::set<Token> ChatTemplate::usual_stop_tokens() const {
  return encode({{{"user", "Question"}, {"assistant", "Answer"}, {"user", "Next"}, {"assistant", "Last"}}},
                {})
      .stop_tokens;
}

bool ChatTemplate::mentions(std::string_view name) const {
  const std::string_view source = parts_->renderer.source();
  const auto is_in_word = [&](size_t at) {
    return at < source.size() &&
           (std::isalnum(static_cast<unsigned char>(source[at])) != 0 || source[at] == '_');
  };
  for (size_t at = source.find(name); at != std::string_view::npos; at = source.find(name, at + 1)) {
    if (!is_in_word(at - 1) && !is_in_word(at + name.size())) {
      return true;
    }
  }
  return false;
}

std::string_view jinja_source(std::string_view source) {
  return source == "chatml" ? chatml.substr(1) : source;
}

std::string todays_date() {
  const std::time_t now = std::time(nullptr);
  std::tm day{};
  ::localtime_r(&now, &day);
  return fmt::format("{:%F}", day);
}

}  // namespace braid::data
