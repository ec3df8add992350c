# scifuse_add_model(<target> <type> <header> [CUDA])
#
# Compiles the struct <type> (scifuse/smc/struct_model.h) into the filter, for each instruction set
# and, with CUDA, for CMAKE_CUDA_ARCHITECTURES. Our flags go on the sources that it adds, and no others.
function(scifuse_add_model target type header)
  cmake_parse_arguments(PARSE_ARGV 3 model CUDA "" "")
  if(model_UNPARSED_ARGUMENTS)
    message(FATAL_ERROR "scifuse_add_model was given ${model_UNPARSED_ARGUMENTS}; expected CUDA")
  endif()
  get_property(languages GLOBAL PROPERTY ENABLED_LANGUAGES)
  if(model_CUDA AND NOT "CUDA" IN_LIST languages)
    message(FATAL_ERROR "scifuse_add_model(... CUDA) needs enable_language(CUDA) first")
  endif()
  include("${CMAKE_CURRENT_FUNCTION_LIST_DIR}/Flags.cmake")
  get_filename_component(header "${header}" ABSOLUTE)
  string(MAKE_C_IDENTIFIER "${type}" name)
  set(stem "${CMAKE_CURRENT_BINARY_DIR}/${target}_models/${name}")
  # Not target_link_libraries(), whose two signatures cannot be mixed on one target.
  set_property(TARGET ${target} APPEND PROPERTY LINK_LIBRARIES scifuse::model)
  set_property(TARGET ${target} APPEND PROPERTY INTERFACE_LINK_LIBRARIES scifuse::model)

  # `ARGN` are its flags.
  function(_scifuse_add_source file ours code)
    file(CONFIGURE OUTPUT "${file}" @ONLY CONTENT
      "#include <scifuse/smc/@ours@>\n#include \"@header@\"\n@code@")
    target_sources(${target} PRIVATE "${file}")
    set_source_files_properties("${file}" TARGET_DIRECTORY ${target} PROPERTIES
      COMPILE_OPTIONS "${ARGN}" SKIP_UNITY_BUILD_INCLUSION ON SKIP_PRECOMPILE_HEADERS ON)
  endfunction()

  set(kernels "template const void* scifuse::smc::struct_kernel<${type}>(KernelKind, int, int);\n")
  if(model_CUDA)
    _scifuse_add_source("${stem}.cu" cuda/struct_code.cuh "${kernels}" ${SCIFUSE_GPU_FLAGS})
    target_compile_features(${target} PRIVATE cuda_std_20)
    # A target that was made before CUDA was enabled has none.
    get_property(chosen TARGET ${target} PROPERTY CUDA_ARCHITECTURES SET)
    if(NOT chosen)
      set_property(TARGET ${target} PROPERTY CUDA_ARCHITECTURES ${CMAKE_CUDA_ARCHITECTURES})
    endif()
  endif()
  foreach(isa IN LISTS SCIFUSE_ISAS)
    set(code "template const void* scifuse::smc::struct_functions<${type}, scifuse::Isa::${isa}>();\n")
    if(isa STREQUAL "baseline" AND NOT model_CUDA)
      string(APPEND code "${kernels}")
    endif()
    _scifuse_add_source("${stem}_${isa}.cpp" cpu/struct_code.h "${code}"
      $<$<NOT:$<CONFIG:Debug>>:-O2> ${SCIFUSE_CPU_FLAGS} ${SCIFUSE_FLAGS_${isa}})
  endforeach()
endfunction()
