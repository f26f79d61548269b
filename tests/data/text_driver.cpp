// Answers each line of JSON on standard input with one on standard output. Only bad input counts as an
// answer: any other error ends the program.
#include <future>
#include <iostream>
#include <nlohmann/json.hpp>

#include "data/chat/chat.h"
#include "data/chat/jinja/from_json.h"
#include "data/corpus/detect_format.h"
#include "data/readers/open.h"
#include "support/error.h"
#include "support/files.h"
#include "support/stopwatch.h"
#include "support/terminal.h"

namespace braid {
namespace {

using json = nlohmann::ordered_json;

template <class T>
json or_null(const std::optional<T>& value) {
  return value ? json(*value) : json();
}

json describe(const data::Tokenizer& tokenizer) {
  const data::SpecialTokens& specials = tokenizer.specials();
  return {{"size", tokenizer.size()},
          {"begin", or_null(specials.begin)},
          {"end", or_null(specials.end)},
          {"pad", or_null(specials.pad)},
          {"mask", or_null(specials.mask)},
          {"first_sentinel", or_null(specials.first_sentinel)},
          {"prefix", specials.prefix},
          {"suffix", specials.suffix},
          {"all", specials.all},
          {"chat_template", or_null(tokenizer.chat_template())},
          {"fingerprint", tokenizer.fingerprint()}};
}

data::text::jinja::Members members_of(const json& object) {
  return data::text::jinja::from_json(object.dump()).as_members();
}

json chat(const std::string& verb, const json& request,
          const std::shared_ptr<const data::Tokenizer>& tokenizer) {
  data::Chat chat{.variables = members_of(request.value("variables", json::object()))};
  for (json message : request.at("messages")) {
    data::ChatMessage& added = chat.messages.emplace_back(data::ChatMessage{message.at("role")});
    if (message["content"].is_string()) {
      added.content = message["content"];
    }
    message.erase("role");
    message.erase("content");
    added.fields = members_of(message);
  }
  const data::ChatTemplate chat_template(request.at("source"), "the template", tokenizer,
                                         request.value("date", data::todays_date()));
  if (verb == "render") {
    return chat_template.render(chat, request.at("add_generation_prompt"));
  }
  const data::EncodedChat marked = chat_template.encode(chat, std::nullopt);
  if (verb == "mark") {
    return json::array({marked.tokens, marked.loss_mask});
  }
  return {{"stops", marked.stop_tokens},
          {"shortened", marked.shortened_answers},
          {"emptied", marked.emptied_answers},
          {"loses_context", marked.loses_context}};
}

json preference_examples(const json& request, const std::shared_ptr<const data::Tokenizer>& tokenizer) {
  const std::filesystem::path path = request.at("path").get<std::string>();
  const data::Corpus corpus =
      data::open_corpus({path}, {.format = data::format_by_name(path).value_or(data::DataFormat::text)},
                        {.objective = data::Objective::preference,
                         .vocab = tokenizer->size(),
                         .sequence = request.at("sequence"),
                         .tokenizer = tokenizer,
                         .cache = request.at("cache").get<std::string>()});
  json examples;
  for (int64_t index = 0; index < corpus.examples->size(); ++index) {
    const data::MaskedTokens example = corpus.examples->read(index);
    examples.push_back(json::array({example.tokens, example.loss_mask}));
  }
  return examples;
}

json labelled_examples(const json& request, const std::shared_ptr<const data::Tokenizer>& tokenizer) {
  const std::filesystem::path path = request.at("path").get<std::string>();
  const data::Corpus corpus =
      data::open_corpus({path}, {.format = data::format_by_name(path).value_or(data::DataFormat::text)},
                        {.objective = data::Objective::classification,
                         .vocab = tokenizer->size(),
                         .sequence = request.at("sequence"),
                         .tokenizer = tokenizer,
                         .cache = request.at("cache").get<std::string>(),
                         .classes = std::ssize(request.at("classes")),
                         .class_names = request.at("classes")});
  json examples;
  for (int64_t index = 0; index < corpus.examples->size(); ++index) {
    examples.push_back(json::array({corpus.examples->read(index).tokens, corpus.examples->label(index)}));
  }
  return examples;
}

json encode_on_threads(const data::Tokenizer& tokenizer, const std::string& text) {
  std::array<std::future<std::vector<data::Token>>, 4> threads;
  for (auto& thread : threads) {
    thread = std::async(std::launch::async, [&] { return tokenizer.encode(text); });
  }
  json results;
  for (auto& thread : threads) {
    results.push_back(thread.get());
  }
  return results;
}

json answer(const json& request, std::shared_ptr<const data::Tokenizer>& tokenizer) {
  const std::string verb = request.at("verb");
  if (verb == "open") {
    const std::string path = request.at("path");
    tokenizer = path == "bytes" ? data::byte_tokenizer() : data::open_tokenizer(path);
    return describe(*tokenizer);
  }
  if (verb == "encode") {
    return tokenizer->encode(request.at("text").get<std::string>());
  }
  if (verb == "encode_file") {
    return tokenizer->encode(read_bytes(request.at("path").get<std::string>()));
  }
  if (verb == "encode_on_threads") {
    return encode_on_threads(*tokenizer, request.at("text"));
  }
  if (verb == "decode") {
    return tokenizer->decode(request.at("ids").get<std::vector<data::Token>>(), false);
  }
  if (verb == "render" || verb == "mark" || verb == "count") {
    return chat(verb, request, tokenizer);
  }
  if (verb == "pairs") {
    return preference_examples(request, tokenizer);
  }
  if (verb == "labelled") {
    return labelled_examples(request, tokenizer);
  }
  if (verb == "time") {
    const std::string text = read_bytes(request.at("path").get<std::string>());
    const Stopwatch stopwatch;
    tokenizer->encode(text);
    return stopwatch.seconds();
  }
  if (verb != "save") {
    throw failure("there is no verb {}", verb);
  }
  const std::filesystem::path folder = request.at("path").get<std::string>();
  make_folder(folder);
  for (const auto& [name, content] : tokenizer->files()) {
    write_text(folder / name, content);
  }
  return nullptr;
}

void serve() {
  std::shared_ptr<const data::Tokenizer> tokenizer = data::byte_tokenizer();
  for (std::string line; std::getline(std::cin, line);) {
    json reply;
    try {
      reply["result"] = answer(json::parse(line), tokenizer);
    } catch (const Error& error) {
      if (error.status() != ExitStatus::bad_input) {
        throw;
      }
      reply = {{"error", error.what()}};
    }
    print(reply.dump() + '\n');
  }
}

}  // namespace
}  // namespace braid

// NOLINTNEXTLINE(bugprone-exception-escape)
int main() {
  std::ios::sync_with_stdio(false);
  braid::serve();
}
