add_library(braid_corpus INTERFACE)
