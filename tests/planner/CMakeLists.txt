add_library(off_test_profiles STATIC checkpointed.c files.c llama.c plans.c profiles.c random_calls.c random_profile.c)
target_link_libraries(off_test_profiles PUBLIC off_planner PkgConfig::CMOCKA)
target_compile_definitions(off_test_profiles PUBLIC OFF_SOURCE_DIR="${PROJECT_SOURCE_DIR}")

foreach(name test_plan_file test_plan_check test_simulate test_generate test_policy test_sandbox test_properties
             test_recompute test_exhaustive test_inference_plans test_released_files test_refusal test_plan_memory
             test_reuse test_early)
  off_test(${name} off_test_profiles)
endforeach()
target_link_libraries(test_plan_memory PRIVATE off_report)
target_link_libraries(test_sandbox PRIVATE off::lua)

add_executable(print_programs print_programs.c)
target_link_libraries(print_programs PRIVATE off_test_profiles)
target_link_options(print_programs PRIVATE LINKER:--wrap=off_lp_solve)

add_executable(bench_planner ${PROJECT_SOURCE_DIR}/bench/planner.c)
target_link_libraries(bench_planner PRIVATE off_test_profiles)
