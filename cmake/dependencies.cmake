find_package(Threads REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS CXX)
find_package(Torch 2.10 REQUIRED)
find_package(fmt REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(tomlplusplus REQUIRED)
find_package(CLI11 REQUIRED)

# Each of these is optional: a build without one says so when it is asked for that feature.
set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI QUIET COMPONENTS CXX)
find_package(ucx CONFIG QUIET)
find_package(dnnl CONFIG QUIET)
message(STATUS "Braid back ends: MPI ${MPI_CXX_FOUND}, UCX ${ucx_FOUND}, oneDNN ${dnnl_FOUND}")
