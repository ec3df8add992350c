# Each dependency comes from the package that pip installs as a build requirement or, for a C++
# build that has no such package, from the system.

if(SCIFUSE_PYTHON)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module
               OPTIONAL_COMPONENTS Development.SABIModule)
else()
  find_package(Python 3.11 QUIET COMPONENTS Interpreter)
endif()
find_package(Threads REQUIRED)

# Empty if the package is not installed.
function(scifuse_package_path result package)
  set(path "")
  if(Python_EXECUTABLE)
    execute_process(
      COMMAND "${Python_EXECUTABLE}" -c
              "import importlib.util as u; print(u.find_spec('${package}').submodule_search_locations[0])"
      OUTPUT_VARIABLE path OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  endif()
  set(${result} "${path}" PARENT_SCOPE)
endfunction()

# An include folder that holds only the named `ARGN` of `source`. pip puts its packages somewhere new
# for every build, and this keeps the compiler's command the same for ninja and ccache.
function(scifuse_link_headers result source)
  string(TOLOWER "${result}" name)
  set(folder "${PROJECT_BINARY_DIR}/headers/${name}")
  file(MAKE_DIRECTORY "${folder}")
  foreach(entry IN LISTS ARGN)
    file(CREATE_LINK "${source}/${entry}" "${folder}/${entry}" SYMBOLIC)
  endforeach()
  set(${result} "${folder}" PARENT_SCOPE)
endfunction()

if(SCIFUSE_PYTHON)
  scifuse_package_path(nanobind_ROOT nanobind)
  find_package(nanobind CONFIG REQUIRED)
endif()

scifuse_package_path(XSIMD_SOURCE pythran)
if(XSIMD_SOURCE)
  file(GLOB XSIMD_LICENSE "${XSIMD_SOURCE}-*.dist-info/licenses/LICENSE")
else()
  find_package(xsimd 14 CONFIG REQUIRED)
  get_target_property(XSIMD_SOURCE xsimd INTERFACE_INCLUDE_DIRECTORIES)
endif()
scifuse_link_headers(XSIMD_INCLUDE "${XSIMD_SOURCE}" xsimd)

scifuse_package_path(OPENBLAS_ROOT scipy_openblas32)
add_library(openblas INTERFACE)
if(OPENBLAS_ROOT)
  file(GLOB OPENBLAS_FILES "${OPENBLAS_ROOT}/lib/*.so*")
  file(GLOB OPENBLAS_LICENSE "${OPENBLAS_ROOT}-*.dist-info/licenses/LICENSE.txt")
  scifuse_link_headers(OPENBLAS_INCLUDE "${OPENBLAS_ROOT}/include" cblas.h openblas_config.h)
  target_link_libraries(openblas INTERFACE "${OPENBLAS_ROOT}/lib/libscipy_openblas.so")
  target_compile_definitions(openblas INTERFACE SCIFUSE_SCIPY_OPENBLAS)
else()
  # Static, since we set its threads to one, and a program's own OpenBLAS must keep its threads.
  find_library(OPENBLAS_ARCHIVE libopenblas.a REQUIRED)
  find_path(OPENBLAS_INCLUDE openblas_config.h PATH_SUFFIXES openblas REQUIRED)
  target_link_libraries(openblas INTERFACE "${OPENBLAS_ARCHIVE}")
endif()
target_include_directories(openblas SYSTEM INTERFACE "${OPENBLAS_INCLUDE}")

if(SCIFUSE_CUDA)
  find_package(CUDAToolkit REQUIRED)
  scifuse_package_path(CUTLASS_ROOT cutlass_library)
  if(CUTLASS_ROOT)
    scifuse_link_headers(CUTLASS_INCLUDE "${CUTLASS_ROOT}/source/include" cute cutlass)
  else()
    find_path(CUTLASS_INCLUDE cute/arch/mma_sm90.hpp REQUIRED)
  endif()
endif()
