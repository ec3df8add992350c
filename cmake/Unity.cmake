# With CMAKE_UNITY_BUILD a target's sources are compiled as one, so their headers are read once.
# Two of them may then not give one name to different things, unless it is dealt with here.

# Each kernel's file has its own of these, which are renamed.
set(own_names kThreads kWarps)
# These are compiled apart.
set(apart src/opm/backward_plan.cpp src/opm/cuda/single_row.cu src/opm/cuda/sum_parts.cu
  src/smc/validate.cpp python/ext/xla.cpp)

set_source_files_properties(${apart} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
if(SCIFUSE_CUDA)
  set(renaming "#define SCIFUSE_JOIN(a, b) a##b\n#define SCIFUSE_OWN(a, b) SCIFUSE_JOIN(a, b)\n")
  foreach(name IN LISTS own_names)
    string(APPEND renaming "#define ${name} SCIFUSE_OWN(${name}, SCIFUSE_FILE)\n")
  endforeach()
  set_target_properties(scifuse_opm_kernels PROPERTIES
    UNITY_BUILD_UNIQUE_ID SCIFUSE_FILE UNITY_BUILD_CODE_BEFORE_INCLUDE "${renaming}")
endif()

# What the optimiser inlines depends on the size of the file, and these loops are tested as shipped.
foreach(isa IN LISTS SCIFUSE_ISAS)
  set_target_properties(scifuse_${isa} PROPERTIES UNITY_BUILD OFF)
endforeach()
