braid_library(runtime
  SOURCES buffers.cpp divergence.cpp elasticity.cpp engine.cpp executor.cpp laps.cpp optimizer.cpp placement.cpp
          plan_groups.cpp reporter.cpp resources.cpp schedule.cpp trainer.cpp updater.cpp
          checkpointing/base_weights.cpp checkpointing/commands.cpp checkpointing/differences.cpp
          checkpointing/gate.cpp checkpointing/lookout.cpp checkpointing/origin.cpp checkpointing/run_choice.cpp
          checkpointing/saver.cpp checkpointing/vault.cpp
          config/cluster_file.cpp config/data_table.cpp config/job.cpp config/keys.cpp config/model_table.cpp
          config/options_table.cpp config/resolved.cpp config/settings.cpp config/toml.cpp config/toml_limits.cpp
          data/dataset.cpp data/feed.cpp data/file_lists.cpp data/images.cpp data/mix.cpp data/objectives.cpp
          data/prepare.cpp data/sources.cpp data/text.cpp
          deepspeed/accounting.cpp deepspeed/batch.cpp deepspeed/elastic.cpp deepspeed/engine_keys.cpp deepspeed/hjson.cpp
          deepspeed/ledger.cpp deepspeed/optimizer.cpp deepspeed/scheduler.cpp deepspeed/translate.cpp
          history/copies.cpp history/drawings.cpp history/history.cpp history/journal.cpp history/patient_file.cpp
          history/report.cpp history/tensorboard.cpp history/traced_step.cpp
          hub/hub.cpp hub/repository.cpp
          offline/advice.cpp offline/advice_report.cpp offline/calibrate.cpp offline/measured_network.cpp
          offline/measured_runs.cpp offline/models.cpp offline/table.cpp
          planning/link_profiler.cpp planning/mover.cpp planning/navigator.cpp planning/pilot.cpp
          planning/profile_store.cpp planning/profiler.cpp planning/rehearsal.cpp planning/survey.cpp
          trained/export.cpp trained/model_files.cpp trained/sample.cpp trained/saved_model.cpp
          verify/comparison.cpp verify/trial.cpp verify/verify.cpp
  PUBLIC braid_checkpoints braid_corpus braid_models braid_planner
  PRIVATE tomlplusplus::tomlplusplus OpenSSL::Crypto $<TARGET_NAME_IF_EXISTS:CURL::libcurl>)
if(CURL_FOUND)
  braid_separate_sources(braid_runtime hub/http.cpp)
else()
  braid_separate_sources(braid_runtime hub/http_absent.cpp)
endif()

# It runs once, waits for a disk or calls kernels, and builds a quarter faster so. Only images have a loop of their own.
target_compile_options(braid_runtime PRIVATE -O1)
set_source_files_properties(data/images.cpp PROPERTIES COMPILE_OPTIONS -O3)
