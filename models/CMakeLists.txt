braid_library(models
  FOLDERS . imported hugging_face hugging_face/hub common families
  EXCEPT hub/http
  PUBLIC braid_checkpoints braid_data
  PRIVATE nlohmann_json::nlohmann_json OpenSSL::Crypto)
braid_back_end(braid_models hugging_face/hub/http CURL_FOUND CURL::libcurl)
# The work is in the layers.
target_compile_options(braid_models PRIVATE -O1)
