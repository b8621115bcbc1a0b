add_library(off_recorder STATIC
  calls.c finish.c host_times.c leads.c lives.c merge.c passes.c recorder.c resume.c room.c sizes.c timing.c trials.c)
target_link_libraries(off_recorder PUBLIC off_runtime off_profile off_collector off_calibrate off_base m)
