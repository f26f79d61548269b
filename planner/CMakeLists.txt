braid_library(planner
  SOURCES alternatives.cpp calibration.cpp candidate.cpp catalogue.cpp choices.cpp cluster.cpp contention.cpp cuts.cpp
          fit.cpp json.cpp leanest.cpp memory.cpp options.cpp outline.cpp pins.cpp planner.cpp profile.cpp prospects.cpp ring.cpp
          search.cpp simulator.cpp snapshot.cpp switching.cpp timeline.cpp watch.cpp wiring.cpp workload.cpp
  PUBLIC braid_plans nlohmann_json::nlohmann_json)
