# The source folders, from the bottom up. A file may include headers from its own folder and from those listed
# before it, so there is no cycle between folders or subfolders. The build runs this script and fails otherwise.
cmake_minimum_required(VERSION 3.22)

set(layers
  support
  kernels kernels/reference kernels/cpu kernels/cuda
  parallel/plan parallel/comm parallel/comm/nccl parallel/nn parallel/nn/layers parallel
  planner/cost planner/search planner/calibration planner
  checkpoints/format checkpoints/storage checkpoints
  data/tokenizers/characters data/tokenizers data/tokenizers/pipeline data/chat/jinja data/chat
    data/corpus data/readers/records data/readers data/python data/datasets data
  models models/imported models/hugging_face models/hugging_face/hub models/common models/families
  config/toml config/schema config/deepspeed config
  runtime/optimizer runtime/engine runtime/autotune runtime/metrics runtime/resume runtime
  launch/net launch/hosts launch/rendezvous launch/agent launch/console launch/worker launch
  cli/netbench cli/doctor cli/plan cli/report cli/saved_model cli/verify cli)

if(NOT root)
  cmake_path(GET CMAKE_CURRENT_LIST_DIR PARENT_PATH root)
endif()
set(patterns ${layers})
list(TRANSFORM patterns REPLACE "^([a-z]+).*" "${root}/\\1/*")
list(REMOVE_DUPLICATES patterns)
file(GLOB_RECURSE sources RELATIVE ${root} ${patterns})
list(FILTER sources INCLUDE REGEX "\\.(h|cpp|cu|cuh)$")

foreach(source ${sources})
  cmake_path(GET source PARENT_PATH folder)
  list(FIND layers ${folder} level)
  if(level EQUAL -1)
    message(SEND_ERROR "${source} is in a new folder; add ${folder} to the list in cmake/layers.cmake")
    continue()
  endif()
  file(STRINGS ${root}/${source} includes REGEX "^#include \"")
  list(TRANSFORM includes REPLACE "^#include \"([^\"]*)\".*" "\\1")
  foreach(header ${includes})
    cmake_path(GET header PARENT_PATH header_folder)
    list(FIND layers "${header_folder}" header_level)
    if(header_level GREATER level)
      message(SEND_ERROR "${source} includes ${header}, but cmake/layers.cmake puts ${header_folder} above ${folder}")
    endif()
  endforeach()
endforeach()
