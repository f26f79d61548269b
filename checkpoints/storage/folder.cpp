#include "checkpoints/storage/folder.h"

#include "checkpoints/storage/bucket_folder.h"
#include "checkpoints/storage/disk_folder.h"

namespace braid::checkpoints {

std::unique_ptr<Folder> open_folder(const std::filesystem::path& path, const LeaseTerms& terms) {
  if (is_in_bucket(path)) {
    return std::make_unique<BucketFolder>(absolute_path(path), terms);
  }
  return std::make_unique<DiskFolder>(path, terms);
}

}  // namespace braid::checkpoints
