braid_library(models
  FOLDERS . imported hugging_face hugging_face/hub common families
  EXCEPT hub/http
  PUBLIC braid_checkpoints braid_data
  PRIVATE nlohmann_json::nlohmann_json OpenSSL::Crypto)
braid_back_end(braid_models hugging_face/hub/http CURL_FOUND CURL::libcurl)
# The work is in the layers.
target_compile_options(braid_models PRIVATE -O1)

# The exporter and the interpreter share one list of allowed operators.
set(operator_list ${PROJECT_SOURCE_DIR}/python/braid/operators.txt)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${operator_list})
file(STRINGS ${operator_list} operators)
list(JOIN operators "," operators)
set_source_files_properties(imported/allow_list.cpp PROPERTIES COMPILE_DEFINITIONS "BRAID_OPERATORS=\"${operators}\"")
