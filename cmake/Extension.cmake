# The Python module, and what the wheel holds beside it.
nanobind_add_module(_core STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS
  python/ext/module.cpp python/ext/arrays.cpp python/ext/opm.cpp python/ext/smc.cpp
  python/ext/pacing.cpp python/ext/program.cpp python/ext/torch_host.cpp python/ext/torch_step.cpp
  python/ext/torch_stream.cpp python/ext/xla.cpp)
if(SCIFUSE_CUDA)
  target_sources(_core PRIVATE python/ext/torch_draws.cu)
endif()
# Only the header of XLA's C interface is needed; nothing links to jaxlib.
scifuse_package_path(JAXLIB_ROOT jaxlib)
target_include_directories(_core SYSTEM PRIVATE "${JAXLIB_ROOT}/include")
target_link_libraries(_core PRIVATE scifuse)
target_link_options(_core PRIVATE LINKER:--exclude-libs,ALL)
set_target_properties(_core PROPERTIES INSTALL_RPATH
  "$ORIGIN/lib;$ORIGIN/../nvidia/cu${CUDAToolkit_VERSION_MAJOR}/lib;${CUDAToolkit_LIBRARY_DIR}")
install(TARGETS _core LIBRARY DESTINATION scifuse)
install(FILES ${OPENBLAS_FILES} DESTINATION scifuse/lib)
install(FILES ${OPENBLAS_LICENSE} DESTINATION scifuse/lib RENAME LICENSE.openblas)
# Users' models are compiled against these.
install(DIRECTORY include DESTINATION scifuse)
install(DIRECTORY "${XSIMD_SOURCE}/xsimd" DESTINATION scifuse/include)
install(FILES ${XSIMD_LICENSE} DESTINATION scifuse/include/xsimd)
