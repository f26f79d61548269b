// Stands between a test program and the C library, to fail any one file operation, and to tell what a power
// cut before it could have left.
#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <string>

namespace braid::checkpoints::faulty_disk {

/// A file's content, or a folder's entries as numbers of other nodes.
struct Node {
  bool is_folder = false;
  std::string content;
  std::map<std::string, int64_t> entries;
};

/// The watched folder at one moment.
struct Image {
  int64_t root = 0;
  std::map<int64_t, Node> seen;    ///< As programs see each node, or last saw it.
  std::map<int64_t, Node> synced;  ///< As it was when it was last synced, if it has been.

  /// Makes a folder as the disk has it, if each node that `survives` was written out in time and no other
  /// was.
  void restore(const std::filesystem::path& folder,
               const std::function<bool(int64_t, const Node&)>& survives) const;
};

/// It is called with an operation such as "rename /a/step-00000002".
using Hook = std::function<int(const std::string&)>;

/// Takes all that is in `folder` to be durable. From now on `before` is called ahead of each operation there,
/// on any thread but never on two at once, and returns 0 or the `errno` to fail it with.
void watch(const std::filesystem::path& folder, Hook before);
/// For that hook to call.
Image image();
Image stop_watching();

}  // namespace braid::checkpoints::faulty_disk
