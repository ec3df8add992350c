include(FetchContent)
set(INSTALL_GTEST OFF)
set(BUILD_GMOCK OFF)
FetchContent_Declare(GTest
  GIT_REPOSITORY https://github.com/google/googletest.git GIT_TAG v1.15.2 GIT_SHALLOW ON
  FIND_PACKAGE_ARGS)
FetchContent_MakeAvailable(GTest)

add_executable(scifuse_tests test_custom_model.cpp test_plans.cpp test_simd.cpp)
target_include_directories(scifuse_tests PRIVATE "${PROJECT_SOURCE_DIR}/python")
target_link_libraries(scifuse_tests PRIVATE scifuse openblas GTest::gtest_main)
add_test(NAME scifuse_tests COMMAND scifuse_tests)
