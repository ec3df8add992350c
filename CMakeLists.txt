cmake_minimum_required(VERSION 4.4)
file(STRINGS python/scifuse/__init__.py version REGEX "^__version__")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version}")
project(scifuse VERSION ${version} SPDX_LICENSE Apache-2.0 LANGUAGES CXX)

# The cross compiler for the aarch64 tests is the distribution's, whatever its age.
set(least_GNU 16)
set(least_Clang 22)
set(least "${least_${CMAKE_CXX_COMPILER_ID}}")
if(CMAKE_CXX_COMPILER_VERSION VERSION_LESS least AND NOT CMAKE_CROSSCOMPILING)
  message(FATAL_ERROR "${CMAKE_CXX_COMPILER} is version ${CMAKE_CXX_COMPILER_VERSION}; "
                      "set CXX to GCC ${least_GNU} or Clang ${least_Clang} or later")
endif()

# Not check_language(), which would drop the GPU code unnoticed if nvcc refuses the host's compiler.
find_program(SCIFUSE_NVCC nvcc PATHS ENV CUDA_PATH PATH_SUFFIXES bin)
if(SCIFUSE_NVCC OR CMAKE_CUDA_COMPILER OR DEFINED ENV{CUDACXX})
  set(nvcc_found ON)
endif()
if(SKBUILD)
  set(run_by_pip ON)
endif()
option(SCIFUSE_CUDA "Build the GPU code" ${nvcc_found})
option(SCIFUSE_PYTHON "Build the Python module" ${run_by_pip})
option(SCIFUSE_TESTS "Build the C++ tests" OFF)
set(SCIFUSE_IDLE_ISAS "" CACHE STRING "Instruction sets whose code will not run, and is optimised less")

if(SCIFUSE_CUDA)
  # The PTX serves every card after sm_80 that has no code of its own here.
  set(CMAKE_CUDA_ARCHITECTURES 80 90a-real CACHE STRING "")
  enable_language(CUDA)
endif()
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 23)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
# The most that CUDA 13.0's nvcc and NVRTC take. It also binds every header that a kernel includes.
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
include(cmake/Dependencies.cmake)
include(cmake/Flags.cmake)

add_library(scifuse_flags INTERFACE)
target_include_directories(scifuse_flags INTERFACE include src)
target_include_directories(scifuse_flags SYSTEM INTERFACE "${XSIMD_INCLUDE}")
target_compile_definitions(scifuse_flags INTERFACE SCIFUSE_WITH_CUDA=$<BOOL:${SCIFUSE_CUDA}>)
target_compile_options(scifuse_flags INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers;${SCIFUSE_CPU_FLAGS}>"
  "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-Xfatbin=-compress-all>")

add_library(scifuse STATIC
  src/runtime/batch.cpp src/runtime/checks.cpp src/runtime/device.cpp src/runtime/threads.cpp
  src/smc/covariance.cpp src/smc/inputs.cpp src/smc/model_params.cpp src/smc/plan.cpp
  src/smc/run.cpp src/smc/validate.cpp
  src/opm/backward.cpp src/opm/backward_layout.cpp src/opm/backward_plan.cpp src/opm/fused_gradients.cpp src/opm/paths.cpp
  src/opm/setup.cpp src/opm/layout.cpp src/opm/plan.cpp src/opm/run.cpp src/opm/validate.cpp
  src/opm/cpu/gemm.cpp)
target_link_libraries(scifuse PUBLIC scifuse_flags Threads::Threads PRIVATE openblas ${CMAKE_DL_LIBS})

# The standard library's headers are a third of compiling most of these.
target_precompile_headers(scifuse PRIVATE
  "$<$<COMPILE_LANGUAGE:CXX>:${PROJECT_SOURCE_DIR}/src/runtime/checks.h>")

foreach(isa IN LISTS SCIFUSE_ISAS)
  add_library(scifuse_${isa} OBJECT
    src/smc/cpu/tile_code_isa.cpp src/smc/cpu/step_isa.cpp src/smc/cpu/series_isa.cpp
    src/opm/cpu/run_isa.cpp src/opm/cpu/backward_isa.cpp)
  target_compile_definitions(scifuse_${isa} PRIVATE SCIFUSE_ISA=${isa})
  target_compile_options(scifuse_${isa} PRIVATE ${SCIFUSE_FLAGS_${isa}})
  if(isa IN_LIST SCIFUSE_IDLE_ISAS)
    target_compile_options(scifuse_${isa} PRIVATE -O1)
  endif()
  target_link_libraries(scifuse_${isa} PRIVATE scifuse_flags)
  list(APPEND isa_objects $<TARGET_OBJECTS:scifuse_${isa}>)
endforeach()
target_link_libraries(scifuse INTERFACE ${isa_objects})

if(SCIFUSE_CUDA)
  set(smc_kernels step_float32 step_float64 series_float32 series_float64)
  set(opm_kernels cell_gradients cell_rounds derive finish fold pack pairs pairs_small project
    scale_gradient single_row sum_parts fused/float fused/gradients fused/half fused/project_tiles
    fused/quantise fused/survey fused/weight_gradient)
  foreach(family smc opm)
    list(TRANSFORM ${family}_kernels REPLACE ".+" "src/${family}/cuda/\\0.cu")
    add_library(scifuse_${family}_kernels OBJECT ${${family}_kernels})
    target_include_directories(scifuse_${family}_kernels SYSTEM PRIVATE "${CUTLASS_INCLUDE}")
    target_link_libraries(scifuse_${family}_kernels PRIVATE scifuse_flags)
    target_sources(scifuse PRIVATE $<TARGET_OBJECTS:scifuse_${family}_kernels>)
  endforeach()
  target_compile_options(scifuse_smc_kernels PRIVATE ${SCIFUSE_GPU_FLAGS})
  target_sources(scifuse PRIVATE src/runtime/cuda.cpp src/runtime/launch.cpp src/runtime/nvrtc.cpp
    src/runtime/tensor_map.cpp src/opm/cuda/gemm.cpp src/opm/cuda/run.cpp)
  target_include_directories(scifuse SYSTEM PRIVATE "${CUTLASS_INCLUDE}")
  target_link_libraries(scifuse PRIVATE CUDA::cudart_static)
endif()

include(cmake/Unity.cmake)
include(cmake/Package.cmake)
if(SCIFUSE_PYTHON)
  set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME python)
  include(cmake/Extension.cmake)
endif()

if(SCIFUSE_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
