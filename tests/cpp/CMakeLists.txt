include(FetchContent)
set(INSTALL_GTEST OFF)
set(BUILD_GMOCK OFF)
FetchContent_Declare(GTest
  GIT_REPOSITORY https://github.com/google/googletest.git GIT_TAG v1.18.0 GIT_SHALLOW ON
  FIND_PACKAGE_ARGS)
FetchContent_MakeAvailable(GTest)

option(SCIFUSE_GPU_TESTS "Compile the tests' models for a GPU too" OFF)

# Through the shared library, as a user's program.
add_executable(scifuse_tests
  test_custom_model.cpp test_opm.cpp test_plans.cpp test_simd.cpp test_struct_model.cpp)
target_include_directories(scifuse_tests PRIVATE "${PROJECT_SOURCE_DIR}/python")
target_link_libraries(scifuse_tests PRIVATE scifuse::scifuse scifuse_flags GTest::gtest_main)
# Only the models, which set their own level, are worth optimising fully.
target_compile_options(scifuse_tests PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-O1>)
if(SCIFUSE_GPU_TESTS)
  set(on_gpu CUDA)
  target_link_libraries(scifuse_tests PRIVATE CUDA::cudart_static)
  target_compile_definitions(scifuse_tests PRIVATE WITH_CUDA)
endif()
foreach(model Draws Guided Scan Wide)
  scifuse_add_model(scifuse_tests models::${model} struct_models.h ${on_gpu})
endforeach()
add_test(NAME scifuse_tests COMMAND scifuse_tests)

add_library(scifuse_speed MODULE EXCLUDE_FROM_ALL speed.cpp)
if(SCIFUSE_CUDA)
  set(on_gpu CUDA)
endif()
scifuse_add_model(scifuse_speed Volatility ../../examples/cpp/volatility.h ${on_gpu})

# Never built here: it shows clang-tidy how to read the examples.
add_library(scifuse_examples OBJECT EXCLUDE_FROM_ALL
  ../../examples/cpp/filter.cpp ../../examples/cpp/pairs.cpp)
target_link_libraries(scifuse_examples PRIVATE scifuse::model)
set_target_properties(scifuse_examples PROPERTIES UNITY_BUILD OFF)
