#pragma once

#include <functional>
#include <string_view>
#include <utility>

#include "launch/net/loop.h"

namespace braid {

/// Closes itself.
class Descriptor {
 public:
  explicit Descriptor(int number = -1) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(other.release()) {}
  Descriptor& operator=(Descriptor other) noexcept;
  ~Descriptor();

  int number() const { return number_; }
  int release() { return std::exchange(number_, -1); }

 private:
  int number_;
};

struct Ends {
  Descriptor reader;
  Descriptor writer;
};

Ends make_pipe();
Ends make_socket_pair();

/// Passes on what comes through a pipe, and an empty piece at its end.
class Tap {
 public:
  Tap(Loop& loop, Descriptor source, std::function<void(std::string_view)> take);

  /// Takes what has arrived, without waiting for the loop to notice.
  void drain();

 private:
  Descriptor source_;
  std::function<void(std::string_view)> take_;
  Subscription reading_;
};

}  // namespace braid
