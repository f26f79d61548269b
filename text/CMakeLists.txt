add_library(braid_text INTERFACE)
