braid_library(planner
  SOURCES memory.cpp pins.cpp profile.cpp search.cpp simulator.cpp
  PUBLIC braid_plans)
