# The flags that the library and users' models have in common.

# The filter's bits must not depend on which products the compiler chooses to fuse, and it needs NaN.
set(SCIFUSE_CPU_FLAGS -fno-fast-math -ffp-contract=off -fno-math-errno)
set(SCIFUSE_GPU_FLAGS --fmad=false)

# Plainest first: where two objects define one inline function, the linker keeps the first.
set(SCIFUSE_ISAS baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  list(APPEND SCIFUSE_ISAS avx2 avx512)
  set(SCIFUSE_FLAGS_avx2 -mavx2 -mfma -mf16c)
  set(SCIFUSE_FLAGS_avx512 ${SCIFUSE_FLAGS_avx2} -mavx512f -mavx512cd -mavx512dq -mavx512bw -mavx512vl)
elseif(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  set(SCIFUSE_FLAGS_baseline -Wno-psabi)  # notes on how GCC 9 passed NEON arrays
endif()
