braid_library(runtime
  SOURCES buffers.cpp engine.cpp executor.cpp identity.cpp optimizer.cpp pilot.cpp placement.cpp profiler.cpp
          rehearsal.cpp reporter.cpp resources.cpp trainer.cpp
          config/job.cpp config/keys.cpp config/settings.cpp config/toml.cpp
          data/dataset.cpp data/feed.cpp data/token_file.cpp
          verify/comparison.cpp verify/trial.cpp verify/verify.cpp
  PUBLIC braid_checkpoints braid_models braid_planner
  PRIVATE nlohmann_json::nlohmann_json tomlplusplus::tomlplusplus)
