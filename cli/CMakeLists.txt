add_library(off_cli STATIC
  advice.c call.c changes.c child.c drafts.c family.c launch.c message.c paths.c python.c quote.c record.c terminal.c
  trail.c)
target_link_libraries(off_cli PUBLIC off_profile PRIVATE off_devices off_planner)

add_executable(offprof offprof.c report.c rollup.c trace_profile.c)
target_link_libraries(offprof PRIVATE off_cli off_report)

add_executable(offplan offplan.c auto.c check.c generate.c inputs.c page.c run.c runs.c show.c sweep.c trace.c)
target_link_libraries(offplan PRIVATE off_cli off_report)

set_target_properties(offprof offplan PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${OFF_PACKAGE_DIR}/bin)
