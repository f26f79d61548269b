cmake_minimum_required(VERSION 3.22)
project(Sorter LANGUAGES CXX)

find_package(Braid REQUIRED)

add_executable(sorter sorter.cpp)
target_link_libraries(sorter PRIVATE Braid::Braid)
