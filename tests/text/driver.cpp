// Answers each line of JSON on standard input with one on standard output. Only bad input counts as an
// answer: any other error ends the program.
#include <future>
#include <iostream>
#include <nlohmann/json.hpp>

#include "support/error.h"
#include "support/files.h"
#include "support/stopwatch.h"
#include "support/terminal.h"
#include "text/chat.h"

namespace braid {
namespace {

using nlohmann::json;

template <class T>
json or_null(const std::optional<T>& value) {
  return value ? json(*value) : json();
}

json describe(const Tokenizer& tokenizer) {
  const SpecialTokens& specials = tokenizer.specials();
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

json chat(const std::string& verb, const json& request, const std::shared_ptr<const Tokenizer>& tokenizer) {
  std::vector<ChatMessage> messages;
  for (const json& message : request.at("messages")) {
    messages.push_back({message.at("role"), message.at("content")});
  }
  const ChatTemplate chat_template(request.at("source"), "the template", tokenizer);
  if (verb == "render") return chat_template.render(messages, request.at("invites_answer"));
  const MarkedTokens marked = chat_template.encode(messages);
  return json::array({marked.tokens, marked.is_answer});
}

json encode_on_threads(const Tokenizer& tokenizer, const std::string& text) {
  std::array<std::future<std::vector<Token>>, 4> threads;
  for (auto& thread : threads) {
    thread = std::async(std::launch::async, [&] { return tokenizer.encode(text); });
  }
  json results;
  for (auto& thread : threads) results.push_back(thread.get());
  return results;
}

json answer(const json& request, std::shared_ptr<const Tokenizer>& tokenizer) {
  const std::string verb = request.at("verb");
  if (verb == "open") {
    const std::string path = request.at("path");
    tokenizer = path == "bytes" ? byte_tokenizer() : open_tokenizer(path);
    return describe(*tokenizer);
  }
  if (verb == "encode") return tokenizer->encode(request.at("text").get<std::string>());
  if (verb == "encode_file") return tokenizer->encode(read_text(request.at("path").get<std::string>()));
  if (verb == "encode_on_threads") return encode_on_threads(*tokenizer, request.at("text"));
  if (verb == "decode") return tokenizer->decode(request.at("ids").get<std::vector<Token>>());
  if (verb == "render" || verb == "mark") return chat(verb, request, tokenizer);
  if (verb == "time") {
    const std::string text = read_text(request.at("path").get<std::string>());
    const Stopwatch stopwatch;
    tokenizer->encode(text);
    return stopwatch.seconds();
  }
  if (verb != "save") throw failure("there is no verb {}", verb);
  tokenizer->save(request.at("path").get<std::string>());
  return nullptr;
}

void serve() {
  std::shared_ptr<const Tokenizer> tokenizer = byte_tokenizer();
  for (std::string line; std::getline(std::cin, line);) {
    json reply;
    try {
      reply["result"] = answer(json::parse(line), tokenizer);
    } catch (const Error& error) {
      if (error.status() != ExitStatus::bad_input) throw;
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
