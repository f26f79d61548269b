# Agents know nothing of tensors, so they and their tests compile without LibTorch.
braid_library(agent
  FOLDERS . agent console hosts net rendezvous
  EXCEPT codec agent/early_start rendezvous/etcd
  PUBLIC braid_support
  PRIVATE asio_header OpenSSL::SSL OpenSSL::Crypto nlohmann_json::nlohmann_json)
# It is slow to compile, and its serializers for std::optional and std::variant must not affect other sources.
braid_separate_sources(braid_agent codec.cpp)
braid_back_end(braid_agent rendezvous/etcd CURL_FOUND CURL::libcurl)
# It only waits and sends messages, and builds in half the time at this level.
target_compile_options(braid_agent PRIVATE -O1)

braid_library(launch
  FOLDERS worker
  PUBLIC braid_agent braid_runtime)
target_compile_options(braid_launch PRIVATE -O1)
