braid_library(planner
  FOLDERS . cost search calibration
  PUBLIC braid_plans nlohmann_json::nlohmann_json)
