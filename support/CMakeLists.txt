braid_library(support
  SOURCES files.cpp machine.cpp text.cpp units.cpp
  PUBLIC fmt::fmt Threads::Threads)
