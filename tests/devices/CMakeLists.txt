set(wrapped pwrite pread pwritev preadv fallocate sync_file_range fdatasync fcntl open)
list(TRANSFORM wrapped PREPEND -Wl,--wrap=)

add_library(off_device_fixtures STATIC fixture.c gpu_fixture.c io_faults.c)
target_link_libraries(off_device_fixtures PUBLIC off_devices off::cuda_headers PkgConfig::CMOCKA)
target_link_options(off_device_fixtures INTERFACE ${wrapped})

# For tests/faults.
add_library(off_test_preload SHARED preload.c io_faults.c)
set_target_properties(off_test_preload PROPERTIES C_VISIBILITY_PRESET default)

# A library that is linked is the one that dlopen finds under its name, even on a machine with a real driver.
off_test(test_host_memory off_devices)
off_test(test_disk off_device_fixtures)
off_test(test_disk_faults off_device_fixtures)
off_test(test_disk_runs off_device_fixtures off_test_cuda)
off_test(test_cuda off_device_fixtures off_test_cuda)
off_test(test_cuda_link off_device_fixtures off_test_cuda)
off_test(test_cuda_faults off_device_fixtures off_test_cuda off_test_nvml)
off_test(test_heap_pages off_heap)
off_test(test_cuda_heap off_heap off_device_fixtures off_test_cuda)
off_test(test_pinning off_device_fixtures off_runtime off_test_cuda)
off_test(test_timing off_device_fixtures off_recorder off_test_cuda)
off_test(test_calibrate off_device_fixtures off_calibrate off_test_cuda)
# A build of its own, in which a stall of the disk cuts no pass short.
target_sources(test_calibrate PRIVATE ${PROJECT_SOURCE_DIR}/profiler/links/calibrate.c)
target_compile_definitions(test_calibrate PRIVATE MAX_PASS_S=600)

# Sanitizers would add nothing here but time.
if(NOT OFF_SANITIZE)
  find_program(OFF_TEST_PYTHON python3 REQUIRED)
  add_test(
    NAME test_cuda_misses_no_wait
    COMMAND
      ${OFF_TEST_PYTHON} ${CMAKE_CURRENT_SOURCE_DIR}/delete_waits.py ${PROJECT_SOURCE_DIR}
      $<TARGET_PROPERTY:off::cuda_headers,INTERFACE_INCLUDE_DIRECTORIES> ${CMAKE_C_COMPILER}
      $<TARGET_OBJECTS:test_cuda> $<TARGET_FILE:off_device_fixtures> $<TARGET_FILE:off_devices>
      $<TARGET_FILE:off_base> $<TARGET_FILE:off_test_cuda> -Wl,-rpath,$<TARGET_FILE_DIR:off_test_cuda> ${wrapped}
      ${CMOCKA_LDFLAGS} -pthread -ldl -lm)
  set_tests_properties(test_cuda_misses_no_wait PROPERTIES TIMEOUT 300)
endif()

# For bench/disk.py and bench/overhead.py.
foreach(name disk tick)
  add_executable(bench_${name} ${PROJECT_SOURCE_DIR}/bench/${name}.c)
  target_link_libraries(bench_${name} PRIVATE off_runtime)
  set_target_properties(bench_${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bench)
endforeach()
