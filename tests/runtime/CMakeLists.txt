add_library(off_trainer STATIC pair.c trainer.c)
target_link_libraries(off_trainer PUBLIC off_recorder off_planner off_test_cuda PkgConfig::CMOCKA)

off_test(test_heap off_heap)
off_test(test_homes off_runtime)
off_test(test_plan_changes off_trainer)
off_test(test_recorder off_trainer)
off_test(test_runtime off_trainer)
off_test(test_sleep off_trainer)
off_test(test_sweeper off_heap)

add_executable(c_example ${PROJECT_SOURCE_DIR}/examples/c/train.c)
target_link_libraries(c_example PRIVATE offrt)
add_test(NAME c_example COMMAND c_example ${PROJECT_SOURCE_DIR}/examples/c/train.plan)
set_tests_properties(c_example PROPERTIES
  PASS_REGULAR_EXPRESSION "weights: 0 5 10 15.*\"measured_peak_bytes\": 2097152,.*\"steps_off_plan\": 0,"
  FAIL_REGULAR_EXPRESSION "Sanitizer")
