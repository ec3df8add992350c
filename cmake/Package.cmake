# What find_package(scifuse) finds: the install component `cpp`.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)
include(cmake/AddModel.cmake)

# Shared, so that a program needs no CUDA toolkit, and its flags and inline functions stay its own.
add_library(scifuse_shared SHARED)
add_library(scifuse::scifuse ALIAS scifuse_shared)
target_sources(scifuse_shared PRIVATE $<TARGET_OBJECTS:scifuse>)
target_link_libraries(scifuse_shared PRIVATE scifuse)
target_link_options(scifuse_shared PRIVATE LINKER:--exclude-libs,ALL LINKER:--no-undefined)
target_compile_features(scifuse_shared INTERFACE cxx_std_20)
target_include_directories(scifuse_shared INTERFACE
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
set(rpath $ORIGIN/scifuse ${CUDAToolkit_LIBRARY_DIR})
set_target_properties(scifuse_shared PROPERTIES
  OUTPUT_NAME scifuse EXPORT_NAME scifuse INSTALL_RPATH "${rpath}"
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})

# Only a target with a model sees xsimd, and the prefix may hold another version of it.
set(bundled "${CMAKE_INSTALL_INCLUDEDIR}/scifuse/bundled")
add_library(scifuse_model INTERFACE)
add_library(scifuse::model ALIAS scifuse_model)
set_target_properties(scifuse_model PROPERTIES EXPORT_NAME model)
target_link_libraries(scifuse_model INTERFACE scifuse_shared)
target_include_directories(scifuse_model SYSTEM INTERFACE
  $<BUILD_INTERFACE:${XSIMD_INCLUDE}> $<INSTALL_INTERFACE:${bundled}>)

set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME cpp)
set(package "${CMAKE_INSTALL_LIBDIR}/cmake/scifuse")
configure_file(cmake/scifuseConfig.cmake.in scifuseConfig.cmake @ONLY)
write_basic_package_version_file(scifuseConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(TARGETS scifuse_shared scifuse_model EXPORT scifuseTargets)
install(EXPORT scifuseTargets NAMESPACE scifuse:: DESTINATION "${package}")
install(FILES cmake/AddModel.cmake cmake/Flags.cmake "${PROJECT_BINARY_DIR}/scifuseConfig.cmake"
              "${PROJECT_BINARY_DIR}/scifuseConfigVersion.cmake" DESTINATION "${package}")
install(DIRECTORY include/scifuse TYPE INCLUDE)
install(DIRECTORY "${XSIMD_SOURCE}/xsimd" DESTINATION "${bundled}")
install(FILES ${XSIMD_LICENSE} DESTINATION "${bundled}/xsimd")
install(FILES ${OPENBLAS_FILES} ${OPENBLAS_LICENSE} DESTINATION "${CMAKE_INSTALL_LIBDIR}/scifuse")
