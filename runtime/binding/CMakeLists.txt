find_package(Python 3.10 COMPONENTS Interpreter Development.Module)
if(NOT Python_FOUND)
  message(STATUS "Python's headers were not found: building without the Python package")
  return()
endif()

add_library(off_native MODULE
  block.c callbacks.c candidates.c clearing.c copies.c describe.c dispatch.c early.c engine.c far.c gate.c hooks.c
  host.c host_early.c inference.c intercept.c ledger.c libtorch.c lineage.c marks.c module.c numbers.c pacer.c plans.c
  ranks.c recording.c reserve.c saved.c sleep.c storage.c uploads.c windows.c writers.c)
set_source_files_properties(clearing.c far.c PROPERTIES COMPILE_OPTIONS -fexceptions)
target_include_directories(off_native SYSTEM PRIVATE ${Python_INCLUDE_DIRS})
target_compile_definitions(off_native PRIVATE Py_LIMITED_API=0x030A0000 PY_SSIZE_T_CLEAN)
target_link_libraries(off_native PRIVATE off_recorder off_heap off_host)
# The script's process may hold other copies of SQLite and Jansson.
target_link_options(off_native PRIVATE LINKER:--exclude-libs,ALL)
set_target_properties(off_native PROPERTIES
  PREFIX "" OUTPUT_NAME _native SUFFIX .abi3.so LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/python/offplan)
