#include "support/object_store.h"

namespace braid {

ObjectStore& object_store() {
  throw BucketError(ExitStatus::bad_input,
                    "this build of Braid cannot use s3:// paths; build it with the AWS SDK and libcurl");
}

}  // namespace braid
