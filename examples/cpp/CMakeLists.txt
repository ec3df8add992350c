# A project of its own, built against an installed scifuse.
cmake_minimum_required(VERSION 4.4)
project(scifuse_examples LANGUAGES CXX)
set(CMAKE_CXX_STANDARD 23)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
enable_testing()

find_package(scifuse 0.1 REQUIRED)
add_executable(filter filter.cpp)
target_link_libraries(filter PRIVATE scifuse::scifuse)

add_executable(pairs pairs.cpp)
target_link_libraries(pairs PRIVATE scifuse::scifuse)

if(scifuse_CUDA_FOUND)
  set(CMAKE_CUDA_ARCHITECTURES 80 90 CACHE STRING "")
  enable_language(CUDA)
  scifuse_add_model(filter Volatility volatility.h CUDA)
else()
  scifuse_add_model(filter Volatility volatility.h)
endif()

foreach(program filter pairs)
  add_test(NAME ${program} COMMAND ${program})
  if(CMAKE_CUDA_COMPILER_LOADED)
    # For array.h, which allocates on the card.
    find_package(CUDAToolkit REQUIRED)
    target_link_libraries(${program} PRIVATE CUDA::cudart_static)
    target_compile_definitions(${program} PRIVATE WITH_CUDA)
  endif()
endforeach()
